"""The default head of a federation that already has keys, which is the head they were made for."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from fedseal.errors import FedsealError
from fedseal.evidence.keys import Key, load_key
from fedseal.models.calls import Inputs
from fedseal.models.layout import Layout, find_layout
from fedseal.schemes.robwe import enrolment
from fedseal.schemes.robwe.settings import RobWESettings


def layout_for(
    key_file: Path,
    settings: RobWESettings,
    model: nn.Module,
    example: Inputs,
    head: Sequence[str] | None,
    classes: int | None = None,
) -> Layout:
    """As `find_layout`, but with the default head of release 0.1 if the stored key has that."""
    layout = find_layout(model, example, head, classes)
    if head is not None or not key_file.exists():
        return layout
    key = load_key(key_file)
    if _gives(layout, key, settings):
        return layout
    earlier = find_layout(model, example, layout.first_release_head, classes)
    return earlier if _gives(earlier, key, settings) else layout


def _gives(layout: Layout, key: Key, settings: RobWESettings) -> bool:
    try:
        if key.common:
            made = enrolment.server_key(
                key.secret, layout, key.common.clients, settings, key.research
            )
        elif key.slice and key.client is not None:
            invitation = enrolment.Invitation(
                federation=key.federation, client=key.client, slice=key.slice
            )
            made = enrolment.client_key(key.secret, invitation, layout, settings, key.research)
        else:
            return False
    except FedsealError:
        return False
    return made.digest() == key.digest()
