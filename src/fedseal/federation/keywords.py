"""From the keywords of the public classes to settings."""

import logging
from collections.abc import Mapping
from typing import Any

from fedseal.errors import FedsealError
from fedseal.federation.invitation import Invitation
from fedseal.federation.scheme import Scheme
from fedseal.federation.screening import Screening
from fedseal.settings import Settings

log = logging.getLogger("fedseal")


def scheme_settings(scheme: Scheme[Any], preset: str, given: Mapping[str, Any]) -> Settings:
    """Keywords of screening are left to `screening_settings`."""
    if preset not in ("default", "paper"):
        raise FedsealError(f"preset is 'default' or 'paper', not {preset!r}.")
    own = {name: value for name, value in given.items() if name not in Screening.model_fields}
    return scheme.settings_type.checked({**scheme.paper, **own} if preset == "paper" else own)


def screening_settings(given: Mapping[str, Any]) -> Screening:
    return Screening.checked({n: v for n, v in given.items() if n in Screening.model_fields})


def client_settings(scheme: Scheme[Any], invitation: Invitation, own: Settings) -> Settings:
    """The invitation's settings, with the client's own choice of those that are private."""
    chosen = own.model_dump(mode="json", include=own.model_fields_set)
    private = {name: chosen[name] for name in scheme.private_settings if name in chosen}
    agreed = scheme.settings_type.checked(invitation.settings | private)
    if overruled := [name for name in chosen if getattr(own, name) != getattr(agreed, name)]:
        log.warning(
            "Client %d follows the server's %s in place of its own.",
            invitation.client,
            ", ".join(f"{name} = {getattr(agreed, name)!r}" for name in overruled),
        )
    return agreed
