"""The whole model that an adapter makes of its base, as PEFT's `merge_and_unload` would."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.adapter_settings import (
    Settings,
    refuse,
    require_understood,
    scale_of,
    token_rows,
)
from fedseal.formats.lazy_weights import Entries, LazyTensor, LazyWeights, have_same_values
from fedseal.formats.lora import is_transposed, models_with
from fedseal.formats.matching import OFTEN_TIED
from fedseal.formats.names import plain_name
from fedseal.formats.rearranging import rows_of
from fedseal.models.lora import (
    KOHYA,
    PEFT_PREFIX,
    TRAINED_TOKENS,
    LoraPair,
    adapters_in,
    factor_of,
    is_adapter_tensor,
    is_kohya,
    is_mergeable,
    lora_pairs,
    split_component,
)


def is_adapter(names: Iterable[str], settings: Settings) -> bool:
    return "peft_type" in settings or any(is_adapter_tensor(plain_name(n)) for n in names)


def merged_models(
    name: str, adapter: LazyWeights, settings: Settings, bases: Sequence[LazyWeights]
) -> list[LazyWeights]:
    """One for each base that the adapter fits. Without any, it must hold its frozen weights.

    An adapter of a pipeline has a part for each model that it changes.
    """
    require_understood(settings)
    if len(adapters_in(adapter)) > 1:
        refuse("another adapter in the same weights")
    if not settings and any(factor_of(stored, [KOHYA]) for stored in adapter):
        settings = {"lora_alpha": "rank"}  # what kohya assumes of a layer without an alpha
    own = {plain_name(n).removeprefix(PEFT_PREFIX): e for n, e in adapter.entries.items()}
    paired = {factor for pair in lora_pairs(own) for factor in (pair.a, pair.b)}
    for tensor in filter(is_adapter_tensor, own):
        factor = factor_of(tensor)
        lacks_its_partner = factor and factor.is_matrix and tensor not in paired
        if lacks_its_partner or not is_mergeable(tensor):
            refuse(f"the tensor {tensor[:200]}")
    components: dict[str, Entries] = defaultdict(dict)
    for tensor, entry in own.items():
        components[split_component(tensor)[0] if bases else ""][tensor] = entry
    models = []
    for part in components.values():
        merged, causes = [], []
        for base in bases or [LazyWeights(own)]:
            try:
                merged.append(_Merge(part, settings, base).model())
            except _DoesNotFit as error:
                causes.append(error)
        if not merged and not bases:
            raise CannotCheck(
                f"{name} is an adapter, not a whole model. Give the model that it was trained on "
                "as --base."
            )
        if not merged:
            raise causes[0]
        models += merged
    return models


class _DoesNotFit(CannotCheck):
    def __init__(self, tensor: str) -> None:
        super().__init__(
            f"The base model has no {tensor} that fits the adapter. Give the model that the "
            "adapter was trained on as --base."
        )


class _Merge:
    """One adapter and one base. Each tensor is changed only when it is read."""

    def __init__(self, adapter: Entries, settings: Settings, base: LazyWeights) -> None:
        if any(map(is_kohya, adapter)):
            adapter = _under_names_of(base, adapter)
        self._own, self._settings, self._pairs = LazyWeights(adapter), settings, lora_pairs(adapter)
        self._tokens = [
            name.removesuffix(TRAINED_TOKENS) for name in adapter if name.endswith(TRAINED_TOKENS)
        ]
        layers = [pair.layer for pair in self._pairs] + self._tokens
        sought = [f"{layer}.{end}" for layer in layers for end in ("weight", "in_proj_weight")]
        models = models_with(base, sought)
        self._entries = dict((models[0].everything if models else base).entries)
        self._entries |= {n: e for n, e in adapter.items() if not is_adapter_tensor(n)}
        # A base saves its tied vocabulary once, and the adapter may use another of its names.
        saved = [e for n, e in self._entries.items() if OFTEN_TIED.search(n) and e.shape[1:]]
        for name in filter(OFTEN_TIED.search, sought if len(saved) == 1 else ()):
            self._entries.setdefault(name, saved[0])
        self._frozen = dict(self._entries)

    def model(self) -> LazyWeights:
        for pair in self._pairs:
            self._add_product(pair)
        for layer in self._tokens:
            self._replace_rows(layer)
        layers = {pair.layer for pair in self._pairs}
        scales = {f"{layer}.{end}" for layer in layers for end in ("alpha", "ranknum")}
        remaining = (name for name in self._entries if not is_adapter_tensor(name))
        return LazyWeights({name: self._entries[name] for name in remaining if name not in scales})

    def _add_product(self, pair: LoraPair) -> None:
        own, layer = self._own, pair.layer
        is_attention = f"{layer}.in_proj_weight" in self._entries  # torch's MultiheadAttention
        name = f"{layer}.in_proj_weight" if is_attention else f"{layer}.weight"
        a, b = own.shapes[pair.a], own.shapes[pair.b]
        if min(len(a), len(b)) < 2 or a[0] != b[1]:
            refuse(f"factors of different ranks in {layer[:200]}, as a grouped convolution has")
        update = pair.update_shape(own.shapes)
        shapes = LazyWeights(self._entries).shapes
        stated = bool(self._settings.get("fan_in_fan_out"))
        transposed = is_transposed(shapes, name, pair, update, stated) if name in shapes else None
        if transposed is None:
            raise _DoesNotFit(name)
        if f"{layer}.alpha" in own:
            scale = float(own[f"{layer}.alpha"].sum()) / max(a[0], 1)
        elif self._settings.get("lora_alpha") == "rank":
            scale = 1.0
        else:
            scale = scale_of(self._settings, layer, a[0], f"{layer}.lora_E" in own)
        self._change(name, partial(_with_product, own, pair, transposed, scale), not transposed)
        if doubt := own.entries[pair.b].doubt:
            self._entries[name] = replace(self._entries[name], doubt=doubt)
        if (bias := f"{layer}.lora_B.bias") in own:
            self._change(f"{layer}.bias", lambda frozen: frozen + scale * own[bias].float())

    def _replace_rows(self, layer: str) -> None:
        """Despite its name, PEFT's delta holds the tokens' new rows themselves."""
        if (rows := token_rows(self._settings, layer)) is not None:
            own, index = self._own, torch.tensor(rows)
            if (entry := self._entries.get(f"{layer}.weight")) and max(rows) >= entry.shape[0]:
                raise _DoesNotFit(f"{layer}.weight")
            self._change(
                f"{layer}.weight",
                lambda frozen: frozen.index_copy(0, index, own[layer + TRAINED_TOKENS].float()),
            )

    def _change(self, name: str, change: Callable[..., Tensor], by_rows: bool = False) -> None:
        """A tensor that is tied to this one changes with it.

        With `by_rows`, `change` can also be given some rows, and the number of the first.
        """
        if name not in self._entries:
            raise _DoesNotFit(name)
        before = self._entries[name]
        after = LazyTensor(before.shape, lambda: change(before.read().float()), doubt=before.doubt)
        if by_rows and before.read_range and len(before.shape) == 2:

            def read_rows(start: int, stop: int) -> Tensor:
                return change(rows_of(before, start, stop).float(), start)

            after = replace(LazyTensor.from_rows(before.shape, read_rows), doubt=before.doubt)
        others = filter(OFTEN_TIED.search, self._frozen) if OFTEN_TIED.search(name) else ()
        for tied in [name, *(other for other in others if self._are_tied(name, other))]:
            self._entries[tied] = after

    def _are_tied(self, name: str, other: str) -> bool:
        return have_same_values(self._frozen[name], self._frozen[other])


def _under_names_of(base: LazyWeights, adapter: Entries) -> Entries:
    """kohya writes a layer's name with underscores for dots, which only the base can tell apart."""
    sought = {f"{name.partition('.')[0]}.weight": None for name in adapter}
    name_of = {id(entry): name for name, entry in base.entries.items()}
    found = next(iter(models_with(base, sought)), LazyWeights({})).entries
    if lacking := [name for name in sought if id(found.get(name)) not in name_of]:
        raise _DoesNotFit(lacking[0])
    renamed = {}
    for name, entry in adapter.items():
        layer, _, rest = name.partition(".")
        renamed[name_of[id(found[f"{layer}.weight"])].removesuffix("weight") + rest] = entry
    return renamed


def _with_product(
    adapter: LazyWeights,
    pair: LoraPair,
    transposed: bool,
    scale: float,
    frozen: Tensor,
    start: int = 0,
) -> Tensor:
    a, b = (adapter[name].flatten(1).float() for name in (pair.a, pair.b))
    rows = slice(None) if transposed else slice(start, start + len(frozen))
    if (sizes := adapter.get(f"{pair.layer}.lora_E")) is not None:  # AdaLoRA
        a = a * sizes.float().view(-1, 1)
    matrix = (frozen.T if transposed else frozen.flatten(1)) + scale * (b[rows] @ a)
    if (magnitude := adapter.get(f"{pair.layer}.lora_magnitude_vector")) is not None:  # DoRA
        matrix *= magnitude.float().view(-1, 1)[rows] / matrix.norm(dim=1, keepdim=True)
    return matrix.T if transposed else matrix.view(frozen.shape)
