"""Tracing a repository: each model in it is screened, and what that leaves open is downloaded."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fedseal.errors import CannotCheck
from fedseal.fingerprints.history import History
from fedseal.fingerprints.hub.architecture import require_like_architecture
from fedseal.fingerprints.hub.combining import as_one_of, merged
from fedseal.fingerprints.hub.screening import MOST_BYTES, MOST_REQUESTS, Unsettled, is_sure, screen
from fedseal.fingerprints.result import Trace
from fedseal.formats.collecting import NoWeights
from fedseal.formats.matching import OtherArchitecture
from fedseal.suspects.hub.by_ranges import read_by_ranges
from fedseal.suspects.hub.client import NotByRanges, RateLimited
from fedseal.suspects.hub.downloading import downloaded, in_words
from fedseal.suspects.hub.repository import Allowance, Repository
from fedseal.suspects.suspect import Suspect
from fedseal.wording import command_line

SMALL_BYTES = 16e6
"""Screening would save little of so small a model, and the whole test also undoes disguises."""


@dataclass(frozen=True)
class Downloads:
    """What is done with the files that screening does not settle."""

    trace: Callable[[Suspect], Trace]
    has_base: bool = False
    most_bytes: float = math.inf
    cache: Path | None = None
    """Where the files go, if not into `huggingface_hub`'s cache."""
    is_thorough: bool = False
    """Whether screening may only name somebody, so that all else is left to the whole test."""


def is_small(repository: Repository, files: list[str]) -> bool:
    return repository.size_of(files) <= SMALL_BYTES


def trace_repository(repository: Repository, history: History, downloads: Downloads) -> Trace:
    """Raises `OtherArchitecture` if the headers show that it holds no model like the keeper's."""
    search = _Search(repository, history, downloads)
    models = sorted(repository.models(repository.weight_files()), key=repository.size_of)
    while models and not search.is_settled:
        search.screen(models.pop())
    if search.open_files and not search.is_settled:
        search.download()
    # Each model that was or could have been screened is a chance, and the download is one more.
    chances = search.screenings + len(models) + 1
    return search.answer(chances, has_unread_files=bool(models or search.open_files))


class _Search:
    """The answers so far, and what stands in the way of saying that nobody shows."""

    def __init__(self, repository: Repository, history: History, downloads: Downloads) -> None:
        self._repository, self._history, self._downloads = repository, history, downloads
        self.open_files: list[str] = []
        self.screenings = 0
        self._why_open = ""
        self._answers: list[Trace] = []
        self._indications: list[Trace] = []
        """Faint results of screening, which stand only if no download replaces them."""
        self._gaps: list[str] = []
        self._has_other_architecture = False

    @property
    def is_settled(self) -> bool:
        return any(map(is_sure, self._answers))

    def screen(self, files: list[str]) -> None:
        try:
            found = self._screened(files)
        except (NotByRanges, Unsettled) as error:
            self._leave_open(files, str(error))
        except RateLimited:
            raise
        except OtherArchitecture as error:
            self._has_other_architecture = True
            if self._downloads.is_thorough:
                self._leave_open(files, str(error))
        except CannotCheck as error:  # it is gated or damaged, and a download would be too
            self._gaps.append(str(error))
        else:
            if is_sure(found) or not (found or self._downloads.is_thorough):
                self._answers.append(found)
            else:
                self._indications += [found] if found else []
                self._leave_open(files, "Somebody stands out, but not conclusively.")

    def _screened(self, files: list[str]) -> Trace:
        repository, name = self._repository, str(self._repository.at(files[0]))
        stored = read_by_ranges(repository, files, Allowance(MOST_BYTES, MOST_REQUESTS))
        suspect = Suspect(name, stored)
        require_like_architecture(suspect, self._history)
        if is_small(repository, files) and repository.size_of(files) <= self._downloads.most_bytes:
            raise Unsettled(f"{name} is small enough to be tested whole.")
        self.screenings += 1
        found = screen(suspect, self._history)
        if found and len(repository.models(repository.weight_files())) > 1:
            return replace(found, notes=(*found.notes, f"It shows in {name}."))
        return found

    def _leave_open(self, files: list[str], cause: str) -> None:
        self.open_files += files
        self._why_open = self._why_open or cause

    def download(self) -> None:
        repository, downloads = self._repository, self._downloads
        files, self.open_files = self.open_files, []
        if (size := repository.size_of(files)) > downloads.most_bytes:
            command = command_line("trace", repository.address, "--keys", self._history.folder)
            self._gaps.append(f"{self._why_open} This downloads its {in_words(size)}: {command}")
            return
        try:
            suspect = downloaded(repository, files, downloads.has_base, downloads.cache)
            if self._answers:  # beside the model, a projector or a tokenizer is no gap
                require_like_architecture(suspect, self._history)
            self._answers.append(downloads.trace(suspect))
            self._indications.clear()
        except RateLimited:
            raise
        except OtherArchitecture:
            self._has_other_architecture = True
        except NoWeights:
            pass
        except CannotCheck as error:
            self._gaps.append(str(error))

    def answer(self, chances: int, has_unread_files: bool) -> Trace:
        address = self._repository.address
        traces = [as_one_of(found, chances) for found in (*self._answers, *self._indications)]
        if not any(found or found.undecided for found in traces):
            if self._gaps or self._history.damage:
                raise CannotCheck([*self._gaps, *self._history.damage][0])
            if not traces and self._has_other_architecture:
                raise OtherArchitecture(
                    f"{address} is another architecture, by the shapes of its matrices. If units "
                    "may have been cut away, download it and trace the folder."
                )
            if not traces:
                raise CannotCheck(f"{address} holds no weights file.")
        found = merged(traces)
        unchecked = [*found.unchecked, *self._gaps, *self._history.damage, *self._history.dropped]
        if has_unread_files:
            unchecked.append("The repository's other models were not read. Name one to trace it.")
        return replace(found, suspect=str(address), unchecked=tuple(dict.fromkeys(unchecked)))
