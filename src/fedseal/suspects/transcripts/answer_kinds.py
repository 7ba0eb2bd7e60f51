"""The two kinds of answer in a transcript, scores and text: how each is stored and compared."""

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from fedseal.errors import CannotCheck
from fedseal.models.calls import Inputs, tensors_in
from fedseal.storage import pack, read_bytes, unpack, write_atomically
from fedseal.suspects.answer_forms.rows import Answers, are_probabilities, flat
from fedseal.suspects.answers import BATCH, CHANGED_FORM, Outputs
from fedseal.suspects.batches import count_of, joined, rows_of, slices
from fedseal.suspects.text import Completion, read_lines
from fedseal.suspects.transcripts.origin import Origin

Exchange = TypeVar("Exchange")
"""One query with its answer."""
_TOLERANCE = 1e-3
"""Well above the rounding of single precision, and well below what a fingerprint changes."""


class AnswerKind(ABC, Generic[Exchange]):
    """What a transcript needs to know about its exchanges."""

    suffix: str
    batch: int
    """How many queries are sent, and then saved, at once."""

    @abstractmethod
    def check_path(self, path: Path) -> None:
        """Refuses a path at which this kind cannot be saved."""

    @abstractmethod
    def read(self, path: Path, was_stopped: bool) -> Iterator[tuple[Origin | None, list[Exchange]]]:
        """The saved batches, each with the suspect that gave it if that was recorded."""

    @abstractmethod
    def append(self, path: Path, number: int, origin: Origin, batch: list[Exchange]) -> None:
        """Saves the batch that has `number` batches before it."""

    @abstractmethod
    def end_of(self, path: Path, batches: int) -> int:
        """A number that changes when somebody saves more than so many batches."""

    @abstractmethod
    def query_of(self, exchange: Exchange) -> Any:
        """What was sent."""

    @abstractmethod
    def are_precise(self, exchanges: Sequence[Exchange]) -> bool:
        """Whether any one of these answers tells two copies of a model apart."""

    @abstractmethod
    def agree(self, saved: Sequence[Exchange], again: Sequence[Exchange]) -> bool:
        """Whether the same queries got the same answers."""

    def check_alike(self, first: Exchange, later: Exchange) -> None:
        """Refuses an answer that cannot be used together with the first."""


@dataclass(frozen=True)
class ScoreRow:
    """One input and the numbers that it got, each as a batch of one."""

    inputs: Inputs
    answers: Answers


def single_inputs(inputs: Inputs) -> list[Inputs]:
    return [rows_of(inputs, row) for row in slices(count_of(inputs), 1)]


def stacked(rows: Sequence[ScoreRow]) -> tuple[Inputs, Answers]:
    return joined([row.inputs for row in rows]), joined([row.answers for row in rows])


def ask_for_scores(model: Callable[[Inputs], Outputs], queries: list[Inputs]) -> list[ScoreRow]:
    outputs = model(joined(queries))  # this is a copy, which the suspect may change
    answers = {name: flat(torch.tensor(array)).double() for name, array in outputs.items()}
    return list(map(ScoreRow, queries, single_inputs(answers)))


def input_shapes(inputs: Inputs) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape[1:]) for tensor in tensors_in(inputs)]


class Scores(AnswerKind[ScoreRow]):
    """Numbers of any kind, or labels, in a folder with a safetensors file for each batch."""

    suffix, batch = "", BATCH

    def are_saved_in(self, path: Path) -> bool:
        return _batch_file(path, 0).exists()

    def files_in(self, path: Path) -> list[Path]:
        return sorted(path.glob("batch-*.safetensors"))

    def check_path(self, path: Path) -> None:
        if path.is_file() or path.suffix.lower() == Texts.suffix:
            raise CannotCheck(f"Scores are saved in a folder. Give one as --answers, not {path}.")

    def read(self, path: Path, was_stopped: bool) -> Iterator[tuple[Origin | None, list[ScoreRow]]]:
        for number in range(len(self.files_in(path))):
            if not (file := _batch_file(path, number)).exists():
                raise CannotCheck(f"The saved answers lack {file}.")
            saved = unpack(read_bytes(file, "file of answers"), str(file))
            rows = map(ScoreRow, single_inputs(saved["inputs"]), single_inputs(saved["answers"]))
            yield Origin.stored_in(saved, str(file)), list(rows)

    def append(self, path: Path, number: int, origin: Origin, batch: list[ScoreRow]) -> None:
        inputs, answers = stacked(batch)
        content = pack({"inputs": inputs, "answers": answers} | origin.to_record())
        write_atomically(_batch_file(path, number), content)

    def end_of(self, path: Path, batches: int) -> int:
        return batches + _batch_file(path, batches).exists()

    def query_of(self, exchange: ScoreRow) -> Inputs:
        return exchange.inputs

    def are_precise(self, exchanges: Sequence[ScoreRow]) -> bool:
        """Labels, rounded scores and scores that are the same for several inputs are not."""
        for rows in joined([row.answers for row in exchanges]).values():
            rows = rows.nan_to_num(0, 0, 0)
            is_rounded = torch.allclose(rows, rows.round(decimals=4), 0, 1e-7)
            if not is_rounded and len(rows.unique(dim=0)) == len(rows):
                return True
        return False

    def agree(self, saved: Sequence[ScoreRow], again: Sequence[ScoreRow]) -> bool:
        if _widths(saved[0]) != _widths(again[0]):
            return False
        answers = stacked(again)[1]
        for name, before in stacked(saved)[1].items():
            now = answers[name]
            if are_probabilities(before):  # tiny probabilities are evidence too
                before, now = before.log(), now.log()
            # The tolerance follows how answers vary with the input, whatever their common level.
            spread = float(before.nan_to_num(0, 0, 0).std(0, correction=0).median())
            if not torch.allclose(now, before, 1e-6, _TOLERANCE * spread, equal_nan=True):
                return False
        return True

    def check_alike(self, first: ScoreRow, later: ScoreRow) -> None:
        if _widths(first) != _widths(later):
            raise CannotCheck(CHANGED_FORM)


def _batch_file(folder: Path, number: int) -> Path:
    return folder / f"batch-{number:06}.safetensors"


def _widths(row: ScoreRow) -> dict[str, int]:
    return {name: values.shape[1] for name, values in row.answers.items()}


class Texts(AnswerKind[Completion]):
    """Prompts and replies, in a `.jsonl` file with a line for each."""

    suffix, batch = ".jsonl", 1

    def check_path(self, path: Path) -> None:
        if path.is_dir() or path.suffix.lower() != self.suffix:
            raise CannotCheck(f"Text is saved as JSON lines, so end {path} in .jsonl.")

    def read(
        self, path: Path, was_stopped: bool
    ) -> Iterator[tuple[Origin | None, list[Completion]]]:
        for place, fields, completion in read_lines(path, may_be_cut_short=was_stopped):
            yield Origin.stored_in(fields, place), [completion]

    def append(self, path: Path, number: int, origin: Origin, batch: list[Completion]) -> None:
        lines = "".join(json.dumps(c.to_fields() | origin.to_record()) + "\n" for c in batch)
        try:
            with path.open("ab+") as file:
                file.seek(max(file.tell() - 1, 0))
                if file.read(1) not in (b"", b"\n"):  # the last line was cut short, or edited
                    file.seek(0)
                    last = file.read().rpartition(b"\n")[2]
                    if _is_json(last):
                        file.write(b"\n")
                    else:
                        file.truncate(file.tell() - len(last))
                file.write(lines.encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise CannotCheck(f"Cannot write {path}: {error.strerror}.") from None

    def end_of(self, path: Path, batches: int) -> int:
        return path.stat().st_size if path.exists() else 0

    def query_of(self, exchange: Completion) -> Completion:
        """All of it, since it is to be asked again with the settings that it records."""
        return exchange

    def are_precise(self, exchanges: Sequence[Completion]) -> bool:
        """Log-probabilities are, unless they are all near 0 or the server makes them up."""
        values = [{round(v, 2) for v in _logprobs(completion).values()} for completion in exchanges]
        return all(len(own) > 2 for own in values) and len(set().union(*values)) > len(values)

    def agree(self, saved: Sequence[Completion], again: Sequence[Completion]) -> bool:
        for before, now in zip(saved, again):
            if _wording(before) != _wording(now):
                return False
            old, new = _logprobs(before), _logprobs(now)
            if not old.keys() <= new.keys() or (new and not old):
                return False
            if not all(math.isclose(old[key], new[key], abs_tol=_TOLERANCE) for key in old):
                return False
        return True


def _wording(completion: Completion) -> Completion:
    return replace(completion, logprobs=(), max_tokens=None, prompt_tokens=None)


def _logprobs(completion: Completion) -> dict[tuple[int, int], float]:
    """By place and rank, since tokens that tie may be listed in either order."""
    return {
        (place, rank): value
        for place, (_, alternatives) in enumerate(completion.logprobs)
        for rank, value in enumerate(sorted(alternatives.values(), reverse=True))
    }


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


SCORES, TEXTS = Scores(), Texts()
