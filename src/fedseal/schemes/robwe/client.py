"""RobWE for a hand-written client."""

import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from fedseal.default_device import ignores_default_device
from fedseal.federation.client_loop import ClientLoop
from fedseal.federation.signatures import takes_settings
from fedseal.models.calls import Inputs
from fedseal.schemes.robwe.scheme import RobWE
from fedseal.schemes.robwe.settings import RobWESettings


@ignores_default_device
@takes_settings(RobWESettings)
class RobWEClient(ClientLoop):
    """One RobWE client: it keeps its private head and marks, and trains `model` in place.

    The invitation carries the server's head and settings. A client chooses `bits`, `layers` and
    `refit` for itself. Any other setting of its own is overruled, with a warning.

    Args:
        model: The client's own instance of the server's model.
        example: A batch of inputs: a tensor, a tuple or a dict.
        invitation: What the server's `invite` returned for this client.
        folder: Gets the client's key, its head, and after the last broadcast its model. Given the
            same folder again, it is the same client.
        head: The names of the private modules. By default they are the server's.
        head_epochs: How many epochs of a round train the head.
        body_epochs: How many train the body.
        preset: "default", or "paper" for the published steps in place of the defaults below.
        **settings: Those of [robwe].

    Attributes:
        key_file: The path of the client's key, which is a secret and cannot be made again.
        model_file: The path of its model, after the last broadcast.

    Raises:
        FedsealError: A setting is unknown or invalid, the invitation is damaged or is for another
            model, or the key with which the client joined is missing from `folder`.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        *,
        invitation: bytes,
        folder: str | os.PathLike[str],
        head: Sequence[str] | None = None,
        head_epochs: int = 10,
        body_epochs: int = 1,
        preset: str = "default",
        **settings: Any,
    ) -> None:
        super().__init__(
            RobWE(),
            model,
            example,
            invitation=invitation,
            folder=folder,
            head=head,
            head_epochs=head_epochs,
            body_epochs=body_epochs,
            preset=preset,
            **settings,
        )
