"""Start a SuperLink and three SuperNodes on loopback, train, check, and stop them.

python examples/flower/launch.py robwe|sanitizer|lora FOLDER
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from certificates import write_certificates

import fedseal
from fedseal.flower import node_identity

NODES = range(3)
NAMES = ["north", "south", "west"]
EXAMPLES = Path(__file__).resolve().parent.parent  # its texts.py stands for each node's data
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(EXAMPLES), *filter(None, [os.getenv("PYTHONPATH")])]),
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Federation:
    """Each program has a folder of its own, with its log in it. The link speaks TLS only."""

    link_options = ()

    def __init__(self, folder, nodes=NODES):
        self.folder, self.port, self.programs = Path(folder).resolve(), free_port(), {}
        self.nodes = nodes
        self.authority, self.certificate, self.key = write_certificates(self.folder / "link")

    def __enter__(self):
        try:
            tls = "--ssl-ca-certfile", self.authority, "--ssl-certfile", self.certificate
            tls += "--ssl-keyfile", self.key
            self.start(
                "link", "flower-superlink", *self.listening(self.port), *tls, *self.link_options
            )
            self.wait_for_link()
            for node in self.nodes:
                self.start_node(node)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self.programs):
            self.kill(name)

    def listening(self, port):
        return "--host", "127.0.0.1", "--port", str(port)

    def start(self, name, *command):
        home = self.folder / name
        home.mkdir(parents=True, exist_ok=True)
        environment = os.environ | ENVIRONMENT | {"FLWR_HOME": str(home / "flower")}
        with (home / "log").open("a") as log:
            self.programs[name] = subprocess.Popen(
                command, cwd=home, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        return self.programs[name]

    def kill(self, name):
        """With the processes that it started."""
        program = self.programs.pop(name)
        with suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
        program.wait()

    def wait_for_link(self):
        for _ in range(600):
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.1)
        raise SystemExit(f"The SuperLink did not start. See {self.folder / 'link/log'}.")

    def start_node(self, node, *options):
        config = f'partition-id={node} fedseal-dir="{self.folder / f"node-{node}"}"'
        options += "--superlink", f"127.0.0.1:{self.port}", "--node-config", config
        options += "--root-certificates", self.authority
        self.start(f"node-{node}", "flower-supernode", *options, *self.listening(free_port()))

    def flwr(self, *arguments):
        """Runs Flower's command. `own` is the name of this federation's SuperLink."""
        settings = self.folder / "run/flower/config.toml"
        settings.parent.mkdir(parents=True, exist_ok=True)
        settings.write_text(
            f'[superlink.own]\naddress = "127.0.0.1:{self.port}"\n'
            f'root-certificates = "{self.authority}"'
        )
        return self.start("run", "flwr", *arguments)

    def submit(self, app, config=""):
        config = f'folder="{self.folder / "server"}" {config}'
        return self.flwr("run", str(app), "own", "--stream", "--run-config", config)

    def names(self):
        """For the run's config. Each institution would send its identity to the operator."""
        identities = [node_identity(self.folder / f"node-{node}") for node in self.nodes]
        return 'names="' + ",".join(map(":".join, zip(identities, NAMES))) + '"'

    def verdict(self, node):
        """From nothing but what is on the node's own disk."""
        home = self.folder / f"node-{node}"
        model, key = next(home.glob("models/*"), home / "models"), home / f"keys/client-{node}.key"
        architecture = f"{Path(__file__).parent}/sanitizer/sanitizer_app.py:build"  # for queries
        return fedseal.verify(model, key, registry=home / "registry.json", model=architecture)

    def traced(self, node):
        """Prints whose the node's merged model is, and returns whether that is the node alone."""
        home, server = self.folder / f"node-{node}", self.folder / "server"
        found = fedseal.trace(home / "merged", server / "keys", base=server / "base")
        print(f"The merged model of {NAMES[node]}:\n{found}")
        return found.recipients == (NAMES[node],)


def main(example, folder):
    """Returns whether the check passed."""
    with Federation(folder) as federation:
        print(f"Training. The log is {federation.folder / 'run/log'}.", flush=True)
        config = federation.names() if example == "lora" else ""
        federation.submit(Path(__file__).resolve().parent / example, config).wait()
    if example == "lora":
        return federation.traced(1)
    verdicts = [federation.verdict(node) for node in NODES]
    print(*verdicts, sep="\n\n")
    return all(verdicts)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("robwe", "sanitizer", "lora"):
        raise SystemExit(__doc__)
    sys.exit(not main(*sys.argv[1:]))
