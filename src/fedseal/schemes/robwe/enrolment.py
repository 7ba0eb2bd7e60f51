"""RobWE's keys: the server invites a client with its slice, and the client adds its own mark."""

import logging
from collections.abc import Sequence

from fedseal.errors import FedsealError, nearest
from fedseal.expansion import derive_secret
from fedseal.federation.invitation import Invitation
from fedseal.models.heads import last_layer
from fedseal.models.layout import Layout, Shapes, within
from fedseal.models.lora import adapted_layer_of
from fedseal.registry.keys import Key, public_key
from fedseal.schemes.robwe.settings import RobWESettings
from fedseal.statistics import CONCLUSIVE_BITS
from fedseal.watermarks.placement import common_mark, private_mark
from fedseal.watermarks.weight_mark import WeightMark

log = logging.getLogger("fedseal")


def markable(layout: Layout, part: str, chosen: Sequence[str] | None) -> Shapes:
    """By default the part's weight matrices and kernels; of chosen layers, also their scales."""
    trained = layout.trained_in(part)
    matrices = {name: shape for name, shape in trained.items() if len(shape) > 1}
    if chosen is None:
        return matrices or trained
    for layer in chosen:
        if not any(within(name, layer) for name in trained):
            raise FedsealError(
                f"'{layer}' is no trainable layer of the {part}, so it cannot carry a mark. "
                + nearest(layer, {name.rpartition(".")[0] or name for name in trained})
            )
    return {
        name: shape
        for name, shape in trained.items()
        if name in chosen or (not name.endswith("bias") and any(within(name, c) for c in chosen))
    }


def server_key(
    secret: bytes, layout: Layout, clients: int, settings: RobWESettings, research: bool
) -> Key:
    layers = markable(layout, "body", settings.slice_layers)
    common = common_mark(
        derive_secret(secret, "common"),
        layers,
        clients,
        settings.slice_bits,
        settings.bits_a_weight,
    )
    return Key(
        scheme="robwe",
        secret=secret,
        federation=public_key(secret),
        research=research,
        common=common,
    )


def client_key(
    secret: bytes, invitation: Invitation, layout: Layout, settings: RobWESettings, research: bool
) -> Key:
    return Key(
        scheme="robwe",
        client=invitation.client,
        secret=secret,
        federation=invitation.federation,
        research=research,
        mark=_head_mark(derive_secret(secret, "mark"), layout, settings),
        slice=invitation.slice,
    )


def _head_mark(secret: bytes, layout: Layout, settings: RobWESettings) -> WeightMark:
    layers, remedy = markable(layout, "head", settings.layers), _more_room(layout, settings)
    return private_mark(secret, layers, settings.bits, settings.bits_a_weight, remedy=remedy)


def _more_room(layout: Layout, settings: RobWESettings) -> str:
    """How to give the private mark more weights."""
    if settings.layers:
        return "Name more of the head's layers in robwe.layers (layers= in Python)"
    matrices = [name for name, shape in layout.trained_in("body").items() if len(shape) > 1]
    if len(matrices) < 2:
        return "Widen the model's last layer, or add a layer and name both in model.head"
    larger = [adapted_layer_of(last_layer(layout.trained_in("body"))), *layout.head_modules]
    return f"Name more layers in model.head (head= in Python), as in {larger}"


def require_room_in_head(layout: Layout, settings: RobWESettings) -> None:
    """So that the server's operator, who chooses the head, hears of it before any client does."""
    if settings.bits is None and settings.layers is None:
        bits = _head_mark(bytes(32), layout, settings).length
        if bits < CONCLUSIVE_BITS:
            log.warning(
                "The head holds a mark of %d bits, and a conclusive verdict needs %d. %s.",
                *(bits, CONCLUSIVE_BITS, _more_room(layout, settings)),
            )


def capacity_problems(layout: Layout, clients: int, settings: RobWESettings) -> list[str]:
    problems, secret = [], bytes(32)
    for attempt in (
        lambda: _head_mark(secret, layout, settings),
        lambda: server_key(secret, layout, clients, settings, research=True),
    ):
        try:
            attempt()
        except FedsealError as error:
            problems.append(str(error))
    return problems
