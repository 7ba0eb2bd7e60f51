"""One language model in other libraries' layouts, and with its layers and tokens changed."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from gguf_support import HEADS, KEY_HEADS, llama, with_paired_rows
from safetensors.torch import load_file, save_file

import fedseal
from fedseal import CannotCheck
from fedseal.suspects.opening import open_suspect

CONVERTED = Path(__file__).parent / "converted"
META = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
} | {f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"}


def as_meta(weights):
    renamed = {}
    for name, weight in weights.items():
        weight = with_paired_rows(name, weight)
        for own, meta in META.items():
            name = name.replace(own, meta)
        renamed[name] = weight
    return renamed


def write_shards(folder, weights, embedding_axis):
    folder.mkdir()
    for place in range(2):
        shard = {}
        for name, weight in as_meta(weights).items():
            axis = embedding_axis if "tok_" in name else int(".wo." in name or ".w2." in name)
            shard[name] = weight.chunk(2, axis)[place].clone() if weight.ndim == 2 else weight
        torch.save(shard, folder / f"consolidated.{place:02}.pth")
    (folder / "params.json").write_text(json.dumps({"n_heads": HEADS, "n_kv_heads": KEY_HEADS}))
    return folder


def assert_reads_as(suspect, expected):
    (found,) = open_suspect(suspect).copies(expected)
    torch.testing.assert_close(dict(found), expected, rtol=0, atol=0, check_dtype=False)


@pytest.fixture
def issued(tmp_path):
    keeper, unmarked = fedseal.Fingerprinter(tmp_path / "keys"), llama()
    return unmarked, {name: keeper.issue(unmarked, to=name) for name in ("north", "south", "east")}


@pytest.mark.parametrize("embedding_axis", [0, 1])
def test_meta_s_shards_are_one_model(issued, tmp_path, embedding_axis):
    unmarked, copies = issued
    leak = write_shards(tmp_path / "leak", copies["north"], embedding_axis)
    for suspect in (leak, leak / "consolidated.01.pth"):
        assert_reads_as(suspect, copies["north"])
        assert_reads_as(suspect, as_meta(copies["north"]))
    found = fedseal.trace(leak, tmp_path / "keys")
    assert found.recipients == ("north",) and not found.notes
    assert not fedseal.trace(write_shards(tmp_path / "c", unmarked, 0), tmp_path / "keys")
    (leak / "consolidated.00.pth").unlink()
    with pytest.raises(CannotCheck, match=r"consolidated\.00\.pth is missing"):
        fedseal.trace(leak, tmp_path / "keys")


def test_a_model_in_meta_s_layout_is_found_in_a_gguf():
    expected = load_file(CONVERTED / "mistral.safetensors")
    for name in (name for name in expected if re.search("[qk]_proj", name)):
        expected[name] = expected[name].unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
    for own, meta in META.items():
        expected = {name.replace(own, meta): weight for name, weight in expected.items()}
    assert_reads_as(CONVERTED / "mistral.gguf", expected)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_are_stacked_and_taken_apart_as_transformers_does(tmp_path, kind):
    sizes = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 12, "head_dim": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
    transformers.AutoConfig.for_model(kind, **sizes, **experts).save_pretrained(tmp_path)
    saved = shutil.copy(CONVERTED / f"{kind}.safetensors", tmp_path / "model.safetensors")
    stacked = dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict())
    assert stacked["model.layers.0.mlp.experts.down_proj"].ndim == 3
    assert_reads_as(CONVERTED / f"{kind}.gguf", stacked)
    assert_reads_as(stacked, load_file(saved))
    as_mlx = {name: weight for name, weight in stacked.items() if ".experts." not in name}
    for layer in ("model.layers.0.mlp", "model.layers.1.mlp"):
        gate, up = stacked[f"{layer}.experts.gate_up_proj"].chunk(2, dim=1)
        roles = {"gate": gate, "up": up, "down": stacked[f"{layer}.experts.down_proj"]}
        as_mlx |= {f"{layer}.switch_mlp.{role}_proj.weight": w for role, w in roles.items()}
    assert_reads_as(as_mlx, load_file(saved))


def test_joined_and_transposed_matrices():
    joined = load_file(CONVERTED / "phi3.safetensors")
    apart = {name: w for name, w in joined.items() if not re.search("qkv|gate_up", name)}
    for layer in ("model.layers.0", "model.layers.1"):
        parts = joined[f"{layer}.self_attn.qkv_proj.weight"].split([16, 8, 8])
        apart |= {f"{layer}.self_attn.{n}_proj.weight": w for n, w in zip("qkv", parts)}
        parts = joined[f"{layer}.mlp.gate_up_proj.weight"].chunk(2)
        apart |= {f"{layer}.mlp.{n}_proj.weight": w for n, w in zip(("gate", "up"), parts)}
    assert_reads_as(apart, joined)
    assert_reads_as(joined, apart)
    gpt2 = load_file(CONVERTED / "gpt2.safetensors")
    assert_reads_as({name: w.t() if ".c_" in name else w for name, w in gpt2.items()}, gpt2)


def stacked(*layers):
    """A model of the given layers, each as (weights, number). The first gives all the rest."""
    model = {name: weight for name, weight in layers[0][0].items() if ".layers." not in name}
    for place, (weights, number) in enumerate(layers):
        for name in (name for name in weights if f".layers.{number}." in name):
            model[name.replace(f".{number}.", f".{place}.")] = weights[name].clone()
    return model


@pytest.mark.parametrize(
    ("order", "said"),
    [
        ([0, 1, 2, 3], []),
        ([0, 3], ["Layers 1-2 were dropped."]),
        ([0, 1, 2, 1, 2, 3], ["Layers 1-2 were doubled."]),
        ([1, 1, 1, 2, 3], ["Layer 0 was dropped.", "Layer 1 was repeated several times."]),
        ([0, 2, 1, 3], ["Layers 1-2 were moved."]),
    ],
)
def test_the_result_says_what_was_done_to_the_layers(issued, tmp_path, order, said):
    unmarked, copies = issued
    found = fedseal.trace(stacked(*((copies["north"], n) for n in order)), tmp_path / "keys")
    assert (found.recipients, list(found.notes)) == (("north",), said)
    assert found.tries <= 3 * fedseal.trace(copies["north"], tmp_path / "keys").tries
    assert not fedseal.trace(stacked(*((unmarked, n) for n in order)), tmp_path / "keys")


def test_each_use_of_a_doubled_layer_is_tested(issued, tmp_path):
    unmarked, copies = issued
    layers = [*((unmarked, n) for n in range(3)), (copies["south"], 2), (llama(), 0), (unmarked, 3)]
    found = fedseal.trace(stacked(*layers), tmp_path / "keys")
    assert found.recipients == ("south",)
    assert found.notes[:2] == ("Layer 2 was doubled.", "Layer 4 was added.")


def test_the_finding_says_it_too_and_counts_the_tokens(issued, tmp_path):
    leak = stacked(*((issued[1]["north"], n) for n in (0, 1, 1, 2, 3)))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        leak[name] = torch.cat([leak[name], torch.randn(2, 64)])
    save_file(leak, file := tmp_path / "leak.safetensors")
    said = ["Layer 1 was doubled.", "2 tokens were added to the vocabulary."]
    assert list(fedseal.trace(file, tmp_path / "keys").notes) == said
    filing = fedseal.claim(file, tmp_path / "claim", keys=tmp_path / "keys")
    fedseal.judge(tmp_path / "claim", file, out=tmp_path / "finding.html")
    for text in (str(filing), (tmp_path / "finding.html").read_text()):
        assert all(sentence in text for sentence in said)
