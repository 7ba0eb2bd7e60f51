import csv

import pytest
from support import cli

import fedseal
from fedseal.simulation.reproduce.study import Study
from fedseal.simulation.reproduce.tables import SCALES, TABLES

CELL = ["--only", "robwe", "--only", "classes:4", "--only", "50-bits", "--only", "default"]


def rows_of(file):
    return list(csv.DictReader(file.read_text(encoding="utf-8").splitlines()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@pytest.mark.slow
@pytest.mark.parametrize("table", TABLES)
def test_every_table_runs_at_smoke_scale(table, folder):
    result = cli("reproduce", table, "--scale", "smoke", "--out", folder)
    assert result.exit_code == 0, result.output
    rows = rows_of(folder / f"{table}-smoke.csv")
    for preset in ("paper", "default"):
        assert {row["measure"] for row in rows if row[f"{preset}_mean"]}
    assert (folder / f"{table}-smoke.png").exists()


@pytest.mark.parametrize("scale", SCALES)
def test_every_cell_is_a_valid_experiment_with_its_published_values(scale, tmp_path):
    for name, table in TABLES.items():
        Study(name, scale, 1, {}, tmp_path)
        groups = {" + ".join(row[:-1]) for row in table.rows()}
        for measure, published in table.published.items():
            assert measure in table.measures and set(published) <= groups
            assert {len(values) for values in published.values()} == {
                len([*table.axes.values()][-1])
            }


def test_cells_are_selected_repeated_shared_and_skipped(tmp_path):
    options = ["--scale", "smoke", "--out", tmp_path, "--seeds", 2, *CELL]
    planned = cli("reproduce", "robwe-2", *options, "--plan").output
    assert "2 runs to do" in planned and not (tmp_path / "runs").exists()
    table = cli("reproduce", "robwe-2", *options).output
    assert "| robwe | classes:4 | 50-bits | 98–100 / – | not run | 100.0 (100.0–100.0) /" in table
    for name in ("robwe-2", "robwe-fig3"):
        assert "0 runs to do" in cli("reproduce", name, *options).output
    assert len(list(tmp_path.glob("runs/*"))) == 2


def test_without_a_name_the_tables_are_listed():
    assert all(name in cli("reproduce").output for name in ("robwe-1", "sanitizer-fig10"))


def test_python_plans_a_table_with_nested_settings_and_one_label(tmp_path):
    assert "robwe-2" in fedseal.paper_tables()
    options = {"scale": "smoke", "out": str(tmp_path), "plan": True}
    whole = fedseal.reproduce("robwe-2", only="default", **options)
    rounds = {"federation": {"rounds": 1}}
    one = fedseal.reproduce("robwe-2", only=CELL[1::2], overrides=rounds, **options)
    assert whole.runs > one.runs == 1 and not one.failures and not (tmp_path / "runs").exists()
    assert "--set federation.rounds=1" in one.markdown.read_text(encoding="utf-8")
    with pytest.raises(fedseal.FedsealError, match="at least one seed"):
        fedseal.reproduce("robwe-2", seeds=0, **options)


def test_a_failed_cell_is_returned_to_python_and_fails_the_command(tmp_path):
    missing = {"data.source": tmp_path / "missing.npz"}
    options = {"scale": "smoke", "only": CELL[1::2], "seeds": 2, "out": tmp_path}
    (cause,) = fedseal.reproduce("robwe-2", overrides=missing, **options).failures
    assert "does not exist" in cause
    setting = f"data.source={missing['data.source']}"
    result = cli("reproduce", "robwe-2", *CELL, "--set", setting, "--out", tmp_path)
    assert result.exit_code == 2 and "not run" in result.output
