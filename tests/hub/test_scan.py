"""`scan` gives every suspect a row, whatever happens to the others."""

import csv
import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import cli

import fedseal
from fedseal.fingerprints.hub.combining import as_one_of
from fedseal.fingerprints.scanning.rows import write_table

pytestmark = pytest.mark.usefixtures("as_if_large")


def table_of(file):
    with file.open(encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text))


def fetched(hub, repository):
    return [span for path, span in hub.requests if path.startswith(f"/storage/{repository}/")]


def test_all_that_declare_a_base_are_scanned_into_one_table(hub, push, issued, tmp_path):
    push("lab/base", issued.unmarked)
    push("lab/unconnected", issued.copies["north"])
    for number in range(4):  # more than a page
        push(f"fan/tuned-{number}", issued.unmarked, base="lab/base")
    leak = push("thief/leak", issued.copies["=west"], base="lab/base", relation="quantized")
    push("fan/gated", issued.unmarked, base="lab/base", relation="merge", token="theirs")
    push("fan/other", {"fc.weight": torch.randn(1000, 1000)}, base="lab/base")
    (broken := tmp_path / "model.safetensors").write_bytes(bytes(99))
    hub.publish("fan/broken", broken, base="lab/base")
    save_file(issued.copies["south"], local := tmp_path / "local.safetensors")

    options = "--keys", issued.keys, "--out", (file := tmp_path / "scan.csv")
    done = cli(
        "scan", local, "hf://no/such", "hf://thief/leak", "--derived-from", "lab/base", *options
    )
    assert done.exit_code == 0 and f"TRACED: {leak} to =west" in done.stdout
    rows = {row["suspect"].partition("@")[0].removeprefix("hf://"): row for row in table_of(file)}
    assert {name: (row["result"], row["recipient"]) for name, row in rows.items()} == {
        str(local): ("traced", "south"),
        "thief/leak": ("traced", "'=west"),
        "fan/other": ("other architecture", ""),
        **dict.fromkeys(["no/such", "fan/gated", "fan/broken"], ("not checked", "")),
        **{f"fan/tuned-{number}": ("not traced", "") for number in range(4)},
    }
    assert "is gated" in rows["fan/gated"]["remarks"] and "damaged" in rows["fan/broken"]["remarks"]
    assert all(span.startswith("bytes=0-") for span in fetched(hub, "fan/other"))


def test_a_base_may_be_deleted_or_declared_by_nobody(push, issued):
    push("thief/leak", issued.copies["south"], base="lab/deleted")
    assert fedseal.scan([], issued.keys, derived_from="lab/deleted")
    assert fedseal.scan("hf://thief/leak", issued.keys, derived_from="thief/leak")


def test_a_local_copy_with_units_cut_away_is_not_skipped(tmp_path):
    def network(*widths):
        layers = [torch.nn.Linear(*pair) for pair in pairwise(widths)]
        return torch.nn.Sequential(*layers).state_dict()

    keeper = fedseal.Fingerprinter(tmp_path / "keys")
    copy = keeper.issue(network(100, 80, 80, 10), to="north")
    shapes = {name: tensor.shape for name, tensor in network(100, 60, 60, 10).items()}
    narrowed = {name: copy[name][tuple(map(slice, shapes[name]))].contiguous() for name in shapes}
    files = tmp_path / "narrowed.safetensors", tmp_path / "unrelated.safetensors"
    save_file(narrowed, files[0])
    save_file(network(100, 60, 60, 10), files[1])
    found = fedseal.scan(files, tmp_path / "keys")
    assert [row.result for row in found.rows] == ["traced", "other architecture"]


def test_p_values_are_corrected_for_the_number_of_suspects(push, issued):
    address = push("a/b", issued.copies["south"])
    alone = fedseal.scan(address, issued.keys).rows[0].trace
    among = fedseal.scan([address, "x", "y", "x"], issued.keys).rows[0].trace
    assert among.p_values[0] == pytest.approx(3 * alone.p_values[0], rel=1e-9, abs=0)
    assert among.tries == 3 * alone.tries and among.threshold > alone.threshold

    faint = replace(alone, leaks=(replace(alone.leaks[0], p_value=1e-8, conclusive=False),))
    assert as_one_of(faint, 99).recipients == ("south",) and not as_one_of(faint, 101)


def test_a_stopped_scan_goes_on_and_reads_only_what_is_new(hub, push, issued, tmp_path, pauses):
    push("a/first", issued.copies["south"])
    push("a/second", issued.unmarked)
    names, file = ["hf://a/first", "hf://a/second"], tmp_path / "scan.csv"
    hub.interfere = lambda path: "second" in path and (429, {"Retry-After": 3600})
    with pytest.raises(fedseal.CannotCheck, match="Run the same command later"):
        fedseal.scan(names, issued.keys, out=file)
    assert [row["result"] for row in table_of(file)] == ["traced", "not checked"]
    assert sum("second" in path for path, _ in hub.requests) == 1
    with (tmp_path / "scan.csv.progress").open("ab") as progress:
        progress.write(b'["cut sho')

    hub.interfere, hub.requests = lambda path: None, []
    resumed = fedseal.scan(names, issued.keys, out=file)
    assert not fetched(hub, "a/first") and fetched(hub, "a/second")
    assert resumed == fedseal.scan(names, issued.keys)

    push("a/second", issued.copies["north"])
    assert fedseal.scan(names, issued.keys, out=file).rows[1].trace.recipients == ("north",)


def test_a_changed_file_or_keeper_is_not_answered_from_an_earlier_scan(tmp_path):
    keeper, unmarked = fedseal.Fingerprinter(tmp_path / "keys"), {"fc.weight": torch.randn(99, 99)}
    suspect = tmp_path / "model.safetensors"

    def trace():
        return fedseal.scan(suspect, tmp_path / "keys", out=tmp_path / "scan.csv").rows[0].trace

    save_file(unmarked, suspect)
    copy = dict(keeper.issue(unmarked, to="north"))
    assert not trace()
    save_file(copy, suspect)
    assert trace().recipients == ("north",)
    keeper.issue(unmarked, to="south")
    assert trace().keys_tried == 2


def test_a_download_stays_within_its_limit_and_leaves_nothing(hub, issued, tmp_path):
    torch.save(issued.copies["south"], file := tmp_path / "pytorch_model.bin")
    hub.publish("a/b", file)
    words = "scan", "hf://a/b", "--keys", issued.keys, "--out", tmp_path / "scan.csv", "--json"
    assert cli(*words, "--download", 0.001).exit_code == 2 and hub.bytes_served < 1000
    assert json.loads(cli(*words).stdout)["rows"][0]["trace"]["recipients"] == ["south"]
    assert not list(Path(constants.HF_HUB_CACHE).parent.rglob("*.bin"))


def test_what_cannot_be_scanned_is_refused_before_any_work(hub, push, issued, tmp_path):
    (own := tmp_path / "own.csv").write_text("my data")
    push("lab/base", issued.unmarked)
    for arguments, message in [
        ({"suspects": []}, "at least one suspect"),
        ({"suspects": "hf://a/b", "out": own}, "is not a scan's table"),
        ({"suspects": "https://me:password@127.0.0.1/v1"}, "Trace a URL by itself"),
        ({"suspects": [], "derived_from": "lab/bsae"}, "does not exist"),
        ({"suspects": [], "derived_from": "lab/base"}, "No model on the Hub declares"),
    ]:
        with pytest.raises(fedseal.FedsealError, match=message):
            fedseal.scan(keys=issued.keys, **arguments)
    assert own.read_text() == "my data"


@given(st.text('=+-@;,"\t\r\n a1é', max_size=8))
def test_no_cell_begins_a_formula(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "formulas.csv"
    write_table(fedseal.Scan((fedseal.Scanned(text, "not checked", cause=text),)), file)
    (row,) = table_of(file)
    pieces = [piece for cell in row.values() for piece in cell.split(";")]
    assert not any(piece.strip().startswith(tuple("=+-@")) for piece in pieces)
