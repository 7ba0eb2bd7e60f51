"""A suspect in any of its forms: weights to read, a model to question, or both."""

import copy
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.errors import CannotCheck, FedsealError, first_line
from fedseal.evidence.queries import Ask
from fedseal.evidence.suspects.answers import BATCH, labels_from
from fedseal.evidence.suspects.endpoint import Endpoint
from fedseal.evidence.suspects.onnx_file import OnnxModel
from fedseal.evidence.suspects.weight_files import copies, fitting, read_weights, unwrapped
from fedseal.marks.challenge import Challenge
from fedseal.models.build import BUILT_IN, Blueprint, import_named
from fedseal.models.weights import Weights, device_of, load_weights, tensors_of
from fedseal.randomness import seeded
from fedseal.storage import read_bytes

Source = str | os.PathLike[str] | nn.Module | Mapping[str, Any] | Callable[[Tensor], Any]


@dataclass
class Suspect:
    name: str
    sha256: str | None = None
    weights: Weights | None = None
    ask: Callable[[Tensor, int], Tensor] | None = None
    """From images and the number of classes to labels."""
    about: Mapping[str, Any] = field(default_factory=dict)

    def require_weights(self) -> Weights:
        if self.weights is None:
            raise CannotCheck(
                f"This key's mark is read from weights, and {self.name} can only be queried. "
                "Give a safetensors or PyTorch file."
            )
        return self.weights

    def questioner(self, challenge: Challenge, model: str | nn.Module | None) -> Ask:
        if self.ask is None:
            self.ask = partial(_call, self._built(challenge, model))
        ask = self.ask
        return lambda images: ask(images, challenge.classes)

    def _built(self, challenge: Challenge, model: str | nn.Module | None) -> nn.Module:
        weights = self.require_weights()
        if isinstance(model, nn.Module):
            built = copy.deepcopy(model)
        else:
            with seeded(0, "suspect"):
                built = self._blueprint(challenge, model).build()
        load_weights(built, _weights_for(built, weights))
        return built.eval()

    def _blueprint(self, challenge: Challenge, name: str | None) -> Blueprint:
        recorded = self.about.get("model")
        recorded = recorded if isinstance(recorded, dict) else {}
        # A file never chooses what is imported, so only a built-in name in it is obeyed.
        if name is None and str(recorded.get("name")) not in BUILT_IN:
            raise CannotCheck(
                f"This key is checked by queries, and {self.name} does not say which model it is. "
                f"Name it with --model: {', '.join(BUILT_IN)}, timm:NAME or file.py:build."
            )
        given = {"name": name or recorded["name"], "shape": challenge.shape}
        blueprint = Blueprint.checked(given | {"classes": challenge.classes})
        if blueprint.name in BUILT_IN:
            with torch.device("meta"):  # no size is believed until the weights bear it out
                width = recorded.get("width") or _width_in(
                    self.require_weights(), blueprint.build()
                )
                blueprint = Blueprint.checked(blueprint.model_dump() | {"width": width})
                _weights_for(blueprint.build(), self.require_weights())
        return blueprint


def _width_in(weights: Weights, model: nn.Module) -> int:
    layers = (n for n, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Linear))
    first = f"{next(layers)}.weight"
    return len(torch.atleast_1d(copies(weights, [first])[0][first]))


def _weights_for(model: nn.Module, weights: Weights) -> Weights:
    own = {n: tuple(t.shape) for n, t in tensors_of(model).items() if t.is_floating_point()}
    found = fitting(copies(weights, own), own)[0]
    return {name: found[name] for name in own}


@torch.no_grad()
def _call(function: Callable[[Tensor], Any], images: Tensor, classes: int) -> Tensor:
    if isinstance(function, nn.Module):
        dtype = next((parameter.dtype for parameter in function.parameters()), images.dtype)
        images = images.to(device_of(function), dtype)
    try:
        outputs = [(function(batch), len(batch)) for batch in images.split(BATCH)]
    except Exception as error:  # the user's code may raise anything
        raise CannotCheck(
            f"The suspect failed on {tuple(images.shape[1:])} images ({first_line(error)})."
        ) from error
    return torch.cat([labels_from(output, count, classes) for output, count in outputs])


def _call_in_eval_mode(model: nn.Module, images: Tensor, classes: int) -> Tensor:
    modes = {module: module.training for module in model.modules()}
    try:
        return _call(model.eval(), images, classes)
    finally:
        for module, mode in modes.items():
            module.training = mode


def open_suspect(source: Source, timeout: float = 30) -> Suspect:
    if isinstance(source, nn.Module):
        stored = source.state_dict()
        weights = unwrapped(stored) if stored else None
        return Suspect("the model", weights=weights, ask=partial(_call_in_eval_mode, source))
    if isinstance(source, Mapping):
        return Suspect("the state dictionary", weights=unwrapped(source))
    if callable(source):
        return Suspect("the function", ask=partial(_call, source))
    name = os.fspath(source)
    if re.match("https?://", name, re.IGNORECASE):
        endpoint = Endpoint(name, timeout)
        return Suspect(endpoint.name, ask=endpoint.ask)
    path = Path(name)
    if not path.exists() and re.fullmatch(r"(.+\.py|[\w.]{2,}):\w+", name):
        return Suspect(name, ask=partial(_call, _imported(name)))
    content = read_bytes(path, "model")
    digest = hashlib.sha256(content).hexdigest()
    if path.suffix.lower() == ".onnx":
        return Suspect(name, digest, ask=OnnxModel(path).ask)
    weights, about = read_weights(path, content)
    return Suspect(name, digest, weights, about=about)


def _imported(name: str) -> Any:
    try:
        found = import_named(name)
    except FedsealError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise CannotCheck(f"Importing {name} failed ({first_line(error)}).") from error
    return found.eval() if isinstance(found, nn.Module) else found
