"""CSV files, as people and spreadsheets save them."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from table_support import patients, save_sites

from fedseal import FedsealError
from fedseal.data.tables.cells import number_in
from fedseal.simulation.data import sources
from fedseal.simulation.data.reading import Reading


def read(path, label="outcome", **settings):
    return sources.load(str(path), Reading(label=label, **settings), by_client=path.is_dir())


def read_text(folder, text, **settings):
    (folder / "table.csv").write_text(text, encoding="utf-8", newline="")
    return read(folder / "table.csv", **settings)


def read_frame(folder, frame, **settings):
    return read_text(folder, frame.to_csv(index=False), **settings)


def assert_same(first, second):
    assert first.table == second.table
    for ours, theirs in ((first.train, second.train), (first.test, second.test)):
        assert torch.equal(ours.inputs(), theirs.inputs())
        assert torch.equal(ours.labels, theirs.labels)


def test_columns_become_standardised_numbers_and_categories(tmp_path):
    doses = ["1", "3", "", "1", "3", "4"]
    rows = [f"P{n},{doses[n % 6]},{'ab'[n % 2]},{'yes' if n < 6 else 'no'}" for n in range(12)]
    corpus = read_text(tmp_path, "\n".join(["patient_id,dose,arm,outcome", *rows]))
    # The dose 4 is in the test set alone, so the mean is 2 and the deviation 1.
    assert corpus.train.inputs()[:3].tolist() == [[1, 0, -1, 0], [0, 1, 1, 0], [1, 0, 0, 1]]
    assert corpus.test.inputs().tolist() == [[0, 1, 2, 0]] * 2
    assert corpus.class_names == ["no", "yes"] and corpus.test.labels.tolist() == [1, 0]


def german(frame):
    return "\ufeff" + frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")


SAVED = {
    "German Excel": german,
    "tabs": lambda frame: frame.to_csv(index=False, sep="\t"),
    "quoted decimal commas": lambda frame: frame.to_csv(index=False, decimal=","),
    "row labels and NA": lambda frame: frame.to_csv(na_rep="NA"),
    "a title and empty rows": lambda frame: f"Ward 3;;\n\n{german(frame)[1:]};;;;;\n\n",
    "other order": lambda frame: frame.iloc[:, ::-1].to_csv(index=False),
    "padding": lambda frame: frame.to_csv(index=False).replace(",", " , "),
    "thousands": lambda frame: frame.assign(area=frame.area.map("{:,}".format)).to_csv(index=False),
    "a constant in two spellings": lambda frame: frame.assign(ward=["East", "east"] * 60).to_csv(),
    "full-width points": lambda frame: frame.to_csv().replace(".", "．"),
    "joined files": lambda frame: frame[:50].to_csv(index=False) + frame[50:].to_csv(index=False),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_as_it_is_really_saved_reads_as_a_clean_one(tmp_path, save):
    frame = patients()[:120]
    assert_same(read_text(tmp_path, save(frame)), read_frame(tmp_path, frame))


def test_each_site_may_save_and_spell_in_its_own_way(tmp_path):
    clean, own = (save_sites(tmp_path / name, patients()) for name in ("clean", "own"))
    south = pd.read_csv(own / "south.csv")
    south = south.assign(outcome=south.outcome.str.upper()).rename(columns={"area": "Area "})
    (own / "south.csv").write_text(german(south), encoding="utf-8", newline="")
    corpus = read(own)
    assert_same(corpus, read(clean))
    assert corpus.owner_names == ["east", "north", "south"]
    assert sum(map(len, corpus.owners)) + len(corpus.test) == len(patients())


def test_a_file_named_test_is_the_test_set(tmp_path):
    save_sites(tmp_path, patients()[:300])
    patients()[300:].to_csv(tmp_path / "test.csv", index=False)
    corpus = read(tmp_path)
    assert [len(own) for own in corpus.owners] == [100] * 3 and len(corpus.test) == 269


@given(st.integers(-(10**12), 10**12), st.sampled_from(["", ",", " ", "'"]))
def test_a_number_reads_the_same_under_either_decimal_mark(cents, thousands):
    text = f"{cents / 100:,.2f}".replace(",", thousands)
    assert number_in(text, ".") == cents / 100
    assert number_in(text.translate(str.maketrans(".,", ",.")), ",") == cents / 100


def test_a_number_that_can_be_read_in_two_ways_is_settled_or_refused(tmp_path):
    def table(other):
        return "cost;other;outcome\n" + f"1,250;{other};a\n1,750;7;b\n" * 6

    def cost(corpus):
        return corpus.table.columns[0].mean

    with pytest.raises(FedsealError, match=r"'1,250' in row 2 .* may be 1250 or 1.25"):
        read_text(tmp_path, table("5"))
    assert cost(read_text(tmp_path, table("5"), decimal=".")) == 1500
    assert cost(read_text(tmp_path, table("0,5"))) == 1.5
    assert cost(read_text(tmp_path, table("0.5"))) == 1500


def with_cell(column, value):
    def change(frame):
        frame = frame.astype(object)
        frame.loc[3, column] = value
        return frame.to_csv(index=False)

    return change


BROKEN = {
    "'12 mm' in row 5 of the column 'radius'": with_cell("radius", "12 mm"),
    "'radius', whose numbers all have a unit": lambda frame: frame.assign(
        radius=[f"{row},50 €" for row in range(len(frame))]
    ).to_csv(index=False),
    "'inf' in row 5": with_cell("radius", np.inf),
    "'bening' in row 5 .* Did you mean 'benign'": with_cell("outcome", "bening"),
    "Row 122 .* too few cells": lambda frame: frame.to_csv(index=False) + "P1,3\n",
    "Row 122 .* too many cells": lambda frame: frame.to_csv(index=False) + "1," * 12,
    "seems to sum up": lambda frame: frame.to_csv(index=False) + "Total,1,2,3,,\n",
    "Add a first row": lambda frame: frame.to_csv(index=False, header=False),
    "no column 'outcome'.*outcomes": lambda f: f.to_csv().replace("outcome", "outcomes"),
    "'Area' and 'area'": lambda frame: frame.to_csv().replace("radius", "Area"),
    "no rows": lambda frame: frame[:0].to_csv(),
    "is empty": lambda frame: "",
    "nothing to learn": lambda frame: frame.assign(outcome="benign").to_csv(),
}


@pytest.mark.parametrize(("message", "save"), BROKEN.items(), ids=list(BROKEN))
def test_a_broken_file_is_refused_with_the_place(tmp_path, message, save):
    with pytest.raises(FedsealError, match=message):
        read_text(tmp_path, save(patients()[:120]))


def test_another_encoding_is_refused(tmp_path):
    patients().to_csv(tmp_path / "table.csv", encoding="utf-16")
    with pytest.raises(FedsealError, match="Save it as 'CSV UTF-8'"):
        read(tmp_path / "table.csv")


DISAGREEING = {
    "Give it in one unit": lambda frame: frame.assign(radius=frame.radius * 10),
    "has 'benign', 'malignant' where": lambda frame: frame.assign(outcome=frame.outcome.str[0]),
    "lacks the column": lambda frame: frame.drop(columns="area"),
}


@pytest.mark.parametrize(("message", "change"), DISAGREEING.items(), ids=list(DISAGREEING))
def test_sites_that_disagree_are_refused(tmp_path, message, change):
    south = save_sites(tmp_path, patients()) / "south.csv"
    change(pd.read_csv(south)).to_csv(south, index=False)
    with pytest.raises(FedsealError, match=message):
        read(tmp_path)


def test_identifiers_and_dates_are_left_out_unless_they_are_declared(tmp_path):
    frame = patients()[:60].assign(row=range(60), seen=pd.date_range("2020-01-01", periods=60))

    def used(**settings):
        return [column.name for column in read_frame(tmp_path, frame, **settings).table.columns]

    assert used() == ["area", "radius", "surface", "texture"]
    assert used(numbers="row", ignore=["area", "surface"]) == ["radius", "row", "texture"]


def test_dates_that_a_spreadsheet_saved_as_numbers_are_not_taken_for_a_quantity(tmp_path):
    frame = patients()[:60].assign(admitted=43_547.5 + np.arange(60) % 30)
    with pytest.raises(FedsealError, match=r"'admitted' runs from 43547.5 .* as dates do"):
        read_frame(tmp_path, frame)
    assert_same(
        read_frame(tmp_path, frame, ignore="admitted"), read_frame(tmp_path, patients()[:60])
    )
    assert read_frame(tmp_path, frame, numbers="admitted").table.columns[0].name == "admitted"


def test_declared_codes_stay_apart(tmp_path):
    text = "code,outcome\n" + "250.1,a\n250.10,b\nV10,a\n" * 12
    corpus = read_text(tmp_path, text, categories="code")
    assert corpus.table.columns[0].categories == ("250.1", "250.10", "V10")
    assert torch.equal(corpus.train.inputs()[:3], torch.eye(3))


def test_a_row_without_a_label_is_left_out_and_reported(tmp_path, caplog):
    corpus = read_text(tmp_path, with_cell("outcome", "")(patients()))
    assert len(corpus.train) + len(corpus.test) == len(patients()) - 1
    assert "no label" in caplog.text and "row 5" in caplog.text
