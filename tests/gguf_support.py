"""A small Llama, and files of it in the layouts of llama.cpp and Meta."""

import gguf
import torch

HEADS, KEY_HEADS = 4, 2


def llama(width=64, layers=4, tokens=96):
    keys = width * KEY_HEADS // HEADS
    block = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (2 * width, width),
        "mlp.up_proj": (2 * width, width),
        "mlp.down_proj": (width, 2 * width),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {"model.embed_tokens": (tokens, width)}
    shapes |= {f"model.layers.{n}.{name}": s for n in range(layers) for name, s in block.items()}
    shapes |= {"model.norm": (width,), "lm_head": (tokens, width)}
    return {f"{name}.weight": torch.randn(s) / 20 + (len(s) == 1) for name, s in shapes.items()}


def with_paired_rows(name, weight):
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return weight
    halves = weight.unflatten(0, (HEADS if "q_proj" in name else KEY_HEADS, 2, -1))
    return halves.transpose(1, 2).flatten(0, 2)


def write_gguf(path, weights, architecture="llama", **options):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 32)
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_token_list([f"token {number}" for number in range(96)])
    for name, weight in weights.items():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        stored = gguf.quantize(with_paired_rows(name, weight).numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
