"""Claimants who cheat, against a stranger's fine-tune of a public model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, cli, sample
from torch import nn
from torch.nn import functional as F

import fedseal
from fedseal import CannotCheck
from fedseal.disputes.claims import Claim
from fedseal.disputes.judging import judge
from fedseal.disputes.leak_grounds import IssuedCopy, LeakGrounds
from fedseal.fingerprints.copies import marked_tensors
from fedseal.fingerprints.marking import Marking, model_hash, tensor_hashes
from fedseal.fingerprints.planning import plan_marking
from fedseal.models.weights import weights_of
from fedseal.registry.keys import public_key
from fedseal.simulation.attacks.false_claims import ordinary_key, put_forward, rescaled_to_fit
from fedseal.statistics import explained_by_base
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.placement import private_mark

V1 = ROOT / "tests/stored/v1"
SECRET = bytes(32)


@pytest.fixture(scope="module")
def models():
    """A public model, and the innocent one that was tuned from it on other images."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(196, 320), nn.ReLU(), nn.Linear(320, 10))
    images, labels = sample()
    stages = []
    for part, rate in ((torch.arange(1500), 0.2), (torch.arange(1500, 2000), 0.02)):
        optimiser = torch.optim.SGD(model.parameters(), rate)
        for batch in part.split(25):
            optimiser.zero_grad()
            F.cross_entropy(model(F.avg_pool2d(images[batch], 2)), labels[batch]).backward()
            optimiser.step()
        stages.append(weights_of(model))
    return stages


@pytest.mark.slow
def test_fedseal_attack_makes_both_false_claims_and_both_fail(tmp_path):
    run = shutil.copytree(V1 / "sanitizer", tmp_path / "run")
    result = cli("attack", run, "--only", "fitted key", "--only", "fitted reference")
    claims = json.loads((run / "attacks.json").read_text())["false_claims"]
    assert [claim["claim"] for claim in claims] == ["fitted key", "fitted reference"]
    for claim in claims:
        assert claim["verified"] and not claim["conclusive"] and not claim["verified_with_base"]
        assert f"{claim['claim']} is only an indication, and fails with --base" in result.output


def test_a_fitted_reference_matches_every_bit_and_is_never_conclusive(models, tmp_path):
    public, innocent = models
    key = ordinary_key(public, "3.weight")
    reference = rescaled_to_fit(public, key.mark)
    assert not fedseal.verify(innocent, key)
    found = put_forward(key, innocent, public, reference=reference)
    assert found["p_value"] < 1e-24 and not (found["conclusive"] or found["verified_with_base"])
    first_line = str(fedseal.verify(innocent, key, reference=reference)).splitlines()[0]
    assert "indication" in first_line and "reference" in first_line

    files = {name: tmp_path / f"{name}.safetensors" for name in ("public", "innocent", "reference")}
    for weights, file in zip((public, innocent, reference), files.values()):
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, file)
    key.save(tmp_path / "own.key")
    options = ["--key", tmp_path / "own.key", "--reference", files["reference"]]
    cli("claim", files["innocent"], *options, "--out", claim := tmp_path / "own.claim")
    finding = judge([claim], files["innocent"])
    assert finding.verified and not finding.conclusive
    assert not judge([claim], files["innocent"], base=files["public"]).verified


def test_an_honest_mark_stays_conclusive_with_a_reference_and_a_base(models):
    public, tuned = models
    key, own = ordinary_key(public, "3.weight"), dict(tuned)
    key.mark.project(own)
    assert fedseal.verify(own, key, reference=own, base=public).conclusive
    # A reference through which the base fits too must not cost an honest owner the verdict.
    assert fedseal.verify(own, key, reference=rescaled_to_fit(public, key.mark), base=public)


def test_a_mark_that_was_planted_in_the_public_model_is_not_verified(models):
    public, innocent = map(dict, models)
    key = ordinary_key(public, "3.weight")
    tuning = innocent["3.weight"] - public["3.weight"]
    key.mark.project(public)
    innocent["3.weight"] = public["3.weight"] + tuning
    assert fedseal.verify(innocent, key)
    assert "public model shows" in fedseal.verify(innocent, key, base=public).headline


def test_a_damaged_base_gives_no_verdict(models):
    public = models[0]
    with pytest.raises(CannotCheck, match="NaN"):
        damaged = public | {"3.weight": public["3.weight"] * torch.nan}
        fedseal.verify(public, ordinary_key(public, "3.weight"), base=damaged)


def test_a_key_that_was_fitted_just_short_of_a_verdict_is_still_explained_by_the_base():
    assert explained_by_base(9e-7, 2e-5) and not explained_by_base(1e-30, 2e-5)
    assert not explained_by_base(9e-7, 0.3)


def test_a_challenge_of_blank_images_is_only_an_indication():
    """Its normalisation blanks each image, and a search found 9 of 12 labels to be one class."""
    blank = {"cells": 1, "normalisation": {"mean": [0], "std": [1e9]}}
    secret = (6250815).to_bytes(32)
    challenge = Challenge(secret=secret, shape=(1, 8, 8), classes=10, count=12, **blank)
    public, innocent = (V1 / f"sanitizer/models/{n}.safetensors" for n in ("undefended", "global"))
    key = ordinary_key(load_file(public), min(n for n in load_file(public) if "weight" in n))
    key = key.model_copy(update={"mark": None, "challenge": challenge})
    found = put_forward(key, innocent, public)
    assert found["verified"] and not found["conclusive"] and not found["verified_with_base"]
    with pytest.raises(CannotCheck, match="--model"):
        fedseal.verify(lambda images: torch.full([len(images)], 5), key, base=load_file(public))


def test_a_merged_adapter_is_only_as_sound_as_its_base_and_the_verdict_says_so(models):
    public, innocent = models
    adapter = {"1.lora_A.weight": torch.randn(8, 196), "1.lora_B.weight": torch.zeros(320, 8)}
    mark = private_mark(SECRET, {name: tuple(t.shape) for name, t in adapter.items()}, 100, 0.5)
    mark.project(adapter)
    update = adapter["1.lora_B.weight"] @ adapter["1.lora_A.weight"]
    key = ordinary_key(public, "3.weight").model_copy(update={"mark": mark})
    shaped = fedseal.verify(innocent, key, base=public | {"1.weight": public["1.weight"] - update})
    assert shaped and "claimant had no hand in" in str(shaped)
    assert not fedseal.verify(innocent, key, base=public)


def leak_claimed(weights, marking, path):
    copy = IssuedCopy.of(marking, recipient="north", round=0, secret=SECRET)
    grounds = LeakGrounds(copies=(copy,), tries=1)
    claim = Claim(claimant=public_key(SECRET), made="today", suspect="theirs", grounds=grounds)
    claim.signed(SECRET).save(path, {marking.sha256: weights})
    return [path]


def test_an_issuer_cannot_work_back_from_an_innocent_model(models, tmp_path):
    public, innocent = models
    marking, file = plan_marking(public, tensor_hashes(public), 0.1), tmp_path / "leak.claim"
    copy = public | dict(marked_tensors(public, marking, SECRET))
    assert judge(leak_claimed(public, marking, file), copy).conclusive

    # It takes the offset off the innocent model, and calls the result its unmarked one.
    fitted = {name: innocent[name] - (copy[name] - public[name]) for name in public}
    with pytest.raises(CannotCheck, match="does not match its hash"):
        judge(leak_claimed(fitted, marking, file), innocent)
    rehashed = Marking(model_hash(tensor_hashes(fitted)), marking.scales, {}, marking.relative)
    assert not judge(leak_claimed(fitted, rehashed, file), innocent).verified


@pytest.mark.slow
def test_an_issuer_cannot_multiply_a_lucky_score_by_tying_tensors(models, tmp_path):
    public, innocent = ({str(n): model["3.weight"].clone() for n in range(36)} for model in models)
    ties, chances = {str(n): "0" for n in range(1, 36)}, []
    for scale in (1e-3, 2e-3, 3e-3, 4e-3, 5e-3, 6e-3):
        marking = Marking(model_hash(tensor_hashes(public)), {"0": scale}, ties)
        finding = judge(leak_claimed(public, marking, tmp_path / "leak.claim"), innocent)
        chances.append(finding.rulings[0].outcome.p_value)
    assert 1e-4 < min(chances) < 0.9
