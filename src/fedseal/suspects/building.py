"""From the `model` argument to a module that can be run. Only code that the user names is run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.errors import CannotCheck, first_line, needs_extra
from fedseal.formats.folders import CONFIG
from fedseal.formats.matching import find_copies
from fedseal.formats.stored_model import read_settings
from fedseal.models.build import BUILT_IN, Blueprint
from fedseal.models.copying import copy_model
from fedseal.models.layout import Shapes
from fedseal.models.weights import tensors_of
from fedseal.randomness import seeded

Model = str | Path | nn.Module
_NO_REMOTE_CODE = {"trust_remote_code": False, "local_files_only": True}


def build_model(
    model: Model,
    shape: Sequence[int] | None = None,
    classes: int | None = None,
    weights: Mapping[str, Tensor] | None = None,
    width: int | None = None,
    as_stored: bool = False,
) -> nn.Module:
    """A new module in evaluation mode, from a module, a name or a Hugging Face folder.

    A built-in model needs the `shape` of an input and the number of `classes`. The `weights` are
    not loaded: they only give its width. A folder's model is in single precision, unless it is to
    be `as_stored`.
    """
    if isinstance(model, nn.Module):
        return copy_model(model).eval()
    with seeded(0, "suspect"):
        if model not in BUILT_IN and Path(model).is_dir():
            module = _pretrained(Path(model)).eval()
            return module if as_stored else module.float()
        if (model in BUILT_IN or str(model).startswith("timm:")) and not (shape and classes):
            raise CannotCheck(f"The model {model} needs example inputs, to know their shape.")
        given = {"name": str(model), "shape": shape or (), "classes": classes or 0}
        blueprint = Blueprint.checked(given)
        if model in BUILT_IN and weights is not None:
            with torch.device("meta"):  # no size is believed until the weights bear it out
                width = width or _width_in(weights, blueprint.build())
                blueprint = Blueprint.checked(given | {"width": width})
                find_copies(weights, float_shapes(blueprint.build()))
        return blueprint.build().eval()


def float_shapes(model: nn.Module) -> Shapes:
    return {name: tuple(t.shape) for name, t in tensors_of(model).items() if t.is_floating_point()}


def _width_in(weights: Mapping[str, Tensor], model: nn.Module) -> int:
    layers = (n for n, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Linear))
    first = f"{next(layers)}.weight"
    shape = find_copies(weights, {first: ()}, any_shape=True)[0].shapes[first]
    return shape[0] if shape else 1


def _pretrained(folder: Path) -> nn.Module:
    transformers = needs_extra("transformers", "huggingface")
    if not (folder / CONFIG).exists():
        raise CannotCheck(f"{folder} has no {CONFIG}. Give the folder of a whole model.")
    named = read_settings(folder / CONFIG).get("architectures")
    kind: Any = transformers.AutoModel
    if isinstance(named, list) and named:
        kind = getattr(transformers, str(named[0]), None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            raise CannotCheck(
                f"The model in {folder} needs code of its own, which fedseal never runs. "
                "Build it in a file of yours, and name that as file.py:build."
            )
    try:
        return kind.from_pretrained(folder, **_NO_REMOTE_CODE)
    except Exception as error:  # its errors share no base class
        raise CannotCheck(f"transformers cannot load {folder} ({first_line(error)}).") from None


def load_tokenizer(folder: str | Path) -> Any:
    transformers = needs_extra("transformers", "huggingface")
    try:
        return transformers.AutoTokenizer.from_pretrained(Path(folder), **_NO_REMOTE_CODE)
    except Exception as error:  # its errors share no base class
        raise CannotCheck(f"{folder} holds no usable tokenizer ({first_line(error)}).") from None
