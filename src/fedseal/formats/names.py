"""What libraries add to a tensor's name, and how to take it off again."""

import re
from collections.abc import Iterable

_WRAPPERS = {  # DDP, Opacus, torch.compile, FSDP, activation checkpointing
    "module",
    "_module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
}
_ADAPTER = re.compile(
    r"(?:^|\.)(lora_[ABE]|lora_embedding_[AB]|lora_magnitude_vector|modules_to_save|ranknum"
    r"|trainable_tokens_delta|trainable_tokens_original)"
    r"\.(?!weight$|bias$)([^.]+)"
)
_SPELLINGS = {
    ".token_adapter.": ".",
    ".base_layer.": ".",
    ".lora.down.": ".lora_A.",  # diffusers before PEFT
    ".lora.up.": ".lora_B.",
    ".lora_linear_layer.down.": ".lora_A.",
    ".lora_linear_layer.up.": ".lora_B.",
    ".lora_down.": ".lora_A.",
    ".lora_up.": ".lora_B.",
    ".lora_magnitude_vector.weight": ".lora_magnitude_vector",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}
# transformers 5 names the layers of many vision models anew, and saves them under the old names.
_RENAMED = {
    r"\bencoder\.layer\.": "layers.",
    r"\.attention\.(?:attention|self)\.([qkv])(?:uery|ey|alue)\.": r".attention.\1_proj.",
    r"\.attention\.output\.dense\.": ".attention.o_proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.block_sparse_moe\.": ".mlp.",
}
_KOHYA = re.compile(r"lora_(unet|te\d?|transformer)_")
# The models of a pipeline, as kohya and diffusers name them.
_COMPONENTS = {
    "unet": ("lora_unet_", "unet."),
    "transformer": ("lora_transformer_",),
    "te1": ("lora_te_", "lora_te1_", "text_encoder."),
    "te2": ("lora_te2_", "text_encoder_2."),
    "te3": ("lora_te3_", "text_encoder_3."),
}


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def adapter_of(name: str) -> str | None:
    """The name of the PEFT adapter that a tensor belongs to. Saved adapters leave it out."""
    found = _ADAPTER.search(name)
    return found[2] if found else None


def adapters_in(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(adapter_of, names))))


def plain_name(name: str, keep_adapter: bool = False) -> str:
    """The name as PEFT saves it: without wrappers, `base_layer` or the adapter's own name."""
    name = without_wrappers(name)
    if not keep_adapter and (found := _ADAPTER.search(name)):
        end = max(found.start(1) - 1, 0) if found[1] == "modules_to_save" else found.end(1)
        name = (name[:end] + name[found.end() :]).lstrip(".")
    for spelling, usual in _SPELLINGS.items():
        name = name.replace(spelling, usual)
    return name


def modern_name(name: str, keep_adapter: bool = False) -> str:
    """The plain name, in the spelling of transformers 5."""
    name = plain_name(name, keep_adapter)
    for old, new in _RENAMED.items():
        name = re.sub(old, new, name)
    return name


def is_kohya(name: str) -> bool:
    return bool(_KOHYA.match(name))


def component_of(name: str) -> str:
    """The model of a pipeline that an adapter's tensor belongs to, if its name says so."""
    return next((own for own, starts in _COMPONENTS.items() if name.startswith(starts)), "")


def flat_name(name: str, keep_adapter: bool = False) -> str:
    """The name with dots for all its underscores, because kohya's names do not tell them apart."""
    name = plain_name(name, keep_adapter)
    if component := component_of(name):
        start = next(filter(name.startswith, _COMPONENTS[component]))
        name = f"{component}.{name.removeprefix(start)}"
    return modern_name(name.replace("_", "."), keep_adapter=True).replace("_", ".")


def suffixes(name: str) -> Iterable[tuple[str, str]]:
    """Each way to cut a name into a prefix, which is empty or ends in a dot, and the rest."""
    cuts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    return ((name[:cut], name[cut:]) for cut in cuts)
