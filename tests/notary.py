"""A timestamp authority on loopback, and the fixtures that start it."""

import subprocess
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler

import pytest
from support import serving

OPENSSL_SETTINGS = """
[tsa]
default_tsa = own
[own]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
certs = root.pem
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
[signer]
extendedKeyUsage = critical,timeStamping
"""


class Authority:
    """`openssl ts` behind a loopback server. `alter` changes each reply before it is sent."""

    def __init__(self, folder, name, stack):
        self.folder, self.root, self.requests, self.alter = folder, folder / "root.pem", [], None
        (folder / "own.cnf").write_text(OPENSSL_SETTINGS)
        (folder / "serial").write_text("01\n")
        new = "req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        self.openssl(
            f"{new} -x509 -days 36500 -subj /CN={name}-root -keyout root.key -out root.pem"
        )
        self.openssl(f"{new} -subj /CN={name} -keyout signer.key -out signer.csr")
        self.openssl(
            "x509 -req -in signer.csr -CA root.pem -CAkey root.key -set_serial 2 -days 36500 "
            "-extfile own.cnf -extensions signer -out signer.pem"
        )
        authority = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                query = self.rfile.read(int(self.headers["Content-Length"]))
                authority.requests.append((dict(self.headers), query))
                (folder / "query").write_bytes(query)
                reply = authority.openssl("ts -reply -config own.cnf -queryfile query")
                status, reply = authority.alter(reply) if authority.alter else (200, reply)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(reply)

        self.url = stack.enter_context(serving(Handler))

    def openssl(self, words):
        command = ["openssl", *words.split()]
        return subprocess.run(command, cwd=self.folder, capture_output=True, check=True).stdout


@pytest.fixture(scope="session")
def authorities(tmp_path_factory):
    with ExitStack() as stack:
        yield [Authority(tmp_path_factory.mktemp(n), n, stack) for n in ("notary", "stranger")]


@pytest.fixture
def authority(authorities):
    yield authorities[0]
    authorities[0].alter = None
