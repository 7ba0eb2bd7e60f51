"""Wraps the RobWE example's client: it records each message, and node 2 tampers with its slice.

The first time that node 1 is sent its final model, it waits to be stopped.
"""

import time
from pathlib import Path
from threading import Event

import robwe_app
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp


def record(message, folder):
    parts = []
    for arrays in message.content.array_records.values():
        parts += [part for name, array in arrays.items() for part in (name.encode(), array.data)]
    for config in message.content.config_records.values():
        parts += [v if isinstance(v, bytes) else str(v).encode() for v in config.values()]
    folder.mkdir(exist_ok=True)
    (folder / str(time.time_ns())).write_bytes(b"".join(parts))


class Watched(ClientApp):
    def __call__(self, message, context):
        waiting = Path(context.node_config["fedseal-dir"], "waiting")
        is_final = message.metadata.message_type.endswith("finish")
        if is_final and context.node_config["partition-id"] == 1 and not waiting.exists():
            waiting.touch()
            Event().wait()
        reply = robwe_app.client(message, context)
        if context.node_config["partition-id"] == 2 and "arrays" in reply.content:
            body = reply.content["arrays"].to_torch_state_dict()
            reply.content["arrays"] = ArrayRecord({name: -t for name, t in body.items()})
        for one in (message, reply):
            record(one, Path(context.node_config["fedseal-dir"], "messages"))
        return reply


client = Watched()
