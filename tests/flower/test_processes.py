"""Both example apps on a real SuperLink and three SuperNodes, over loopback."""

import base64
import shutil
import subprocess
import sys
import time

import pytest
from launch import NODES, Federation
from safetensors.torch import load_file
from support import ROOT, key

import fedseal
from fedseal.registry.keys import load_key

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples/flower"


def holds(traffic, secret):
    return any(
        form in traffic for form in (secret, base64.b64encode(secret), secret.hex().encode())
    )


def test_robwe_with_a_tamperer_and_a_node_that_is_killed(tmp_path):
    app = shutil.copytree(EXAMPLES / "robwe", tmp_path / "app")
    shutil.copy(ROOT / "tests/flower/watched_app.py", app)
    project = app / "pyproject.toml"
    project.write_text(project.read_text().replace("robwe_app:client", "watched_app:client"))
    with Federation(tmp_path) as federation:
        training = federation.submit(app, "rounds=1")
        while not (tmp_path / "server/checkpoint.safetensors").exists():
            assert training.poll() is None, (tmp_path / "run/log").read_text()
            time.sleep(0.1)
        federation.kill("node-1")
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


def test_sanitizer_by_its_one_command(tmp_path):
    command = [sys.executable, EXAMPLES / "launch.py", "sanitizer", tmp_path]
    assert subprocess.check_output(command, text=True).count("VERIFIED") == 3
    for node in NODES:
        assert [f.name for f in tmp_path.glob(f"node-{node}/keys/*")] == [f"client-{node}.key"]
    logs = b"".join(file.read_bytes() for file in tmp_path.glob("*/log"))
    assert not any(holds(logs, load_key(file).secret) for file in tmp_path.glob("server/keys/*"))
