"""Queries and their answers, saved as they come: a folder with a file for each batch."""

from collections.abc import Callable
from pathlib import Path

import torch

from fedseal.errors import CannotCheck
from fedseal.evidence.suspects.answers import BATCH, Outputs
from fedseal.fingerprints.queries.answer_forms import Answers, flat
from fedseal.fingerprints.queries.inputs import count_of, joined, rows_of, slices
from fedseal.fingerprints.queries.inquiry import Progress
from fedseal.fingerprints.queries.saving import mark_finished, mark_unfinished
from fedseal.models.calls import Inputs, tensors_in
from fedseal.storage import pack, read_bytes, unpack, write_atomically

_FIRST_FILE = "batch-000000.safetensors"
_SCORES_TO_REPEAT = 4


def is_transcript(path: Path) -> bool:
    return (path / _FIRST_FILE).exists()


class Transcript:
    """What the suspect was asked, in order. Saved answers are used before any new query."""

    def __init__(
        self,
        ask: Callable[[Inputs], Outputs] | None,
        path: Path | None = None,
        progress: Progress | None = None,
        repeated: int = 0,
    ) -> None:
        """Without `ask`, the saved answers are all there is. Without `path`, none is saved."""
        self._ask, self.path, self._progress = ask, path, progress
        self.is_live = ask is not None
        self._batches: list[tuple[Inputs, Answers]] = []
        self.repeated = repeated
        """Queries that this run has spent on recognising the suspect."""
        while path and (file := self._file(path)).exists():
            saved = unpack(read_bytes(file, "file of answers"), str(file))
            self._batches.append((saved["inputs"], saved["answers"]))
        if path and len(list(path.glob("batch-*.safetensors"))) > len(self._batches):
            raise CannotCheck(f"The saved answers lack {self._file(path)}.")

    def __len__(self) -> int:
        return sum(count_of(inputs) for inputs, _ in self._batches)

    def limit(self, cap: int | None) -> int | None:
        """How many answers there can be, within a cap on all that this run sends."""
        if not self.is_live:
            return min(cap or len(self), len(self))
        return cap and min(cap, len(self) + cap - self.repeated)

    def rows(self, rows: slice) -> tuple[Inputs, Answers]:
        inputs, answers, start = [], [], 0
        for asked, answered in self._batches:
            part = slice(max((rows.start or 0) - start, 0), max(rows.stop - start, 0))
            if part.start < min(part.stop, count_of(asked)):
                inputs.append(rows_of(asked, part))
                answers.append(rows_of(answered, part))
            start += count_of(asked)
        return joined(inputs), joined(answers)

    def extend(self, count: int, make: Callable[[int], Inputs]) -> None:
        """Ask until there are `count` answers. `make` gives so many new inputs."""
        if (missing := count - len(self)) <= 0:
            return
        inputs = make(missing)
        for rows in slices(missing, BATCH):
            asked = rows_of(inputs, rows)
            answers = self._answers(asked)
            if self._batches and _form(answers) != _form(self._batches[0][1]):
                raise CannotCheck("The suspect's answers changed their form between batches.")
            if self.path:
                mark_unfinished(self.path)
                content = pack({"inputs": asked, "answers": answers})
                write_atomically(self._file(self.path), content)
            self._batches.append((asked, answers))
            if self._progress:
                self._progress("Asking", len(self), count)

    def is_of_this_suspect(self, examples: Inputs, cap: int | None) -> bool:
        """Asks the latest queries again, so that two models' answers are never mixed."""
        if not self._batches:
            return True
        inputs, saved = self.rows(slice(max(len(self) - BATCH, 0), len(self)))
        if [t.shape[1:] for t in tensors_in(inputs)] != [t.shape[1:] for t in tensors_in(examples)]:
            return False
        are_coarse = all(
            torch.allclose(rows, rows.round(decimals=4), 0, 1e-7) for rows in saved.values()
        )
        rows = slice(min(BATCH if are_coarse else _SCORES_TO_REPEAT, cap // 2 if cap else BATCH))
        again, saved = self._answers(rows_of(inputs, rows)), rows_of(saved, rows)
        self.repeated = count_of(again)
        return _form(again) == _form(saved) and all(
            torch.allclose(again[name], saved[name], 1e-3, 1e-5, equal_nan=True) for name in saved
        )

    def finish(self) -> None:
        if self.path and self.is_live:
            mark_finished(self.path)

    def _answers(self, inputs: Inputs) -> Answers:
        assert self._ask is not None
        given = self._ask(rows_of(inputs, torch.arange(count_of(inputs))))  # it may change its copy
        return {name: flat(torch.tensor(array)).double() for name, array in given.items()}

    def _file(self, folder: Path) -> Path:
        return folder / f"batch-{len(self._batches):06}.safetensors"


def _form(answers: Answers) -> dict[str, int]:
    return {name: rows.shape[1] for name, rows in answers.items()}
