"""What the names of a LoRA adapter's tensors mean. No other module parses them."""

import math
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass

from fedseal.models.weights import Shapes

PEFT_PREFIX = "base_model.model."
TRAINED_TOKENS = ".trainable_tokens_delta"

# A library's spelling of the two factors is known by what it writes for A after "lora_".
PEFT, PEFT_EMBEDDING, KOHYA, TORCHTUNE = "A", "embedding_A", "down", "a"
_B_OF = {PEFT: "B", PEFT_EMBEDDING: "embedding_B", KOHYA: "up", TORCHTUNE: "b"}
_SPELLING_OF = {letter: a for a, b in _B_OF.items() for letter in (a, b)}
ALL_SPELLINGS = tuple(_B_OF)
_UNAMBIGUOUS = (PEFT, PEFT_EMBEDDING, KOHYA)
"""MLX writes lora_a and lora_b as torchtune does, but for the transposed matrices."""
_FACTOR = re.compile(rf"(?:(.*)\.)?lora_({'|'.join(_SPELLING_OF)})(\..*)?")
_AFTER_A_MATRIX = re.compile(r"(\.[^.]+)?(\.weight)?")  # the adapter's own name may come first

_ADAPTER_TENSOR = re.compile(r"(^|\.)(lora_|trainable_tokens_)")
_NAMED_ADAPTER = re.compile(
    r"(?:^|\.)(lora_[ABE]|lora_embedding_[AB]|lora_magnitude_vector|modules_to_save|ranknum"
    r"|trainable_tokens_delta|trainable_tokens_original)"
    r"\.(?!weight$|bias$)([^.]+)"
)
_MERGEABLE = re.compile(
    r"\.(lora_[ABE](\.weight)?|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector"
    r"|trainable_tokens_(delta|original)|alpha)$"
)
_FROZEN = re.compile(r"(^|\.)(base_layer|original_module)\.")
_AS_PEFT_SAVES = {
    ".token_adapter.": ".",
    ".base_layer.": ".",
    ".lora.down.": ".lora_A.",  # diffusers before PEFT
    ".lora.up.": ".lora_B.",
    ".lora_linear_layer.down.": ".lora_A.",
    ".lora_linear_layer.up.": ".lora_B.",
    ".lora_down.": ".lora_A.",
    ".lora_up.": ".lora_B.",
    ".lora_magnitude_vector.weight": ".lora_magnitude_vector",
}
_KOHYA_LAYER = re.compile(r"lora_(unet|te\d?|transformer)_")
# The models of a pipeline, as kohya and diffusers name them.
_COMPONENTS = {
    "unet": ("lora_unet_", "unet."),
    "transformer": ("lora_transformer_",),
    "te1": ("lora_te_", "lora_te1_", "text_encoder."),
    "te2": ("lora_te2_", "text_encoder_2."),
    "te3": ("lora_te3_", "text_encoder_3."),
}


@dataclass(frozen=True)
class Factor:
    """The name of a tensor in a factor, such as `fc.lora_B.default.weight`, taken apart."""

    layer: str
    spelling: str
    is_a: bool
    ending: str

    @property
    def is_matrix(self) -> bool:
        return bool(_AFTER_A_MATRIX.fullmatch(self.ending)) and not self.ending.endswith(".bias")


@dataclass(frozen=True)
class LoraPair:
    """The names of an adapted layer and of its two factors. The layer's update is B @ A."""

    layer: str
    a: str
    b: str
    is_embedding: bool = False

    def update_shape(self, shapes: Shapes) -> tuple[int, int]:
        return shapes[self.b][0], math.prod(shapes[self.a][1:])


def factor_of(name: str, spellings: Container[str] = ALL_SPELLINGS) -> Factor | None:
    """Returns the parts of a name, if it is a factor's in one of these spellings."""
    found = _FACTOR.fullmatch(name)
    if found is None:
        return None
    layer, letter, ending = found.groups("")
    spelling = _SPELLING_OF[letter]
    return Factor(layer, spelling, letter == spelling, ending) if spelling in spellings else None


def is_peft_factor(name: str) -> bool:
    return factor_of(name, (PEFT, PEFT_EMBEDDING)) is not None


def lora_pairs(names: Iterable[str], spellings: Container[str] = _UNAMBIGUOUS) -> list[LoraPair]:
    """Returns a pair for each matrix A whose B is among the names too."""
    known = dict.fromkeys(names)
    pairs = []
    for name in known:
        factor = factor_of(name, spellings)
        if factor and factor.layer and factor.is_a and factor.is_matrix:
            b = f"{factor.layer}.lora_{_B_OF[factor.spelling]}{factor.ending}"
            if b in known:
                pairs.append(LoraPair(factor.layer, name, b, factor.spelling == PEFT_EMBEDDING))
    return pairs


def is_in_adapted_layer(name: str) -> bool:
    """Whether LoRA added this tensor to a layer: a factor, or DoRA's magnitudes for example."""
    return adapted_layer_of(name) != name


def adapted_layer_of(name: str) -> str:
    """Returns the layer to which LoRA added a tensor or module. Other names stay as they are."""
    return name.partition(".lora_")[0]


def is_adapter_tensor(name: str) -> bool:
    """Whether a tensor, under the name that PEFT saves, disappears when its adapter is merged."""
    return bool(_ADAPTER_TENSOR.search(name))


def is_mergeable(name: str) -> bool:
    """Whether fedseal knows what an adapter's tensor, under the name that PEFT saves, does."""
    return bool(_MERGEABLE.search(name))


def is_frozen_by_peft(name: str) -> bool:
    return bool(_FROZEN.search(name))


def is_trained_by_peft(name: str) -> bool:
    return is_peft_factor(name) or "modules_to_save" in name


def adapter_of(name: str) -> str | None:
    """Returns the name of the PEFT adapter that a tensor belongs to. Saved ones leave it out."""
    found = _NAMED_ADAPTER.search(name)
    return found[2] if found else None


def adapters_in(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(adapter_of, names))))


def as_peft_saves(name: str, keep_adapter: bool = False) -> str:
    """Returns a name in PEFT's spelling, without `base_layer` or the adapter's own name."""
    if not keep_adapter and (found := _NAMED_ADAPTER.search(name)):
        end = max(found.start(1) - 1, 0) if found[1] == "modules_to_save" else found.end(1)
        name = (name[:end] + name[found.end() :]).lstrip(".")
    for spelling, usual in _AS_PEFT_SAVES.items():
        name = name.replace(spelling, usual)
    return name


def is_kohya(name: str) -> bool:
    """Whether a name has kohya's form, with underscores for the dots in the layer's name."""
    return bool(_KOHYA_LAYER.match(name))


def split_component(name: str) -> tuple[str, str]:
    """Returns the model of a pipeline that a name begins with, or "", and the rest of the name."""
    for component, starts in _COMPONENTS.items():
        for start in starts:
            if name.startswith(start):
                return component, name.removeprefix(start)
    return "", name
