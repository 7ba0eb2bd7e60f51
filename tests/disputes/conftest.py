"""Stored runs with new registries, a keeper of fingerprints, and a timestamp authority."""

import shutil
import subprocess
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from support import ROOT, serving

import fedseal
from fedseal.registry.entries import StartingModel
from fedseal.registry.keys import load_key
from fedseal.registry.registry import Commitment, Registry

V1 = ROOT / "tests/stored/v1"
OPENSSL_SETTINGS = """
[tsa]
default_tsa = own
[own]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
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


def _registered_anew(scheme, folder):
    shutil.copytree(V1 / scheme / "keys", folder / "keys")
    server, *own = (load_key(folder / f"keys/{n}.key") for n in ("server", "client-0", "client-1"))
    plain = V1 / scheme / f"models/{'global' if scheme == 'robwe' else 'undefended'}.safetensors"
    Registry.gather(
        server,
        map(Commitment.to, own),
        institutions={None: "Heart Consortium", 0: "North <b>Clinic</b> & Co"},
        starting_model=StartingModel.of(load_file(plain), "small-mlp"),
    ).save(folder / "registry.json")
    return SimpleNamespace(
        suspect=fedseal.export(V1 / scheme, 0, folder / "suspect.safetensors"),
        innocent=plain,
        registry=folder / "registry.json",
        options=["--key", folder / "keys/client-0.key", "--registry", folder / "registry.json"],
        keys=[server, *own],
    )


@pytest.fixture
def marked(tmp_path):
    """A RobWE client, and its model."""
    return _registered_anew("robwe", tmp_path / "robwe")


@pytest.fixture
def challenged(tmp_path):
    """A Sanitizer client, and the federation's model."""
    return _registered_anew("sanitizer", tmp_path / "sanitizer")


@pytest.fixture
def leaked(tmp_path):
    """A keeper of fingerprints, and the copy that one of its three recipients got."""
    folder, unmarked = tmp_path / "keeper", V1 / "robwe/models/global.safetensors"
    keeper = fedseal.Fingerprinter(folder)
    for name in ("north", "south", "west"):
        save_file(keeper.issue(load_file(unmarked), to=name), tmp_path / f"{name}.safetensors")
    return SimpleNamespace(
        suspect=tmp_path / "south.safetensors",
        innocent=tmp_path / "north.safetensors",
        folder=folder,
        options=["--keys", folder],
    )
