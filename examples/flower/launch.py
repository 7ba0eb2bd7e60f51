"""Start a SuperLink and three SuperNodes on loopback, train, verify, and stop them.

python examples/flower/launch.py robwe|sanitizer FOLDER
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import fedseal

NODES = range(3)
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "OMP_NUM_THREADS": "1",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Federation:
    """Each program has a folder of its own, with its log in it."""

    def __init__(self, folder):
        self.folder, self.port, self.programs = Path(folder).resolve(), free_port(), {}

    def __enter__(self):
        try:
            self.start("link", "flower-superlink", *self.listening(self.port))
            self.wait_for_link()
            for node in NODES:
                self.start_node(node)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self.programs):
            self.kill(name)

    def listening(self, port):
        return "--host", "127.0.0.1", "--port", str(port), "--insecure"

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

    def start_node(self, node):
        config = f'partition-id={node} fedseal-dir="{self.folder / f"node-{node}"}"'
        options = "--superlink", f"127.0.0.1:{self.port}", "--node-config", config
        self.start(f"node-{node}", "flower-supernode", *options, *self.listening(free_port()))

    def submit(self, app, config=""):
        settings = self.folder / "run/flower/config.toml"
        settings.parent.mkdir(parents=True, exist_ok=True)
        settings.write_text(f'[superlink.own]\naddress = "127.0.0.1:{self.port}"\ninsecure = true')
        config = f'folder="{self.folder / "server"}" {config}'
        return self.start("run", "flwr", "run", str(app), "own", "--stream", "--run-config", config)

    def verdict(self, node):
        """From nothing but what is on the node's own disk."""
        home = self.folder / f"node-{node}"
        model, key = next(home.glob("models/*"), home / "models"), home / f"keys/client-{node}.key"
        architecture = f"{Path(__file__).parent}/sanitizer/sanitizer_app.py:build"  # for queries
        return fedseal.verify(model, key, registry=home / "registry.json", model=architecture)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("robwe", "sanitizer"):
        raise SystemExit(__doc__)
    with Federation(sys.argv[2]) as federation:
        print(f"Training. The log is {federation.folder / 'run/log'}.", flush=True)
        federation.submit(Path(__file__).resolve().parent / sys.argv[1]).wait()
    verdicts = [federation.verdict(node) for node in NODES]
    print(*verdicts, sep="\n\n")
    sys.exit(not all(verdicts))
