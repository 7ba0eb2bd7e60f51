"""Fingerprints on LoRA's factors, traced in the forms in which adapters are published."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import cli

import fedseal
from fedseal import CannotCheck, Fingerprinter

LAYERS, RANK, WIDTH = [f"layers.{number}.query" for number in range(4)], 8, 128
torch.manual_seed(0)
BASE = {f"{layer}.weight": 0.05 * torch.randn(WIDTH, WIDTH) for layer in LAYERS}


def name(layer, factor):
    return f"base_model.model.{layer}.lora_{factor}.weight"


def adapter(b_size):
    return {
        name(layer, factor): size * torch.randn(shape)
        for layer in LAYERS
        for factor, size, shape in (("A", 0.05, (RANK, WIDTH)), ("B", b_size, (WIDTH, RANK)))
    }


def moved(weights, size):
    return {key: tensor + size * torch.randn_like(tensor) for key, tensor in weights.items()}


def merged(*adapters):
    def update(layer):
        return sum(w[name(layer, "B")] @ w[name(layer, "A")] for w in adapters) / len(adapters)

    return {f"{n}.weight": (BASE[f"{n}.weight"] + 2 * update(n)).bfloat16() for n in LAYERS}


def rotated(weights):
    found = {}
    for layer in LAYERS:
        mixing = torch.linalg.qr(torch.randn(RANK, RANK))[0] * (1 + torch.rand(RANK))
        found[f"{layer}.lora_A.thief.weight"] = mixing @ weights[name(layer, "A")]
        found[f"{layer}.lora_B.thief.weight"] = weights[name(layer, "B")] @ mixing.inverse()
    return found


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    torch.manual_seed(1)
    keeper, models = Fingerprinter(tmp_path_factory.mktemp("keeper")), [adapter(0)]
    models += [moved(models[0], 0.02)]
    models += [moved(models[1], 0.01)]
    copies = [{to: keeper.issue(model, to=to) for to in "abcdef"} for model in models]
    return keeper.folder, models, copies


@pytest.mark.parametrize("form", [dict, rotated, merged])
@pytest.mark.parametrize("number", [1, 2, 3])
def test_each_form_names_the_recipient_and_the_round(issued, form, number):
    folder, _, copies = issued
    found = fedseal.trace(form(copies[number - 1]["c"]), folder, base=BASE)
    assert found.recipients == ("c",) and found.conclusive and found.leaks[0].round == number
    if number > 1:
        assert found.leaks[0].share == pytest.approx(1, abs=0.2)


def test_the_first_round_shows_after_training_though_b_began_at_zero(issued):
    folder, _, copies = issued
    assert fedseal.trace(merged(moved(copies[0]["b"], 0.01)), folder, BASE).recipients == ("b",)


def test_colluders_are_named_and_unmarked_models_are_not(issued):
    folder, models, copies = issued
    suspect = merged(*(copies[2][to] for to in "abd"))
    assert fedseal.trace(suspect, folder, BASE).recipients == ("a", "b", "d")
    for innocent in (merged(models[2]), rotated(models[1]), merged(adapter(0.02))):
        assert fedseal.trace(innocent, folder, BASE).recipients == ()


def test_a_merged_model_needs_its_base(issued):
    folder, _, copies = issued
    with pytest.raises(CannotCheck, match="--base"):
        fedseal.trace(merged(copies[2]["a"]), folder)


def test_an_adapter_folder_is_issued_as_one(issued, tmp_path):
    (source := tmp_path / "adapter").mkdir()
    save_file(issued[1][2], source / "adapter_model.safetensors")
    (source / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 16}))
    cli(
        "issue", source, "--to", "x", "--to", "y", "--keys", tmp_path / "k", "--out", tmp_path / "o"
    )
    assert {f.name for f in (tmp_path / "o/y").iterdir()} == {f.name for f in source.iterdir()}
    leaked = merged(load_file(tmp_path / "o/y/adapter_model.safetensors"))
    assert fedseal.trace(leaked, tmp_path / "k", BASE).recipients == ("y",)
