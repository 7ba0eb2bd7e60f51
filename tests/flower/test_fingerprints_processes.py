"""The LoRA example on a real SuperLink and two SuperNodes, over TLS on loopback."""

import socket
import ssl

import pytest
from launch import Federation
from support import ROOT


@pytest.mark.slow
def test_a_nodes_merged_model_is_traced_to_that_node(tmp_path):
    with Federation(tmp_path, nodes=range(2)) as federation:
        with socket.create_connection(("127.0.0.1", federation.port)) as connection:
            trusting = ssl.create_default_context(cafile=federation.authority)
            trusting.verify_flags &= ~ssl.VERIFY_X509_STRICT
            trusting.wrap_socket(connection, server_hostname="127.0.0.1").close()
        federation.submit(ROOT / "examples/flower/lora", "rounds=1 nodes=2 sentences=32").wait(900)
    assert (tmp_path / "node-1/id").exists(), (tmp_path / "run/log").read_text()
    assert federation.traced(0) and federation.traced(1)
