"""One suspect's queries and answers, saved as they come, whether they are scores or text."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from fedseal.errors import CannotCheck
from fedseal.suspects.batches import slices
from fedseal.suspects.transcripts.answer_kinds import AnswerKind, Exchange
from fedseal.suspects.transcripts.origin import Origin
from fedseal.suspects.transcripts.saving import (
    Places,
    is_unfinished,
    mark_finished,
    mark_unfinished,
)

Progress = Callable[[str, int, int], None]
"""It is called with a stage's name, how much of it is done, and its total."""
log = logging.getLogger("fedseal")
_FEWEST_REPEATS = 4
_REPEATS_PER_ROOT = 5
"""Coarse answers name a recipient only if about 2·√n of all n are not what another copy says.
Among 5·√n repeats, about 10 would then differ."""


@dataclass(frozen=True)
class Respondent(Generic[Exchange]):
    """A suspect that can be asked now."""

    origin: Origin
    ask: Callable[[list[Any]], list[Exchange]]
    accepts: Callable[[Exchange], bool] = lambda _: True
    """Whether a saved query has the form of those that this trace sends."""


class Transcript(Generic[Exchange]):
    """What one suspect was asked, in order. Saved answers are used before any new query."""

    def __init__(
        self,
        kind: AnswerKind[Exchange],
        path: Path | None,
        respondent: Respondent[Exchange] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Without `respondent`, the saved answers are all there is. Without `path`, none is saved.

        Give both only through `open_transcript`, which checks that they belong together.
        """
        self._kind, self.path, self._respondent, self._progress = kind, path, respondent, progress
        self.is_live = respondent is not None
        self.repeated = 0
        """Queries that this run has spent on recognising the suspect."""
        is_saved = path and (path.exists() or not self.is_live)
        batches = list(kind.read(path, is_unfinished(path))) if path and is_saved else []
        self.exchanges = [exchange for _, batch in batches for exchange in batch]
        self._batches = len(batches)
        self._end = kind.end_of(path, self._batches) if path else 0
        origins = [origin for origin, _ in batches if origin]
        self.saved_origin = origins[0] if origins else None
        if other := next((origin for origin in origins if origin != origins[0]), None):
            raise CannotCheck(
                f"{path} mixes the answers of two suspects, {origins[0]} and {other}. Trace each "
                "one's answers apart."
            )

    def __len__(self) -> int:
        return len(self.exchanges)

    def limit(self, cap: int | None) -> int | None:
        """How many answers there can be, within a cap on all that this run sends."""
        if not self.is_live:
            return min(cap or len(self), len(self))
        return cap and min(cap, len(self) + cap - self.repeated)

    def extend(self, count: int, make: Callable[[int], Sequence[Any]]) -> None:
        """Asks until there are `count` answers. `make` gives so many new queries."""
        if (missing := count - len(self)) <= 0:
            return
        assert self._respondent is not None
        if self.path:  # if nothing can be written there, no query has been paid for
            mark_unfinished(self.path)
        queries = list(make(missing))
        for rows in slices(len(queries), self._kind.batch):
            batch = self._respondent.ask(queries[rows])
            if self.exchanges:
                self._kind.check_alike(self.exchanges[0], batch[0])
            if self.path:
                self._save(self.path, self._respondent.origin, batch)
            self.exchanges += batch
            if self._progress:
                self._progress("Asking", len(self), count)

    def finish(self) -> list[str]:
        """Closes the record, and returns notes for the user."""
        if self.path and self.is_live:
            mark_finished(self.path)
        if self.saved_origin and not self.is_live:
            return [f"{self.path} says that its answers are from {self.saved_origin}."]
        return []

    def obstacle_to_going_on(self, cap: int | None) -> str | None:
        """Why the saved answers cannot count as the respondent's, if there is a reason.

        An address may serve another model by now, so some of the queries are always sent again.
        """
        assert self._respondent is not None
        used, origin = self.exchanges[:cap], self._respondent.origin
        if not used:
            return None
        if self.saved_origin and self.saved_origin != origin:
            return f"{self.path} holds the answers of another suspect, at {self.saved_origin}."
        if not self._respondent.accepts(used[0]):
            return f"The queries in {self.path} are not of the form that this trace sends."
        repeats = self._to_repeat(used)
        for rows in slices(len(repeats), self._kind.batch):
            again = self._respondent.ask([self._kind.query_of(saved) for saved in repeats[rows]])
            self.repeated += len(again)
            if not self._kind.agree(repeats[rows], again):
                return (
                    f"The suspect no longer answers as it did in {self.path}: it is another "
                    "model, or its answers vary, so that it cannot be recognised."
                )
        return None

    def _to_repeat(self, used: list[Exchange]) -> list[Exchange]:
        def spread(count: int) -> list[Exchange]:
            count = min(max(count, _FEWEST_REPEATS), len(used))
            return [used[(place + 1) * len(used) // count - 1] for place in range(count)]

        if self._kind.are_precise(few := spread(_FEWEST_REPEATS)):
            return few
        return spread(min(math.ceil(_REPEATS_PER_ROOT * math.sqrt(len(used))), len(used) // 2))

    def _save(self, path: Path, origin: Origin, batch: list[Exchange]) -> None:
        if self._kind.end_of(path, self._batches) != self._end:
            raise CannotCheck(f"Another trace is writing to {path}. Give a new path as --answers.")
        self._kind.append(path, self._batches, origin, batch)
        self._batches += 1
        self._end = self._kind.end_of(path, self._batches)


def open_transcript(
    kind: AnswerKind[Exchange],
    respondent: Respondent[Exchange],
    places: Places,
    cap: int | None,
    progress: Progress | None,
) -> Transcript[Exchange]:
    """Goes on from saved answers only if they are this suspect's, and never overwrites any."""
    repeated = 0
    if places.chosen:
        kind.check_path(places.chosen)
    if stopped := places.stopped(kind.suffix):
        transcript = Transcript(kind, stopped, respondent, progress)
        obstacle = transcript.obstacle_to_going_on(cap)
        if obstacle is None:
            if len(transcript):
                log.info("Going on from the %d answers saved in %s.", len(transcript), stopped)
            return transcript
        if places.chosen:
            raise CannotCheck(
                f"{obstacle} Give a new path as --answers, or trace the saved answers themselves."
            )
        log.info("%s Starting anew.", obstacle)
        repeated = transcript.repeated
    transcript = Transcript(kind, places.new(kind.suffix), respondent, progress)
    transcript.repeated = repeated
    return transcript
