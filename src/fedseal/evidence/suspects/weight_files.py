"""Weights as found: wrapped, prefixed, pruned or in low precision. Loading runs no code."""

import io
import pickle
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedseal.errors import CannotCheck, first_line
from fedseal.models.layout import Shapes
from fedseal.models.weights import Weights
from fedseal.storage import tensors_from_bytes

_WRAPPERS = {"module", "_module", "_orig_mod"}  # DDP, Opacus, torch.compile
_USUAL_HOMES = ("state_dict", "model_state_dict", "model", "net", "network", "module", "weights")
_MAX_DEPTH = 4


def read_weights(path: Path, content: bytes) -> tuple[Weights, dict[str, Any]]:
    """The tensors, and what fedseal recorded about the model if it wrote the file."""
    if path.suffix.lower() == ".safetensors" or content[8:9] == b"{":
        weights, about = tensors_from_bytes(content, str(path))
        return unwrapped(weights), about
    try:
        # Checkpoints often keep their options in a Namespace, which is only a record.
        with (
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals([Namespace]),
        ):
            stored = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CannotCheck(
            f"{path} is not a weights file, or holds Python objects that only running its code "
            "could load. Save the model's state_dict(), best as safetensors."
        ) from None
    except Exception as error:  # a damaged archive fails in many ways
        raise CannotCheck(f"{path} is truncated or damaged ({first_line(error)}).") from None
    return unwrapped(stored), {}


def unwrapped(stored: Any) -> Weights:
    """Every tensor in a checkpoint, under its path without the wrappers' names."""
    if isinstance(stored, Mapping):
        homes = (stored.get(home) for home in _USUAL_HOMES)
        if (inner := next((home for home in homes if isinstance(home, Mapping)), None)) is not None:
            stored = inner
    weights = {}
    for name, tensor in _tensors_in(stored, "", _MAX_DEPTH).items():
        plain = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach()
        if not (plain.is_meta or plain.is_complex()):
            weights[without_wrappers(name)] = plain.to_dense().cpu()
    for name in [name for name in weights if name.endswith("_orig")]:
        pruned = name.removesuffix("_orig")
        mask = weights.get(f"{pruned}_mask")
        if mask is not None and mask.shape == weights[name].shape:
            weights[pruned] = weights.pop(name) * weights.pop(f"{pruned}_mask")
    if not weights:
        raise CannotCheck("The file holds no named tensors. Give a model's state_dict().")
    for name, tensor in weights.items():
        # Only a weight or a bias must be finite: an attention mask is infinite by design.
        if name.endswith(("weight", "bias", "running_mean", "running_var")):
            require_finite(name, tensor)
    return weights


def require_finite(name: str, tensor: Tensor) -> None:
    if not tensor.float().isfinite().all():
        raise CannotCheck(f"The tensor {name} holds NaN or infinite values: the model is damaged.")


def _tensors_in(node: Any, prefix: str, depth: int) -> Weights:
    found: Weights = {}
    if isinstance(node, Mapping) and depth:
        for name, value in node.items():
            if isinstance(value, Tensor):
                found[f"{prefix}{name}"] = value
            elif str(name).endswith("._packed_params._packed_params"):  # torch's quantised Linear
                layer = prefix + name.removesuffix("._packed_params._packed_params")
                found |= _tensors_in(dict(zip(("weight", "bias"), value)), f"{layer}.", 1)
            else:
                found |= _tensors_in(value, f"{prefix}{name}.", depth - 1)
    return found


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def copies(weights: Weights, wanted: Iterable[str], subject: str = "suspect") -> list[Weights]:
    """The model under each prefix that has all the wanted tensors, such as Lightning's "model.".

    A checkpoint may hold several, for instance an average beside the last.
    """
    own_name = {without_wrappers(name): name for name in wanted}
    prefixes = Counter(
        found.removesuffix(name)
        for name in own_name
        for found in weights
        if found == name or found.endswith(f".{name}")
    )
    whole = sorted((prefix for prefix, n in prefixes.items() if n == len(own_name)), key=len)
    if not whole:
        best = max(prefixes, key=prefixes.__getitem__, default="")
        lacking = next(name for name in own_name if best + name not in weights)
        raise CannotCheck(
            f"The {subject} has no tensor named {lacking}. It is another architecture, or its "
            "layers were removed or renamed."
        )
    models = [
        {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
        for prefix in whole
    ]
    return [{own_name.get(name, name): t for name, t in model.items()} for model in models]


def fitting(models: list[Weights], wanted: Shapes, subject: str = "suspect") -> list[Weights]:
    found = [m for m in models if all(m[name].shape == shape for name, shape in wanted.items())]
    if not found:
        name = next(name for name, shape in wanted.items() if models[0][name].shape != shape)
        raise CannotCheck(
            f"The {subject}'s {name} has shape {tuple(models[0][name].shape)}, and "
            f"{wanted[name]} was expected. It is another architecture, or units were cut away: "
            "then give your own uncut copy as the reference."
        )
    return found
