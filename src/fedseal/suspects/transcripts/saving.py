"""Where a suspect's answers are saved, and which of them a stopped trace left unfinished."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fedseal.storage import write_atomically


@dataclass(frozen=True)
class Places:
    """Where answers may go: the path that the user chose, or a numbered one for this suspect."""

    chosen: Path | None
    keeper: Path | None
    """Without it and a chosen path, nothing is saved."""
    suspect: str
    is_named: bool = True
    """Whether `suspect` tells this one from others well enough to look for its stopped trace."""

    def stopped(self, suffix: str) -> Path | None:
        """The answers to go on from, if they prove to be this suspect's."""
        if self.chosen or not self.is_named:
            return self.chosen
        saved = itertools.takewhile(Path.exists, self._paths(suffix))
        return next(filter(is_unfinished, reversed(list(saved))), None)

    def new(self, suffix: str) -> Path | None:
        return next((path for path in self._paths(suffix) if not path.exists()), None)

    def _paths(self, suffix: str) -> Iterator[Path]:
        if self.keeper:
            stem = _folder_for(self.keeper) / hashlib.sha256(self.suspect.encode()).hexdigest()[:8]
            yield from (Path(f"{stem}-{number}{suffix}") for number in itertools.count(1))


def _folder_for(keeper: Path) -> Path:
    """Answers are paid for, so they are saved even if the keeper is read-only."""
    if os.access(keeper, os.W_OK):
        return keeper / "answers"
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state) / "fedseal" / "answers"


def is_unfinished(answers: Path) -> bool:
    return _flag(answers).exists()


def mark_unfinished(answers: Path) -> None:
    if not is_unfinished(answers):
        write_atomically(_flag(answers), "")


def mark_finished(answers: Path) -> None:
    _flag(answers).unlink(missing_ok=True)


def _flag(answers: Path) -> Path:
    answers = answers.resolve()  # "." has no name
    return answers.with_name(f"{answers.name}.unfinished")
