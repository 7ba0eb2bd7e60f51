"""LoRA adapters: their update to each layer, and the model that merging them gives."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.evidence.suspects.lazy_weights import LazyTensor, LazyWeights
from fedseal.evidence.suspects.matching import Copy, find_copies
from fedseal.evidence.suspects.names import plain_name
from fedseal.models.layout import Shapes

_FACTOR_A = re.compile(r"(.+)\.lora_(A|down|embedding_A)((?:\.[^.]+)?(?:\.weight)?)")
_FACTOR_B = {"A": "B", "down": "up", "embedding_A": "embedding_B"}
_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class LoraPair:
    """The names of an adapted layer and of its two factors. The layer's update is B @ A."""

    layer: str
    a: str
    b: str

    def update_shape(self, shapes: Shapes) -> tuple[int, int]:
        return shapes[self.b][0], math.prod(shapes[self.a][1:])


def lora_pairs(names: Iterable[str]) -> list[LoraPair]:
    known = dict.fromkeys(names)
    pairs = [
        LoraPair(found[1], found[0], f"{found[1]}.lora_{_FACTOR_B[found[2]]}{found[3]}")
        for found in map(_FACTOR_A.fullmatch, known)
        if found and not found[0].endswith(".bias")
    ]
    return [pair for pair in pairs if pair.b in known]


def _product(weights: Mapping[str, Tensor], pair: LoraPair) -> Tensor:
    return weights[pair.b].flatten(1).float() @ weights[pair.a].flatten(1).float()


def _copies(weights: LazyWeights, names: Iterable[str]) -> list[Copy]:
    try:
        return find_copies(weights, dict.fromkeys(names, ()), partial=True, any_shape=True)
    except CannotCheck:
        return []


def adapter_updates(weights: LazyWeights, reference: Shapes) -> list[LazyWeights]:
    """For each adapter in the weights, of any rank, B @ A under the reference's name for A."""
    pairs = lora_pairs(reference)
    updates = [
        {
            pair.a: LazyTensor(pair.update_shape(reference), partial(_product, copy, pair))
            for pair in pairs
            if pair.a in copy and pair.b in copy and copy.shapes[pair.a] and copy.shapes[pair.b]
            if pair.update_shape(copy.shapes) == pair.update_shape(reference)
        }
        for copy in _copies(weights, (name for pair in pairs for name in (pair.a, pair.b)))
    ]
    return [LazyWeights(update) for update in updates if update]


def adapted_layers(weights: LazyWeights, reference: Shapes) -> list[LazyWeights]:
    """For each model in the weights, the matrices that the reference adapts, shaped as B @ A."""
    pairs = lora_pairs(reference)
    layers = []
    for copy in _copies(weights, map(_weight_of, pairs)):
        entries = {}
        for pair in [pair for pair in pairs if _weight_of(pair) in copy]:
            shape = pair.update_shape(reference)
            transposed = _is_transposed(copy, pair, shape)
            if transposed is not None:
                read = partial(_as_matrix, copy, _weight_of(pair), transposed)
                doubt = copy.entries[_weight_of(pair)].doubt
                entries[pair.a] = LazyTensor(shape, read, doubt=doubt)
        layers += [LazyWeights(entries)] if entries else []
    return layers


def difference(merged: LazyWeights, base: LazyWeights) -> LazyWeights:
    def read(name: str) -> Tensor:
        return merged[name] - base[name]

    shared = {name: shape for name, shape in merged.shapes.items() if name in base}
    return LazyWeights({name: LazyTensor(s, partial(read, name)) for name, s in shared.items()})


def _weight_of(pair: LoraPair) -> str:
    return plain_name(f"{pair.layer}.weight").removeprefix(_PEFT_PREFIX)


def _as_matrix(model: Copy, name: str, transposed: bool) -> Tensor:
    matrix = model[name].flatten(1).float()
    return matrix.T if transposed else matrix


def _is_transposed(model: Copy, pair: LoraPair, update: tuple[int, int]) -> bool | None:
    """Embeddings and GPT-2's Conv1D keep their inputs in rows. None if the shapes disagree."""
    stored = model.shapes[_weight_of(pair)]
    matrix = (stored[0], math.prod(stored[1:])) if len(stored) > 1 else None
    if matrix not in (update, update[::-1]):
        return None
    if update[0] != update[1]:
        return matrix != update
    # A square Conv1D is told from a Linear by the model's c_fc, which always widens.
    widening = (s for n, s in model.everything.shapes.items() if n.endswith("c_fc.weight"))
    has_conv1d = any(len(shape) == 2 and shape[0] < shape[1] for shape in widening)
    is_attention = pair.layer.endswith(("c_proj", "q_attn"))
    return "lora_embedding_A" in pair.a or (has_conv1d and is_attention)


def merged_model(
    adapter: LazyWeights, config: Mapping[str, Any], base: LazyWeights | None
) -> LazyWeights:
    """The whole model. Without `base`, the adapter's own file must hold the frozen weights."""
    own = LazyWeights(
        {plain_name(name).removeprefix(_PEFT_PREFIX): e for name, e in adapter.entries.items()}
    )
    pairs = lora_pairs(own)
    models = _copies(own if base is None else base, map(_weight_of, pairs))
    entries = dict(models[0].everything.entries) if models else {}
    entries |= own.entries
    for pair in pairs:
        name, shape = _weight_of(pair), pair.update_shape(own.shapes)
        fits = models and name in models[0]
        transposed = _is_transposed(models[0], pair, shape) if fits else None
        if transposed is None:
            raise CannotCheck(
                f"The base model has no {name} that fits the adapter. Give the model that the "
                "adapter was trained on as --base."
            )
        frozen = LazyWeights({name: entries[name]})
        merge = partial(_merge, frozen, own, pair, transposed, _scale(config, own, pair))
        entries[name] = LazyTensor(entries[name].shape, merge)
    return LazyWeights({name: entry for name, entry in entries.items() if ".lora_" not in name})


def _merge(
    frozen: LazyWeights, adapter: LazyWeights, pair: LoraPair, transposed: bool, scale: float
) -> Tensor:
    stored = frozen[_weight_of(pair)].float()
    matrix = (stored.T if transposed else stored.flatten(1)) + scale * _product(adapter, pair)
    if (magnitude := adapter.get(f"{pair.layer}.lora_magnitude_vector")) is not None:  # DoRA
        matrix *= magnitude.float().view(-1, 1) / matrix.norm(dim=1, keepdim=True)
    return matrix.T if transposed else matrix.view(stored.shape)


def _scale(config: Mapping[str, Any], adapter: LazyWeights, pair: LoraPair) -> float:
    alpha, patterns = config.get("lora_alpha"), config.get("alpha_pattern")
    for pattern, value in patterns.items() if isinstance(patterns, dict) else ():
        # PEFT allows any regular expression here, but a stranger's could run for ever.
        literal = pattern.replace("\\.", ".").removesuffix("$")
        if not re.fullmatch(r"\^?[\w.-]+", literal):
            raise CannotCheck("The adapter's alpha_pattern is not a list of names. Merge it first.")
        if literal == f"^{pair.layer}" or f".{pair.layer}".endswith(f".{literal}"):
            alpha = value
            break
    if not isinstance(alpha, int | float):
        raise CannotCheck(
            "The adapter cannot be merged without its lora_alpha. Give its folder, with "
            "adapter_config.json."
        )
    rank = max(adapter.shapes[pair.a][0], 1)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
