"""Downloading a repository's weights, to be read like any folder on this machine."""

import atexit
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from tempfile import mkdtemp

from fedseal.errors import CannotCheck
from fedseal.formats.collecting import read_model
from fedseal.formats.folders import main_files
from fedseal.formats.stored_model import StoredModel
from fedseal.suspects.hub.address import Address
from fedseal.suspects.hub.repository import Repository, beside, open_repository
from fedseal.suspects.suspect import Suspect

_SETTINGS = (
    "config.json",
    "params.json",
    "quantize_config.json",
    "quant_config.json",
    "adapter_config.json",
)
_MOST_IN_FURTHER_MODELS = 20e9
"""The bytes that are downloaded beside a repository's largest model, unless a file is named."""
log = logging.getLogger("fedseal")


def open_on_hub(name: str, timeout: float, has_base: bool, is_base: bool) -> Suspect:
    """A suspect is every model in its repository, and a base is the one that would be loaded."""
    repository = open_repository(name, timeout)
    files = _main_model(repository) if is_base else repository.weight_files()
    return downloaded(repository, files, has_base)


def base_folder(name: str, timeout: float = 30) -> Path:
    """A base as transformers loads it, with its tokenizer."""
    repository = open_repository(name, timeout)
    files = _main_model(repository)
    texts = [n for n in repository.sizes if n.endswith((".json", ".txt", ".model", ".jinja"))]
    files += [n for n in texts if n == beside(files[0], PurePosixPath(n).name)]
    return (_linked(repository, files, repository.client.cache) / files[0]).parent


def downloaded(
    repository: Repository, files: Sequence[str], has_base: bool, cache: Path | None = None
) -> Suspect:
    """The files go into `huggingface_hub`'s own cache, unless another is given."""
    _require_few_models(repository, files)
    settings = {beside(name, other) for name in files for other in _SETTINGS}
    wanted = [*files, *sorted(settings & repository.sizes.keys())]
    folder = _linked(repository, wanted, cache or repository.client.cache)
    root = str(Address(repository.address.repository, repository.address.revision))
    try:
        stored = read_model(folder / repository.address.path, has_base)
    except CannotCheck as error:
        raise type(error)(str(error).replace(str(folder), root)) from None
    return Suspect(str(repository.address), _renamed(stored, str(folder), root))


def _renamed(stored: StoredModel, folder: str, root: str) -> StoredModel:
    for model in (stored, *stored.others):
        model.place = model.place.replace(folder, root)
        model.doubts = [doubt.replace(folder, root) for doubt in model.doubts]
    return stored


def _require_few_models(repository: Repository, files: Sequence[str]) -> None:
    if repository.size_of(files) <= _MOST_IN_FURTHER_MODELS:
        return
    *others, largest = sorted(repository.models(files), key=repository.size_of)
    if sum(map(repository.size_of, others)) > _MOST_IN_FURTHER_MODELS:
        raise CannotCheck(
            f"{repository.address} holds {len(others) + 1} models, of "
            f"{in_words(repository.size_of(files))} together. Name one, such as "
            f"{repository.at(largest[0])}."
        )


def _main_model(repository: Repository) -> list[str]:
    """The rule for local folders chooses it, among empty files of the same names."""
    files = repository.weight_files()
    if repository.address.path in repository.sizes:
        return files
    folder = _temporary_folder()
    for name in files:
        _place_in(folder, repository.at(name)).touch()
    try:
        main = main_files(folder / repository.address.path)
    except CannotCheck:
        return files
    return [p for file in main for p in repository.parts_of(file.relative_to(folder).as_posix())]


def _linked(repository: Repository, files: Sequence[str], cache: Path) -> Path:
    """A folder of just these files, so that its hash ignores whatever else is in the cache."""
    from huggingface_hub import try_to_load_from_cache

    addresses = [repository.at(name) for name in dict.fromkeys(files)]
    needed = repository.size_of(
        file.path
        for file in addresses
        if not isinstance(
            try_to_load_from_cache(file.repository, file.path, cache, file.revision), str
        )
    )
    cache.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(cache).free):
        raise CannotCheck(
            f"{repository.address} needs {in_words(needed)}, and {cache} has {in_words(free)} "
            "free. Point HF_HUB_CACHE at a larger disk."
        )
    if needed:
        log.info("Downloading %s of %s.", in_words(needed), repository.address)
    folder = _temporary_folder()
    for file in addresses:
        _place_in(folder, file).symlink_to(repository.client.download(file, cache).absolute())
    return folder


def _temporary_folder() -> Path:
    """It lasts as long as the process, because tensors are read long after they were opened."""
    folder = Path(mkdtemp(prefix="fedseal-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _place_in(folder: Path, file: Address) -> Path:
    (folder / file.path).parent.mkdir(parents=True, exist_ok=True)
    return folder / file.path


def in_words(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
