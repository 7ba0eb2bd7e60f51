"""Starts Flower's programs by forking one process that has already imported what they need.

Flower starts a new program for every message, and nearly all of its time would go into importing
torch. Each is still a process of its own, with its own arguments, environment and directory.

    python forking.py FOLDER    puts a stand-in for each program into FOLDER, and serves them
"""

import json
import os
import signal
import socket
import sys
import time

PROGRAMS = "flower-superlink flower-supernode flower-superexec flwr flwr-serverapp flwr-clientapp"
IMPORTS = "fedseal.flower torch._dynamo peft transformers.models.bert.modeling_bert"
STAND_IN = "#!{python} -IS\nimport sys\nsys.path.append({here!r})\nimport forking\nforking.ask()\n"


def ask():
    """A stand-in hands over its streams, passes on SIGTERM, and lasts as long as its program."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(sys.argv[0].rpartition("/")[0] + "/socket")
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([sys.argv, dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
    answers = connection.makefile()
    program = int(answers.readline())
    signal.signal(signal.SIGTERM, lambda *_: os.kill(program, signal.SIGTERM))
    answers.read()


def become(connection, programs):
    """In the fork. If its stand-in is killed, it dies with all that it has started."""
    from threading import Thread

    def follow_stand_in():
        connection.recv(1)
        os.killpg(0, signal.SIGKILL)

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream, given in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(given, stream)
    sys.argv, environment, directory = json.loads(connection.makefile().readline())
    os.environ.update(environment)
    os.chdir(directory)
    connection.sendall(b"%d\n" % os.getpid())
    Thread(target=follow_stand_in, daemon=True).start()
    programs[sys.argv[0].rpartition("/")[2]]()


def serve(folder):
    import gc
    import traceback
    from importlib import import_module
    from importlib.metadata import distribution
    from pathlib import Path

    points = distribution("flwr").entry_points
    programs = {name: points[name].load() for name in PROGRAMS.split()}
    for module in IMPORTS.split():
        import_module(module)
    for name in programs:
        text = STAND_IN.format(python=sys.executable, here=str(Path(__file__).parent))
        Path(folder, name).write_text(text)
        Path(folder, name).chmod(0o700)
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, 0.5))  # Flower polls for messages every 3 s
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(f"{folder}/socket", family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            try:
                become(connection, programs)
            except Exception:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(0)
        connection.close()


if __name__ == "__main__":
    serve(sys.argv[1])
