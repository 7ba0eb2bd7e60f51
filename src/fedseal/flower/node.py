"""What every SuperNode does. Flower forgets a node's state at a restart, so all is on disk."""

import logging
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedseal.errors import FedsealError
from fedseal.expansion import SECRET_BYTES
from fedseal.flower import messages
from fedseal.flower.messages import config_in, content, greeting, values_in, weights_in
from fedseal.registry.keys import Key, key_name, public_key, signing_key
from fedseal.storage import read_json, write_atomically, write_document, write_weights

Handler = Callable[[Message, Context], Message]


def folder_of(message: Message, context: Context) -> Path:
    """The node's `fedseal-dir`; or else one of its own under Flower's home, as in a simulation."""
    if "fedseal-dir" in context.node_config:
        return Path(str(context.node_config["fedseal-dir"])).expanduser()
    values, home = config_in(message), Path(os.environ.get("FLWR_HOME", "~/.flwr")).expanduser()
    federation = values.get("federation") or values.get(messages.FEDERATION)
    if federation is None:  # fingerprints alone keep only the identity, which serves any server
        return home / "fedseal" / f"node-{context.node_config.get('partition-id', 0)}"
    place = context.node_config.get("partition-id", context.node_id)
    return home / "fedseal" / bytes(federation).hex()[:16] / f"node-{place}"


def node_identity(folder: str | os.PathLike[str]) -> str:
    """The public key with which a node proves who it is. It is made if the node has none yet.

    Args:
        folder: The node's `fedseal-dir`.

    Returns:
        64 hexadecimal digits, which are no secret. The operator uses them as a key of `names`.

    Raises:
        FedsealError: The folder cannot be written, or its identity.json is damaged.
    """
    return public_key(_secret_in(Path(folder).expanduser())).hex()


def _secret_in(folder: Path) -> bytes:
    file = folder / "identity.json"
    if not file.exists():
        write_document(
            file, {"version": 1, "secret": secrets.token_bytes(SECRET_BYTES).hex()}, secret=True
        )
        logging.getLogger("flwr").warning(
            "This node keeps its keys in %s. Back it up.", file.parent
        )
    return bytes.fromhex(read_json(file, "identity")["secret"])


def hello(message: Message, context: Context) -> Message:
    secret = _secret_in(folder_of(message, context))
    signature = signing_key(secret).sign(greeting(values_in(message)["nonce"], context.node_id))
    config = context.node_config
    wish = {"client": config["partition-id"]} if "partition-id" in config else {}
    return Message(
        content(None, public_key=public_key(secret), signature=signature, **wish), reply_to=message
    )


def _add_handlers(app: ClientApp, handlers: Mapping[str, Handler]) -> ClientApp:
    """Outside the app's mods, which are written for training and may refuse any other message.

    Flower's decorators would put the handlers inside those mods, and a legacy app has none. So
    the app becomes an instance of a subclass, which answers these messages first.
    """
    if not isinstance(app, ClientApp):
        raise FedsealError(f"Give the ClientApp itself, not a {type(app).__name__}.")
    base: Any = type(app)

    class Answering(base):
        def __call__(self, message: Message, context: Context) -> Message:
            handler = handlers.get(message.metadata.message_type, super().__call__)
            return handler(message, context)

    app.__class__ = Answering
    return app


def add_identity(app: ClientApp) -> ClientApp:
    """Let a stock ClientApp prove who it is, so that its name outlasts a restart of its node.

    Args:
        app: Your ClientApp, of either API. Its own handlers and mods stay as they are.

    Returns:
        The same app, which now keeps a secret in the node's `fedseal-dir`. `node_identity` gives
        its public key.
    """
    return _add_handlers(app, {messages.HELLO: hello})


def add_key_delivery(app: ClientApp) -> ClientApp:
    """Let a stock ClientApp keep its identity, and receive its Sanitizer key and the final model.

    Args:
        app: Your ClientApp. Its own handlers and mods stay as they are.

    Returns:
        The same app, which now writes those files and the registry to the node's `fedseal-dir`.
    """
    return _add_handlers(app, {messages.HELLO: hello, messages.KEY: _receive_key})


def _receive_key(message: Message, context: Context) -> Message:
    values, folder = values_in(message), folder_of(message, context)
    key = Key.from_bytes(values["key"])
    key.save(folder / "keys" / key_name(key.client))
    write_atomically(folder / "registry.json", values["registry"])
    write_weights(folder / "models" / "global.safetensors", weights_in(message) or {})
    return Message(content(), reply_to=message)
