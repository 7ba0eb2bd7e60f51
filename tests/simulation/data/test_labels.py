import unicodedata

import numpy as np
import pytest
import torch

from fedseal import FedsealError
from fedseal.simulation.data.classes import number_classes
from fedseal.simulation.data.own_datasets import from_datasets

NAMES = np.array(["ant", "bee", "cat", "dog", "eel", "yak", "émeu"])
NUMBERS = {
    "numbers": lambda labels: labels,
    "floats": lambda labels: 1.0 * labels,
    "a column": lambda labels: labels[:, None],
    "one-hot": lambda labels: np.eye(7)[labels],
    "one-hot truth values": lambda labels: np.eye(7, dtype=bool)[labels],
    "a list": lambda labels: labels.tolist(),
    "objects": lambda labels: labels.astype(object),
    "a tensor": torch.tensor,
    "tensors": lambda labels: list(torch.tensor(labels)),
    "one-hot tensors": lambda labels: list(torch.eye(7, dtype=torch.bfloat16)[labels]),
    "digits": lambda labels: labels.astype(str),
}
TEXT = {
    "text": lambda labels: NAMES[labels],
    "a column": lambda labels: NAMES[labels, None],
    "bytes": lambda labels: np.char.encode(NAMES[labels]),
    "objects": lambda labels: NAMES[labels].astype(object),
    "a list of bytes": lambda labels: [name.encode() for name in NAMES[labels]],
    "padded": lambda labels: [f"{name} " for name in NAMES[labels]],
}


@pytest.mark.parametrize("forms", [NUMBERS, TEXT], ids=["numbers", "text"])
def test_any_mix_of_forms_gives_the_same_classes(forms):
    random = np.random.default_rng(0)
    for _ in range(100):
        classes = random.choice(7, random.integers(2, 8), replace=False)
        parts = [random.choice(classes, random.integers(1, 9)) for _ in range(random.integers(3))]
        parts += [random.permutation(classes), random.choice(classes, random.integers(1, 9))]
        chosen = random.choice(list(forms), len(parts))
        names, numbered = number_classes([forms[f](part) for f, part in zip(chosen, parts)])
        expected = NAMES[np.sort(classes)] if forms is TEXT else np.sort(classes).astype(str)
        assert [name.strip() for name in names] == expected.tolist(), chosen
        for part, numbers in zip(parts, numbered, strict=True):
            assert np.sort(classes)[numbers.numpy()].tolist() == part.tolist(), chosen


def test_accents_are_one_class_however_they_are_stored():
    names, (train, test) = number_classes([["é", "z"], [unicodedata.normalize("NFD", "é")]])
    assert len(names) == 2 and test[0] == train[0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([torch.tensor([1, 1, 0]), torch.tensor([0, 0, 1])], "multi-hot"),
        (np.array([[0.9, 0.1], [0.1, 0.9]]), "soft labels"),
        (np.array([["a", "b"], ["c", "d"]]), "not one-hot"),
        ([0, 1.5], "fractions"),
        (np.array([0, np.inf]), "fractions or NaN"),
        (["cat", float("nan")], "None or NaN"),
        (np.array(["cat", None]), "None or NaN"),
        (["cat", ""], "empty text"),
        ([[0], [0, 1]], "differ in length"),
        ([{"class": 0}, {"class": 1}], "hold a dict"),
        (np.array([1j, 2j]), "hold a complex"),
        ([], "are empty"),
    ],
)
def test_what_is_no_class_is_refused_with_its_owner(labels, message):
    with pytest.raises(FedsealError, match=f"Client 1's labels .*{message}"):
        number_classes([[0, 1], labels, [0, 1]])


def test_one_hot_labels_of_two_widths_are_refused():
    with pytest.raises(FedsealError, match="2 columns and others 3"):
        number_classes([np.eye(3), np.eye(2)])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([[0, 1, 2], [1, 2, 3]], "lacks: '3'"),
        ([[0, 1], [0, 1, 2]], "lacks: '2'"),
        ([[0, 1], [1, 2], [1, 2, 3]], "lacks: '3'"),
        ([[0, 1, 2], [1, 2, 3], [1, 2, 4]], "lacks: '4'"),
        ([[0], [1], [-1, 0, 1]], "lacks: '-1'"),
        ([["cat", "dog"], ["cat", "Dog"]], "lacks: 'Dog'.*Did you mean 'dog'"),
        ([["cat", "dog"], [0, 1]], "lacks: '0', '1'. Training has 'cat', 'dog'"),
    ],
)
def test_classes_that_training_lacks_are_refused_unless_kept(parts, message, caplog):
    with pytest.raises(FedsealError, match=message):
        number_classes(parts)
    names, _ = number_classes(parts, keep_unseen=True)
    assert set(names) == {str(label) for part in parts for label in part}
    assert "training lacks" in caplog.text


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([[0, 1, 2], [1, 2, 3], [0, 1, 2]], "client 1 start at 1.*test set at 0"),
        ([["cat", "dog"], ["Hund", "Katze"], ["cat", "dog"]], "no class in common"),
    ],
)
def test_a_client_with_other_labels_for_the_same_classes_is_refused(parts, message):
    with pytest.raises(FedsealError, match=message):
        number_classes(parts)
    assert len(number_classes(parts, keep_unseen=True)[0]) == 4


def test_a_few_clients_may_hold_part_of_the_classes(caplog):
    names, numbered = number_classes([[0, 1], [3], [0, 1, 2, 3]])
    assert names == ["0", "1", "2", "3"] and numbered[1].tolist() == [3]
    assert "training lacks: '2'" in caplog.text
    assert len(number_classes([[0, 1], [3], [0, 2, 3]])[0]) == 4


@pytest.mark.parametrize("other", ["Red fox 1", "red_fox-1", "red fox 01"])
def test_clients_that_spell_a_class_differently_are_refused(other):
    parts = [["red fox 1", "dog"], [other, "dog"], ["dog", "red fox 1"]]
    with pytest.raises(FedsealError, match=f"spell a class differently.*{other}"):
        number_classes(parts)
    assert len(number_classes(parts, keep_unseen=True)[0]) == 3


def test_names_that_only_look_alike_stay_apart():
    assert len(number_classes([["A"], ["a"], ["A", "a"]])[0]) == 2
    assert len(number_classes([["B+", "-1", "10"], ["B-", "1", "100"], ["1", "10"]])[0]) == 6


def test_a_stray_space_changes_neither_the_name_nor_the_order():
    assert number_classes([["cat", "dog", " dog"], ["dog"]])[0] == ["cat", "dog"]


def test_a_dataset_has_the_checks_of_a_file():
    inputs = torch.eye(2)
    named = list(zip(inputs, ["dog", "cat"]))
    corpus = from_datasets([named], named)
    assert corpus.class_names == ["cat", "dog"] and corpus.train.labels.tolist() == [1, 0]
    for rows, message in (
        (zip(inputs, torch.tensor([[1, 1, 0], [0, 0, 1]])), "multi-hot"),
        (zip(inputs, [0, 1.5]), "fractions"),
        (zip(inputs / 0, [0, 1]), "NaN or infinite input in row 0"),
    ):
        with pytest.raises(FedsealError, match=f"Client 1's .*{message}"):
            from_datasets([named, list(rows)], named)
