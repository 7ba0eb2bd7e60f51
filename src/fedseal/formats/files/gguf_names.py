"""What llama.cpp's converter does to each architecture's tensors, and how to undo it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fedseal.formats.lazy_weights import Entries, LazyTensor
from fedseal.formats.limits import require_few_tensors
from fedseal.formats.rearranging import part_of, shifted, transposed, unstacked, with_rotary_order

# From llama.cpp's names to those that transformers saves. The number of an expert goes into {}.
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_MIXTRAL = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
}
_GEMMA_2 = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_PHI_2 = {
    "output_norm": "model.final_layernorm",
    "attn_output": "self_attn.dense",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_GPT_2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_ENDINGS = {
    "weight": "weight",
    "bias": "bias",
    "weight.lora_a": "lora_A.weight",
    "weight.lora_b": "lora_B.weight",
}
# Early files have a tensor for each expert, with its number after the layer's name.
_NAME = re.compile(r"(?:blk\.(?P<block>\d+)\.)?(?P<layer>\w+)(?:\.(?P<expert>\d+))?\.(?P<end>.+)")
_COMPUTED = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


@dataclass(frozen=True)
class _Architecture:
    names: Mapping[str, str] = field(default_factory=dict)
    """Those that differ from the usual ones."""
    blocks: str = "model.layers"
    pairs_rotary_rows: bool = False
    adds_one_to_norms: bool = False
    transposes: bool = False


_LLAMA = _Architecture(_MIXTRAL, pairs_rotary_rows=True)
_ARCHITECTURES = {
    "llama": _LLAMA,  # Mistral and Mixtral too
    "mistral3": _LLAMA,
    "qwen2": _Architecture(),
    "qwen2moe": _Architecture(),
    "qwen3": _Architecture(),
    "qwen3moe": _Architecture(),
    "gemma": _Architecture(adds_one_to_norms=True),
    "gemma2": _Architecture(_GEMMA_2, adds_one_to_norms=True),
    "gemma3": _Architecture(_GEMMA_2, adds_one_to_norms=True),
    "phi2": _Architecture(_PHI_2),
    "phi3": _Architecture({"ffn_up": "mlp.gate_up_proj"}),
    "gpt2": _Architecture(_GPT_2, blocks="transformer.h", transposes=True),
}


def heads_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers of heads, under their names in config.json."""
    heads = f"{settings.get('general.architecture')}.attention.head_count"
    return {
        "num_attention_heads": settings.get(heads),
        "num_key_value_heads": settings.get(f"{heads}_kv", settings.get(heads)),
    }


def as_in_transformers(stored: Entries, settings: Mapping[str, Any]) -> Entries:
    """A tensor that llama.cpp did not rename, or that is not known, stays as it is."""
    stated, heads = str(settings.get("general.architecture")), heads_in(settings)
    architecture = _ARCHITECTURES.get(stated, _Architecture())
    entries: Entries = {}
    for name in (name for name in stored if name not in _COMPUTED):
        entry = stored[name]
        if stated not in _ARCHITECTURES and name.startswith("blk."):
            doubt = f"fedseal does not know how GGUF lays out the architecture {stated[:40]!r}."
            entry = replace(entry, doubt=entry.doubt or doubt)
        entries.update(_restored(name, entry, architecture, heads))
        require_few_tensors(len(entries))
    return entries


def _restored(
    name: str, entry: LazyTensor, architecture: _Architecture, heads: Mapping[str, Any]
) -> Iterator[tuple[str, LazyTensor]]:
    if not (parts := _NAME.fullmatch(name)) or parts["end"] not in _ENDINGS:
        yield name, entry
        return
    layer, end = parts["layer"] + ("_exps" if parts["expert"] else ""), parts["end"]
    own = architecture.names.get(layer) or (_INNER if parts["block"] else _OUTER).get(layer)
    if own is None:
        yield name, entry
        return
    block = f"{architecture.blocks}.{parts['block']}." if parts["block"] else ""
    restored = f"{block}{own}.{_ENDINGS[end]}"
    if architecture.pairs_rotary_rows and layer in ("attn_q", "attn_k") and end != "weight.lora_a":
        count = heads["num_attention_heads" if layer == "attn_q" else "num_key_value_heads"]
        entry = with_rotary_order(entry, count, in_halves=True)
    if architecture.adds_one_to_norms and layer.endswith("norm"):
        entry = shifted(entry, -1)
    if architecture.transposes and block and end == "weight" and len(entry.shape) == 2:
        entry = transposed(entry)
    if layer == "ffn_gate_inp_shexp":  # some converters drop its axis of one row
        entry = part_of(entry, 0, (1, entry.size))
    if "{}" in own and not parts["expert"] and len(entry.shape) == 3:
        require_few_tensors(entry.shape[0])
        yield from ((restored.format(place), one) for place, one in enumerate(unstacked(entry)))
    else:
        yield restored.format(parts["expert"]), entry
