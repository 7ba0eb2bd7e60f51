"""Which of a folder's files go into a copy, and why each of the others stays behind."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.formats.folders import listed_shards
from fedseal.formats.lazy_weights import Entries
from fedseal.formats.writing import allowed, private
from fedseal.formats.writing.checkpoint_parts import is_shape_of_matrix
from fedseal.formats.writing.model_file import ModelFile, Part

_UNKNOWN = "not known to be needed"

WhyUnfit = Callable[[ModelFile], str | None]


@dataclass
class Contents:
    """What a copy of a model consists of."""

    home: Path
    """The folder that a copy stands for."""
    models: list[ModelFile] = field(default_factory=list)
    support: list[Path] = field(default_factory=list)
    """The files that are copied as they are."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each file, folder and checkpoint entry that is not copied."""

    @property
    def parts(self) -> list[Part]:
        return [part for model in self.models for part in model.parts]

    @property
    def files(self) -> list[Path]:
        """The files of a copy, relative to its folder. The weights come last."""
        shards = [shard for model in self.models for shard in model.shards]
        return [file.relative_to(self.home) for file in dict.fromkeys([*self.support, *shards])]

    @property
    def nbytes(self) -> int:
        """About how much room a copy takes."""
        support = sum(file.stat().st_size for file in self.support)
        return support + sum(entry.nbytes for model in self.models for entry in model.entries)

    @property
    def size(self) -> int:
        """How many values a copy holds."""
        return sum(entry.size for model in self.models for entry in model.entries)

    def write(self, folder: Path, changed: Mapping[Part, Entries]) -> dict[Path, str]:
        """Writes a copy into a new folder. Each file and subfolder gets its original's mode.

        Returns the SHA-256 of the files that could be hashed on the way.
        """
        for subfolder in sorted({parent for file in self.files for parent in file.parents}):
            (folder / subfolder).mkdir((self.home / subfolder).stat().st_mode & 0o777 | 0o700)
        for file in self.support:
            shutil.copyfile(file, folder / file.relative_to(self.home))
        hashes: dict[Path, str] = {}
        for model in self.models:
            hashes |= model.write((folder / model.name).parent, changed)
        for file in self.files:
            (folder / file).chmod((self.home / file).stat().st_mode & 0o666)
        return hashes

    def add_model(self, model: ModelFile) -> None:
        self.models.append(model)
        if allowed.is_index(model.path.name):
            self.support.append(model.path)
        self.left_out |= {f"{model.name}: {place}": why for place, why in model.left_out.items()}

    def leave_out(self, path: Path, reason: str) -> None:
        name = path.relative_to(self.home).as_posix()
        self.left_out[f"{name}/" if path.is_dir() else name] = reason


def contents_of(source: Path, why_unfit: WhyUnfit, is_output: Callable[[Path], bool]) -> Contents:
    """Reads a file or a folder, and chooses what a copy of it holds.

    Args:
        source: A file of weights, an index of shards, or a folder.
        why_unfit: Gives the reason, if there is one, why a file of weights must not be copied.
        is_output: Whether a folder holds copies that were issued.

    Raises:
        FedsealError: If a copy would lack weights that it needs, or would hold a credential.
    """
    if not source.is_dir():
        contents = Contents(source.parent)
        contents.add_model(_open(source, source.parent, why_unfit))
        if not contents.parts:
            raise FedsealError(f"{source} holds no named tensors. Give a model's state_dict().")
        return contents
    contents = Contents(source)
    if private.is_keeper(source):
        raise FedsealError(f"{source} holds a keeper's secret. Give the model's folder or file.")
    if private.is_run(source):
        _add_run(contents, why_unfit)
    else:
        _Walk(contents, why_unfit, is_output).add_folder(source, is_component=False)
    if not contents.parts:
        causes = [f"{name}: {why}" for name, why in contents.left_out.items() if why != _UNKNOWN]
        raise FedsealError(
            f"The folder {source} holds no safetensors or PyTorch weights that can be issued."
            + (f" Left out: {'; '.join(causes[:3]).rstrip('.')}." if causes else "")
        )
    for file in contents.support:
        if private.holds_credential(file.read_text(encoding="latin-1")):
            raise FedsealError(f"{file} holds an access token or a key. Remove that from it.")
    return contents


def _open(file: Path, home: Path, why_unfit: WhyUnfit) -> ModelFile:
    model = ModelFile(file, home)
    if reason := why_unfit(model):
        raise FedsealError(reason)
    return model


def _add_run(contents: Contents, why_unfit: WhyUnfit) -> None:
    model = contents.home / private.GLOBAL_MODEL
    if not model.is_file():
        raise FedsealError(
            f"{contents.home} holds a federation's keys and state, and no finished model. Save "
            "the model's state_dict(), and give that file."
        )
    contents.add_model(_open(model, contents.home, why_unfit))
    for entry in sorted([*contents.home.iterdir(), *model.parent.iterdir()]):
        if entry not in (model, model.parent):
            contents.leave_out(entry, "private to the run")


@dataclass
class _Walk:
    """Goes through a folder and its subfolders."""

    contents: Contents
    why_unfit: WhyUnfit
    is_output: Callable[[Path], bool]
    code: set[Path] = field(default_factory=set)

    def add_folder(self, folder: Path, is_component: bool) -> None:
        """A component is a folder that a pipeline loads, whether or not it has weights."""
        contents, entries = self.contents, sorted(folder.iterdir())
        files = [e for e in entries if e.is_file() and not e.name.startswith(".")]
        support = [file for file in files if allowed.is_support_file(file.name)]
        self.code |= allowed.code_named_by(support)
        support += [file for file in files if file in self.code]
        components = allowed.components_in(folder)
        models_before, left_out_before = len(contents.models), dict(contents.left_out)

        weights = self._add_weights(files, is_component)
        has_model = len(contents.models) > models_before or bool(components)
        is_wanted = is_component or folder == contents.home
        for entry in entries:
            if is_wanted and not entry.exists() and allowed.could_be_loaded(entry.name):
                raise FedsealError(f"{entry} is a link to a missing file. Fetch or unlink it.")
            if entry.is_dir():
                self._add_subfolder(entry, entry in components, has_model)
            elif entry not in weights and entry not in support:
                contents.leave_out(entry, _UNKNOWN)

        is_needed = is_wanted or len(contents.models) > models_before
        if not is_needed and not allowed.is_support_folder(folder.name):
            below = [name for name in contents.left_out if name not in left_out_before]
            if all(contents.left_out[name] == _UNKNOWN for name in below):
                contents.left_out = left_out_before
                contents.leave_out(folder, _UNKNOWN)
            else:
                for file in support:
                    contents.leave_out(file, _UNKNOWN)
            contents.support = [f for f in contents.support if not f.is_relative_to(folder)]
            return
        for file in support:
            if allowed.leads_to_its_like(file):
                contents.support.append(file)
            else:
                contents.leave_out(file, "a link to another kind of file")

    def _add_subfolder(self, folder: Path, is_component: bool, is_beside_model: bool) -> None:
        if private.is_keeper(folder) or private.is_run(folder):
            self.contents.leave_out(folder, "fedseal's keys")
        elif self.is_output(folder):
            self.contents.leave_out(folder, "issued copies")
        elif folder.is_symlink() and not is_component:
            self.contents.leave_out(folder, "a link to a folder")
        elif folder.name.startswith("."):
            self.contents.leave_out(folder, _UNKNOWN)
        elif is_beside_model and not is_component and allowed.is_snapshot_folder(folder.name):
            self.contents.leave_out(folder, "training state")
        else:
            self.add_folder(folder, is_component)

    def _add_weights(self, files: list[Path], is_component: bool) -> set[Path]:
        """Adds or leaves out each of one folder's files of weights, and returns them."""
        contents = self.contents
        candidates = [file for file in files if allowed.may_be_weights(file.name)]
        shards = {shard for f in candidates if allowed.is_index(f.name) for shard in _shards(f)}
        opened: list[ModelFile] = []
        failures: dict[Path, FedsealError] = {}
        for file in (file for file in candidates if file not in shards):
            if allowed.is_training_state(file.name):
                contents.leave_out(file, "training state")
            elif private.is_private_model(file):
                contents.leave_out(file, "private to the run")
            else:
                try:
                    opened.append(_open(file, contents.home, self.why_unfit))
                except FedsealError as error:
                    failures[file] = error
        for model in opened:
            if _looks_like_a_model(model) or (len(opened) == 1 and self._is_only_file(model.path)):
                contents.add_model(model)
            else:
                contents.leave_out(model.path, "not a model's state_dict()")
        added = [model for model in opened if model in contents.models]
        for file, failure in failures.items():
            is_spare = any(allowed.is_library_weights(model.path.name) for model in added)
            if not is_spare and (is_component or self._is_needed(file, added)):
                raise FedsealError(f"{failure} If no recipient needs it, move it away.")
            for shard in dict.fromkeys([file, *_shards(file)]):
                contents.leave_out(shard, str(failure))
        foreign = [file for file in files if allowed.is_foreign_weights(file.name)]
        if is_component and foreign and not added:
            raise FedsealError(
                f"The pipeline needs {foreign[0]}, and fedseal cannot write that form. Save each "
                "component as safetensors, and convert the copy."
            )
        return {*candidates, *shards}

    def _is_only_file(self, file: Path) -> bool:
        """Whether a file is the whole folder's only one of weights, and so must be the model."""
        found = (f for f in self.contents.home.rglob("[!.]*") if allowed.may_be_weights(f.name))
        return all(other == file or allowed.is_training_state(other.name) for other in found)

    def _is_needed(self, file: Path, beside: list[ModelFile]) -> bool:
        """Whether a file that cannot be issued seems to be a part of the model, such as a fold."""
        is_in_model = file.parent == self.contents.home or not self._has_model_above(file)
        is_like_others = any(model.path.suffix == file.suffix for model in beside)
        return is_in_model and (is_like_others or allowed.is_library_weights(file.name))

    def _has_model_above(self, file: Path) -> bool:
        return any(model.path.parent in file.parents[1:] for model in self.contents.models)


def _shards(file: Path) -> list[Path]:
    return listed_shards(file) if allowed.is_index(file.name) else [file]


def _looks_like_a_model(model: ModelFile) -> bool:
    """Data, embeddings and flat vectors of weights are stored in the same formats as models."""
    return allowed.is_library_weights(model.path.name) or any(
        is_shape_of_matrix(entry.shape) and ("." in name or name.startswith("weight"))
        for part in model.parts
        for name, entry in part.tensors.items()
        if part.place or not name.rpartition(".")[2].isdigit()
    )
