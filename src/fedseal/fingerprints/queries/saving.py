"""Where a suspect's answers are saved, and which of them a stopped trace left unfinished."""

import hashlib
import itertools
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from fedseal.storage import write_atomically

log = logging.getLogger("fedseal")


@dataclass(frozen=True)
class Places:
    """Where answers may go: the path that the user chose, or a new one in the keeper's folder."""

    chosen: Path | None = None
    keeper: Path | None = None

    def stopped(self, suspect: str, suffix: str) -> Path | None:
        """The answers to go on from."""
        if self.chosen:
            return self.chosen
        saved = itertools.takewhile(Path.exists, self._paths(suspect, suffix))
        return next((path for path in reversed(list(saved)) if _flag(path).exists()), None)

    def new(self, suspect: str, suffix: str) -> Path | None:
        if self.keeper and not os.access(self.keeper, os.W_OK):
            log.warning("%s is read-only, so no answer is saved. Give --answers.", self.keeper)
            return None
        return next((path for path in self._paths(suspect, suffix) if not path.exists()), None)

    def _paths(self, suspect: str, suffix: str) -> "itertools.chain[Path]":
        if self.keeper is None:
            return itertools.chain()
        stem = self.keeper / "answers" / hashlib.sha256(suspect.encode()).hexdigest()[:8]
        return itertools.chain(Path(f"{stem}-{number}{suffix}") for number in itertools.count(1))


def mark_unfinished(answers: Path) -> None:
    if not _flag(answers).exists():
        write_atomically(_flag(answers), "")


def mark_finished(answers: Path) -> None:
    _flag(answers).unlink(missing_ok=True)


def _flag(answers: Path) -> Path:
    return answers.with_name(f"{answers.name}.unfinished")
