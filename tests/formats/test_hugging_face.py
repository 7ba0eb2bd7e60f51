"""Folders and adapters as transformers and PEFT write them, read with neither library."""

import copy
import hashlib
import json
import shutil
import sys
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

import fedseal
from fedseal import CannotCheck
from fedseal.suspects.opening import open_suspect

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
SIZES |= {"intermediate_size": 64}
# Each model's class, its settings, and the layers that LoRA adapts.
MODELS = {
    "bert": ("BertForMaskedLM", {}, ["query", "word_embeddings"]),  # a tied bias
    "gpt2": ("GPT2LMHeadModel", {}, ["c_attn", "c_proj"]),  # transposed matrices
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}, ["q_proj", "down_proj"]),
    "vit": ("ViTForImageClassification", {"image_size": 12, "patch_size": 4}, None),  # renamed
}


def built(family, **settings):
    import transformers

    name, own, _ = MODELS[family]
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES | own | settings)).eval()


def adapted(model, family, name="default", kind="Lora", **settings):
    import peft

    layers = MODELS[family][2] or r".*\.(query|q_proj|fc1)"
    options = {"r": 4, "lora_alpha": 12, "target_modules": layers, "init_lora_weights": False}
    config = getattr(peft, f"{kind}Config")(**options | settings)
    return peft.get_peft_model(copy.deepcopy(model), config, adapter_name=name)


def lora_of(model):
    return {name: tensor for name, tensor in model.state_dict().items() if ".lora_" in name}


@contextmanager
def without_the_libraries():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith(("transformers", "peft"))]:
            patch.setitem(sys.modules, name, None)
        yield


def assert_reads_as(suspect, expected, base=None):
    with without_the_libraries():
        (found,) = open_suspect(suspect, base=base).copies(expected)
        torch.testing.assert_close(dict(found), dict(expected))


@pytest.mark.parametrize("family", MODELS)
def test_a_folder_gives_the_tensors_that_were_saved(tmp_path, family):
    model = built(family)
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    model.base_model.save_pretrained(tmp_path / "backbone")
    save_model(model, tmp_path / "tied.safetensors")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    for name in ("whole", "shards", "shards/model.safetensors.index.json", "tied.safetensors"):
        assert_reads_as(tmp_path / name, model.state_dict())
    prefix = model.base_model_prefix
    body = {name: t for name, t in model.state_dict().items() if name.startswith(prefix)}
    assert_reads_as(tmp_path / "backbone", body)
    assert_reads_as(tmp_path / "whole", model.base_model.state_dict())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in MODELS),
        ("llama", {"use_rslora": True}),
        ("llama", {"use_dora": True}),
        ("llama", {"alpha_pattern": {"down_proj": 2}, "rank_pattern": {"q_proj": 2}}),
        ("vit", {"modules_to_save": ["classifier"]}),
        ("llama", {"trainable_token_indices": [3, 17]}),
        ("bert", {"trainable_token_indices": {"word_embeddings": [9]}, "target_modules": ["key"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("bert", {"use_dora": True}),
        ("gpt2", {"use_dora": True}),
        ("gpt2", {"lora_bias": True}),
        ("gpt2", {"bias": "all", "layers_to_transform": [1]}),
        ("vit", {"target_modules": ["projection"], "use_dora": True}),
        ("llama", {"init_lora_weights": "orthogonal"}),
        ("llama", {"init_lora_weights": "nora"}),
        ("llama", {"init_lora_weights": "mica"}),
        ("llama", {"kind": "AdaLora", "r": 8, "init_r": 6, "target_r": 2, "total_step": 9}),
        ("gpt2", {"kind": "AdaLora", "r": 8, "init_r": 6, "target_r": 2, "total_step": 9}),
    ],
)
def test_an_adapter_is_merged_as_peft_merges_it(tmp_path, family, settings):
    (model := built(family)).save_pretrained(tmp_path / "base")
    tuned = adapted(model, family, **settings)
    for parameter in filter(lambda parameter: parameter.requires_grad, tuned.parameters()):
        parameter.data += 0.01 * torch.randn_like(parameter)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    unmerged = copy.deepcopy(tuned)
    merged = tuned.merge_and_unload().state_dict()
    assert_reads_as(tmp_path / "adapter", merged, base=tmp_path / "base")
    assert_reads_as(tmp_path / "adapter", merged, base=model)
    assert_reads_as(unmerged, merged)
    with pytest.raises(CannotCheck, match="--base"):
        open_suspect(tmp_path / "adapter").copies(merged)


def test_trained_tokens_without_lora_are_merged(tmp_path):
    import peft

    (model := built("llama")).save_pretrained(tmp_path / "base")
    config = peft.TrainableTokensConfig(token_indices=[1, 5], init_weights=False)
    (tuned := peft.get_peft_model(model, config)).save_pretrained(tmp_path / "adapter")
    assert_reads_as(tmp_path / "adapter", tuned.merge_and_unload().state_dict(), tmp_path / "base")


def test_adalora_keeps_its_scale_when_ranks_are_pruned(tmp_path):
    import peft

    settings = {"r": 8, "init_r": 6, "target_r": 2, "total_step": 9}
    tuned = adapted(model := built("llama"), "llama", kind="AdaLora", **settings)
    names = [name.removeprefix("base_model.model.") for name in lora_of(tuned) if "lora_E" in name]
    kept = {name: [place < 2 * n for place in range(6)] for n, name in enumerate(names)}
    tuned.peft_config["default"].rank_pattern = kept
    tuned.save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path).merge_and_unload()
    assert_reads_as(tmp_path, merged.state_dict(), base=model)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("Lora", {"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ("Lora", {"target_parameters": ["up_proj.weight"]}, "target_parameters"),
        ("Lora", {"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ("IA3", {}, "peft_type IA3"),
        ("LoHa", {}, "peft_type LOHA"),
    ],
)
def test_an_adapter_that_is_not_understood_is_refused_by_name(tmp_path, kind, settings, cause):
    import peft

    model = built("llama")
    settings = settings | ({"feedforward_modules": []} if kind == "IA3" else {})
    config = getattr(peft, f"{kind}Config")(target_modules=["q_proj"], **settings)
    peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(tmp_path)
    with pytest.raises(CannotCheck, match=cause):
        open_suspect(tmp_path, base=model).copies(model.state_dict())


def published(tuned, folder):
    """Each form in which an adapter named "stolen" is published, with the base that it needs."""
    tuned.save_pretrained(folder / "adapter", save_embedding_layers=False)
    yield folder / "adapter", None
    yield folder / "adapter/stolen/adapter_model.safetensors", None
    torch.save(tuned.state_dict(), folder / "everything.pt")
    yield folder / "everything.pt", None
    turn = torch.linalg.qr(torch.randn(4, 4))[0] * torch.arange(1, 5)
    rotated = {
        name: (t @ turn if "lora_B" in name else turn.inverse() @ t).contiguous()
        for name, t in load_file(folder / "adapter/stolen/adapter_model.safetensors").items()
    }
    save_file(rotated, folder / "rotated.safetensors")
    yield folder / "rotated.safetensors", None
    merged = tuned.merge_and_unload()
    merged.bfloat16().save_pretrained(folder / "merged", max_shard_size="20KB")
    yield folder / "merged", folder / "base"
    merged.base_model.save_pretrained(folder / "backbone")
    yield folder / "backbone", folder / "base"


def stolen(model, family, weights):
    tuned = adapted(model, family, "stolen")
    renamed = {name.replace(".default", ".stolen"): tensor for name, tensor in weights.items()}
    assert not tuned.load_state_dict(renamed, strict=False).unexpected_keys
    return tuned


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "vit"])
def test_an_adapter_verifies_and_is_traced_in_each_form(mark_in, tmp_path, family):
    (model := built(family)).save_pretrained(tmp_path / "base")
    weights = lora_of(adapted(model, family))
    own, stranger = mark_in(weights, *weights)
    keeper = fedseal.Fingerprinter(tmp_path / "keys", strength=0.1)
    copies = {name: keeper.issue(weights, to=name) for name in ("north", "south")}
    for suspect, base in list(published(stolen(model, family, copies["south"]), tmp_path)):
        with without_the_libraries():
            assert fedseal.verify(suspect, own, base=base).match_rate > 0.95
            assert not fedseal.verify(suspect, stranger, base=base)
            assert list(fedseal.trace(suspect, tmp_path / "keys", base=base).recipients) == [
                "south"
            ]
    for check, keys in ((fedseal.verify, own), (fedseal.trace, tmp_path / "keys")):
        with pytest.raises(CannotCheck, match="--base"):
            check(tmp_path / "merged", keys)


def test_marks_beside_an_adapter_need_no_base(mark_in, tmp_path):
    tuned = adapted(built("vit", num_labels=10), "vit", modules_to_save=["classifier"])
    weights = tuned.state_dict()
    own, stranger = mark_in(weights, "base_model.model.classifier.modules_to_save.default.weight")
    frozen = next(name for name in weights if name.endswith("base_layer.weight"))
    own_frozen, stranger_frozen = mark_in(weights, frozen)
    tuned.save_pretrained(tmp_path)
    assert fedseal.verify(tmp_path, own) and not fedseal.verify(tmp_path, stranger)
    assert fedseal.verify(weights, own_frozen)
    with pytest.raises(CannotCheck, match="lora_alpha"):
        fedseal.verify(weights, stranger_frozen)
    assert fedseal.verify(tuned.merge_and_unload(), own)


def test_a_second_adapter_in_a_folder_is_not_passed_over(mark_in, tmp_path):
    tuned = adapted(built("llama"), "llama")
    tuned.add_adapter("second", tuned.peft_config["default"])
    second = {name: tensor for name, tensor in lora_of(tuned).items() if ".second." in name}
    own, _ = mark_in(second, *second)
    tuned.save_pretrained(tmp_path)
    assert fedseal.verify(tmp_path, own).tries == 2
    assert fedseal.verify(tmp_path / "second", own).tries == 1
    assert fedseal.verify(tuned, own).tries == 2


def test_a_folder_as_the_model_runs_an_adapter(challenged, tmp_path):
    (model := built("vit", num_channels=1, num_labels=10)).save_pretrained(tmp_path / "base")
    (tuned := adapted(model, "vit")).save_pretrained(tmp_path / "adapter")
    images = torch.rand(5, 1, 12, 12)
    (runnable,) = open_suspect(tmp_path / "adapter").runnable(tmp_path / "base")
    found = torch.from_numpy(runnable.answers(images)["logits"]).float()
    torch.testing.assert_close(found, tuned(images).logits)
    assert not fedseal.verify(tmp_path / "adapter", challenged()[0], model=str(tmp_path / "base"))


def test_the_hash_covers_every_file_that_is_read(tmp_path):
    (model := built("llama")).save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    adapted(model, "llama").save_pretrained(tmp_path / "adapter")
    for folder in (tmp_path / "shards", tmp_path / "adapter"):
        seen = {open_suspect(folder).sha256}
        assert open_suspect(shutil.copytree(folder, tmp_path / folder.name[0])).sha256 in seen
        files = [
            f for f in folder.iterdir() if f.name not in ("README.md", "generation_config.json")
        ]
        for file in files:
            content = file.read_bytes()
            file.write_bytes(content + b" " if file.suffix == ".json" else content[:-2] + b"\1\1")
            seen.add(open_suspect(folder).sha256)
        assert len(seen) == len(files) + 1
    order = ("adapter_model.safetensors", "adapter_config.json")
    lines = "".join(f"{hashlib.sha256((folder / n).read_bytes()).hexdigest()}\n" for n in order)
    assert open_suspect(folder).sha256 == hashlib.sha256(lines.encode()).hexdigest()


def test_a_damaged_folder_could_not_be_checked(tmp_path):
    built("llama").save_pretrained(tmp_path, max_shard_size="40KB")
    min(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(CannotCheck, match="which is missing"):
        open_suspect(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    for content, cause in (({"weight_map": {"a": "../b"}}, "outside its folder"), ([], "damaged")):
        index.write_text(json.dumps(content))
        with pytest.raises(CannotCheck, match=cause):
            open_suspect(tmp_path)
