"""The memory of a trace by text, for a Llama of a billion random weights in bf16.

Run from the repository: python benchmarks/queries_memory.py REPLIES.jsonl
The replies may be any, such as those that queries_servers.py saves. It needs 7 GB of disk.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import fedseal

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLIES = 10


def prepare(work):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_key_value_heads=8, tie_word_embeddings=True, **sizes
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    pool = (0.02 * torch.randn(1 << 27)).bfloat16()
    for start, weight in enumerate(model.parameters()):
        values = pool[start : start + weight.numel()].view_as(weight)
        weight.data.copy_(values + (weight.ndim == 1))
    model.save_pretrained(work / "model")
    tokenizer.save_pretrained(work / "model")
    size = model.num_parameters()
    del model
    fedseal.issue(work / "model", to=["north"], keys=work / "keys", out=work / "copies")
    return size


def main():
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        size = prepare(work)
        lines = Path(sys.argv[1]).read_text().splitlines(keepends=True)[:REPLIES]
        (work / "replies.jsonl").write_text("".join(lines))
        command = [sys.executable, "-m", "fedseal", "trace", "replies.jsonl"]
        subprocess.run([*command, "--keys", "keys", "--model", "model"], cwd=work, check=False)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = round(used.ru_utime + used.ru_stime)
    print(json.dumps({"weights": size, "peak GB": used.ru_maxrss * 1024 / 1e9, "CPU s": seconds}))


if __name__ == "__main__":
    main()
