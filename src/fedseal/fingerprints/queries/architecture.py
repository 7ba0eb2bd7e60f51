"""From `model` and `base` to the module in which unmarked models are run."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from fedseal.errors import CannotCheck
from fedseal.fingerprints.queries.surrogate import Surrogate, names_in
from fedseal.formats.names import plain_name
from fedseal.formats.stored_model import read_settings
from fedseal.models.lora import lora_pairs
from fedseal.models.weights import load_weights
from fedseal.suspects.building import Model, build_model, load_tokenizer
from fedseal.suspects.hub.address import is_on_hub
from fedseal.suspects.hub.downloading import base_folder
from fedseal.suspects.opening import Source, open_suspect

_ADAPTER_CONFIG = "adapter_config.json"
_USUAL_LORA_SCALES = (2.0, 1.0, 4.0, 0.5, 8.0, 0.25)
_HEAD = re.compile(r"(fc\d*|head|classifier)\b.*weight")


class Architecture:
    """The module with its frozen weights, and its tokenizer if it has one."""

    def __init__(
        self,
        model: Model | None,
        base: Source | None,
        weights: Mapping[str, Tensor],
        shape: tuple[int, ...] | None = None,
    ) -> None:
        """`weights` is any of the unmarked models, and `shape` that of one input."""
        base = base_folder(str(base)) if is_on_hub(base) else base
        self._folders = [Path(str(given)) for given in (model, base) if _is_folder(given)]
        self._lora_scales: tuple[float, ...] = ()
        stated = _stated_lora_scale(Path(str(model))) if _is_folder(model) else None
        if model is None or stated:
            can_run = _is_folder(base) or isinstance(base, nn.Module)
            model, base = cast(Model, base) if can_run else None, None
        if model is None:
            raise CannotCheck(
                "Tracing by answers runs the unmarked model, so it needs the architecture. Give "
                "--model: a built-in name, timm:NAME, file.py:build or a Hugging Face folder. An "
                "adapter's folder needs its --base too."
            )
        self.module = build_model(model, shape, classes_in(weights), weights)
        self.module.float().requires_grad_(False)
        if base is not None:
            public = open_suspect(base).require_weights()
            names = names_in(self.module, public)
            load_weights(self.module, {name: public[stored] for name, stored in names.items()})
        if lora_pairs(weights) and not lora_pairs(self.module.state_dict()):
            _add_lora(self.module, weights)
            self._lora_scales = (stated,) if stated else _USUAL_LORA_SCALES

    @property
    def writes_text(self) -> bool:
        return bool(getattr(self.module, "can_generate", lambda: False)())

    @property
    def reads_text(self) -> bool:
        return getattr(self.module, "main_input_name", None) == "input_ids"

    def tokenizer(self) -> Any:
        folders = [f for f in self._folders if any(f.glob("tokenizer*")) or any(f.glob("vocab*"))]
        folder = folders[0] if folders else getattr(self.module, "name_or_path", None)
        if not folder:
            raise CannotCheck(
                "Text needs the model's tokenizer. Give its Hugging Face folder as --model."
            )
        return load_tokenizer(folder)

    def variants(self, surrogate: Surrogate) -> list[Surrogate]:
        """An adapter's weights do not hold its lora_alpha, so the usual values are all tried."""
        scales = [{"lora_scale": torch.tensor(scale)} for scale in self._lora_scales]
        return [surrogate.changed(scale) for scale in scales] or [surrogate]


def classes_in(weights: Mapping[str, Tensor]) -> int | None:
    """The outputs of a built-in or timm model, which is needed to build it."""
    heads = sorted(name for name in weights if _HEAD.fullmatch(name))
    return len(weights[heads[-1]]) if heads else None


def _is_folder(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).is_dir()


def _stated_lora_scale(folder: Path) -> float | None:
    if not (folder / _ADAPTER_CONFIG).exists() or (folder / "config.json").exists():
        return None
    config = read_settings(folder / _ADAPTER_CONFIG)
    try:
        return config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    except (KeyError, TypeError, ZeroDivisionError):
        raise CannotCheck(f"{folder / _ADAPTER_CONFIG} states no lora_alpha and r.") from None


def _add_lora(module: Any, weights: Mapping[str, Tensor]) -> None:
    def adapted(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + module.lora_scale * layer.lora_B(layer.lora_A(inputs[0]))

    module.register_buffer("lora_scale", torch.tensor(1.0), persistent=False)
    layers = {f".{name}": layer for name, layer in module.named_modules() if name}
    for pair in lora_pairs(weights):
        a, b, wanted = weights[pair.a], weights[pair.b], f".{plain_name(pair.layer)}"
        found = [m for name, m in layers.items() if wanted.endswith(name) or name.endswith(wanted)]
        if len(found) != 1 or a.ndim != 2 or pair.is_embedding:
            raise CannotCheck(
                f"The model given has no linear layer {pair.layer} for the adapter. Give the model "
                "that it was trained on, or from Python the PeftModel."
            )
        device = found[0].weight.device
        found[0].lora_A = nn.Linear(a.shape[1], len(a), False, device).requires_grad_(False)
        found[0].lora_B = nn.Linear(b.shape[1], len(b), False, device).requires_grad_(False)
        found[0].register_forward_hook(adapted)
