"""From the name or path of a data set to its examples."""

import os
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path

from fedseal.data.sample_data import SAMPLE
from fedseal.errors import FedsealError, first_line, nearest
from fedseal.simulation.data.arrays import corpus_from_arrays
from fedseal.simulation.data.corpus import Corpus
from fedseal.simulation.data.files import read_cifar_folder, read_idx_folder, read_npz
from fedseal.simulation.data.folders import read_image_folder
from fedseal.simulation.data.reading import Reading
from fedseal.simulation.data.tables.listing import is_table, tables_in
from fedseal.simulation.data.tree import Folder

SYSTEM_DATA = Path("/usr/share/datasets")
_IDX_FILES = "train-images-idx3-ubyte.gz and its three sister files"
# For each name: torchvision's class, the folder that it fills, and what belongs there.
_KNOWN = {
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw", _IDX_FILES),
    "mnist": ("MNIST", "MNIST/raw", _IDX_FILES),
    "cifar10": ("CIFAR10", "cifar-10-batches-py", "the batches of cifar-10-python.tar.gz"),
    "cifar100": ("CIFAR100", "cifar-100-python", "train and test of cifar-100-python.tar.gz"),
    "tiny-imagenet": (None, "tiny-imagenet-200", "train/ and val/ of tiny-imagenet-200.zip"),
}
NAMES = ("sample", *_KNOWN)


def load(source: str, reading: Reading, by_client: bool = False, device: str = "cpu") -> Corpus:
    if reading.label and source in NAMES:
        raise FedsealError(
            f"data.label names a column, and data.source is {source}. Set that to a CSV file, or "
            "to a folder with one for each client."
        )
    try:
        path = locate(source)
        if reading.label or (source not in NAMES and _holds_only_tables(path)):
            return _load_tables(source, reading, by_client, device)
        if path.is_file():
            return corpus_from_arrays(read_npz(path), reading, device)
        if arrays := read_idx_folder(path) or read_cifar_folder(path):
            return corpus_from_arrays(arrays, reading, device)
        corpus = read_image_folder(path, reading, by_client, device)
    except OSError as error:
        raise FedsealError(
            f"data.source: cannot read {error.filename or source}: {error.strerror}."
        ) from None
    return replace(corpus, recompressed=False) if source == "tiny-imagenet" else corpus


def _holds_only_tables(path: Path) -> bool:
    return is_table(path) or (bool(tables_in(path)) and not Folder.read(path).count)


def _load_tables(source: str, reading: Reading, by_client: bool, device: str) -> Corpus:
    from fedseal.simulation.data.tables.corpus import read_tables  # pandas loads slowly

    if source.lower().endswith(".npz"):
        raise FedsealError("data.label names a column of a CSV file. Remove it for an .npz file.")
    return read_tables(Path(source), reading, by_client, device)


def locate(source: str) -> Path:
    """A local copy if there is one; otherwise torchvision downloads it."""
    if source == "sample":
        return SAMPLE
    if source not in _KNOWN:
        if not Path(source).exists():
            beside = [path.name for path in Path(source).parent.glob("[!.]*")]
            raise FedsealError(
                f"data.source: {source} does not exist and is none of {', '.join(NAMES)}. "
                + nearest(Path(source).name, [*NAMES, *beside])
            )
        return Path(source)
    root = Path(os.environ.get("FEDSEAL_DATA", "~/.cache/fedseal")).expanduser()
    dataset, folder, files = _KNOWN[source]
    for path in (root / f"{source}.npz", root / source, root / folder, SYSTEM_DATA / source):
        # A download that broke off leaves a folder with too few files in it.
        if path.is_file() or len(list(path.glob("*"))) >= (8 if path.name == "raw" else 2):
            return path
    cause = "it has no download"
    if dataset:
        from torchvision import datasets

        try:
            getattr(datasets, dataset)(str(root), download=True)
        except (OSError, RuntimeError, HTTPException) as error:
            cause = f"the download failed ({first_line(error)})"
        else:
            return root / folder
    raise FedsealError(
        f"No local copy of {source} was found, and {cause}. Put {files} in {root / source}, "
        "or point FEDSEAL_DATA or data.source at your copy."
    )
