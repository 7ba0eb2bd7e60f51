"""A user's model stays theirs, whatever is in it."""

import copy

import pytest
import timm
import torch
from safetensors.torch import load_file
from support import ROOT, assert_close, global_weights, key, run, sample, shares
from torch import nn
from torch.utils.data import Dataset, TensorDataset
from torchvision import models

import fedseal

TWO = {"federation": {"clients": 2, "rounds": 1}}


def in_colour(images):
    return nn.functional.pad(images, (2, 2, 2, 2)).expand(-1, 3, -1, -1)


def exported(folder, build):
    """Client 0's model, loaded into a fresh one and verified."""
    model = build()
    file = fedseal.export(folder, 0, folder / "own.safetensors")
    model.load_state_dict(load_file(file), strict=True)
    assert fedseal.verify(model, key(folder)) and not fedseal.verify(model, key(folder, 1))
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "head"),
    [
        (lambda: models.resnet18(num_classes=10), "fc"),
        (lambda: models.mobilenet_v3_small(num_classes=10), "classifier.3"),
        (lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=10), "head"),
    ],
    ids=["resnet18", "mobilenet-v3", "vit"],
)
def test_stock_models(tmp_path, build, head):
    summary = run(tmp_path, TWO, model=build(), **shares([21, 20], in_colour))
    assert summary["head"] == [head]
    exported(tmp_path, build)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(32, 10)
        self.frozen = nn.Linear(784, 32).requires_grad_(False)
        self.twice = self.again = nn.Linear(32, 32)
        self.norm, self.dropout = nn.BatchNorm1d(32), nn.Dropout(0.2)
        self.unused = nn.Linear(32, 10)
        self.register_buffer("offset", torch.rand(784))
        self.register_buffer("keep", torch.ones(32, dtype=torch.bool))

    def forward(self, x):
        x = self.norm(self.twice(self.frozen(x.flatten(1) - self.offset)))
        return self.out(self.dropout(self.again(x.relu())) * self.keep)


@pytest.mark.parametrize("engine", ["reference", "batched"])
def test_frozen_unused_and_shared_layers_and_buffers(tmp_path, engine):
    given = Unusual()
    before = copy.deepcopy(given.state_dict())
    summary = run(tmp_path, TWO, {"engine": engine}, model=given, **shares([21, 40]))
    assert summary["head"] == ["out"]
    assert_close(given.state_dict(), before, 0)
    after = exported(tmp_path, Unusual).state_dict()
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"out", "twice", "again", "norm"}
    assert global_weights(tmp_path)["norm.num_batches_tracked"].dtype == torch.int64
    assert after["norm.num_batches_tracked"] == 3  # the mean of 2 batches and 4


def test_one_check_lists_every_problem():
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 8), nn.Linear(8, 3))
    model.register_parameter("scale", nn.Parameter(torch.ones(1, dtype=torch.float64)))
    problems = fedseal.check_model(
        model, sample()[0][:2], head=["2", "fc"], classes=10, clients=900
    )
    for part in ("names 'fc'", "not float32", "3 outputs", "20 bits does not fit", "900 slices"):
        assert sum(part in problem for problem in problems) == 1, problems
    assert fedseal.check_model(Unusual(), sample()[0][:2], classes=10) == []
    assert "It fails on a batch" in fedseal.check_model(Unusual(), torch.rand(2, 5))[0]


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.memory = nn.Embedding(128, 16), nn.GRU(16, 32, batch_first=True)
        self.out = nn.Linear(32, 2)

    def forward(self, tokens):
        return self.out(self.memory(self.letters(tokens))[0].mean(1))


def test_a_text_classifier(tmp_path):
    """It tells the licence's prose from Python."""
    texts = [(ROOT / name).read_text() for name in ("LICENSE", "src/fedseal/storage.py")]
    letters = [torch.tensor(list(" ".join(text.split()).encode())) for text in texts]
    pieces = torch.cat([text[:4000].view(-1, 20) for text in letters])
    order = torch.randperm(400, generator=torch.Generator().manual_seed(0))
    test, *datasets = (TensorDataset(pieces[some], some // 200) for some in order.chunk(3))
    federation = {"clients": 2, "rounds": 8, "lr": 0.2}
    torch.manual_seed(0)
    own = {"model": Reader(), "datasets": datasets, "test": test}
    assert (
        run(tmp_path, {"federation": federation, "data.max_per_client": None}, **own)["accuracy"]
        > 0.65
    )
    exported(tmp_path, Reader)


class Augmented(Dataset):
    """Made as it is asked for, as NumPy arrays and plain integers."""

    def __len__(self):
        return 50

    def __getitem__(self, at):
        return (sample()[0][at] * torch.rand(1)).numpy(), int(sample()[1][at])


def test_any_dataset_and_a_model_named_in_a_file(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))"
    )
    for name in "ab":
        own = {"datasets": [Augmented(), Augmented()], "test": Augmented()}
        summary = run(tmp_path / name, TWO, {"model.name": f"{tmp_path}/net.py:build"}, **own)
        assert all(row["verified"] for row in summary["clients"])
    assert_close(global_weights(tmp_path / "a"), global_weights(tmp_path / "b"), 0)
