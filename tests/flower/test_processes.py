"""Apps on a real SuperLink and its SuperNodes, over TLS on loopback."""

import base64
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import launch
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from launch import NAMES, NODES, Federation
from safetensors.torch import load_file
from support import ROOT, key

import fedseal
from fedseal.registry.keys import load_key

pytestmark = pytest.mark.slow
EXAMPLES, HERE = ROOT / "examples/flower", ROOT / "tests/flower"


@pytest.fixture(scope="module", autouse=True)
def _programs_start_by_forking():
    # pytest's own folders are too long for the path of a socket.
    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        command, environment = [sys.executable, HERE / "forking.py", folder], launch.ENVIRONMENT
        with subprocess.Popen(
            command, env=os.environ | environment, stdout=subprocess.PIPE
        ) as forks:
            try:
                assert forks.stdout.readline() == b"ready\n"
                patch.setitem(environment, "PATH", folder + os.pathsep + environment["PATH"])
                yield
            finally:
                forks.kill()


def wait_until(condition, federation):
    """While the submitted run goes on."""
    deadline = time.monotonic() + 400
    while not condition():
        is_running = federation.programs["run"].poll() is None and time.monotonic() < deadline
        assert is_running, (federation.folder / "run/log").read_text()
        time.sleep(0.05)


def stop(federation, name):
    """As a service manager does. The SuperLink would take a minute to miss a killed node."""
    federation.programs[name].terminate()
    federation.programs[name].wait(400)
    federation.kill(name)


def holds(traffic, secret):
    return any(
        form in traffic for form in (secret, base64.b64encode(secret), secret.hex().encode())
    )


def test_robwe_with_a_tamperer_and_a_node_that_is_stopped(tmp_path):
    app = shutil.copytree(EXAMPLES / "robwe", tmp_path / "app")
    shutil.copy(HERE / "watched_app.py", app)
    project = app / "pyproject.toml"
    project.write_text(project.read_text().replace("robwe_app:client", "watched_app:client"))
    with Federation(tmp_path) as federation:
        training = federation.submit(app, "rounds=1")
        wait_until((tmp_path / "node-1/waiting").exists, federation)
        stop(federation, "node-1")
        assert not (tmp_path / "node-1/models").exists()
        first_key = key(tmp_path / "node-1", 1).read_bytes()
        federation.start_node(1)
        training.wait(400)

    assert "Flagged: [2]" in (tmp_path / "run/log").read_text()
    assert key(tmp_path / "node-1", 1).read_bytes() == first_key
    homes = [tmp_path / f"node-{node}" for node in NODES]
    keys = [load_key(key(home, node)) for node, home in enumerate(homes)]
    for node, home in enumerate(homes):
        model = load_file(home / f"models/client-{node}.safetensors")
        assert federation.verdict(node) and not fedseal.verify(model, keys[node - 1])
        assert fedseal.verify(model, key(tmp_path / "server", None)).contributors == (0, 1)
        traffic = b"".join(file.read_bytes() for file in home.glob("messages/*"))
        assert b"1.weight" in traffic and b"3.weight" not in traffic
        assert [holds(traffic, own.slice.secret) for own in keys] == [n == node for n in NODES]
        assert not any(holds(traffic, s) for own in keys for s in (own.secret, own.mark.secret))
    logs = b"".join(file.read_bytes() for file in tmp_path.glob("*/log"))
    assert not any(holds(logs, own.slice.secret) for own in keys)


def test_the_sanitizer_example(tmp_path, capsys):
    assert launch.main("sanitizer", tmp_path)
    assert capsys.readouterr().out.count("VERIFIED") == 3
    for node in NODES:
        assert [f.name for f in tmp_path.glob(f"node-{node}/keys/*")] == [f"client-{node}.key"]
    logs = b"".join(file.read_bytes() for file in tmp_path.glob("*/log"))
    assert not any(holds(logs, load_key(file).secret) for file in tmp_path.glob("server/keys/*"))


def test_a_nodes_merged_lora_model_is_traced_to_its_name(tmp_path):
    with Federation(tmp_path, nodes=range(2)) as federation:
        with socket.create_connection(("127.0.0.1", federation.port)) as connection:
            trusting = ssl.create_default_context(cafile=federation.authority)
            trusting.verify_flags &= ~ssl.VERIFY_X509_STRICT
            trusting.wrap_socket(connection, server_hostname="127.0.0.1").close()
        config = f"rounds=1 nodes=2 sentences=32 {federation.names()}"
        federation.submit(EXAMPLES / "lora", config).wait(900)
    assert (tmp_path / "node-1/merged").exists(), (tmp_path / "run/log").read_text()
    assert federation.traced(0) and federation.traced(1)


class AuthenticatedFederation(Federation):
    """Only registered nodes may connect, and the names go by the ids that they were given."""

    link_options = "--enable-supernode-auth", "--database", "state.db"

    def start_node(self, node):
        file = self.folder / f"node-{node}.key"
        if not file.exists():
            secret, form = ec.generate_private_key(ec.SECP384R1()), serialization
            private = form.Encoding.PEM, form.PrivateFormat.OpenSSH, form.NoEncryption()
            file.write_bytes(secret.private_bytes(*private))
            public = secret.public_key().public_bytes(
                form.Encoding.OpenSSH, form.PublicFormat.OpenSSH
            )
            file.with_suffix(".pub").write_bytes(public)
            self.flwr("supernode", "register", file.with_suffix(".pub"), "own").wait(400)
        super().start_node(node, "--auth-supernode-private-key", file)

    def names(self):
        ids = re.findall(r"SuperNode (\d+) registered", (self.folder / "run/log").read_text())
        return 'names="' + ",".join(map(":".join, zip(ids, NAMES))) + '"'


@pytest.mark.parametrize("is_authenticated", [False, True])
def test_a_node_that_restarts_is_traced_under_its_institutions_name(tmp_path, is_authenticated):
    app = shutil.copytree(HERE / "restarting", tmp_path / "app")
    if is_authenticated:  # then the client needs no line at all
        source = app / "restarting_app.py"
        source.write_text(source.read_text().replace("add_identity(client)", ""))
    kind = AuthenticatedFederation if is_authenticated else Federation
    with kind(tmp_path, nodes=range(2)) as federation:
        training, paused = federation.submit(app, federation.names()), tmp_path / "server/paused"
        wait_until(paused.exists, federation)
        if is_authenticated:  # Flower would refuse its key until it had been missed for a minute
            stop(federation, "node-1")
        else:
            federation.kill("node-1")
        federation.start_node(1)
        log = tmp_path / "node-1/log"
        wait_until(lambda: log.read_text().count("SuperNode ID") == 2, federation)
        paused.unlink()
        training.wait(400)

    for node in (0, 1):
        models = sorted(tmp_path.glob(f"node-{node}/round-*.pt"))
        named = [fedseal.trace(model, tmp_path / "server/keys").recipients for model in models]
        assert named == [(NAMES[node],)] * 2, (tmp_path / "run/log").read_text()
    ids = {model.stem.partition("-as-")[2] for model in tmp_path.glob("node-1/round-*.pt")}
    assert len(ids) == (1 if is_authenticated else 2)
    assert (tmp_path / "node-1/identity.json").exists() != is_authenticated
