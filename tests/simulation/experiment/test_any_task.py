"""The simulator with the user's own inputs, outputs, loss and metric."""

import pytest
import torch
from safetensors.torch import load_file
from support import assert_close, global_weights, key, run, sample, shares
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import fedseal
from fedseal import FedsealError

TWO = {"federation": {"clients": 2, "rounds": 2}, "data.max_per_client": None}


def pooled(count, start=0):
    return F.avg_pool2d(sample()[0][start : start + count], 4).flatten(1)


def small(outputs):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(49, 96), nn.ReLU(), nn.Linear(96, outputs))


def brightness():
    """A regression: how bright an image is."""
    parts = [pooled(100, start) for start in (0, 100, 200)]
    test, *datasets = (TensorDataset(x, x.mean(1, keepdim=True).double()) for x in parts)
    return {"model": small(1), "datasets": datasets, "test": test}


def own_model(folder, model, client=0):
    model.load_state_dict(load_file(fedseal.export(folder, client, folder / "own.safetensors")))
    assert fedseal.verify(model, key(folder, client))
    assert not fedseal.verify(model, key(folder, 1 - client))
    return model.eval()


@pytest.mark.slow
def test_a_regression_reports_its_loss_and_metric_on_the_whole_test_set(tmp_path):
    def largest_error(outputs, targets):
        return (outputs - targets).abs().max()

    own, experiment = brightness(), {"federation": {"rounds": 3, "fraction": 1}}
    summary = fedseal.run(experiment, tmp_path, loss=F.mse_loss, metric=largest_error, **own)
    inputs, targets = own["test"].tensors
    outputs = own_model(tmp_path, small(1))(inputs).detach()
    first = summary["clients"][0]
    assert first["metric"] == pytest.approx(float(largest_error(outputs, targets)), rel=1e-3)
    assert first["loss"] == pytest.approx(float(F.mse_loss(outputs, targets.float())), rel=1e-3)
    assert summary["loss"] < targets.var() and summary["accuracy"] is first["labels"] is None
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Metric by round" in page and "Label mix" not in page


def test_cross_entropy_as_an_own_loss_trains_the_same_model(tmp_path):
    def accuracy(outputs, targets):
        return (outputs.argmax(1) == targets).float().mean()

    data = shares([60, 60], lambda images: F.avg_pool2d(images, 4).flatten(1))
    plain = run(tmp_path / "a", TWO, model=small(10), **data)
    own = run(tmp_path / "b", TWO, model=small(10), loss=F.cross_entropy, metric=accuracy, **data)
    assert_close(global_weights(tmp_path / "a"), global_weights(tmp_path / "b"))
    assert own["metric"] == pytest.approx(own["accuracy_global"]) and "loss" not in plain


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.out = nn.Linear(24, 64), nn.Linear(25, 64), nn.Linear(64, 1)

    def forward(self, left, right):
        hidden = (self.left(left) + self.right(right)).relu()
        return {"value": self.out(hidden)[:, 0], "hidden": hidden}


@pytest.mark.parametrize("scheme", ["robwe", "fedavg", "local"])
def test_tuples_and_dicts_of_inputs_train_alike(tmp_path, scheme):
    def loss(outputs, targets):
        return F.mse_loss(outputs["value"], targets)

    rows = [(x[:24], x[24:], float(x.mean())) for x in pooled(90)]
    forms = {
        "tuple": [((left, right), y) for left, right, y in rows],
        "dict": [{"right": right, "left": left, "label": y} for left, right, y in rows],
    }
    losses = []
    for name, data in forms.items():
        torch.manual_seed(0)
        own = {"model": TwoInputs(), "datasets": [data[:30], data[30:60]], "test": data[60:]}
        losses.append(run(tmp_path / name, TWO, {"scheme.name": scheme}, loss=loss, **own)["loss"])
    assert losses[0] == pytest.approx(losses[1]) and losses[0] < 0.03


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters = nn.Embedding(128, 32, sparse=True)
        self.mix, self.out = nn.Linear(32, 32), nn.Linear(32, 2)

    def forward(self, tokens):
        return self.out(self.mix(self.letters(tokens)).relu())


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_tagger_on_ragged_rows_with_sparse_embeddings(tmp_path, optimizer):
    def collate(rows):
        tokens, tags = zip(*rows)
        return pad_sequence(tokens, True), pad_sequence(tags, True, -100)

    def tagged(outputs, tags):
        return (outputs.argmax(2) == tags)[tags >= 0].float().mean()

    words = fedseal.run.__doc__.split()
    rows = [
        (torch.tensor(list(word.encode())), torch.tensor([int(c in "aeiou") for c in word]))
        for word in words
    ]
    torch.manual_seed(0)
    own = {"model": Tagger(), "datasets": [rows[::2], rows[1::2]], "test": rows}
    own |= {"loss": lambda outputs, tags: F.cross_entropy(outputs.mT, tags), "metric": tagged}
    with pytest.raises(FedsealError, match=r"several shapes.*collate_fn"):
        run(tmp_path, TWO, **own)
    rate = {"sgd": 0.3, "adamw": 0.02}[optimizer]
    settings = {"federation": {"optimizer": optimizer, "lr": rate, "rounds": 4}}
    assert run(tmp_path, TWO, settings, collate_fn=collate, **own)["metric"] > 0.9
    own_model(tmp_path, Tagger())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"loss": None}, "fractions.*pass your own loss"),
        ({"loss": lambda outputs, y: F.mse_loss(outputs, y[:, 0])}, "Using a target size"),
        ({"loss": lambda outputs, y: (outputs - y) ** 2}, "one number"),
        ({"loss": lambda outputs, y: F.mse_loss(outputs, y).detach()}, "detach"),
        ({"metric": lambda outputs, y: outputs - y}, "must return one number"),
        ({"model": None}, "is a classifier"),
        ({"model": nn.LazyLinear(1)}, "LazyLinear.*is lazy"),
    ],
)
def test_a_task_that_cannot_work_is_refused_before_anything_is_written(tmp_path, changes, cause):
    with pytest.raises(FedsealError, match=cause):
        run(tmp_path / "out", TWO, **brightness() | {"loss": F.mse_loss} | changes)
    assert not (tmp_path / "out").exists()


def test_sanitizer_says_that_it_needs_an_image_classifier(tmp_path):
    with pytest.raises(FedsealError, match=r"needs images.*classifier"):
        run(tmp_path, TWO, {"scheme.name": "sanitizer"}, loss=F.mse_loss, **brightness())
