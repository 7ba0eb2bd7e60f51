"""What runs on a SuperNode. Flower forgets a node's state when it restarts, so all is on disk."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from torch import nn

from fedseal.data.datasets import probe_of
from fedseal.errors import FedsealError
from fedseal.evidence.keys import Key, key_name, public_key, signing_key
from fedseal.federation.records import Broadcast
from fedseal.flower import messages
from fedseal.flower.messages import content, greeting, values_in, weights_in
from fedseal.loops.robwe_client import RobWEClient
from fedseal.marks.expansion import SECRET_BYTES
from fedseal.storage import (
    read_bytes,
    read_json,
    tensors_to_bytes,
    write_atomically,
    write_document,
)


@dataclass(frozen=True)
class Site:
    """What a node trains. Only the model's body ever leaves it."""

    model: nn.Module
    data: Any
    """A torch Dataset of (input, label) pairs."""
    train_epoch: Callable[[nn.Module], object] | None = None
    """Your own loop over the data, once. Without it the built-in one runs, with `sgd`."""
    sgd: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of `RobWEClient.train`."""
    head: Sequence[str] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Further keywords of `RobWEClient`."""


def _folder(context: Context) -> Path:
    if "fedseal-dir" not in context.node_config:
        raise FedsealError("""Start the SuperNode with --node-config 'fedseal-dir="FOLDER"'.""")
    return Path(str(context.node_config["fedseal-dir"])).expanduser()


def _hello(message: Message, context: Context) -> Message:
    file = _folder(context) / "identity.json"
    if not file.exists():
        write_document(file, {"version": 1, "secret": os.urandom(SECRET_BYTES).hex()}, secret=True)
    secret = bytes.fromhex(read_json(file, "identity")["secret"])
    signature = signing_key(secret).sign(greeting(values_in(message)["nonce"], context.node_id))
    wish = (
        {"client": context.node_config["partition-id"]}
        if "partition-id" in context.node_config
        else {}
    )
    return Message(
        content(None, public_key=public_key(secret), signature=signature, **wish), reply_to=message
    )


def _on(app: ClientApp, kind: str, handler: Callable[[Message, Context], Message]) -> None:
    category, _, action = kind.partition(".")
    getattr(app, category)(action or "default")(handler)


def robwe_client_app(site_of: Callable[[Context], Site]) -> ClientApp:
    """A ClientApp for `RobWEStrategy`. Keys, head and model go to the node's `fedseal-dir`."""

    def client_of(site: Site, invitation: bytes, context: Context) -> RobWEClient:
        options = {"folder": _folder(context), "head": site.head, **site.settings}
        return RobWEClient(site.model, probe_of(site.data), invitation=invitation, **options)

    def join(message: Message, context: Context) -> Message:
        invitation = values_in(message)["invitation"]
        client = client_of(site_of(context), invitation, context)
        write_atomically(_folder(context) / "invitation.json", invitation, secret=True)
        return Message(content(commitment=client.commitment), reply_to=message)

    def train(message: Message, context: Context) -> Message:
        site, said, folder = site_of(context), values_in(message), _folder(context)
        client = client_of(site, read_bytes(folder / "invitation.json", "invitation"), context)
        broadcast = Broadcast(said["round"], weights_in(message) or {}, "registry" in said)
        if site.train_epoch:
            for _ in client.epochs(broadcast):
                site.train_epoch(site.model)
        else:
            client.train(broadcast, site.data, **site.sgd)
        if broadcast.is_last:
            write_atomically(folder / "registry.json", said["registry"])
            return Message(content(), reply_to=message)
        return Message(content(client.upload().weights, round=broadcast.round), reply_to=message)

    app = ClientApp()
    for kind, handler in ((messages.HELLO, _hello), (messages.JOIN, join), (messages.TRAIN, train)):
        _on(app, kind, handler)
    return app


def add_key_delivery(app: ClientApp) -> ClientApp:
    """Lets a stock ClientApp keep its identity, and receive its Sanitizer key and the model."""

    def receive(message: Message, context: Context) -> Message:
        said, folder = values_in(message), _folder(context)
        key = Key.from_bytes(said["key"])
        key.save(folder / "keys" / key_name(key.client))
        write_atomically(folder / "registry.json", said["registry"])
        model = tensors_to_bytes(weights_in(message) or {}, {})
        write_atomically(folder / "models" / "global.safetensors", model)
        return Message(content(), reply_to=message)

    _on(app, messages.HELLO, _hello)
    _on(app, messages.KEY, receive)
    return app
