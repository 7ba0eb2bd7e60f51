"""From `model` and `base` to the module in which unmarked models are run."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from fedseal.devices import choose_device, free_memory
from fedseal.errors import CannotCheck
from fedseal.fingerprints.queries.linear_layers import is_large, run_layer_by_layer
from fedseal.fingerprints.queries.surrogate import Surrogate, names_in
from fedseal.formats.adapter_settings import Settings, scale_of
from fedseal.formats.names import plain_name
from fedseal.formats.stored_model import read_settings
from fedseal.models.lora import PEFT_PREFIX, lora_pairs
from fedseal.models.weights import device_of, load_weights, tensors_of
from fedseal.suspects.building import Model, build_model, load_tokenizer
from fedseal.suspects.hub.address import is_on_hub
from fedseal.suspects.hub.downloading import base_folder
from fedseal.suspects.opening import Source, open_suspect

_ADAPTER_CONFIG = "adapter_config.json"
_USUAL_LORA_SCALES = (2.0, 1.0, 4.0, 0.5, 8.0, 0.25)
_LONGEST_TEXT = 512
_ROOM_ON_GPU = 4
"""A trace of text needs up to so many times the memory of the weights."""
_HEAD = re.compile(r"(fc\d*|head|classifier)\b.*weight")


class Architecture:
    """The module with its frozen weights, and its tokenizer if it has one."""

    def __init__(
        self,
        model: Model | None,
        base: Source | None,
        weights: Mapping[str, Tensor],
        shape: tuple[int, ...] | None = None,
        for_text: bool = False,
    ) -> None:
        """`weights` is any of the unmarked models, and `shape` that of one input.

        `for_text` lets a large language model run layer by layer, and on a GPU.
        """
        base = base_folder(str(base)) if is_on_hub(base) else base
        self._folders = [Path(str(given)) for given in (model, base) if _is_folder(given)]
        self._lora_scales: tuple[float, ...] = ()
        stated = _adapter_settings(Path(str(model))) if _is_folder(model) else None
        if model is None or stated:
            can_run = _is_folder(base) or isinstance(base, nn.Module)
            model, base = cast(Model, base) if can_run else None, None
        if model is None:
            raise CannotCheck(
                "Tracing by answers runs the unmarked model, so it needs the architecture. Give "
                "--model: a built-in name, timm:NAME, file.py:build or a Hugging Face folder. An "
                "adapter's folder needs its --base too."
            )
        self.module = build_model(model, shape, classes_in(weights), weights, as_stored=True)
        self.module.requires_grad_(False)
        if for_text and self.writes_text and is_large(self.module):
            run_layer_by_layer(_on_gpu_if_it_fits(self.module))
        else:
            self.module.float()
        if base is not None:
            public = open_suspect(base).require_weights()
            names = names_in(self.module, public)
            load_weights(self.module, {name: public[stored] for name, stored in names.items()})
        if lora_pairs(weights) and not lora_pairs(self.module.state_dict()):
            _add_lora(self.module, weights, stated)
            self._lora_scales = () if stated else _USUAL_LORA_SCALES

    def release(self, names: Iterable[str]) -> None:
        """Frees the module's own values of tensors that every unmarked model replaces."""
        tensors = tensors_of(self.module)
        for name in names:
            tensors[name].data = tensors[name].new_zeros(()).expand_as(tensors[name])

    @property
    def writes_text(self) -> bool:
        return bool(getattr(self.module, "can_generate", lambda: False)())

    @property
    def reads_text(self) -> bool:
        return getattr(self.module, "main_input_name", None) == "input_ids"

    @property
    def longest_text(self) -> int:
        """How many tokens are read at once."""
        config = getattr(self.module, "config", None)
        return min(getattr(config, "max_position_embeddings", None) or _LONGEST_TEXT, _LONGEST_TEXT)

    def tokenizer(self) -> Any:
        folders = [f for f in self._folders if any(f.glob("tokenizer*")) or any(f.glob("vocab*"))]
        folder = folders[0] if folders else getattr(self.module, "name_or_path", None)
        if not folder:
            raise CannotCheck(
                "Text needs the model's tokenizer. Give its Hugging Face folder as --model."
            )
        return load_tokenizer(folder)

    @property
    def has_variants(self) -> bool:
        return bool(self._lora_scales)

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


def _on_gpu_if_it_fits(module: nn.Module) -> nn.Module:
    device = torch.device(choose_device("auto", device_of(module)))
    needed = _ROOM_ON_GPU * sum(parameter.nbytes for parameter in module.parameters())
    free = free_memory(device)
    return module.to(device) if free is None or needed < free else module


def _adapter_settings(folder: Path) -> Settings | None:
    if not (folder / _ADAPTER_CONFIG).exists() or (folder / "config.json").exists():
        return None
    settings = read_settings(folder / _ADAPTER_CONFIG)
    if not isinstance(settings.get("lora_alpha"), int | float):
        raise CannotCheck(f"{folder / _ADAPTER_CONFIG} states no lora_alpha.")
    return settings


def _add_lora(module: Any, weights: Mapping[str, Tensor], settings: Settings | None) -> None:
    """Each layer has the scale that the settings give it, times the module's `lora_scale`."""

    def adapted(scale: float, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + scale * module.lora_scale * layer.lora_B(layer.lora_A(inputs[0]))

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
        own_name = plain_name(pair.layer).removeprefix(PEFT_PREFIX)
        scale = scale_of(settings, own_name, len(a), is_adalora=False) if settings else 1.0
        found[0].register_forward_hook(partial(adapted, scale))
