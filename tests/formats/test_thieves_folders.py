"""Folders of several checkpoints, and adapters on a leaked base, for trace, claim and judge."""

import json

import pytest
import torch
from gguf_support import llama
from safetensors.torch import save_file

import fedseal
from fedseal import CannotCheck


@pytest.fixture
def issued(tmp_path):
    keeper, unmarked = fedseal.Fingerprinter(tmp_path / "keys"), llama(layers=2)
    keeper.issue(unmarked, to="south")
    return unmarked, keeper.issue(unmarked, to="north"), tmp_path / "keys"


def trained(weights):
    return {name: weight + torch.randn_like(weight) / 500 for name, weight in weights.items()}


def as_trainer_saves(folder, weights):
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    moments = {n: {"exp_avg": torch.randn_like(w)} for n, w in enumerate(weights.values())}
    torch.save({"state": moments, "param_groups": []}, folder / "optimizer.pt")
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    torch.save(pytest.approx(3), folder / "training_args.bin")


def as_ultralytics_saves(folder, weights):
    folder.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": weights, "epoch": 3}, folder.with_suffix(".pt"))


@pytest.mark.parametrize("save", [as_trainer_saves, as_ultralytics_saves])
def test_a_folder_of_several_checkpoints(issued, tmp_path, save):
    unmarked, copy, keys = issued
    for name, weights in (("leak", copy), ("control", unmarked)):
        save(tmp_path / name / "checkpoint-10", trained(unmarked))
        save(tmp_path / name / "checkpoint-20", trained(weights))
        save(tmp_path / name / "checkpoint-30", trained(weights))
    leak, control = tmp_path / "leak", tmp_path / "control"
    assert fedseal.trace(leak, keys).recipients == ("north",) and not fedseal.trace(control, keys)
    assert fedseal.claim(leak, tmp_path / "claim", keys=keys).recipients == ("north",)
    assert fedseal.judge(tmp_path / "claim", leak, out=tmp_path / "finding.html")
    assert not fedseal.judge(tmp_path / "claim", control)


def write_adapter(folder, **whole):
    folder.mkdir()
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {"lora_A": torch.randn(4, 64) / 20, "lora_B": torch.randn(64, 4) / 20}
    tensors = {f"{layer}.{name}.weight": factor for name, factor in factors.items()}
    tensors |= {f"base_model.model.{name}.weight": weight for name, weight in whole.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 8}))
    return folder


@pytest.mark.parametrize("whole", [[], ["lm_head"], ["score"]])
@pytest.mark.parametrize("file", ["", "adapter_model.safetensors"])
def test_an_adapter_without_a_base_is_told_to_give_one(issued, tmp_path, mark_in, whole, file):
    unmarked, _, keys = issued
    adapter = (
        write_adapter(tmp_path / "adapter", **dict.fromkeys(whole, torch.randn(96, 64))) / file
    )
    own, _ = mark_in(unmarked, "model.layers.1.mlp.up_proj.weight")
    for check in (
        lambda: fedseal.trace(adapter, keys),
        lambda: fedseal.claim(adapter, tmp_path / "claim", keys=keys),
        lambda: fedseal.verify(adapter, own),
    ):
        with pytest.raises(CannotCheck, match=r"is an adapter.*--base") as refusal:
            check()
        assert "architecture" not in str(refusal.value)


def test_trace_claim_and_judge_agree_on_the_base_under_an_adapter(issued, tmp_path):
    unmarked, copy, keys = issued
    adapter, file = write_adapter(tmp_path / "adapter"), tmp_path / "claim"
    assert fedseal.trace(adapter, keys, base=copy).recipients == ("north",)
    filing = fedseal.claim(adapter, file, keys=keys, base=copy)
    assert filing.recipients == ("north",) and "lies in the base under the adapter" in str(filing)
    assert fedseal.judge(file, adapter, base=copy)
    assert not fedseal.trace(adapter, keys, base=unmarked)
    assert not fedseal.claim(adapter, tmp_path / "other", keys=keys, base=unmarked)
    assert not fedseal.judge(file, adapter, base=unmarked)
    # Beside a whole model, the base is still the public one, which must not show the fingerprint.
    assert not fedseal.judge(file, trained(copy), base=copy)
