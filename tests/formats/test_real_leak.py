"""A leak as it really spreads, replayed with llama.cpp's and transformers' own tools.

LLAMA_CPP names a folder with llama.cpp's programs in bin/, and its converter in src/. `.ci/run`
installs one.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers

import fedseal

TOOLS = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP is not set"),
]
# The converter takes seconds to import, so one process converts several folders.
CONVERT = """
import sys, convert_hf_to_gguf
for folder in sys.argv[1:]:
    sys.argv[1:] = [folder, "--outtype", "f16", "--outfile", f"{folder}.F16.gguf"]
    convert_hf_to_gguf.main()
"""
TOKENS, STACKED = 320, [0, 1, 2, 1, 2, 3]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stderr[-3000:]


def converted(*folders):
    run(sys.executable, "-c", CONVERT, *folders, cwd=TOOLS / "src")
    return [Path(f"{folder}.F16.gguf") for folder in folders]


def quantised(file, kind):
    out = file.with_name(file.name.replace("F16", kind))
    run(TOOLS / "bin" / "llama-quantize", file, out, kind, "1")
    return out


def save(model, folder):
    model.save_pretrained(folder)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(__file__).read_text().splitlines()),
        model_writer=(tokenizer := (folder / "tokenizer.model").open("wb")),
        model_type="bpe",
        vocab_size=TOKENS,
        minloglevel=2,
        num_threads=1,
    )
    tokenizer.close()
    return folder


def public_and_tuned():
    config = transformers.LlamaConfig(
        vocab_size=TOKENS,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    tuned = transformers.LlamaForCausalLM(config)
    public = {name: weight.clone() for name, weight in tuned.state_dict().items()}
    for weight in tuned.parameters():
        weight.data += 0.002 * torch.randn_like(weight)
    return public, tuned.bfloat16()


def merged_and_stacked(file, public):
    """Converts a GGUF file back, averages it with the public model, and doubles two layers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype=torch.float32
    )
    merged = {name: (weight + public[name]) / 2 for name, weight in model.state_dict().items()}
    settings = model.config.to_dict() | {"num_hidden_layers": len(STACKED)}
    settings.pop("quantization_config", None)
    stacked = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    sources = {f"layers.{place}.": f"layers.{layer}." for place, layer in enumerate(STACKED)}
    for name, weight in stacked.state_dict().items():
        source = next((name.replace(a, b) for a, b in sources.items() if a in name), name)
        weight.copy_(merged[source])
    return stacked


def test_the_leaker_is_named_from_each_file_as_it_is(tmp_path):
    (public, tuned), keys = public_and_tuned(), tmp_path / "keys"
    unmarked = save(tuned, tmp_path / "unmarked")
    fedseal.issue(unmarked, to=["north", "south", "east"], keys=keys, out=tmp_path / "copies")
    # Whatever is done to the leak is done to the unmarked model too.
    stages = {"F16": converted(tmp_path / "copies" / "south", unmarked)}
    for kind in ("Q4_K_M", "Q2_K"):
        stages[kind] = [quantised(file, kind) for file in stages["F16"]]
    stages["stacked"] = [
        save(merged_and_stacked(file, public), tmp_path / f"stacked-{place}")
        for place, file in enumerate(stages["Q4_K_M"])
    ]
    again = converted(*stages["stacked"])
    for kind in ("Q4_K_M", "Q2_K"):
        stages[f"stacked {kind}"] = [quantised(file, kind) for file in again]
    stages["split"] = [tmp_path / "split-leak", tmp_path / "split-control"]
    for file, folder in zip(stages["stacked Q4_K_M"], stages["split"]):
        folder.mkdir()
        run(TOOLS / "bin" / "llama-gguf-split", "--split-max-tensors", "20", file, folder / "model")

    for stage, (leak, control) in stages.items():
        found = fedseal.trace(leak, keys)
        print(f"{stage}: {found.scores}")
        assert found.recipients == ("south",) and found.conclusive, stage
        is_stacked = stage.startswith(("stacked", "split"))
        assert found.notes == (("Layers 1-2 were doubled.",) if is_stacked else ()), stage
        assert not fedseal.trace(control, keys), stage

    leak, control = stages["stacked Q2_K"]
    assert fedseal.claim(leak, tmp_path / "claim", keys=keys).recipients == ("south",)
    assert fedseal.judge(tmp_path / "claim", leak, out=tmp_path / "finding.html")
    assert hashlib.sha256(leak.read_bytes()).hexdigest() in (tmp_path / "finding.html").read_text()
    assert not fedseal.judge(tmp_path / "claim", control)
