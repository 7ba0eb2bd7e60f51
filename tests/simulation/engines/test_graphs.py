"""CUDA graphs, against a stand-in for `torch.cuda`."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from support import assert_close, sample
from torch import nn

from fedseal import FedsealError
from fedseal.data.examples import from_tensors
from fedseal.federation.messages import Phase, Plan
from fedseal.federation.training import Job, Optimisation, Recipe
from fedseal.models.copying import copy_model
from fedseal.models.layout import find_layout
from fedseal.models.weights import weights_of
from fedseal.simulation.engines import graphs
from fedseal.simulation.engines.reference import ReferenceEngine
from fedseal.simulation.engines.stacked import StackedEngine


class FakeCuda:
    """Keeps a current device and stream. Like PyTorch's, `graph` loses the stream on a failure."""

    def __init__(self):
        self.current_device, self.captures, self.fails = "cuda:0", [], False
        self.current = self.usual = self.Stream()
        self.graph_pool_handle, self.current_stream = object, lambda: self.current

    def Stream(self, device=None):
        return SimpleNamespace(device=str(device or self.current_device), wait_stream=id)

    def CUDAGraph(self):
        return SimpleNamespace()

    @contextmanager
    def _setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def device(self, device):
        return self._setting("current_device", str(device))

    def stream(self, stream):
        return self._setting("current", stream)

    @contextmanager
    def graph(self, graph, pool=None, stream=None):
        before, self.current = self.current, stream or self.Stream("cuda:0")
        self.captures.append((self.current_device, self.current.device, pool or object()))
        yield
        if self.fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        step, slots = self.last_step
        self.current, graph.replay = before, lambda: step(*slots)


@pytest.fixture
def cuda(monkeypatch):
    fake, record = FakeCuda(), graphs.GraphRecorder.record

    def noting(recorder, step, *values):
        def noted(*slots):
            fake.last_step = step, slots
            step(*slots)

        return record(recorder, noted, *values)

    monkeypatch.setattr(graphs, "torch", SimpleNamespace(cuda=fake, zeros_like=torch.zeros_like))
    monkeypatch.setattr(graphs.GraphRecorder, "record", noting)
    return fake


def record_on(device):
    return graphs.GraphRecorder(torch.device(device)).record(lambda *_: None, *torch.ones(3, 1))


def test_a_step_is_captured_on_the_models_device(cuda):
    record_on("cuda:1")
    assert cuda.captures[0][:2] == ("cuda:1", "cuda:1") and cuda.current_device == "cuda:0"


def test_a_failed_capture_gives_the_stream_back_and_says_what_to_do(cuda):
    cuda.fails = True
    with pytest.raises(FedsealError, match="engine = 'batched'"):
        record_on("cuda:0")
    assert cuda.current is cuda.usual


@pytest.mark.parametrize(("asked", "captures"), [({}, 0), ({"graphs": True}, 2)])
def test_batches_of_every_length_need_one_graph_a_phase_and_one_pool(cuda, asked, captures):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 8), nn.BatchNorm1d(8), nn.Linear(8, 10))
    data, phases = from_tensors(*sample()), (Phase("all", 1), Phase("body", 1))
    recipe = Recipe(find_layout(model, data.probe(), None), data.probe(), Optimisation(), 0)
    jobs = [Job(Plan(n, 0, weights_of(model), phases), data.first(24 + n)) for n in range(6)]
    engine = StackedEngine(model, recipe, len(jobs), **asked)
    assert engine.obstacle() is None
    expected = list(ReferenceEngine(copy_model(model), recipe).train(jobs))
    for _ in range(2):
        for (_, found), (_, wanted) in zip(engine.train(jobs), expected, strict=True):
            assert_close(found, wanted)
    assert len(cuda.captures) == captures and len({pool for *_, pool in cuda.captures}) <= 1
