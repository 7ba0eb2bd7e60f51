"""A file of names gives the same recipients however it was saved, or says what is unclear."""

import pytest

from fedseal import FedsealError
from fedseal.fingerprints.names_file import read_names

NAMES = ["north", "Süd Klinik", "Acme, Inc."]


@pytest.mark.parametrize(
    "text",
    [
        'north\nSüd Klinik\n"Acme, Inc."',
        '\ufeff# members\r\n north \r\n\r\nSu\u0308d\xa0Klinik\r\n"Acme, Inc."\r\n',
        'Name\rnorth\rSüd Klinik\r"Acme, Inc."\r',
        'north,\nSüd Klinik,\n"Acme, Inc.",\n,\n',
        "sep=;\nOur members;\n;\nid;Member name\n1;north\n2;Süd Klinik\n3;Acme, Inc.\n;\n",
        "name\trecipient\nA\tnorth\nB\tSüd Klinik\nC\tAcme, Inc.\n",
    ],
)
def test_names_are_read_as_people_save_them(text, tmp_path):
    (tmp_path / "names").write_bytes(text.encode())
    assert read_names(tmp_path / "names") == NAMES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"north, south", "Line 1 .* one name or several"),
        (b"north\nAcme, Inc.", "Line 2 .* double quotes"),
        (b"name\nAcme, Inc.", "Line 2 .* double quotes"),
        (b"name,institution\na,b", "could be the column"),
        (b"north\nmember\nsouth", "Line 2 .* heading"),
        (b"id,name\n1,north\n2,", "Line 3 .* no usable name"),
        (b'"north\nsouth\n', "no usable name"),
        ("Süd".encode("cp1252"), "not UTF-8"),
        ("north".encode("utf-16"), "not UTF-8"),
        (b"name\n", "no names"),
        (b"\n# nobody\n", "no names"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(content, cause, tmp_path):
    (tmp_path / "names").write_bytes(content)
    with pytest.raises(FedsealError, match=cause):
        read_names(tmp_path / "names")
