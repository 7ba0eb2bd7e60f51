"""The update that LoRA made to each layer, from an adapter or from a merged model."""

import math
from collections.abc import Iterable, Mapping
from functools import partial

from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.lazy_weights import LazyTensor, LazyWeights
from fedseal.formats.matching import Copy, find_copies
from fedseal.formats.names import plain_name
from fedseal.models.layout import Shapes
from fedseal.models.lora import (
    ALL_SPELLINGS,
    PEFT_PREFIX,
    LoraPair,
    is_in_adapted_layer,
    lora_pairs,
)


def adapted_names(names: Iterable[str], only_pairs: bool = False) -> Shapes:
    """The name of each layer's weight, whether it is there or has a pair. Each counts alike."""
    names = list(names)
    weights = [] if only_pairs else [name for name in names if not is_in_adapted_layer(name)]
    return dict.fromkeys([*(f"{pair.layer}.weight" for pair in lora_pairs(names)), *weights], (1,))


def _product(weights: Mapping[str, Tensor], pair: LoraPair) -> Tensor:
    return weights[pair.b].flatten(1).float() @ weights[pair.a].flatten(1).float()


def models_with(weights: LazyWeights, names: Iterable[str]) -> list[Copy]:
    """Each model in the weights that has some of these tensors, in any shape."""
    try:
        return find_copies(weights, dict.fromkeys(names, ()), partial=True, any_shape=True)
    except CannotCheck:
        return []


def adapter_updates(weights: LazyWeights, reference: Shapes) -> list[LazyWeights]:
    """For each adapter in the weights, of any rank, B @ A under the reference's name for A."""
    pairs = lora_pairs(reference, ALL_SPELLINGS)
    updates = [
        {
            pair.a: LazyTensor(
                pair.update_shape(reference),
                partial(_product, copy, pair),
                doubt=copy.entries[pair.b].doubt,
            )
            for pair in pairs
            if pair.a in copy and pair.b in copy and copy.shapes[pair.a] and copy.shapes[pair.b]
            if pair.update_shape(copy.shapes) == pair.update_shape(reference)
        }
        for copy in models_with(weights, (name for pair in pairs for name in (pair.a, pair.b)))
    ]
    return [LazyWeights(update) for update in updates if update]


def adapted_layers(weights: LazyWeights, reference: Shapes) -> list[LazyWeights]:
    """For each model in the weights, the matrices that the reference adapts, shaped as B @ A."""
    pairs = lora_pairs(reference, ALL_SPELLINGS)
    layers = []
    for copy in models_with(weights, map(_weight_of, pairs)):
        entries = {}
        for pair in [pair for pair in pairs if _weight_of(pair) in copy]:
            shape = pair.update_shape(reference)
            transposed = is_transposed(copy.everything.shapes, _weight_of(pair), pair, shape)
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
    return plain_name(f"{pair.layer}.weight").removeprefix(PEFT_PREFIX)


def _as_matrix(model: Copy, name: str, transposed: bool) -> Tensor:
    matrix = model[name].flatten(1).float()
    return matrix.T if transposed else matrix


def is_transposed(
    model: Shapes, name: str, pair: LoraPair, update: tuple[int, int], stated: bool = False
) -> bool | None:
    """Embeddings and GPT-2's Conv1D keep their inputs in rows. None if the shapes disagree.

    `stated` is PEFT's fan_in_fan_out, which has one value for layers of both kinds.
    """
    stored = model[name]
    matrix = (stored[0], math.prod(stored[1:])) if len(stored) > 1 else None
    if matrix not in (update, update[::-1]):
        return None
    if update[0] != update[1]:
        return matrix != update
    if pair.is_embedding:
        return True
    # A square Conv1D is told from a Linear by the model's c_fc, which always widens.
    widening = (s for n, s in model.items() if n.endswith(("c_fc.weight", "c.fc.weight")))
    if any(len(shape) == 2 and shape[0] < shape[1] for shape in widening):
        return pair.layer.endswith(("c_proj", "q_attn"))
    return stated
