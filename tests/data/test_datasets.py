"""A Dataset gets the checks that a file gets."""

import numpy as np
import pytest
import torch
from support import sample
from torch.nn import functional as F
from torch.utils.data import Subset, TensorDataset

from fedseal import FedsealError
from fedseal.data.datasets import from_dataset, probe_of
from fedseal.simulation.data.own_datasets import from_datasets

LABEL_FORMS = {
    "int": int,
    "from 1": lambda label: label + 1,
    "float": float,
    "numpy": np.uint8,
    "column": lambda label: torch.tensor([label]),
    "one-hot": lambda label: F.one_hot(torch.tensor(label), 10).float(),
    "one-hot list": lambda label: [int(label == other) for other in range(10)],
    "text": "class {}".format,
    "bytes": lambda label: f"class {label}".encode(),
}
ROW_FORMS = {
    "tuple": lambda x, y: (x, y),
    "list": lambda x, y: [x.double().numpy(), y],
    "with an id": lambda x, y: (x, y, "id"),
    "dict": lambda x, y: {"images": x, "label": y, "file": "name.png"},
}


def rows_of(label_form=int, row_form=ROW_FORMS["tuple"]):
    return [row_form(x, label_form(int(y))) for x, y in zip(*(part[:90] for part in sample()))]


@pytest.mark.parametrize("row_form", ROW_FORMS.values(), ids=ROW_FORMS)
@pytest.mark.parametrize("label_form", LABEL_FORMS.values(), ids=LABEL_FORMS)
def test_every_form_gives_the_same_examples(label_form, row_form):
    rows = rows_of(label_form, row_form)
    corpus = from_datasets([rows[:70], rows[70:]], rows)
    positions = torch.tensor([80, 3, 69, 70])
    inputs, labels = corpus.train.pairs(positions)
    inputs = inputs["images"] if isinstance(inputs, dict) else inputs
    assert torch.equal(inputs, sample()[0][positions]) and len(corpus.class_names) == 10
    assert torch.equal(labels, sample()[1][positions])
    assert torch.equal(corpus.test.labels, sample()[1][:90])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x, y: (x, torch.tensor([1, 1, 0])), "not one-hot.*your own loss"),
        (lambda x, y: (x, y + 0.5), "fractions.*your own loss"),
        (lambda x, y: (x, float("nan")), "NaN"),
        (lambda x, y: (x / 0 if y == 3 else x, y), r"infinite input in row \d+"),
        (lambda x, y: ((x > 0.5) / 255, y), "ToTensor"),
        (lambda x, y: (x[:, y:], y), "several shapes"),
        (lambda x, y: {"images": x, "class": y}, "no 'labels' or 'label'"),
        (lambda x, y: x, "one Tensor"),
    ],
)
def test_what_would_train_wrongly_is_refused_by_its_cause(spoil, cause):
    with pytest.raises(FedsealError, match=f"Client 1's data set.*{cause}"):
        from_datasets([rows_of(), rows_of(row_form=spoil)], rows_of())


@pytest.mark.parametrize("form", [TensorDataset, lambda x, y: list(zip(x.numpy(), y))])
def test_bytes_of_zero_and_one_are_not_divided(form):
    images, labels = (part[:90] for part in sample())
    masks, pixels = form((images > 0.5).byte(), labels), form((255 * images).round().byte(), labels)
    for data, expected in ((masks, (images > 0.5).float()), (pixels, images)):
        corpus = from_datasets([data, data], data)
        torch.testing.assert_close(corpus.train.inputs(), expected.repeat(2, 1, 1, 1))
        for examples in (corpus.test, corpus.train.first(90), from_dataset(data)):
            torch.testing.assert_close(examples.inputs(), expected)
    with pytest.raises(FedsealError, match="Client 1's data set has bytes that reach only 1,"):
        from_datasets([pixels, masks], pixels)
    with pytest.raises(FedsealError, match="reach only 16"):
        from_dataset(form((16 * images).byte(), labels))


def test_one_party_alone_cannot_number_text_labels():
    with pytest.raises(FedsealError, match="text labels"):
        from_dataset(rows_of(str))


def test_an_own_loss_gets_its_targets_as_they_are():
    targets = torch.rand(90, 3)
    data = Subset(Subset(TensorDataset(sample()[0][:90], targets), range(89, -1, -1)), [0, 5])
    examples = from_dataset(data, any_targets=True)
    assert examples.in_memory and torch.equal(examples.pairs(torch.arange(2))[1], targets[[89, 84]])
    from_one = from_datasets([rows_of(lambda y: y + 1)], rows_of(), any_targets=True)
    assert torch.equal(from_one.train.labels, sample()[1][:90] + 1)


@pytest.mark.parametrize("rows", [1, 65])
def test_a_nan_target_is_named_and_not_blamed_on_the_rate(rows):
    targets = torch.rand(rows)
    targets[-1] = torch.nan
    with pytest.raises(FedsealError, match=f"NaN target in row {rows - 1}"):
        from_dataset(TensorDataset(torch.rand(rows, 3), targets), any_targets=True)


def test_a_probe_has_the_form_that_collate_fn_gives():
    def collate(rows):
        return {"tokens": torch.tensor(rows), "labels": torch.zeros(len(rows))}

    assert probe_of([[7, 8]], collate)["tokens"].tolist() == [[7, 8], [7, 8]]
