"""A large model is traced on a secret sample, with every protection of the whole test."""

from dataclasses import replace

import pytest
import torch

import fedseal
from fedseal.errors import CannotCheck
from fedseal.fingerprints import scoring
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.history import history_of
from fedseal.fingerprints.readings import readings_of
from fedseal.fingerprints.sampling import Extent, Sampling, width_of
from fedseal.formats.lazy_weights import LazyTensor, LazyWeights
from fedseal.suspects.opening import open_suspect


def named(suspect, vendor, **options):
    return fedseal.trace(suspect, vendor.keys, **options).recipients


def test_a_copy_is_named_from_a_part_and_the_unmarked_model_names_nobody(vendor):
    found = fedseal.trace(vendor.copies["north"], vendor.keys)
    assert found.recipients == ("north",) and found.conclusive
    assert found.leaks[0].share == pytest.approx(1, abs=0.05)
    assert "screened on a secret 16" in found.unchecked[0]
    assert named(vendor.weights, vendor) == ()


def test_only_ranges_are_read(vendor, monkeypatch):
    monkeypatch.setattr("fedseal.formats.lazy_weights._MOST_VALUES_CHECKED", 0)
    read = set()

    def entry(name, tensor):
        def read_range(start, stop):
            read.add((name, start, stop))
            return tensor.flatten()[start:stop]

        return LazyTensor(tuple(tensor.shape), pytest.fail, read_range=read_range)

    suspect = LazyWeights({n: entry(n, t) for n, t in vendor.copies["east"].items()})
    assert named(suspect, vendor) == ("east",)
    assert sum(stop - start for _, start, stop in read) < suspect.size / 4


def test_a_thief_who_keeps_only_a_part_is_named(vendor):
    copy = vendor.copies["south"]
    layer = {name: tensor for name, tensor in copy.items() if ".layers.2." in name}
    assert named(layer, vendor) == ("south",)
    name = "model.layers.1.self_attn.k_proj.weight"
    assert named(vendor.base | {name: copy[name]}, vendor) == ("south",)
    later_rows = {
        n: torch.cat([vendor.base[n].chunk(2)[0], t.chunk(2)[1]]) for n, t in copy.items()
    }
    assert named(later_rows, vendor) == ("south",)


def test_cleaning_the_sample_of_another_seed_does_not_help(vendor):
    history = history_of(KeeperFolder(vendor.keys))
    shapes = history.models[0].lazy.only(history.models[0].marking.scales).shapes
    guessed = replace(history.sampling, seed=bytes(32))
    cleaned = {name: tensor.clone() for name, tensor in vendor.copies["east"].items()}
    for name, blocks in guessed.everything_read(shapes).items():
        for block in blocks:
            part = slice(block.start, block.stop)
            cleaned[name].view(-1)[part] = vendor.weights[name].view(-1)[part]
    assert named(cleaned, vendor) == ("east",)


def test_innocent_scores_on_a_sample_are_standard_normal(vendor, monkeypatch):
    monkeypatch.setattr(scoring, "SCREENING_BUDGET", 1e7)
    history = history_of(KeeperFolder(vendor.keys)).within(Extent(1 << 17, 8))
    model = replace(history.models[0], secrets={str(n): n.to_bytes(32) for n in range(1000)})
    (reading,) = readings_of(open_suspect(vendor.copies["east"]), [model], history.sampling).each
    scores = scoring.scores_of(reading, replace(history, models=(model,)), [model])
    z = torch.tensor([score.z for score in scores])
    assert abs(z.mean()) < 0.16 and abs(z.std() - 1) < 0.12 and z.abs().max() < 5


def test_a_faint_fingerprint_is_settled_on_more_of_the_weights(vendor):
    def faint(name, tensor):
        offset = vendor.copies["north"][name] - tensor
        return tensor + 0.018 * offset + 0.001 * torch.randn_like(tensor)

    suspect = {name: faint(name, tensor) for name, tensor in vendor.weights.items()}
    found = fedseal.trace(suspect, vendor.keys)
    assert found.recipients == ("north",) and found.leaks[0].z > 16


def test_an_uploader_is_not_blamed_for_the_model_that_its_upload_went_into(vendor):
    def trained(weights):
        return {name: t + 0.001 * torch.randn_like(t) for name, t in weights.items()}

    uploads = [trained(copy) for copy in vendor.copies.values()]
    mean = {name: sum(upload[name] for upload in uploads) / 3 for name in vendor.weights}
    unrecorded = fedseal.trace(mean, vendor.keys)
    assert not unrecorded and unrecorded.undecided == 3
    sold = vendor.keeper.issue(mean, "customer")
    assert named(trained(mean), vendor) == ()
    assert named(trained(sold), vendor) == ("customer",)


def test_the_leading_directions_name_a_thief_who_cleaned_with_the_base(vendor):
    def cleaned(name, tensor):
        if tensor.ndim == 1:
            return tensor
        left, sizes, right = torch.svd_lowrank(tensor - vendor.base[name], 6, 4)
        kept = left[:, :2] * sizes[:2] @ right[:, :2].T
        return vendor.base[name] + kept

    suspect = {name: cleaned(name, tensor) for name, tensor in vendor.copies["east"].items()}
    assert named(suspect, vendor, base=vendor.base) == ("east",)


def test_renamed_and_shifted_layers_are_found(vendor):
    copy = vendor.copies["north"]
    renamed = {f"t{place}": tensor for place, tensor in enumerate(copy.values())}
    found = fedseal.trace(renamed, vendor.keys)
    assert found.recipients == ("north",) and "renamed" in found.notes[0]
    moved = {n.replace("layers.3", "layers.0"): t for n, t in copy.items() if "layers.3" in n}
    assert named(moved, vendor) == ("north",)


def permuted(weights):
    order = torch.randperm(256)
    writes = ("o_proj.weight", "down_proj.weight", "norm.weight")
    return {n: t[order] if n.endswith(writes) else t[:, order] for n, t in weights.items()}


def test_a_permuted_stream_is_undone_on_a_few_matrices(vendor, tmp_path):
    suspect = permuted(vendor.copies["south"])
    found = fedseal.trace(suspect, vendor.keys)
    assert found.recipients == ("south",) and found.conclusive
    assert named(permuted(vendor.weights), vendor) == ()


def test_a_suspect_that_is_not_recognised_cannot_be_checked(vendor):
    with pytest.raises(CannotCheck, match="a disguise was sought on only"):
        named({name: 0.02 * torch.randn_like(t) for name, t in vendor.weights.items()}, vendor)


def test_a_damaged_piece_is_noticed_and_lost_hashes_are_made_again(vendor):
    (model,) = vendor.keys.glob("models/*.safetensors")
    content = model.read_bytes()
    model.write_bytes(content[: len(content) // 2].ljust(len(content), b"\1"))
    with pytest.raises(CannotCheck, match="does not match its hash"):
        named(vendor.copies["east"], vendor)
    model.write_bytes(content)
    model.with_suffix(".pieces").write_bytes(b"lost")
    assert named(vendor.copies["east"], vendor) == ("east",)


def test_blocks_are_whole_rows_that_never_overlap_and_keep_to_the_extent():
    for _ in range(30):
        sizes = [torch.randint(1, 3000, (int(torch.randint(1, 4, ())),)) for _ in range(40)]
        shapes = {str(place): tuple(size.tolist()) for place, size in enumerate(sizes)}
        drawn = Sampling(Extent(1 << 26, 30), torch.randn(8).numpy().tobytes()).blocks(shapes)
        assert len(drawn) == 30
        assert sum(len(block) for own in drawn.values() for block in own) <= 1.5 * (1 << 26)
        for name, own in drawn.items():
            edges = [edge for block in own for edge in (block.start, block.stop)]
            assert edges == sorted(edges) and edges[-1] <= torch.Size(shapes[name]).numel()
            assert not any(edge % width_of(shapes[name]) for edge in edges)
