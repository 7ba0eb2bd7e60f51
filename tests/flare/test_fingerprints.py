"""`add_fingerprints` in FLARE's own workflows, with stock sites in this process."""

import json

import numpy as np
import pytest
import torch
from flare_jobs import SCRIPT, Net, Sites, recipe, saved, tensors
from flare_server import SITES, Job, JobFailed
from nvflare.apis.dxo import DXO, DataKind
from nvflare.app_common.np.recipes.fedavg import NumpyFedAvgRecipe
from nvflare.app_opt.pt.lazy_tensor_dict import LazyTensorDict
from nvflare.app_opt.pt.recipes.cyclic import CyclicRecipe
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.app_opt.pt.recipes.fedeval import FedEvalRecipe
from nvflare.app_opt.pt.recipes.fedopt import FedOptRecipe
from nvflare.app_opt.pt.recipes.scaffold import ScaffoldRecipe
from nvflare.app_opt.pt.recipes.swarm import SwarmLearningRecipe
from nvflare.recipe.fed_task import FedTaskRecipe
from nvflare.recipe.utils import add_cross_site_evaluation
from safetensors.torch import save_file
from support import assert_close

import fedseal
from fedseal import FedsealError
from fedseal.flare import add_fingerprints

DIFF = DataKind.WEIGHT_DIFF


def run(folder, job, sites=None, marked=True, **options):
    if marked:
        add_fingerprints(job, folder=folder / "keeper")
    return Job(job, folder, sites or Sites(), **options).run()


def named(folder, model):
    found = fedseal.trace(tensors(model), folder / "keeper")
    assert not found.undecided
    return found.recipients


def rounds_on_record(folder, site):
    return [delivery.round for delivery in fedseal.copies(folder / "keeper", to=site)]


def evaluation(checkpoint):
    return FedEvalRecipe(model=Net(), eval_ckpt=checkpoint, min_clients=3, eval_script=SCRIPT)


CASES = {
    "NumPy weights": ({}, DataKind.WEIGHTS),
    "NumPy differences": ({}, DIFF),
    "PyTorch weights": ({"server_expected_format": "pytorch"}, DataKind.WEIGHTS),
    "PyTorch differences": ({"server_expected_format": "pytorch"}, DIFF),
    "SCAFFOLD": ({"kind": ScaffoldRecipe}, DataKind.WEIGHTS),
    "cyclic": ({"kind": CyclicRecipe}, DataKind.WEIGHTS),
    "FedOpt": ({"kind": FedOptRecipe}, DIFF),
}


@pytest.mark.parametrize("case", CASES)
def test_the_run_is_the_plain_run_and_a_site_is_traced(tmp_path, case):
    options, kind = CASES[case]
    plain = run(tmp_path, recipe(**options), Sites(kind), marked=False)
    sites = Sites(kind)
    job = run(tmp_path, recipe(**options), sites)
    assert_close(saved(job.model_file), saved(plain.model_file), 1e-5)
    own, unmarked = job.sent("south")[-1], plain.sent("south")[-1]
    assert [(n, type(v), v.dtype) for n, v in own.items() if v.ndim] == [
        (n, type(v), v.dtype) for n, v in unmarked.items() if v.ndim
    ]
    assert named(tmp_path, sites.trained["south"][-1]) == ("south",)
    assert named(tmp_path, saved(job.model_file)) == ()
    assert rounds_on_record(tmp_path, "south") == [1, 2]


def test_an_evaluation_alone_gives_out_only_copies(tmp_path):
    torch.save(Net().state_dict(), tmp_path / "model.pt")
    job = run(tmp_path, evaluation(str(tmp_path / "model.pt")))
    assert [named(tmp_path, *job.sent(s, "validate")) for s in SITES] == [(s,) for s in SITES]


def test_a_numpy_job(tmp_path):
    start, sites = np.random.normal(size=(40, 50)).tolist(), Sites()
    job = run(tmp_path, recipe(NumpyFedAvgRecipe, model=start), sites)
    np.savez(tmp_path / "leak.npz", **sites.trained["west"][-1])
    assert fedseal.trace(tmp_path / "leak.npz", tmp_path / "keeper").recipients == ("west",)
    assert named(tmp_path, {"numpy_key": np.load(next(job.root.glob("**/server.npy")))}) == ()


def test_a_site_cannot_take_the_name_of_another(tmp_path):
    job = run(tmp_path, recipe(), claimed=lambda _: "north")
    assert [named(tmp_path, job.sent(site)[-1]) for site in SITES] == [(s,) for s in SITES]


def test_in_cross_site_evaluation_a_model_names_only_the_site_that_holds_it(tmp_path):
    job, sites = recipe(), Sites()
    add_fingerprints(job, folder=tmp_path / "keeper")
    add_cross_site_evaluation(job)
    evaluated = run(tmp_path, job, sites, marked=False).sent("west", "validate")
    assert len(evaluated) > len(SITES)  # each site's model, and the server's
    assert {named(tmp_path, model) for model in evaluated} == {("west",)}
    assert named(tmp_path, sites.trained["north"][0]) == ("north",)


def test_a_restarted_server_goes_on_with_the_same_keeper(tmp_path):
    sites = Sites()

    def until_the_second_round(site, name, task):
        if site == "west" and task.get_header("current_round") == 1:
            raise KeyboardInterrupt
        return sites(site, name, task)

    first = recipe()
    add_fingerprints(first, folder=tmp_path / "keeper")
    killed = Job(first, tmp_path, until_the_second_round)
    with pytest.raises(KeyboardInterrupt):
        killed.run()
    job = run(tmp_path, recipe(initial_ckpt=str(killed.model_file)), sites)
    assert len(sites.trained["south"]) == 4
    assert {named(tmp_path, model) for model in sites.trained["south"]} == {("south",)}
    assert named(tmp_path, saved(job.model_file)) == ()


def test_results_that_were_offloaded_to_disk(tmp_path):
    def on_disk(tensor):
        folder = tmp_path / f"offload-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        save_file({"t": tensor}, folder / "t")
        kept.append(LazyTensorDict({"t": (str(folder / "t"), "t")}, str(folder)))
        return kept[-1].make_lazy_ref("t")

    kept, options = [], {"server_expected_format": "pytorch", "num_rounds": 1}
    plain = run(tmp_path, recipe(**options), marked=False)
    job = run(tmp_path, recipe(**options), Sites(wrap=on_disk))
    assert_close(saved(job.model_file), saved(plain.model_file), 1e-5)


def test_a_difference_from_a_site_that_kept_its_own_model_brings_no_offset(tmp_path):
    start = Net().state_dict()

    def keeps_its_own(site, name, task):
        change = {key: start[key].numpy() - value for key, value in task["DXO"]["data"].items()}
        return DXO(DIFF, change).to_shareable()

    job = run(tmp_path, recipe(num_rounds=1), keeps_its_own)
    torch.testing.assert_close(saved(job.model_file)["hidden.weight"], start["hidden.weight"])


@pytest.mark.parametrize(
    "result",
    [
        DXO(DataKind.WEIGHTS, {"hidden.weight": np.full((16, 784), np.nan, np.float32)}),
        DXO(DataKind.WEIGHTS, {"hidden.weight": b"encrypted"}),
        DXO(DIFF, {"hidden.weight": np.zeros(3, np.float32)}),
        DXO(DataKind.APP_DEFINED, {"hidden.weight": np.zeros((16, 784), np.float32)}),
    ],
    ids=["NaN", "encrypted", "another shape", "another kind"],
)
def test_a_result_that_cannot_be_restored_is_never_averaged(tmp_path, result, caplog):
    with pytest.raises(JobFailed, match="TASK_RESULT_FILTER_ERROR"):
        run(tmp_path, recipe(), lambda *_: result.to_shareable())
    assert "is refused" in caplog.text and not list(tmp_path.glob("**/FL_global_model.pt"))


def test_a_model_that_cannot_be_marked_stops_the_job_and_is_not_sent(tmp_path):
    tiny = recipe(NumpyFedAvgRecipe, model=[[1, 2], [3, 4]])
    add_fingerprints(tiny, folder=tmp_path / "keeper")
    job = Job(tiny, tmp_path, Sites())
    with pytest.raises(JobFailed, match="can carry a fingerprint"):
        job.run()
    assert job.tasks and not any("DXO" in task for _, _, task in job.tasks)


@pytest.mark.parametrize("unmarked", [[], "task"])
def test_numbers_in_another_form_leave_only_if_the_user_says(tmp_path, unmarked):
    table = {"table": np.random.normal(size=2000).tolist()}
    task = FedTaskRecipe(task_name="task", task_script=SCRIPT, min_clients=3, task_meta=table)
    add_fingerprints(task, folder=tmp_path / "keeper", unmarked=unmarked)
    job = Job(task, tmp_path, lambda *_: DXO(DataKind.METRICS, {"done": 1}).to_shareable())
    with pytest.raises(JobFailed, match="No task of this job" if unmarked else "unmarked="):
        job.run()
    assert any("DXO" in task for _, _, task in job.tasks) == bool(unmarked)


def test_a_model_in_the_meta_data_is_not_sent(tmp_path):
    model = Net().state_dict()
    torch.save({"model": model, "meta_props": {"teacher": model}}, tmp_path / "start.pt")
    with pytest.raises(JobFailed, match="cannot be marked"):
        run(tmp_path, recipe(initial_ckpt=str(tmp_path / "start.pt")))


def test_a_keeper_in_the_workspace_is_refused(tmp_path):
    job = recipe()
    add_fingerprints(job, folder=tmp_path / "keeper")
    job = Job(job, tmp_path, Sites())
    job.components["fedseal_fingerprints"].folder = str(job.app / "keeper")
    with pytest.raises(JobFailed, match="outside it"):
        job.run()
    assert not job.tasks and not (job.app / "keeper").exists()


def test_the_job_holds_no_code_of_fedseals_and_asks_none_of_the_sites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = recipe()
    add_fingerprints(job, folder="keeper")
    job.export("exported")
    assert not list(tmp_path.glob("**/fedseal")) and not (tmp_path / "keeper").exists()
    assert "fedseal" not in next(tmp_path.glob("**/config_fed_client.json")).read_text()
    server = json.loads(next(tmp_path.glob("**/config_fed_server.json")).read_text())
    assert server["components"][-1]["args"]["folder"] == str(tmp_path / "keeper")


def test_recipes_that_cannot_be_fingerprinted_are_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(Net().state_dict(), "start.pt")
    twice = recipe()
    add_fingerprints(twice, folder="keeper")
    refusals = [
        ("only once", twice),
        ("among themselves", recipe(SwarmLearningRecipe)),
        ("not Net", Net()),
        ("absolute path", evaluation("start.pt")),
        ("absolute path", recipe(NumpyFedAvgRecipe, model=None, initial_ckpt="start.pt")),
    ]
    for kind in (FedAvgRecipe, CyclicRecipe, FedOptRecipe, ScaffoldRecipe):
        refusals.append(("absolute path", recipe(kind, initial_ckpt="start.pt")))
    for cause, job in refusals:
        with pytest.raises(FedsealError, match=cause):
            add_fingerprints(job, folder="keeper")
