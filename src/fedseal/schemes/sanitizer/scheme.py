"""Sanitizer as the drivers see it."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from fedseal.data.examples import Examples
from fedseal.errors import FedsealError
from fedseal.federation.scheme import Scheme, ServerInputs
from fedseal.federation.server_half import ServerHalf
from fedseal.models.calls import Inputs
from fedseal.models.layout import Layout
from fedseal.models.weights import tensors_of
from fedseal.registry.keys import Key
from fedseal.schemes.sanitizer.enrolment import challenge_key
from fedseal.schemes.sanitizer.settings import PAPER, SanitizerSettings


class BackdooredImages(Scheme[SanitizerSettings]):
    """FedAvg of an image classifier, among clients who watermark it with backdoors."""

    section, settings_type, paper = "sanitizer", SanitizerSettings, PAPER
    settings_of_finish = ("relearning_steps",)
    needs_defence_data, adversary = True, "backdoors"
    experiment_defaults = {
        "data": {"partition": "iid"},
        "model": {"name": "mlp"},
        "federation": {
            "clients": 20,
            "fraction": 1.0,
            "rounds": 60,
            "local_epochs": 2,
            "batch_size": 128,
            "lr": 0.05,
            "momentum": 0.9,
            "weight_decay": 5e-4,
        },
        "adversary": {"fraction": 0.5},
    }

    def defence_share(self, settings: SanitizerSettings) -> float:
        return settings.defence

    def check_task(self, example: Inputs, is_classifier: bool) -> None:
        is_image = isinstance(example, Tensor) and example.ndim == 4
        # Resizing and noise may push a few pixels a little past 1.
        if not (is_classifier and is_image and example.min() >= 0 and example.max() <= 2):
            raise FedsealError(
                f"The scheme {self.name} needs images in [0, 1], as (channel, row, column), and an "
                "image classifier with the default loss. If you normalise the images, do it in the "
                "model's forward(). RobWE and fingerprints take any task."
            )

    def layout(
        self, model: nn.Module, example: Inputs, head: Sequence[str] | None, classes: int | None
    ) -> Layout:
        """Its clients may be stock ones, who exchange the whole model, frozen tensors too."""
        layout = super().layout(model, example, head, classes)
        self.check_task(example, layout.classes > 0)
        return replace(layout, body=tuple(tensors_of(model)))


class SanitizerScheme(BackdooredImages):
    """The server removes the clients' backdoors, and teaches the model a harmless key for each."""

    name = "sanitizer"
    issues_keys = True

    def server_key(self, inputs: ServerInputs[SanitizerSettings], stored: Key | None) -> Key:
        assert inputs.defence
        require_labels(inputs.defence, inputs.layout.classes)
        return challenge_key(inputs, None, None)

    def issued_key(self, inputs: ServerInputs[SanitizerSettings], server: Key, client: int) -> Key:
        return challenge_key(inputs, server, client)

    def server_half(
        self, inputs: ServerInputs[SanitizerSettings], key: Key | None, issued: list[Key]
    ) -> ServerHalf:
        # Imported here, because a Flower node imports every scheme for each message.
        from fedseal.schemes.sanitizer.server_half import SanitizerServerHalf

        assert key
        return SanitizerServerHalf(inputs, key, issued)


def require_labels(defence: Examples, classes: int) -> None:
    if not 0 <= defence.labels.min() <= defence.labels.max() < classes:
        raise FedsealError(f"The defence data's labels must run from 0 to {classes - 1}.")
