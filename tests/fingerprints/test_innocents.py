"""Habits of clients and servers that leave an innocent member's offset in the server's models."""

from itertools import pairwise

import pytest
import torch
from accusations import hear
from habits import Federation, mixed
from safetensors.torch import save_file
from support import cli

import fedseal
from fedseal import FedsealError, Fingerprinter
from fedseal.fingerprints import scoring
from tests.fingerprints.test_tracing import mean, network, trained

NAMES = ["north", "south", "east", "west"]


def federate(folder, blend=0.0, restore="right", rounds=3):
    """Returns the keeper, and the server's last model, which is not on record."""
    keeper, models, own = Fingerprinter(folder, secret=b"innocents"), [network().state_dict()], {}
    for _ in range(rounds):
        sent, uploads = models[-1], []
        for part, name in enumerate(NAMES):
            copy = keeper.issue(sent, to=name)
            start = mixed((1 - blend, copy), (blend, own.get(name, copy)))
            upload = own[name] = trained(start, part, steps=5)
            if restore != "never":
                against = models[-2:][0] if restore == "wrong round" else sent
                upload = keeper.restore(upload, name, against)
            uploads.append(upload)
        models.append(mean(uploads))
    return keeper, models[-1]


HABITS = {
    "blending": {"blend": 0.5},
    "never restored": {"restore": "never"},
    "restored against the wrong round": {"restore": "wrong round"},
}


@pytest.mark.parametrize("habit", HABITS)
def test_an_outsiders_model_names_no_member(tmp_path, habit, monkeypatch):
    keeper, final = federate(tmp_path, **HABITS[habit])
    suspect = trained(final, 5, steps=30)
    assert not fedseal.trace(suspect, tmp_path)
    copies = {name: keeper.issue(final, to=name) for name in NAMES}
    assert not fedseal.trace(suspect, tmp_path)
    assert fedseal.trace(trained(copies["east"], 5, steps=30), tmp_path).recipients == ("east",)
    # The control: with no allowance for later models, every member is named.
    monkeypatch.setattr(scoring, "explained_by_image", lambda image, *_: 0 * image)
    monkeypatch.setattr(scoring, "precision_of", reshaped(scoring.precision_of))
    assert len(fedseal.trace(suspect, tmp_path).recipients) == 4


def reshaped(precision_of):
    """The same test, but on the first residual alone."""

    def first_only(residual):
        residual.values[-1] = residual.values[0]
        return precision_of(residual)

    return first_only


@pytest.mark.parametrize("seed", [1034, 1039, 1057])
def test_extrapolating_and_training_back_frames_nobody(tmp_path, seed):
    federation = Federation(seed, tmp_path)
    federation.keeper.remember(federation.final)
    for before, after in pairwise(federation.models):
        model = federation.network(mixed((-11, before), (12, after)))
        suspect = federation.trained(model, torch.optim.SGD(model.parameters(), 0.05), 100)
        assert not fedseal.trace(suspect, tmp_path)


@pytest.mark.parametrize("rounds", [1, 3])
def test_the_servers_unrecorded_mean_is_undecided_until_the_user_says_more(tmp_path, rounds):
    keeper, final = federate(tmp_path / "keys", restore="never", rounds=rounds)
    found = fedseal.trace(final, keeper.folder)
    assert not found and found.undecided == 4 and "remember()" in str(found)
    assert len(fedseal.trace(final, keeper.folder, no_uploads=True).recipients) == 4
    save_file(final, file := tmp_path / "final.safetensors")
    claim = cli("claim", file, "--keys", keeper.folder, "--out", tmp_path / "claim")
    assert claim.exit_code == 1 and "--no-uploads" in claim.output
    keeper.remember(final)
    found = fedseal.trace(final, keeper.folder)
    assert not found and not found.undecided


@pytest.mark.parametrize("has_biases", [True, False])
def test_all_recipients_are_named_if_they_merge_copies_that_nobody_trained(tmp_path, has_biases):
    weights = {n: t for n, t in network().state_dict().items() if has_biases or t.ndim > 1}
    keeper = Fingerprinter(tmp_path)
    merged = mean([keeper.issue(weights, to=name) for name in NAMES])
    assert fedseal.trace(merged, tmp_path).recipients == tuple(sorted(NAMES))


def test_a_copy_cannot_be_issued_again_until_its_offset_is_off(tmp_path):
    keeper, model = Fingerprinter(tmp_path), network()
    unmarked = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(copy := keeper.issue(model.state_dict(), to="north"))
    tuned = trained(copy, 0, steps=30)
    for carrying in (model.state_dict(), tuned):
        with pytest.raises(FedsealError, match="still carry the fingerprint of 'north'"):
            keeper.issue(carrying, to="south")
    again = keeper.issue(keeper.restore(tuned, "north", unmarked), to="south")
    assert fedseal.trace(again, tmp_path).recipients == ("south",)
    assert fedseal.trace(copy, tmp_path).recipients == ("north",)


def test_a_renamed_copy_or_one_whose_upload_was_restored_is_refused_too(tmp_path):
    keeper, weights = Fingerprinter(tmp_path), network().state_dict()
    copy = keeper.issue(weights, to="north")
    keeper.restore(trained(copy, 0), "north", weights)
    for carrying in (copy, {f"module.{name}": tensor for name, tensor in copy.items()}):
        with pytest.raises(FedsealError, match="still carry the fingerprint of 'north'"):
            keeper.issue(carrying, to="south")
    renamed = keeper.issue({f"module.{name}": t for name, t in weights.items()}, to="south")
    assert fedseal.trace(renamed, tmp_path).recipients == ("south",)


def test_a_large_member_is_not_named_for_an_aggregate_that_lacks_only_its_restore(tmp_path):
    keeper, weights = Fingerprinter(tmp_path), network().state_dict()
    north, south = (keeper.issue(weights, to=name) for name in NAMES[:2])
    restored = keeper.restore(trained(south, 1), "south", weights)
    found = fedseal.trace(mixed((0.9, trained(north, 0)), (0.1, restored)), tmp_path)
    assert not found and found.undecided == 1
    assert fedseal.trace(north, tmp_path).recipients == ("north",)


def test_a_copy_whose_offset_is_half_of_the_next_model_is_named_if_untouched(tmp_path):
    keeper, weights = Fingerprinter(tmp_path), network().state_dict()
    copies = [keeper.issue(weights, to=name) for name in NAMES[:2]]
    keeper.remember(final := mean([trained(copy, part) for part, copy in enumerate(copies)]))
    assert fedseal.trace(copies[0], tmp_path).recipients == ("north",)
    assert not fedseal.trace(final, tmp_path)
    found = fedseal.trace(trained(copies[0], 5, steps=60, decay=0), tmp_path)
    assert not found and "UNDECIDED" in str(found) and "Restoring every upload" in str(found)


def test_only_what_is_left_of_an_offset_is_taken_off(tmp_path):
    keeper, weights = Fingerprinter(tmp_path), network().state_dict()
    copy = keeper.issue(weights, to="north")
    for share in (0, 0.5, 1):
        upload = mixed((share, copy), (1 - share, weights))
        restored = keeper.restore(upload, "north", weights)
        assert all(torch.allclose(restored[name], weights[name], atol=1e-6) for name in weights)


@pytest.mark.parametrize("spelling", ["Lakeview", "LAKEVIEW.", "\uff4cakeview"])
def test_a_name_that_only_looks_new_is_refused(tmp_path, spelling):
    keeper, weights = Fingerprinter(tmp_path), network().state_dict()
    keeper.issue(weights, to="lakeview")
    with pytest.raises(FedsealError, match="Write 'lakeview'"):
        Fingerprinter(tmp_path).issue(weights, to=spelling)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_no_innocent_is_named_in_a_drawn_federation(seed):
    hearing = hear(seed, ("weights", "queries") if seed < 3 else ("weights",))
    assert hearing.counts["weights: suspects"] >= 6 and not hearing.faults
