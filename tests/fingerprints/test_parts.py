"""Any one part of what was issued is traced, and an adapter under kohya's names."""

import pytest
import torch
from torch import nn

import fedseal
from fedseal import CannotCheck
from fedseal.suspects.opening import open_suspect


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def network(width=64):
    return nn.Sequential(nn.Linear(48, width), nn.Linear(width, 56), nn.Linear(56, 40)).state_dict()


def moved(weights, size=0.003):
    return {name: tensor + size * torch.randn_like(tensor) for name, tensor in weights.items()}


def under(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def issued(folder, weights):
    keeper = fedseal.Fingerprinter(folder, strength=0.1)
    return {name: keeper.issue(weights, to=name) for name in ("north", "south")}["south"]


# What is issued, and the prefixes of the parts that leak.
WHOLES = {
    "ema": (lambda w: w | under("state_dict_ema.", moved(w)), ["state_dict_ema.", ""]),
    "equal ema": (lambda w: under("net.", w) | under("ema.", moved(w, 0)), ["ema.", "net."]),
    "folds": (
        lambda w: (
            under("folds.0.", w) | under("folds.1.", network()) | under("folds.2.", network())
        ),
        ["folds.0.", "folds.2."],
    ),
    "pipeline": (lambda w: under("unet.", network(256)) | under("vae.", w), ["vae.", "unet."]),
}


@pytest.mark.parametrize("kind", WHOLES)
def test_one_part_is_traced_alone(tmp_path, kind):
    make, prefixes = WHOLES[kind]
    copy = issued(tmp_path, whole := make(network()))
    for prefix in prefixes:
        leak, clean = ({n: w[prefix + n] for n in network()} for w in (copy, whole))
        for form in (leak, under(prefix, leak), under("model.", leak)):
            found = fedseal.trace(moved(form), tmp_path)
            assert found.recipients == ("south",) and "disguise" not in str(found)
        assert fedseal.trace(moved(clean), tmp_path).recipients == ()
        order = torch.randperm(56)
        leak |= {"1.weight": leak["1.weight"][order], "2.weight": leak["2.weight"][:, order]}
        del leak["0.weight"]
        assert fedseal.trace(leak, tmp_path).recipients == ("south",)
    with pytest.raises(CannotCheck, match="another architecture"):
        fedseal.trace(nn.Conv2d(3, 8, 3), tmp_path)


def test_an_ema_that_is_kept_as_a_list(tmp_path):
    weights = network()
    shadows = {f"shadow_params.{n}": t for n, t in enumerate(moved(weights).values())}
    copy = issued(tmp_path / "a", weights | shadows)
    found = fedseal.trace(dict(zip(weights, map(copy.get, shadows))), tmp_path / "a")
    assert found.recipients == ("south",) and "disguise" not in str(found)
    assert fedseal.trace(moved(weights), tmp_path / "a").recipients == ()
    beside = {"state_dict": weights, "shadows": list(issued(tmp_path / "b", weights).values())}
    assert fedseal.trace(beside, tmp_path / "b").recipients == ("south",)


LAYERS = [f"down_blocks.{n}.attn1.to_{part}" for n in range(2) for part in "qv"]
TEXT = [f"text_model.layers.{n}.self_attn.q_proj" for n in range(2)]


def adapter(layers):
    return {
        f"{layer}.lora_{factor}.weight": 0.05 * torch.randn(shape)
        for layer in layers
        for factor, shape in (("A", (8, 128)), ("B", (128, 8)))
    }


def kohya(weights):
    found = {}
    for name, tensor in weights.items():
        layer, _, factor = name.removesuffix(".weight").rpartition(".")
        layer = layer.removeprefix("base_model.model.").removeprefix("unet.")
        model = "te" if layer.startswith("text_encoder.") else "unet"
        layer = f"lora_{model}_{layer.removeprefix('text_encoder.').replace('.', '_')}"
        found[f"{layer}.lora_{'down' if factor == 'lora_A' else 'up'}.weight"] = tensor
        found[f"{layer}.alpha"] = torch.tensor(4.0)
    return found


ADAPTERS = {
    "peft": lambda: under("base_model.model.", adapter(LAYERS)),
    "diffusers": lambda: under("unet.", adapter(LAYERS)) | under("text_encoder.", adapter(TEXT)),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_traced_to_and_from_kohyas_names(tmp_path, kind):
    weights = ADAPTERS[kind]()
    copy = issued(tmp_path / "a", weights)
    assert fedseal.trace(kohya(copy), tmp_path / "a").recipients == ("south",)
    assert fedseal.trace(kohya(weights), tmp_path / "a").recipients == ()
    copy = issued(tmp_path / "b", kohya(weights))
    back = dict(zip(weights, (copy[name] for name in kohya(weights) if "alpha" not in name)))
    assert fedseal.trace(back, tmp_path / "b").recipients == ("south",)


def test_the_ema_of_an_adapter_is_traced_merged(tmp_path):
    weights, base = adapter(LAYERS), {f"{n}.weight": 0.05 * torch.randn(128, 128) for n in LAYERS}
    copy = issued(tmp_path, weights | under("ema.", moved(weights)))
    leak = kohya({name: copy[f"ema.{name}"] for name in weights})
    (merged,) = open_suspect(leak, base=base).copies(base)
    for suspect in (leak, dict(merged)):
        assert fedseal.trace(suspect, tmp_path, base=base).recipients == ("south",)


def test_kohyas_adapter_is_merged_into_each_model_of_a_pipeline(tmp_path):
    weights = ADAPTERS["diffusers"]()
    expected = {}
    for model, layers in (("unet", LAYERS), ("text_encoder", TEXT)):
        (tmp_path / model).mkdir()
        base = {f"{layer}.weight": torch.randn(128, 128) for layer in layers}
        torch.save(base, tmp_path / model / "model.pt")
        a, b = ({n: weights[f"{model}.{n}.lora_{f}.weight"] for n in layers} for f in "AB")
        expected[model] = {f"{n}.weight": base[f"{n}.weight"] + 4 / 8 * b[n] @ a[n] for n in layers}
    for merged in expected.values():
        (found,) = open_suspect(kohya(weights), base=tmp_path).copies(merged)
        torch.testing.assert_close(dict(found), merged)


@pytest.mark.parametrize("change", ["decay", "more classes", "fewer classes", "renamed head"])
def test_ordinary_training_is_not_called_a_disguise(tmp_path, change):
    tuned = moved(issued(tmp_path, network()), 0.01)
    head = tuned.pop("2.weight")
    tuned |= {
        "decay": {name: 0.6 * t for name, t in (tuned | {"2.weight": head}).items()},
        "more classes": {"2.weight": torch.cat([head, 0.05 * torch.randn(5, 56)])},
        "fewer classes": {"2.weight": head[torch.randperm(40)[:30]]},
        "renamed head": {"classifier.weight": head},
    }[change]
    found = fedseal.trace(tuned, tmp_path)
    assert found.recipients == ("south",) and "disguise" not in str(found)


def test_a_disguise_is_still_named(tmp_path):
    copy, scales = issued(tmp_path, network()), 2 ** torch.randn(56)
    copy |= {"1.weight": copy["1.weight"] * scales[:, None], "2.weight": copy["2.weight"] / scales}
    assert "rescaled units" in str(fedseal.trace(moved(copy), tmp_path))
