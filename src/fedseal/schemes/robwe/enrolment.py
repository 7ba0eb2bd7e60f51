"""RobWE's keys: the server invites a client with its slice, and the client adds its own mark."""

from collections.abc import Sequence

from fedseal.errors import FedsealError, nearest
from fedseal.expansion import derive_secret
from fedseal.federation.invitation import Invitation
from fedseal.models.layout import Layout, Shapes, within
from fedseal.registry.keys import Key, public_key
from fedseal.schemes.robwe.settings import RobWESettings
from fedseal.watermarks.placement import common_mark, private_mark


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
    layers = markable(layout, "head", settings.layers)
    return Key(
        scheme="robwe",
        client=invitation.client,
        secret=secret,
        federation=invitation.federation,
        research=research,
        mark=private_mark(
            derive_secret(secret, "mark"), layers, settings.bits, settings.bits_a_weight
        ),
        slice=invitation.slice,
    )


def capacity_problems(layout: Layout, clients: int, settings: RobWESettings) -> list[str]:
    problems, secret = [], bytes(32)
    for attempt in (
        lambda: private_mark(
            secret, markable(layout, "head", settings.layers), settings.bits, settings.bits_a_weight
        ),
        lambda: server_key(secret, layout, clients, settings, research=True),
    ):
        try:
            attempt()
        except FedsealError as error:
            problems.append(str(error))
    return problems
