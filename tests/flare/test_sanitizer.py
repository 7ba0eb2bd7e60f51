"""`add_sanitizer` in FLARE's own FedAvg, with stock sites in this process."""

import numpy as np
import pytest
from flare_jobs import Sites, TakesTheLast, defence, recipe, saved, tensors
from flare_server import SITES, Job, JobFailed
from nvflare.apis.dxo import DataKind
from nvflare.app_opt.pt.recipes.cyclic import CyclicRecipe
from nvflare.recipe.utils import add_cross_site_evaluation
from safetensors.torch import load_file
from support import assert_close

import fedseal
from fedseal import FedsealError
from fedseal.flare import add_fingerprints, add_sanitizer
from fedseal.registry.registry import load_registry
from fedseal.schemes.sanitizer.server_half import SanitizerServerHalf


@pytest.fixture(autouse=True)
def _relearning_adds_one_to_a_bias(monkeypatch):
    """Real relearning is slow, and is no part of the driver."""

    def finish(half, _):
        half.weights = half.weights | {"out.bias": half.weights["out.bias"] + 1}

    monkeypatch.setattr(SanitizerServerHalf, "finish", finish)


def run(folder, job, answer=None, sites=SITES, **options):
    add_sanitizer(job, defence, folder=folder / "server", when="end", **options)
    return Job(job, folder, answer or Sites(), sites).run()


def assert_relearnt(file, plain):
    expected = saved(plain.model_file)
    expected["out.bias"] += 1
    del expected["norm.num_batches_tracked"]  # which FLARE averages into a float
    assert_close({name: saved(file)[name] for name in expected}, expected, 1e-5)


CASES = {
    "weights": ({"aggregation_weights": {"north": 5}}, DataKind.WEIGHTS),
    "differences": ({"server_expected_format": "pytorch"}, DataKind.WEIGHT_DIFF),
    "a model given by its class": ({"model": {"class_path": "flare_jobs.Net"}}, DataKind.WEIGHTS),
    "own aggregator": ({"aggregator": TakesTheLast()}, DataKind.WEIGHT_DIFF),
}


@pytest.mark.parametrize("case", CASES)
def test_the_job_averages_as_before_and_keeps_only_the_relearnt_model(tmp_path, case):
    options, kind = CASES[case]
    plain = Job(recipe(**options), tmp_path, Sites(kind)).run()
    job = run(tmp_path, recipe(**options), Sites(kind))
    files = list(job.app.glob("*.pt"))
    assert len(files) == 2  # the last model, and the best
    for file in files:
        assert_relearnt(file, plain)
    assert_close(load_file(tmp_path / "server/models/global.safetensors"), saved(files[0]), 0)
    names = load_registry(tmp_path / "server/registry.json").members.names
    assert names == dict(enumerate(SITES))


def test_a_broken_upload_is_left_out(tmp_path):
    def one_breaks(site, *task):
        return Sites(wrap=lambda value: value * (np.nan if site == "west" else 1))(site, *task)

    plain = Job(recipe(min_clients=2), tmp_path, Sites(), SITES[:2]).run()
    assert_relearnt(run(tmp_path, recipe(), one_breaks).model_file, plain)


def test_a_job_without_a_good_upload_fails(tmp_path):
    with pytest.raises(JobFailed, match=r"Nothing was aggregated.*NaN"):
        run(tmp_path, recipe(), Sites(wrap=lambda value: value * np.nan if value.ndim else value))


def test_a_failure_of_the_relearning_fails_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(SanitizerServerHalf, "fault_of_result", lambda _: "A backdoor remains.")
    with pytest.raises(JobFailed, match="A backdoor remains"):
        run(tmp_path, recipe(num_rounds=1))
    assert not (tmp_path / "server/models").exists()


def test_a_restart_goes_on_from_the_checkpoint_and_a_new_site_joins(tmp_path):
    plain = Job(recipe(), tmp_path, Sites()).run()
    run(tmp_path, recipe(num_rounds=1))
    with pytest.raises(JobFailed, match="resume=True"):
        run(tmp_path, recipe())
    job = run(tmp_path, recipe(num_rounds=1), sites=["east", "south", "west"], resume=True)
    after_one_round = plain.sent("south")[1]["hidden.weight"]
    assert np.allclose(job.sent("east")[0]["hidden.weight"], after_one_round, atol=1e-6)
    names = load_registry(tmp_path / "server/registry.json").members.names
    assert names == dict(enumerate([*SITES, "east"]))


@pytest.mark.parametrize("kind", [DataKind.WEIGHTS, DataKind.WEIGHT_DIFF])
def test_with_fingerprints(tmp_path, kind):
    plain, marked, sites = Job(recipe(), tmp_path, Sites(kind)).run(), recipe(), Sites(kind)
    add_fingerprints(marked, folder=tmp_path / "keeper")
    add_cross_site_evaluation(marked)
    job = run(tmp_path, marked, sites)
    assert_relearnt(job.model_file, plain)
    for model in (sites.trained["south"][-1], *job.sent("south", "validate")):
        assert fedseal.trace(tensors(model), tmp_path / "keeper").recipients == ("south",)
    assert fedseal.trace(job.model_file, tmp_path / "keeper").recipients == ()
    tasks = job.sent("south") + job.sent("south", "validate")
    assert len(fedseal.copies(tmp_path / "keeper", to="south")) == len(tasks)
    with pytest.raises(JobFailed, match="is fingerprinted"):
        run(tmp_path, recipe(), resume=True)


def test_what_the_server_could_not_run_is_refused(tmp_path):
    with pytest.raises(FedsealError, match="FedAvgRecipe"):
        add_sanitizer(recipe(CyclicRecipe), defence, folder=tmp_path)
    for data in (defence(), lambda: None):
        with pytest.raises(FedsealError, match="give a function"):
            add_sanitizer(recipe(), data, folder=tmp_path)
    with pytest.raises(FedsealError, match="relearning_step"):
        add_sanitizer(recipe(), defence, folder=tmp_path, relearning_step=1)
    with pytest.raises(JobFailed, match="exclude_vars"):
        run(tmp_path, recipe(exclude_vars="norm"))
