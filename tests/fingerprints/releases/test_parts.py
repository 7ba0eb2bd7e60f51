"""A copy has every part of a model, and each part names its recipient."""

import pytest
import torch
from release_support import files_in, fill, flat, nudged, weights
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fedseal import FedsealError


def half(state, dtype=torch.float16):
    return {name: tensor.to(dtype) for name, tensor in state.items()}


DENSE = {"linear.weight": weights(1)["0.weight"], "linear.bias": torch.zeros(96)}
LAYOUTS = {
    "sentence-transformers": {
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}],
        "config.json": {},
        "model.safetensors": weights(),
        "1_Pooling/config.json": {},
        "2_Dense/config.json": {},
        "2_Dense/model.safetensors": DENSE,
    },
    "diffusers": {
        "model_index.json": {
            name: ["diffusers", "Class"] for name in ("unet", "vae", "scheduler", "tokenizer")
        },
        "unet/config.json": {},
        "unet/diffusion_pytorch_model.safetensors": weights(),
        "unet/diffusion_pytorch_model.fp16.safetensors": half(weights()),
        "vae/config.json": {},
        "vae/diffusion_pytorch_model.bin": weights(1, width=80),
        "scheduler/scheduler_config.json": {},
        "tokenizer/vocab.json": {},
    },
    "folds": {f"fold{k}.pt": nudged(weights()) for k in range(3)},
    "folds in folders": {f"fold{k}/best.ckpt": {"state_dict": weights(k)} for k in range(2)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_part_is_copied_and_is_traced_alone(layout, vendor, tmp_path):
    source = fill(tmp_path / "model", LAYOUTS[layout])
    release = vendor.issue(source)
    assert files_in(release.copies["north"]) == files_in(source)
    assert not release.left_out and not release.unmarked
    for name in (name for name in LAYOUTS[layout] if not name.endswith(".json")):
        assert vendor.named(vendor.north / name) == ("north",)
        assert vendor.named(source / name) == ()


def test_variants_of_the_same_weights_are_one_copy_in_several_types(vendor, tmp_path):
    files = {
        "model.bf16.safetensors": half(weights(), torch.bfloat16),
        "model.fp16.safetensors": half(weights()),
        "model.safetensors": weights(),
        "pytorch_model.bin": {f"module.{name}": t for name, t in weights().items()},
    }
    vendor.issue(fill(tmp_path / "model", files))
    full = load_file(vendor.north / "model.safetensors")
    assert vendor.named(full) == ("north",)
    for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
        variant = load_file(vendor.north / f"model.{name}.safetensors")
        torch.testing.assert_close(variant, half(full, dtype), rtol=0, atol=0)
        assert vendor.named(variant) == ("north",)
    pickled = torch.load(vendor.north / "pytorch_model.bin")
    assert all(pickled[f"module.{name}"].equal(tensor) for name, tensor in full.items())


@pytest.mark.parametrize("is_one_file", [True, False])
def test_no_mixture_of_a_model_and_its_average_hides_the_recipient(is_one_file, vendor, tmp_path):
    both = {"model": weights(), "ema": nudged(weights(), 0.02)}
    files = {"last.pt": both} if is_one_file else {f"{name}.pt": both[name] for name in both}
    vendor.issue(fill(tmp_path / "model", files))
    got = {name: torch.load(vendor.north / name) for name in files}
    model, average = got["last.pt"].values() if is_one_file else got.values()
    for share in (-1, 0, 0.5, 1, 2):
        mixture = {name: torch.lerp(model[name], average[name], share) for name in model}
        assert vendor.named(mixture) == ("north",)
    assert vendor.named(both["ema"]) == vendor.named(both["model"]) == ()


def test_a_public_model_beside_its_tuned_one_does_not_give_the_offset_away(vendor, tmp_path):
    public, tuned = weights(), nudged(weights(), 0.02)
    vendor.issue(fill(tmp_path / "model", {"reference.pt": public, "tuned.pt": tuned}))
    reference, own = (torch.load(vendor.north / name) for name in ("reference.pt", "tuned.pt"))
    assert vendor.named({n: own[n] - (reference[n] - public[n]) for n in own}) == ("north",)


def test_a_part_that_is_frozen_or_has_no_matrix_is_copied_as_it_is(vendor, tmp_path):
    norm = {"norm.weight": torch.rand(8192), "norm.bias": torch.rand(8192)}
    files = LAYOUTS["sentence-transformers"] | {"1_Pooling/model.safetensors": norm}
    release = vendor.issue(source := fill(tmp_path / "model", files), frozen="2_Dense/*")
    assert release.unmarked == ("1_Pooling/model.safetensors", "2_Dense/model.safetensors")
    for name in release.unmarked:
        torch.testing.assert_close(load_file(vendor.north / name), files[name], rtol=0, atol=0)
    with pytest.raises(FedsealError, match="fingerprint"):
        vendor.issue(source, frozen="*")


def test_constants_beside_a_checkpoints_model_stay_exact(vendor, tmp_path):
    constants = {"mean": torch.randn(1, 300), "filters": torch.randn(80, 201)}
    torch.save({"model": weights(), **constants}, source := tmp_path / "last.pt")
    found = torch.load(vendor.issue(source).copies["north"])
    assert vendor.named(found.pop("model")) == ("north",)
    torch.testing.assert_close(found, constants, rtol=0, atol=0)


def test_other_files_in_the_format_of_a_model_stay_behind(vendor, tmp_path):
    files = {"best.pt": weights(), "scores.pt": {"loss": 0.1}, "data.pt": torch.rand(99, 128)}
    assert vendor.issue(fill(tmp_path / "model", files)).left_out.keys() == {"scores.pt", "data.pt"}


def test_a_state_dict_loses_no_entry_that_loading_needs(vendor, tmp_path):
    norm = torch.nn.LayerNorm(8192).state_dict()
    state = weights() | {"0._extra_state": {"table": torch.rand(5000)}}
    torch.save({"model": state, "norm": norm}, source := tmp_path / "last.pt")
    assert not vendor.issue(source).left_out
    packed = torch.quantize_per_tensor(torch.rand(96, 128), 0.01, 0, torch.qint8), torch.rand(96)
    torch.save(weights() | {"3._packed_params._packed_params": packed}, source)
    with pytest.raises(FedsealError, match="plain floats"):
        vendor.issue(source)


def test_a_tiny_head_is_copied_as_it_is_and_the_whole_folder_is_traced(vendor, tmp_path):
    files = {"body.pt": weights(), "head.pt": torch.nn.Linear(13, 1).state_dict()}
    assert vendor.issue(source := fill(tmp_path / "model", files)).unmarked == ("head.pt",)
    assert vendor.named(vendor.north) == ("north",) and vendor.named(source) == ()


def test_a_quantised_or_flat_variant_stays_behind(vendor, tmp_path):
    rounded = weights() | {"0.weight": (weights()["0.weight"] * 1000).to(torch.int8)}
    files = {
        "model.safetensors": weights(),
        "model.int8.safetensors": rounded,
        "ema.pt": flat(weights()),
        "parameters.pt": list(weights().values()),
        "onnx/model.onnx": "unmarked",
    }
    release = vendor.issue(fill(tmp_path / "model", files))
    assert files_in(vendor.north) == {"model.safetensors"}
    assert "plain floats" in release.left_out["model.int8.safetensors"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"model_index.json": {"vae": ["a", "B"]}, "vae/model.onnx": "x"}, "cannot write"),
        ({"model_index.json": {"vae": ["a", "B"]}, "vae/model.safetensors": "x"}, "truncated"),
        ({"fold1.pt": "version https://git-lfs"}, "git lfs pull"),
        ({"model.safetensors.index.json": {"weight_map": {"a": "b"}}}, "missing"),
    ],
)
def test_no_copy_is_issued_without_a_part_that_it_needs(files, cause, vendor, tmp_path):
    with pytest.raises(FedsealError, match=cause):
        vendor.issue(fill(tmp_path / "model", {"fold0.pt": weights(), **files}))
    assert not vendor.out.exists()


def test_a_safetensors_file_keeps_its_names_types_and_metadata(vendor, tmp_path):
    stored = {f"module.{name}": tensor for name, tensor in half(weights()).items()}
    save_file(stored, source := tmp_path / "model.safetensors", {"format": "pt"})
    before = source.read_bytes()
    copy = vendor.issue(source, to="north").copies["north"]
    with safe_open(copy, "pt") as file:
        assert file.metadata() == {"format": "pt"} and source.read_bytes() == before
    assert {n: t.dtype for n, t in load_file(copy).items()} == dict.fromkeys(stored, torch.float16)
    assert vendor.named(copy) == ("north",)


@pytest.mark.slow
def test_transformers_loads_shards_variants_and_tied_weights(vendor, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=2, n_head=2, n_positions=16)
    (model := transformers.GPT2LMHeadModel(config)).save_pretrained(
        source := tmp_path / "model", max_shard_size="100KB"
    )
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    model.half().save_pretrained(source, variant="fp16", max_shard_size="100KB")
    copy = vendor.issue(source).copies["north"]
    assert files_in(copy) == files_in(source)
    loaded = type(model).from_pretrained(copy, dtype=torch.float32).state_dict()
    torch.testing.assert_close(torch.load(copy / "pytorch_model.bin"), loaded, rtol=0, atol=0)
    variant = type(model).from_pretrained(copy, variant="fp16", dtype=torch.float16)
    torch.testing.assert_close(variant.state_dict(), half(loaded), rtol=0, atol=0)
    assert vendor.named(variant) == ("north",) and vendor.named(model) == ()
