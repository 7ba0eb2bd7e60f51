"""Small files that state huge sizes, and damaged ones, are refused in little memory."""

import gzip
import io
import pickle
import random
import struct
import tarfile
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from fedseal import CannotCheck
from fedseal.formats.files import pickles
from fedseal.suspects.opening import open_suspect

HERE = Path(__file__).parent
HUGE = 1 << 40


def text(value):
    return struct.pack("<Q", len(value)) + value


def tensor(name=b"output.weight", shape=(32, 2), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def gguf(*tensors, setting=b"", counts=None, version=3, data=1024):
    counts = counts or (len(tensors), int(bool(setting)))
    start = b"GGUF" + struct.pack("<IQQ", version, *counts)
    return (
        start + (setting and text(b"general.alignment") + setting) + b"".join(tensors) + bytes(data)
    )


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def checkpoint(pickled):
    return zipped({"model/data.pkl": b"\x80\x02" + pickled + b"."})


def saved(content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    return file.getvalue()


def npz(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return zipped({"weight.npy": file.getvalue()})


def onnx_model():
    weight = onnx.TensorProto(name="fc.weight", dims=[HUGE, 2], data_type=1, raw_data=bytes(8))
    graph = onnx.helper.make_graph([], "graph", [], [], [weight])
    return onnx.helper.make_model(graph).SerializeToString()


def long_tar_header():
    member = tarfile.TarInfo("name")
    member.type, member.size = tarfile.XHDTYPE, 1 << 32
    return gzip.compress(member.tobuf(tarfile.USTAR_FORMAT) + bytes(1 << 20))


def sparse():
    return torch.sparse_coo_tensor([[0], [0]], [1.0], (1 << 20, 1 << 20), check_invariants=True)


EXPERTS = tensor(b"blk.0.ffn_up_exps.weight", (1, 1, 300_000), kind=24)
DOUBLING = b"K\x01q\x00" + b"h\x00\x86q\x00" * 200  # a tuple of two of the last, 200 times over
LIES = {
    "gguf tensors": (lambda: gguf(counts=(HUGE, 0)), "states 1099511627776 tensors"),
    "gguf settings": (lambda: gguf(counts=(0, HUGE)), "1099511627776 settings"),
    "gguf text": (lambda: gguf(setting=struct.pack("<IQ", 8, HUGE)), "ends before"),
    "gguf numbers": (lambda: gguf(setting=struct.pack("<IIQ", 9, 0, HUGE)), "ends before"),
    "gguf tokens": (lambda: gguf(setting=struct.pack("<IIQ", 9, 8, HUGE)), "an array of"),
    "gguf nesting": (lambda: gguf(setting=b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 9), "array"),
    "gguf alignment": (lambda: gguf(tensor(), setting=struct.pack("<II", 4, 0)), "alignment"),
    "gguf version": (lambda: gguf(version=9), "version 9"),
    "gguf byte order": (lambda: gguf(version=3 << 24), "big-endian"),
    "gguf shape": (lambda: gguf(tensor(shape=(32, HUGE))), "its tensors need"),
    "gguf overflow": (lambda: gguf(tensor(shape=(32, 1 << 63, 4))), "its tensors need"),
    "gguf offset": (lambda: gguf(tensor(offset=HUGE)), "its tensors need"),
    "gguf blocks": (lambda: gguf(tensor(kind=12)), "cannot have the shape"),
    "gguf type": (lambda: gguf(tensor(kind=999)), "unknown type 999"),
    "gguf undecoded": (lambda: gguf(tensor(kind=9)), "Q8_1"),
    "gguf overlap": (lambda: gguf(tensor(), tensor(b"other", offset=32)), "overlaps"),
    "gguf twice": (lambda: gguf(tensor(), tensor(offset=256)), "twice"),
    "gguf experts": (lambda: gguf(EXPERTS, data=300_100), "250,000 tensors"),
    "safetensors": (lambda: struct.pack("<Q", 90 << 20) + b"{", "header has over 32 MB"),
    "pickled bytes": (lambda: checkpoint(b"\x96" + struct.pack("<Q", HUGE)), "damaged"),
    "pickled memo": (lambda: checkpoint(b"}r\xff\xff\xff\x7f"), "no named tensors"),
    "pickled key": (lambda: checkpoint(b"}" + DOUBLING + b"Ns"), "no named tensors"),
    "pickled depth": (lambda: checkpoint(b"}N" + b"\x85" * 40_000 + b"Ns"), "no named tensors"),
    "pickled steps": (lambda: checkpoint(pickle.dumps([1] * 60_000, 2)[2:-1]), "50,000 steps"),
    "expanded": (lambda: saved({"weight": torch.ones(1).expand(HUGE)}), "needs more values"),
    "sparse": (lambda: saved({"weight": sparse()}), "far larger than its values"),
    "aliases": (lambda: saved({"weights": [torch.ones(1 << 16)] * 5000}), "values in"),
    "long name": (lambda: saved({"a." * 90: torch.ones(2)}), "goes on for too long"),
    "npz": (lambda: npz((HUGE,)), "needs more values"),
    "model.onnx": (onnx_model, "values in"),
    "tar": (long_tar_header, "a header has over 1 MB"),
    "model.index.json": (lambda: b'{"a": [' + b"[]," * (1 << 20) + b"0]}", "settings"),
}


def refusal_of(file):
    tracemalloc.start()
    try:
        with pytest.raises(CannotCheck) as refusal:
            open_suspect(file).require_weights()
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
    return str(refusal.value)


@pytest.mark.parametrize("name", LIES)
def test_a_lie_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(pickles, "_MAX_STEPS", 50_000)
    content, cause = LIES[name]
    (tmp_path / name).write_bytes(content())
    assert cause in refusal_of(tmp_path / name)


def test_the_honest_file_behind_the_lies_is_read(tmp_path):
    (tmp_path / "model").write_bytes(gguf(tensor(), setting=struct.pack("<II", 4, 64)))
    assert open_suspect(tmp_path / "model").require_weights().shapes == {"lm_head.weight": (2, 32)}


def test_a_zip_archive_s_list_of_members_is_not_believed(tmp_path):
    with (tmp_path / "model.pt").open("wb") as file:
        file.write(b"PK\x03\x04")
        file.seek(1 << 31)  # sparse, so that it takes no room
        file.write(struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 9, 9, (1 << 31) - 4, 4, 0))
    assert "list of members has over" in refusal_of(tmp_path / "model.pt")
    (tmp_path / "model.pt").unlink()


@pytest.mark.parametrize(
    "name",
    [
        "converted/mixtral.gguf",
        "pickled/lightning.ckpt",
        "packed/gptq-3.safetensors",
        "packed/nf4-nested.safetensors",
    ],
)
def test_a_cut_file_is_refused_and_changed_bytes_raise_no_other_error(tmp_path, name):
    content, file = (HERE / name).read_bytes(), tmp_path / "damaged"
    for _ in range(60):
        file.write_bytes(content[: random.randrange(len(content) - 64)])
        with pytest.raises(CannotCheck):
            open_suspect(file).require_weights()
        changed = bytearray(content)
        changed[random.randrange(4000)] = random.choice([0, 255, random.randrange(256)])
        file.write_bytes(changed)
        with suppress(CannotCheck):
            open_suspect(file).require_weights()
