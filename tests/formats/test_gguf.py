"""GGUF files: llama.cpp's layouts, every type, split files and Ollama's folders."""

import hashlib
import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf_support import llama, write_gguf
from safetensors.torch import load_file

import fedseal
from fedseal import CannotCheck
from fedseal.suspects.opening import open_suspect

CONVERTED = Path(__file__).parent / "converted"
MODELS = sorted(file.stem for file in CONVERTED.glob("*.gguf") if file.stem != "lora")


@pytest.mark.parametrize("name", MODELS)
def test_what_the_real_converter_did_is_undone(name):
    original = load_file(CONVERTED / f"{name}.safetensors")
    suspect = open_suspect(CONVERTED / f"{name}.gguf")
    assert set(suspect.weights) == set(original)
    (found,) = suspect.copies(original, partial=True)
    if name == "gemma3_text":
        assert suspect.changes == ["4 tokens were removed from the vocabulary."]
        original["model.embed_tokens.weight"][20:] = 0
    for tensor, values in original.items():
        assert torch.equal(found[tensor].half(), values), tensor
        assert torch.equal(found.ranges(tensor)(3, 7).half(), values.flatten()[3:7]), tensor
    suspect.require_no_doubt()


def test_a_converted_adapter_is_merged_as_peft_s_is(tmp_path):
    shutil.copy(CONVERTED / "lora.safetensors", tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 6}')
    base = load_file(CONVERTED / "llama.safetensors")
    (expected,) = open_suspect(tmp_path, base=base).copies(base)
    suspect = open_suspect(CONVERTED / "lora.gguf", base=CONVERTED / "llama.gguf")
    (found,) = suspect.copies(base)
    assert not torch.equal(expected[name := "model.layers.0.self_attn.v_proj.weight"], base[name])
    for name in (name for name in base if "q_proj" not in name and "k_proj" not in name):
        torch.testing.assert_close(found[name].float(), expected[name].float(), msg=name)
    with pytest.raises(CannotCheck, match="heads is not stated"):  # the converter leaves it out
        suspect.require_no_doubt()


@pytest.mark.parametrize("kind", gguf.quants._type_traits, ids=lambda kind: kind.name)
def test_every_type_is_read_whole_and_by_ranges(tmp_path, kind):
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored = np.random.randint(0, 60, (5, 512 // block_values * block_bytes), dtype=np.uint8)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "qwen2")
    writer.add_tensor("output.weight", stored, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    expected = torch.from_numpy(gguf.dequantize(stored, kind))
    weights = open_suspect(tmp_path / "model.gguf").weights
    assert torch.equal(weights["lm_head.weight"].float(), expected) and expected.any()
    some = weights.ranges("lm_head.weight")(300, 1701)
    assert torch.equal(some.float(), expected.flatten()[300:1701])


@pytest.fixture
def issued(tmp_path):
    keeper, unmarked = fedseal.Fingerprinter(tmp_path / "keys"), llama()
    keeper.issue(unmarked, to="south")
    return unmarked, keeper.issue(unmarked, to="north"), tmp_path / "keys"


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def test_all_four_commands_take_the_file_as_it_is(issued, mark_in, tmp_path):
    unmarked, copy, keys = issued
    leak = write_gguf(tmp_path / "leak.gguf", copy)
    assert fedseal.trace(leak, keys).recipients == ("north",)
    assert not fedseal.trace(control := write_gguf(tmp_path / "control.gguf", unmarked), keys)
    assert fedseal.claim(leak, tmp_path / "claim", keys=keys).recipients == ("north",)
    assert fedseal.judge(tmp_path / "claim", leak, out=tmp_path / "finding.html")
    assert sha256(leak) in (tmp_path / "finding.html").read_text()
    assert not fedseal.judge(tmp_path / "claim", control)
    own, stranger = mark_in(unmarked, "model.layers.1.self_attn.k_proj.weight")
    marked = write_gguf(tmp_path / "marked.gguf", unmarked)
    assert fedseal.verify(marked, own) and not fedseal.verify(marked, stranger)


def test_a_split_model_is_one_suspect_from_any_of_its_files(issued, tmp_path):
    _, copy, keys = issued
    (folder := tmp_path / "split").mkdir()
    write_gguf(folder / "leak.gguf", copy, split_max_tensors=15)
    first, second, third = sorted(folder.iterdir())
    found = [fedseal.trace(suspect, keys) for suspect in (first, third, folder)]
    assert {(one.recipients, one.tries, one.scores["north"]) for one in found} == {
        (("north",), found[0].tries, found[0].scores["north"])
    }
    lines = "".join(f"{sha256(file)}\n" for file in (first, second, third))
    assert open_suspect(third).sha256 == hashlib.sha256(lines.encode()).hexdigest()
    second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(CannotCheck, match=r"00002-of-00003\.gguf is missing"):
        fedseal.trace(first, keys)
    with pytest.raises(CannotCheck, match="one of the 3 files of a split"):
        fedseal.trace(tmp_path / "renamed.gguf", keys)


def test_ollama_s_blob_manifest_and_folder(issued, tmp_path):
    _, copy, keys = issued
    digest = sha256(leak := write_gguf(tmp_path / "leak.gguf", copy))
    models = tmp_path / "models"
    manifest = models / "manifests" / "host" / "library" / "leak" / "latest"
    manifest.parent.mkdir(parents=True), (models / "blobs").mkdir()
    blob = leak.rename(models / "blobs" / f"sha256-{digest}")
    (models / "blobs" / f"sha256-{'0' * 64}").write_text("{{ .Prompt }}")
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{own}", "size": 1}
        for kind, own in (("model", digest), ("template", "0" * 64))
    ]
    content = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": layers[1] | {"mediaType": "application/vnd.docker.container.image.v1+json"},
        "layers": layers,
    }
    manifest.write_text(json.dumps(content, indent=4))
    tries = fedseal.trace(blob, keys).tries
    for suspect in (blob, manifest, manifest.parent, models):
        found = fedseal.trace(suspect, keys)
        assert (found.recipients, found.tries) == (("north",), tries)
        assert open_suspect(suspect).sha256 == digest
    blob.unlink()
    with pytest.raises(CannotCheck, match="missing from its models folder"):
        fedseal.trace(manifest, keys)
    manifest.write_text(json.dumps(content).replace(digest, "../../leak.gguf"))
    with pytest.raises(CannotCheck, match="not a SHA-256"):
        fedseal.trace(manifest, keys)


def test_an_unknown_architecture_names_a_leaker_and_clears_nobody(issued, tmp_path):
    unmarked, copy, keys = issued
    leak = write_gguf(tmp_path / "leak.gguf", copy, architecture="granite")
    assert fedseal.trace(leak, keys).recipients == ("north",)
    with pytest.raises(CannotCheck, match="lays out the architecture 'granite'"):
        fedseal.trace(write_gguf(tmp_path / "other.gguf", unmarked, architecture="granite"), keys)
