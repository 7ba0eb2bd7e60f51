"""Writes the files beside it: a tiny model of each architecture, and llama.cpp's GGUF of it.

Run it with llama.cpp's source folder on PYTHONPATH. The files came from transformers 5.27, and the
llama.cpp in llama-cpp-python 0.3.36. They have no tokenizer.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import convert_hf_to_gguf
import peft
import torch
import transformers
from conversion import get_model_class

HERE = Path(__file__).parent
SIZES = {
    "vocab_size": 24,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
MODELS = {
    "llama": {"attention_bias": True},
    "mistral": {},
    "mixtral": {"num_local_experts": 3},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 8},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "gemma": {},
    "gemma2": {},
    "gemma3_text": {},
    "phi": {"num_key_value_heads": 2},
    "phi3": {"original_max_position_embeddings": 16},
}


def randomised(model):
    """Biases and gains too, so that no two tensors are alike."""
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape).mul(32).round().div(64).half()
    return model


def convert(name, config, folder):
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    # Gemma 3's converter cuts the embedding down to the tokenizer's length.
    tokenizer = {"model": {"vocab": dict.fromkeys(map(str, range(20)), 0)}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    get_model_class(type(model).__name__).set_vocab = lambda self: None
    sys.argv[1:] = [str(folder), "--outfile", str(HERE / f"{name}.gguf"), "--outtype", "f16"]
    sys.argv += ["--model-name", name]
    convert_hf_to_gguf.main()
    shutil.copy(folder / "model.safetensors", HERE / f"{name}.safetensors")
    return model


def convert_adapter(model, folder):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear")
    randomised(peft.get_peft_model(model, config)).save_pretrained(folder / "adapter")
    shutil.copy(folder / "adapter" / "adapter_model.safetensors", HERE / "lora.safetensors")
    sys.argv[1:] = [str(folder / "adapter"), "--base", str(folder)]
    sys.argv += ["--outfile", str(HERE / "lora.gguf")]
    runpy.run_module("convert_lora_to_gguf", run_name="__main__")


if __name__ == "__main__":
    torch.manual_seed(0)
    configs = {
        name: transformers.AutoConfig.for_model(name, **SIZES | own) for name, own in MODELS.items()
    }
    configs["gpt2"] = transformers.GPT2Config(
        vocab_size=24, n_positions=16, n_embd=16, n_layer=2, n_head=2, n_ctx=16
    )
    for name, config in configs.items():
        with TemporaryDirectory() as folder:
            model = convert(name, config, Path(folder))
            if name == "llama":
                convert_adapter(model, Path(folder))
