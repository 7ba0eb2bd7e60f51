"""Saving changed tensors in the form that a model came in."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.evidence.suspects.archives import read_archive
from fedseal.evidence.suspects.checkpoints import load_checkpoint, tensors_in
from fedseal.evidence.suspects.folders import INDEX, WEIGHT_SUFFIXES, main_files, shards_of
from fedseal.evidence.suspects.names import without_wrappers
from fedseal.evidence.suspects.opening import open_suspect
from fedseal.evidence.suspects.weight_files import format_of

_OTHER_WEIGHTS = (
    *WEIGHT_SUFFIXES,
    INDEX,
    *(".h5", ".keras", ".msgpack", ".ot", ".gguf", ".tflite", ".pb", ".mlmodel", ".npy", ".pkl"),
    *(".onnx_data", ".data", ".zip", ".tar", ".gz"),
)


def save_like(source: str | os.PathLike[str], changed: Mapping[str, Tensor], folder: Path) -> Path:
    """Writes the model with some tensors replaced, and returns the path that opens it.

    The names are those of `open_suspect(source).weights`. Types, metadata and a folder's other
    files are kept. Its other files of weights are left out, because they would be unchanged.
    """
    source, folder = Path(source), Path(folder)
    home = source if source.is_dir() else source.parent
    if folder.resolve() == home.resolve():
        raise FedsealError(f"{folder} holds the model itself. Write the copy to another folder.")
    named = main_files(source) if source.is_dir() else [source]
    shards = [shard for file in named for shard in shards_of(file)]
    stored = _stored_names(source, changed)
    others = [file for file in named if file not in shards]
    others += _other_files(source, folder) if source.is_dir() else []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial") as staging:
            moves = {f: Path(staging, str(place)) for place, f in enumerate([*others, *shards])}
            for file, staged in moves.items():
                if file in shards:
                    _rewrite(file, staged, changed, stored)
                else:
                    shutil.copyfile(file, staged)
            for file, staged in moves.items():
                (target := folder / file.relative_to(home)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                staged.replace(target)
    except OSError as error:
        raise FedsealError(f"Cannot write {folder}: {error.strerror}.") from None
    return folder if source.is_dir() else folder / source.name


def _stored_names(source: Path, changed: Mapping[str, Tensor]) -> dict[str, str]:
    """For each stored tensor that is to be replaced, its name among the changed."""
    model = open_suspect(source)
    assert model.weights is not None
    if model.can_be_queried:
        raise _unwritable(source)
    stored = model.stored.entries
    names = {
        name: plain
        for name, entry in stored.items()
        for plain in (without_wrappers(name), name)
        if plain in changed and model.weights.entries.get(plain) is entry
    }
    if left := changed.keys() - set(names.values()):
        raise FedsealError(
            f"{source} does not store {min(left)} as plain floats: it is quantised, pruned or "
            "absent. Give the model as it was before that."
        )
    return names


def _other_files(source: Path, destination: Path) -> list[Path]:
    """The tokenizer, the settings and the like. A subfolder with weights is another model."""
    files = []
    for parent, subfolders, names in os.walk(source):
        here, names = Path(parent), [name for name in sorted(names) if not name.startswith(".")]
        subfolders[:] = [name for name in sorted(subfolders) if not name.startswith(".")]
        plain = [here / name for name in names if not name.lower().endswith(_OTHER_WEIGHTS)]
        if here.resolve() == destination.resolve() or (here != source and len(plain) < len(names)):
            subfolders.clear()
        else:
            files += plain
    return files


@torch.no_grad()
def _rewrite(file: Path, out: Path, changed: Mapping[str, Tensor], names: dict[str, str]) -> None:
    kind = format_of(file)
    if kind == "safetensors":
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        tensors = safetensors.torch.load_file(file)
        for name in tensors.keys() & names.keys():
            tensors[name] = (
                changed[names[name]].to("cpu", tensors[name].dtype, copy=True).contiguous()
            )
        safetensors.torch.save_file(tensors, out, metadata)
        shutil.copymode(file, out)
    elif kind == "zip" and read_archive(file) is not None:
        raise _unwritable(file)
    else:
        checkpoint = load_checkpoint(file, keep_records=True)
        for name, tensor in tensors_in(checkpoint).items():
            if name in names and (tensor.is_quantized or tensor.layout != torch.strided):
                raise _unwritable(file)
            if name in names:
                tensor.copy_(changed[names[name]])  # in place, so that tied tensors stay tied
        with out.open("wb") as opened:
            torch.save(checkpoint, opened)


def _unwritable(file: Path) -> FedsealError:
    return FedsealError(
        f"fedseal cannot write a model in the form of {file}. Give a state_dict() of floats as a "
        "safetensors or PyTorch file, or a Hugging Face folder, and convert the copy."
    )
