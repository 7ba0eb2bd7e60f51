"""Copies, the record, and taking offsets off uploads."""

import json

import pytest
import torch
from support import assert_close

from fedseal import FedsealError, Fingerprinter
from fedseal.fingerprints.folder import KeeperFolder


def weights_of(seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"body.weight": (64, 100), "body.bias": (64,), "head.weight": (10, 64)}
    weights = {n: torch.randn(s, generator=generator).to(dtype) for n, s in shapes.items()}
    return weights | {"steps": torch.tensor(3)}


def test_a_copy_differs_by_the_strength_in_matrices_alone(tmp_path):
    weights = weights_of()
    copy = Fingerprinter(tmp_path, 0.1).issue(weights, to="north")
    assert_close(weights, weights_of(), 0)
    assert list(copy) == list(weights)
    moved = {name: float((copy[name] - weights[name]).float().square().mean()) for name in copy}
    assert moved["body.weight"] ** 0.5 == pytest.approx(0.1, rel=0.05)
    assert moved["head.weight"] ** 0.5 == pytest.approx(0.025, rel=0.15)
    assert moved["body.bias"] == moved["steps"] == 0


def test_the_same_folder_gives_the_same_copy_and_all_else_an_independent_one(tmp_path):
    def offset(folder, name, weights):
        copy = Fingerprinter(tmp_path / folder).issue(weights, to=name)
        return (copy["body.weight"] - weights["body.weight"]).flatten()

    first = offset("a", "Zoë", weights_of())
    assert torch.equal(first, offset("a", " Zoe\u0308 ", weights_of()))
    next_round = weights_of() | {"body.bias": torch.zeros(64)}
    others = [("a", "south", weights_of()), ("b", "Zoë", weights_of()), ("a", "Zoë", next_round)]
    for other in others:
        assert abs(torch.cosine_similarity(first, offset(*other), 0)) < 0.08


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_an_untrained_upload_is_restored_exactly(tmp_path, dtype):
    weights = weights_of(dtype=dtype)
    copy = Fingerprinter(tmp_path).issue(weights, to="north")
    assert not torch.equal(copy["body.weight"], weights["body.weight"])
    assert_close(Fingerprinter(tmp_path).restore(copy, sender="north", sent=weights), weights, 0)


def test_the_survivors_offsets_come_off_a_weighted_mean(tmp_path):
    keeper, weights = Fingerprinter(tmp_path), weights_of()
    a, b, _ = (keeper.issue(weights, to=name)["body.weight"] for name in "abc")
    mean = {"body.weight": (3 * a + b) / 4 + 1}
    restored = keeper.restore_mean(mean, {"a": 30, "b": 10}, sent=weights)
    assert_close(restored, {"body.weight": weights["body.weight"] + 1}, 1e-5)


def test_frozen_and_tied_tensors(tmp_path):
    weights = weights_of()
    weights["tied.weight"] = weights["body.weight"]
    copy = Fingerprinter(tmp_path, frozen=["head.*"]).issue(weights, to="north")
    assert torch.equal(copy["head.weight"], weights["head.weight"])
    assert torch.equal(copy["tied.weight"], copy["body.weight"])
    assert not torch.equal(copy["body.weight"], weights["body.weight"])


def test_bad_input_is_refused_with_its_cause(tmp_path):
    keeper, weights = Fingerprinter(tmp_path), weights_of()
    copy = keeper.issue(weights, to="north")
    broken = weights | {"head.weight": torch.full((10, 64), torch.nan)}
    cases = {
        "Did you mean 'north'": lambda: keeper.restore(copy, sender="nort", sent=weights),
        "no copy of this model": lambda: keeper.restore(copy, sender="north", sent=copy),
        "head.weight of the upload holds NaN": lambda: keeper.restore(broken, "north", weights),
        "head.weight of the model holds NaN": lambda: keeper.issue(broken, to="north"),
        "shape": lambda: keeper.restore({"body.weight": torch.ones(2, 2)}, "north", weights),
        "printable": lambda: keeper.issue(weights, to="two\nlines"),
        "state_dict": lambda: keeper.issue(torch.nn.Linear(2, 2), to="north"),
        "quantised": lambda: keeper.issue({"w": torch.ones(9, 9, dtype=torch.int8)}, to="north"),
        "strength": lambda: Fingerprinter(tmp_path, strength=0),
    }
    for cause, call in cases.items():
        with pytest.raises(FedsealError, match=cause):
            call()


def test_secrets_are_private_and_a_line_cut_by_a_kill_loses_nothing(tmp_path):
    Fingerprinter(tmp_path).issue(weights_of(), to="north", round=7)
    for path in [tmp_path / "secret.json", *(tmp_path / "models").iterdir()]:
        assert path.stat().st_mode & 0o777 == 0o600
    with (tmp_path / "record.jsonl").open("a") as record:
        record.write('{"event": "issued", "mod')
    Fingerprinter(tmp_path).issue(weights_of(), to="south")
    (model,) = KeeperFolder(tmp_path).models.values()
    assert model.recipients == {"north": 7, "south": 1}
    secret = json.loads((tmp_path / "secret.json").read_text())["secret"]
    assert secret not in (tmp_path / "record.jsonl").read_text()


def test_two_keepers_can_share_a_folder(tmp_path):
    first, second = Fingerprinter(tmp_path), Fingerprinter(tmp_path)
    copy = first.issue(weights_of(), to="north")
    second.issue(weights_of(1), to="south")
    assert_close(second.restore(copy, "north", weights_of()), weights_of(), 0)
    assert KeeperFolder(tmp_path).recipients == ["north", "south"]


def test_the_disk_budget_drops_the_oldest_models(tmp_path):
    keeper = Fingerprinter(tmp_path, budget_mb=0.07)
    for seed in range(4):
        keeper.issue(weights_of(seed), to="north")
    assert [m.stored for m in KeeperFolder(tmp_path).models.values()] == [False, False, True, True]
    assert len(list((tmp_path / "models").iterdir())) == 2
    with pytest.raises(FedsealError, match="disk budget"):
        keeper.issue({"weight": torch.randn(200, 200)}, to="north")
