"""Screening names a leaker from a few ranges, and says "nobody" only if it could have seen one."""

import json

import gguf
import pytest
import torch
from safetensors.torch import save_file
from support import cli

import fedseal
from fedseal.fingerprints.hub import screening, whole_matrices

pytestmark = pytest.mark.usefixtures("as_if_large")


def size_of(weights):
    return sum(tensor.nbytes for tensor in weights.values())


def was_downloaded(hub):
    return any(path.startswith("/storage") and not span for path, span in hub.requests)


def ranges_read(hub):
    return {request for request in hub.requests if request[1] and "/storage" in request[0]}


def mixed(issued, share, noise=0.0):
    """A share of south's offset, under noise that is relative to the weights."""
    return {
        name: tensor.lerp(issued.copies["south"][name], share)
        + noise * tensor.std() * torch.randn_like(tensor)
        for name, tensor in issued.unmarked.items()
    }


def test_a_leak_in_shards_is_named_from_a_few_ranges(hub, push, issued):
    address = push("thief/leak", {n: t.bfloat16() for n, t in issued.copies["south"].items()})
    found = json.loads(cli("trace", "hf://thief/leak", "--keys", issued.keys, "--json").stdout)
    assert found["recipients"] == ["south"] and found["conclusive"] and found["suspect"] == address
    assert hub.bytes_served < size_of(issued.unmarked) / 2 / 8


@pytest.mark.parametrize("noise", [0, 0.1])
def test_nobody_is_named_by_a_relative_of_the_unmarked_model(hub, push, issued, noise):
    address = push("lab/tuned", mixed(issued, 0, noise))
    found = fedseal.trace("hf://lab/tuned", issued.keys)
    assert not found and "NOT TRACED" in str(found) and address in str(found)
    assert "would have shown" in str(found)
    assert hub.bytes_served < size_of(issued.unmarked) / 8


def test_the_ranges_depend_on_the_secret_and_on_the_commit(hub, push, issued, tmp_path):
    def spans(keys):
        hub.requests.clear()
        fedseal.trace("hf://a/b", keys)
        return {span for _, span in ranges_read(hub)}

    fedseal.Fingerprinter(tmp_path / "other").issue(issued.unmarked, to="north")
    push("a/b", issued.unmarked)
    first = spans(issued.keys)
    assert first == spans(issued.keys) != spans(tmp_path / "other")
    push("a/b", issued.unmarked)  # a host that saw which ranges were read gains nothing by it
    assert first != spans(issued.keys)


def test_more_is_read_only_if_somebody_stands_out(hub, push, issued):
    served = {}
    for share in (0, 0.02):
        hub.bytes_served = 0
        found = fedseal.trace(push("a/b", mixed(issued, share, noise=0.05)), issued.keys)
        served[found.recipients] = hub.bytes_served
    assert served["south",] > 2 * served[()]


def permuted(weights):
    order = torch.randperm(256)
    return {
        name: tensor[order]
        if name.endswith(("o_proj.weight", "down_proj.weight"))
        else tensor[..., order]
        for name, tensor in weights.items()
    }


def behind_clean_layers(issued):
    """The first layers are the unmarked model's, and two of a copy are stacked on them."""
    stacked = {
        name.replace("layers.4", "layers.6").replace("layers.5", "layers.7"): tensor
        for name, tensor in issued.copies["south"].items()
    }
    return stacked | issued.unmarked


@pytest.mark.parametrize("form", ["permuted", "stacked", "drowned", "unrelated"])
def test_a_screening_that_was_blind_never_says_nobody(hub, push, issued, form):
    weights = {
        "permuted": lambda: permuted(issued.copies["south"]),
        "stacked": lambda: behind_clean_layers(issued),
        "drowned": lambda: mixed(issued, 0, noise=0.9),
        "unrelated": lambda: issued.another,
    }[form]()
    (row,) = fedseal.scan(push("a/b", weights), issued.keys, download=0).rows
    is_found = form == "stacked" and row.result == "traced"
    assert is_found or (row.result == "not checked" and "fedseal trace hf://a/b@" in row.cause)
    assert not was_downloaded(hub)


def test_a_disguised_leak_is_downloaded_and_named(hub, push, issued):
    found = fedseal.trace(push("a/b", permuted(issued.copies["south"])), issued.keys)
    assert found.recipients == ("south",) and was_downloaded(hub)


def test_a_leak_beside_a_clean_model_is_not_overlooked(hub, issued, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    save_file(issued.unmarked, folder / "model.safetensors")
    (folder / "figure.png").write_bytes(bytes(100_000))
    (folder / "notes.dat").write_bytes(b"notes " * 20_000)
    hub.publish("a/b", folder)
    assert not fedseal.trace("hf://a/b", issued.keys)
    torch.save(issued.copies["north"], folder / "notes.dat")
    hub.publish("a/b", folder)
    assert fedseal.trace("hf://a/b", issued.keys).recipients == ("north",)
    assert {
        path.rpartition("/")[2] for path, span in hub.requests if "/storage" in path and not span
    } == {"notes.dat"}


def test_a_server_that_ignores_ranges_gives_the_same_answer(hub, push, issued):
    hub.serves_ranges = False
    assert fedseal.trace(push("a/b", issued.copies["south"]), issued.keys).recipients == ("south",)


def test_a_base_on_the_hub_is_pinned_and_an_adapter_is_merged_into_it(hub, push, issued, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {"lora_A": torch.randn(4, 256) / 100, "lora_B": torch.randn(256, 4) / 100}
    save_file(
        {f"{layer}.{n}.weight": t for n, t in factors.items()}, folder / "adapter_model.safetensors"
    )
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    hub.publish("thief/adapter", folder)
    base = push("thief/base", issued.copies["south"])
    with pytest.raises(fedseal.CannotCheck, match="--base"):
        fedseal.trace("hf://thief/adapter", issued.keys)
    found = fedseal.trace("hf://thief/adapter", issued.keys, base="hf://thief/base")
    assert found.recipients == ("south",) and found.base == base


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [256, 256], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1 << 20, 1 << 20], "data_offsets": [0, 4 << 40]},
        {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]},
        [],
    ],
)
def test_a_lying_header_is_refused_without_a_download(hub, issued, tmp_path, entry):
    header = json.dumps({"model.layers.0.self_attn.q_proj.weight": entry}).encode()
    file = tmp_path / "model.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(1 << 20))
    hub.publish("a/b", file)
    with pytest.raises(fedseal.CannotCheck, match="truncated or damaged"):
        fedseal.trace("hf://a/b", issued.keys)
    assert hub.bytes_served < 50_000


def test_innocents_scores_stay_standard_normal(hub, push, issued, tmp_path):
    keeper = fedseal.Fingerprinter(tmp_path / "keys")
    small = {name: issued.unmarked[name] for name in issued.unmarked if "layers.0" in name}
    copies = [keeper.issue(small, to=f"member-{number}") for number in range(150)]
    found = fedseal.trace(push("a/b", dict(copies[0])), tmp_path / "keys")
    others = torch.tensor([z for name, z in found.scores.items() if name != "member-0"])
    assert found.recipients == ("member-0",) and not was_downloaded(hub)
    assert others.square().mean().sqrt() == pytest.approx(1, abs=0.2)
    assert found.tries >= 2 * 150 * len(screening.EXTENTS)


def write_gguf(weights, file, kind, most_tensors=0):
    """As llama.cpp's converter and quantiser would, with `most_tensors` in each file if split."""
    writer = gguf.GGUFWriter(file, "llama", split_max_tensors=most_tensors)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 6)
    for name, tensor in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.view(-1, 2, 32, 256).transpose(1, 2).reshape(tensor.shape)
        own = gguf.GGMLQuantizationType[kind if tensor.ndim > 1 else "F32"]
        stored = gguf.quantize(tensor.numpy(), own)
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_each_quantisation_in_a_repository_is_screened(hub, issued, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    write_gguf(issued.unmarked, folder / "model-F16.gguf", "F16")
    write_gguf(issued.unmarked, folder / "model-Q8_0.gguf", "Q8_0")
    hub.publish("a/b", folder)
    assert not fedseal.trace("hf://a/b", issued.keys)
    write_gguf(issued.copies["south"], folder / "model-Q4_0.gguf", "Q4_0", most_tensors=20)
    commit = hub.publish("a/b", folder)
    found = fedseal.trace("hf://a/b", issued.keys)
    assert found.recipients == ("south",) and found.conclusive and not was_downloaded(hub)
    assert f"hf://a/b@{commit}/model-Q4_0-00001-of-00002.gguf" in str(found)
    assert fedseal.trace("hf://a/b/model-Q4_0-00002-of-00002.gguf", issued.keys).conclusive


def in_gptq(weights):
    """Eight bits a weight, four weights a word, and one scale for each output."""
    stored = {}
    for name, tensor in weights.items():
        if not name.endswith("_proj.weight"):
            stored[name] = tensor
            continue
        scales, layer = tensor.abs().amax(1) / 127, name.removesuffix("weight")
        codes = (tensor / scales[:, None]).round().add(128).byte()
        stored[f"{layer}qweight"] = codes.view(torch.int32).T
        stored[f"{layer}qzeros"] = torch.full((1, len(tensor)), 127).byte().view(torch.int32)
        stored[f"{layer}scales"] = scales[None]
    return stored


def test_of_transposed_matrices_only_a_few_are_fetched(hub, push, issued, monkeypatch):
    monkeypatch.setattr(whole_matrices, "_USUAL_BYTES", 200_000)
    for weights, named in ((issued.copies["south"], ("south",)), (issued.unmarked, ())):
        hub.bytes_served, stored = 0, in_gptq(weights)
        found = fedseal.trace(push("a/b", stored), issued.keys)
        assert found.recipients == named and not any("Layer" in note for note in found.notes)
        assert hub.bytes_served < size_of(stored) / 6
