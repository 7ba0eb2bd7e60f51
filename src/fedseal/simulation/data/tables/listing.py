"""Which CSV files of a source belong to which client, and which are for the test."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.simulation.data.tree import is_left_by_system, natural

_SUFFIXES = (".csv", ".tsv", ".tab")
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".parquet", ".sav", ".dta", ".sas7bdat")
# The Val-de-Grâce is a hospital, so "val" counts only as a name's last word.
_TEST = re.compile(r"(?<![a-z])(test(ing)?(?![a-z])|holdout|(val|valid|validation)$)")
_TRAIN = re.compile(r"train(ing)?")


@dataclass(frozen=True)
class TableFiles:
    """The files of each client, in the order of the clients' numbers, and those of the test."""

    clients: dict[str, list[Path]]
    test: list[Path]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def tables_in(folder: Path) -> list[Path]:
    """Those in the folder, and in the folders that it holds."""
    return list(filter(is_table, _entries(folder)))


def _entries(folder: Path) -> list[Path]:
    paths = [path.relative_to(folder) for path in (*folder.glob("*"), *folder.glob("*/*"))]
    shown = [path for path in paths if not any(map(is_left_by_system, path.parts))]
    return [folder / path for path in sorted(shown, key=lambda path: natural(str(path)))]


def find_tables(source: Path) -> TableFiles:
    if not source.is_dir():
        return TableFiles({source.stem: [source]}, [])
    files = tables_in(source)
    readable = {file.with_suffix("") for file in files}
    for other in _entries(source):
        is_table_too = other.suffix.lower() in _OTHER_TABLES or is_table(other.with_suffix(""))
        is_unread = other not in files and other.with_suffix("") not in readable
        if is_table_too and is_unread and not other.name.startswith("~$"):
            raise FedsealError(f"{other} cannot be read. Save it as 'CSV UTF-8', or move it away.")
    if not files:
        raise FedsealError(f"data.label names a column, and {source} holds no .csv or .tsv file.")
    names = {file: file.relative_to(source).with_suffix("").parts for file in files}
    test = [file for file in files if any(_TEST.search(name.lower()) for name in names[file])]
    test = test if test != files else []  # as in blood-test-north.csv and blood-test-south.csv
    clients = defaultdict(list)
    for file in files:
        if file not in test:
            owner = next((n for n in names[file] if not _TRAIN.fullmatch(n.lower())), "train")
            clients[owner].append(file)
    return TableFiles(dict(clients), test)
