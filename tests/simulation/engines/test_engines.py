"""Each fast path against its plain twin."""

import copy
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from support import assert_close, global_weights, parties_of, run, sample
from torch import nn

from fedseal.data.examples import from_tensors
from fedseal.federation.messages import Phase, Plan
from fedseal.federation.optimisers import Optimisation
from fedseal.federation.recipe import Job, Recipe
from fedseal.models.architectures import CNN
from fedseal.models.dropout import give_dropout_a_generator
from fedseal.models.layout import find_layout
from fedseal.models.weights import weights_of
from fedseal.simulation.engines import cpu_layers
from fedseal.simulation.engines.batched import BatchedEngine
from fedseal.simulation.engines.choice import choose_engine
from fedseal.simulation.engines.reference import ReferenceEngine
from fedseal.simulation.engines.stacked import StackedEngine, why_not_stacked

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SIZES = 37, 1, 21, 6
CASES = {
    "robwe": {},
    "published loss": {"scheme.preset": "paper"},
    "deep head": {"model.head": ["fc2", "fc3"]},
    "head first": {"model.head": ["conv1", "bn1"]},
    "fedavg": {"scheme.name": "fedavg", "federation.local_epochs": 2},
    "weight decay": {"federation": {"weight_decay": 0.01, "momentum": 0.9}},
}


def unequal_jobs(changes, model=None):
    parties = parties_of({"data.partition": "iid"}, changes, model=model)
    setup = parties.setup
    return setup, [
        Job(client.plan(parties.server.broadcast()), data.subset(torch.arange(size)))
        for client, data, size in zip(parties.clients, setup.shares, SIZES)
    ]


def assert_trains_as_the_reference(engine, setup, jobs, tolerance=2e-4):
    expected = ReferenceEngine(copy.deepcopy(setup.model), setup.recipe).train(jobs)
    with closing(engine):
        for (job, wanted), (_, found) in zip(expected, engine.train(jobs), strict=True):
            assert_close(found, wanted, tolerance)
            assert any(not torch.equal(t, job.plan.weights[name]) for name, t in found.items())


@pytest.mark.parametrize("changes", CASES.values(), ids=CASES)
def test_batched_engine(changes, two_threads):
    setup, jobs = unequal_jobs(changes)
    assert_trains_as_the_reference(BatchedEngine(setup.model, setup.recipe, 4, True), setup, jobs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("changes", CASES.values(), ids=CASES)
def test_stacked_engine(changes, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    setup, jobs = unequal_jobs(changes | {"device": device})
    engine = StackedEngine(setup.model, setup.recipe, 4)
    assert engine.obstacle() is None
    assert_trains_as_the_reference(engine, setup, jobs)


class Awkward(nn.Module):
    """Flattens with `view`, and has a branch that no tracer can follow."""

    def __init__(self, dropout):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 4, 5, 3), nn.BatchNorm2d(4)
        self.hidden, self.out = nn.Linear(256, 32), nn.Linear(32, 10)
        self.dropout = dropout

    def forward(self, x):
        x = self.norm(self.conv(x if x.max() <= 1 else x / 255)).relu()
        return self.out(self.dropout(self.hidden(x.view(len(x), -1)).relu()))


@pytest.mark.parametrize(("dropout", "takes_turns"), [(nn.Dropout, False), (nn.AlphaDropout, True)])
def test_a_users_model(dropout, takes_turns, two_threads, caplog):
    caplog.set_level("INFO", "fedseal")
    torch.manual_seed(0)
    setup, jobs = unequal_jobs({}, Awkward(dropout(0.3)))
    engine = choose_engine("auto", setup.model, setup.recipe, 4, True)
    assert engine.stacks_heads and ("random numbers" in caplog.text) == takes_turns
    assert_trains_as_the_reference(engine, setup, jobs)
    assert "cannot be stacked" in StackedEngine(setup.model, setup.recipe, 4).obstacle()


def test_a_wide_layer_behind_pooling_and_dropout(two_threads):
    torch.manual_seed(0)
    front = nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True), nn.Dropout(0.25)
    model = nn.Sequential(*front, nn.Flatten(), nn.Linear(2304, 256), nn.ReLU(), nn.Linear(256, 10))
    setup, jobs = unequal_jobs({"scheme.name": "fedavg"}, model)
    assert_trains_as_the_reference(BatchedEngine(setup.model, setup.recipe, 4, True), setup, jobs)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(share):
    layer = nn.Dropout(share)
    give_dropout_a_generator(layer).manual_seed(0)
    dropped = layer(torch.ones(7, 3, 99, 101))
    assert float((dropped == 0).float().mean()) == pytest.approx(share, abs=0.005)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.03)


def test_auto_says_why_it_falls_back(caplog):
    caplog.set_level("INFO", "fedseal")
    setup, _ = unequal_jobs({"scheme.name": "fedavg", "model.name": "mlp"})
    assert choose_engine("auto", setup.model, setup.recipe, 4, False).name == "reference"
    assert "reference engine, because their data is fetched" in caplog.text


def test_whole_runs_agree(tmp_path, two_threads):
    for engine in ("reference", "batched"):
        run(tmp_path / engine, {"engine": engine})
    assert_close(global_weights(tmp_path / "reference"), global_weights(tmp_path / "batched"), 1e-3)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_bf16_keeps_the_marks_and_stores_fp32(tmp_path, device):
    summary = run(tmp_path, {"precision": "bf16", "device": device})
    assert all(row["verified"] for row in summary["clients"]) and not summary["flagged"]
    assert global_weights(tmp_path)["fc1.weight"].dtype == torch.float32


def plain_jobs(model, plans, **recipe):
    data = from_tensors(*sample())
    layout, sgd = find_layout(model, data.probe(), None), recipe.pop("sgd", Optimisation())
    weights = weights_of(model, layout.head + layout.body)
    jobs = [Job(Plan(n, 0, weights, plan), data.first(22 + n)) for n, plan in enumerate(plans)]
    return SimpleNamespace(model=model, recipe=Recipe(layout, data.probe(), sgd, 0, **recipe)), jobs


def frozen_front():
    torch.manual_seed(0)
    front = nn.Flatten(), nn.Linear(784, 16).requires_grad_(False)
    return nn.Sequential(*front, nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 10))


@pytest.mark.parametrize("first", [Phase("head", 1), Phase("all", 2)])
@pytest.mark.parametrize("stacks", [False, True])
def test_each_job_trains_through_its_own_phases(stacks, first):
    head, body = Phase("head", 2), Phase("body", 1)
    plans = [(first,), (head, body), (head, Phase("body", 3)), (head, Phase("all", 1), head)]
    setup, jobs = plain_jobs(frozen_front(), plans)
    arguments = setup.model, setup.recipe, 4
    engine = StackedEngine(*arguments) if stacks else BatchedEngine(*arguments, True)
    assert_trains_as_the_reference(engine, setup, jobs)


def test_an_own_loss_keeps_the_threads_and_the_cached_features(two_threads):
    seen, threads, model = [], set(), frozen_front()

    def loss(outputs, targets):
        threads.add(threading.current_thread())
        return nn.functional.multi_margin_loss(outputs, targets)

    model[2].register_forward_hook(lambda _, __, output: seen.append(len(output)))
    own = {"loss": loss, "sgd": Optimisation(optimizer="adamw", lr=0.001)}
    setup, jobs = plain_jobs(model, [(Phase("head", 10),)] * 4, **own)
    engine = choose_engine("auto", model, setup.recipe, 4, True)
    seen.clear()
    list(engine.train(jobs))
    assert sum(seen) == sum(len(job.data) for job in jobs)
    assert threads and threading.main_thread() not in threads
    assert_trains_as_the_reference(engine, setup, jobs)
    assert "loss" in why_not_stacked(model, setup.recipe)


def test_the_full_width_cnn_with_winograds_convolution(monkeypatch):
    monkeypatch.setattr(cpu_layers, "is_intel", lambda: True)
    torch.manual_seed(0)
    setup, jobs = plain_jobs(CNN((1, 28, 28), 10), [(Phase("head", 1), Phase("body", 1))])
    engine = BatchedEngine(setup.model, setup.recipe, 1, True)
    assert_trains_as_the_reference(engine, setup, jobs, 2e-3)
