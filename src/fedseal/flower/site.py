"""The ClientApp of a node that makes its own key, and keeps a head."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from torch import nn

from fedseal.data.datasets import probe_of
from fedseal.errors import FedsealError
from fedseal.federation.client_loop import ClientLoop
from fedseal.federation.exchange import SAMPLES
from fedseal.federation.invitation import invited_scheme
from fedseal.federation.messages import Broadcast
from fedseal.flower import messages
from fedseal.flower.messages import (
    as_record,
    config_in,
    content,
    from_record,
    in_form_of,
    values_in,
    weights_in,
)
from fedseal.flower.node import folder_of, hello
from fedseal.schemes.catalogue import scheme_named
from fedseal.storage import read_bytes, write_atomically

_INVITATION_FILE = "invitation.json"


@dataclass(frozen=True)
class Site:
    """What a node trains. Only the model's body ever leaves it.

    Args:
        model: The node's own instance of the server's model.
        data: A torch Dataset of (input, target) pairs or of dicts.
        train_epoch: Your own loop over the data, once. Without it the built-in one runs.
        sgd: The keywords of `RobWEClient.train` for the built-in loop, among them `loss` and
            `collate_fn`.
        head: The names of the private modules. By default they are the server's.
        settings: Further keywords of `RobWEClient`, such as `head_epochs`.
    """

    model: nn.Module
    data: Any
    train_epoch: Callable[[nn.Module], object] | None = None
    sgd: Mapping[str, Any] = field(default_factory=dict)
    head: Sequence[str] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


def robwe_client_app(site_of: Callable[[Context], Site], mods: Sequence[Mod] = ()) -> ClientApp:
    """Make the ClientApp for `RobWEStrategy`. Keys, head and model go to the node's `fedseal-dir`.

    Args:
        site_of: Gives the node's `Site` from its context. It is called for each message.
        mods: Flower's mods, which wrap training alone.

    Returns:
        The app. A handler that you add with `@app.evaluate()` is given the node's whole model,
        head included.
    """
    return _SiteApp(site_of, list(mods))


class _SiteApp(ClientApp):
    """Answers a `SchemeStrategy` of any scheme whose clients make their own keys."""

    def __init__(self, site_of: Callable[[Context], Site], mods: list[Mod]) -> None:
        super().__init__()
        self._site_of, self._training_mods = site_of, mods
        self._evaluates = False
        queries = {messages.HELLO: hello, messages.JOIN: self._join, messages.FINISH: self._finish}
        for kind, handler in queries.items():
            self.query(kind.removeprefix("query."))(handler)
        self.train()(self._train)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._evaluates = True
        return super().evaluate(*args, **kwargs)

    def __call__(self, message: Message, context: Context) -> Message:
        if message.metadata.message_type.startswith("evaluate"):
            site, client = self._open(message, context)
            if not self._evaluates:
                counted = MetricRecord({SAMPLES: len(site.data)})
                return Message(RecordDict({"metrics": counted}), reply_to=message)
            whole = client.personalised(_broadcast_in(message))
            message.content[next(iter(message.content.array_records))] = as_record(whole)
        return super().__call__(message, context)

    def _open(
        self, message: Message, context: Context, invitation: bytes | None = None
    ) -> tuple[Site, ClientLoop]:
        site, folder = self._site_of(context), folder_of(message, context)
        invitation = invitation or read_bytes(folder / _INVITATION_FILE, "invitation")
        example = probe_of(site.data, site.sgd.get("collate_fn"), site.model)
        scheme = scheme_named(invited_scheme(invitation))
        options = {"invitation": invitation, "folder": folder, "head": site.head, **site.settings}
        return site, ClientLoop(scheme, site.model, example, **options)

    def _join(self, message: Message, context: Context) -> Message:
        invitation = values_in(message)["invitation"]
        _, client = self._open(message, context, invitation)
        write_atomically(folder_of(message, context) / _INVITATION_FILE, invitation, secret=True)
        return Message(content(commitment=client.commitment), reply_to=message)

    def _train(self, message: Message, context: Context) -> Message:
        site, client = self._open(message, context)
        broadcast, config = _broadcast_in(message), config_in(message)
        (form,) = message.content.array_records.values()

        within_mods = ClientApp(mods=self._training_mods)

        @within_mods.train()
        def train(message: Message, _: Context) -> Message:
            metrics = _run_epochs(site, client, broadcast, config.get("proximal-mu"))
            upload = client.upload(len(site.data))
            reply = content(round=upload.round)
            if upload.key_digest:
                reply.config_records["fedseal"]["key_digest"] = upload.key_digest
            reply["arrays"] = in_form_of(upload.weights, form)
            shared = metrics if config[messages.WANTS_METRICS] else {}
            reply["metrics"] = MetricRecord({**shared, SAMPLES: upload.samples})
            return Message(reply, reply_to=message)

        reply = within_mods(message, context)
        if self._training_mods and (changed := weights_in(reply)):
            # Clipping or noise may undo the slice, and the server would take that for tampering.
            upload = client.upload(len(site.data))
            body = {name: changed[name].to(like) for name, like in upload.weights.items()}
            reply.content["arrays"] = in_form_of(client.marked_again(upload, body).weights, form)
        return reply

    def _finish(self, message: Message, context: Context) -> Message:
        site, client = self._open(message, context)
        values = values_in(message)
        last = Broadcast(values["round"], weights_in(message) or {}, is_last=True)
        if "registry" in values:
            write_atomically(folder_of(message, context) / "registry.json", values["registry"])
        try:
            _run_epochs(site, client, last, None)
        except FedsealError as error:
            if client.is_marked is not False:
                raise
            # An error in reply would have the server send the model again.
            logging.getLogger("flwr").error("%s", error)
        return Message(content(marked=client.is_marked), reply_to=message)


def _broadcast_in(message: Message) -> Broadcast:
    """Takes any frozen tensors out of the message, which is left with one set of arrays."""
    frozen: Any = message.content.pop(messages.FROZEN, {})
    weights = (weights_in(message) or {}) | from_record(frozen)
    return Broadcast(config_in(message)[messages.ROUND], weights)


def _run_epochs(
    site: Site, client: ClientLoop, broadcast: Broadcast, proximal: float | None
) -> dict[str, Any]:
    """Returns the numbers that the user's last epoch returned in a dict."""
    if not site.train_epoch:
        asked = {"proximal": proximal} if proximal else {}
        client.train(broadcast, site.data, **{**asked, **site.sgd})
        return {}
    results = [site.train_epoch(site.model) for _ in client.epochs(broadcast)]
    last = results[-1] if results and isinstance(results[-1], Mapping) else {}
    return {str(name): float(value) for name, value in last.items() if isinstance(value, Real)}
