"""The same language model as other libraries lay it out: named, joined or transposed otherwise."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from fedseal.formats.lazy_weights import Entries, LazyTensor
from fedseal.formats.limits import require_few_tensors
from fedseal.formats.rearranging import (
    end_to_end,
    part_of,
    transposed,
    unstacked,
    with_rotary_order,
)
from fedseal.models.layout import Shapes

# Meta's and Mistral's names, and those of transformers.
_FROM_META = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
_TO_META = {own: meta for meta, own in _FROM_META.items()}
_CONV1D = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_ROLES = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_ROLES = ("w1", "w3", "w2")
# The forms in which a layer's experts are stored. The first group is what their names begin with.
_EXPERTS = {
    "apart": re.compile(r"(.*\.)experts\.(\d{1,4})\.(gate_proj|up_proj|down_proj)\.weight"),
    "mixtral": re.compile(r"(.*\.)experts\.(\d{1,4})\.(w[123])\.weight"),
    "stacked": re.compile(r"(.*\.)experts\.()(gate_up_proj|down_proj)(?:\.weight)?"),
    "mlx": re.compile(r"(.*\.)switch_mlp\.()(gate_proj|up_proj|down_proj)\.weight"),
}


def in_layout_of(wanted: Shapes, entries: Entries, config: Mapping[str, Any]) -> Entries:
    """The tensors as the reference's library would store them, but for their prefix."""
    if wanted.keys() <= entries.keys() and all(entries[n].shape == s for n, s in wanted.items()):
        return entries
    for names in (_FROM_META, _TO_META):
        if _has(entries, names) and _has(wanted, names.values()) and not _has(wanted, names):
            entries = _renamed(entries, names, config)
    entries = _with_experts_as(wanted, entries)
    for joined, parts in _JOINED.items():
        entries = _joined_as(wanted, entries, joined, parts)
    return _transposed_as(wanted, entries)


def _has(names: Iterable[str], layers: Iterable[str]) -> bool:
    endings = tuple(f".{layer}.weight" for layer in layers)
    return any(f".{name}".endswith(endings) for name in names)


def _renamed(entries: Entries, names: Mapping[str, str], config: Mapping[str, Any]) -> Entries:
    if not _has(entries, [layer for layer in names if "." in layer]):  # `output` is a common name
        return entries
    heads = config.get("num_attention_heads") or config.get("n_heads")
    key_heads = config.get("num_key_value_heads") or config.get("n_kv_heads") or heads
    counts = {"attention.wq": heads, "attention.wk": key_heads}
    renamed = {}
    for name, entry in entries.items():
        if layer := next((layer for layer in names if _has([name], [layer])), None):
            name = f"{name.removesuffix(f'{layer}.weight')}{names[layer]}.weight"
            if (meta := _TO_META.get(layer, layer)) in counts:
                entry = with_rotary_order(entry, counts[meta], in_halves=names is _FROM_META)
        renamed[name if names is _FROM_META else name.removeprefix("model.")] = entry
    return renamed


def _forms_of_experts(names: Iterable[str]) -> set[str]:
    names = [name for name in names if "experts." in name or "switch_mlp." in name]
    return {form for form, pattern in _EXPERTS.items() if any(map(pattern.fullmatch, names))}


def _with_experts_as(wanted: Shapes, entries: Entries) -> Entries:
    forms = _forms_of_experts(wanted)
    if len(forms) != 1 or _forms_of_experts(entries) <= forms:
        return entries
    (form,) = forms
    layers: dict[str, dict[str, dict[int, LazyTensor]]] = defaultdict(lambda: defaultdict(dict))
    found, count = {}, 0
    for name, entry in entries.items():
        match = next(filter(None, (p.fullmatch(name) for p in _EXPERTS.values())), None)
        if not match or len(entry.shape) != (2 if match[2] else 3):
            found[name] = entry
            continue
        require_few_tensors(count := count + (1 if match[2] else entry.shape[0]))
        role = dict(zip(_MIXTRAL_ROLES, _ROLES)).get(match[3], match[3])
        for place, expert in [(int(match[2]), entry)] if match[2] else enumerate(unstacked(entry)):
            roles = _JOINED.get(role, (role,))
            heights = [expert.shape[0] // len(roles)] * len(roles)
            for own, part in zip(roles, _cut(expert, heights) if roles[1:] else [expert]):
                layers[match[1]][own][place] = part
    for layer, roles_of_layer in layers.items():
        found |= {layer + name: entry for name, entry in _experts(form, roles_of_layer).items()}
    return found


def _experts(form: str, roles: Mapping[str, dict[int, LazyTensor]]) -> Entries:
    if form in ("apart", "mixtral"):
        names = dict(zip(_ROLES, _MIXTRAL_ROLES if form == "mixtral" else _ROLES))
        return {
            f"experts.{place}.{names[role]}.weight": expert
            for role, experts in roles.items()
            for place, expert in experts.items()
        }
    stacks = {"experts.gate_up_proj": _ROLES[:2], "experts.down_proj": _ROLES[2:]}
    if form == "mlx":
        stacks = {f"switch_mlp.{role}.weight": (role,) for role in _ROLES}
    stacked = {}
    for name, own in stacks.items():
        places = sorted(roles[own[0]])
        parts = [roles[role][place] for place in places for role in own if place in roles[role]]
        if parts:
            height, width = parts[0].shape
            stacked[name] = end_to_end(parts, (len(places), len(own) * height, width))
    return stacked


def _cut(matrix: LazyTensor, heights: list[int]) -> list[LazyTensor]:
    width = matrix.shape[1]
    starts = [sum(heights[:place]) * width for place in range(len(heights))]
    return [part_of(matrix, start, (height, width)) for start, height in zip(starts, heights)]


def _joined_as(wanted: Shapes, entries: Entries, joined: str, parts: tuple[str, ...]) -> Entries:
    """Phi-3 joins matrices that Llama keeps apart, and is often published as a Llama."""
    wants_joined, wants_parts = _has(wanted, [joined]), _has(wanted, parts)
    if wants_joined == wants_parts:
        return entries
    source = parts[0] if wants_joined else joined
    layers = [name.removesuffix(f"{source}.weight") for name in entries if _has([name], [source])]
    found = dict(entries)
    heights = [next((s[0] for n, s in wanted.items() if _has([n], [p]) and s), 0) for p in parts]
    for layer in layers:
        names, whole = [f"{layer}{part}.weight" for part in parts], f"{layer}{joined}.weight"
        if wants_joined and all(name in found and len(found[name].shape) == 2 for name in names):
            matrices = [found.pop(name) for name in names]
            shape = (sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1])
            found[whole] = end_to_end(matrices, shape)
        elif wants_parts and found[whole].shape[:-1] == (sum(heights),):
            found |= zip(names, _cut(found.pop(whole), heights))
    return found


def _transposed_as(wanted: Shapes, entries: Entries) -> Entries:
    """GPT-2's Conv1D keeps its inputs in rows. Quantisers and nanoGPT make it a Linear."""
    own = next((s for name, s in wanted.items() if name.endswith("c_fc.weight")), ())
    found = next((e.shape for name, e in entries.items() if name.endswith("c_fc.weight")), ())
    if len(own) != 2 or own == found or own != found[::-1]:
        return entries
    return {
        name: transposed(entry) if name.endswith(_CONV1D) and len(entry.shape) == 2 else entry
        for name, entry in entries.items()
    }
