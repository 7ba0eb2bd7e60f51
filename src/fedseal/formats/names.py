"""What libraries add to a tensor's name, and how to take it off again."""

import re
from collections.abc import Iterable

from fedseal.models.lora import as_peft_saves, split_component

_WRAPPERS = {  # DDP, Opacus, torch.compile, FSDP, activation checkpointing
    "module",
    "_module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
}
IN_LAYER = re.compile(r"((?:.*?\.)?(?:layers?|blocks?|h))\.(\d{1,4})\.(.*)")
"""The stack, the number and the rest of a name within a transformer's layer."""
_OLD_LAYER_NORM = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# transformers 5 names the layers of many vision models anew, and saves them under the old names.
_RENAMED = {
    r"\bencoder\.layer\.": "layers.",
    r"\.attention\.(?:attention|self)\.([qkv])(?:uery|ey|alue)\.": r".attention.\1_proj.",
    r"\.attention\.output\.dense\.": ".attention.o_proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.block_sparse_moe\.": ".mlp.",
}


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def plain_name(name: str, keep_adapter: bool = False) -> str:
    """The name as PEFT saves it: without wrappers, `base_layer` or the adapter's own name."""
    name = as_peft_saves(without_wrappers(name), keep_adapter)
    for old, new in _OLD_LAYER_NORM.items():
        name = name.replace(old, new)
    return name


def modern_name(name: str, keep_adapter: bool = False) -> str:
    """The plain name, in the spelling of transformers 5."""
    name = plain_name(name, keep_adapter)
    for old, new in _RENAMED.items():
        name = re.sub(old, new, name)
    return name


def flat_name(name: str, keep_adapter: bool = False) -> str:
    """The name with dots for all its underscores, because kohya's names do not tell them apart."""
    component, rest = split_component(plain_name(name, keep_adapter))
    name = f"{component}.{rest}" if component else rest
    return modern_name(name.replace("_", "."), keep_adapter=True).replace("_", ".")


def suffixes(name: str) -> Iterable[tuple[str, str]]:
    """Each way to cut a name into a prefix, which is empty or ends in a dot, and the rest."""
    cuts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    return ((name[:cut], name[cut:]) for cut in cuts)
