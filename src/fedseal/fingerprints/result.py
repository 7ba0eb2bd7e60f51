"""From every recipient's scores to the answer: who is named, and how surely."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import NormalDist
from typing import Any

from fedseal.evidence.statistics import CONCLUSIVE, THRESHOLD, corrected
from fedseal.fingerprints.folder import KeeperFolder

_LEAST_OF_LARGEST = 0.1
_REPEATABLE = "The secret is a research one, which anyone can derive, so this proves nothing."


@dataclass(frozen=True)
class Score:
    """How far the suspect lies along one recipient's offset on one model, in deviations."""

    recipient: str
    model_id: str
    z: float
    share: float | None = None
    form: int = 0
    """Which reading of the suspect gave it."""


@dataclass(frozen=True)
class Leak:
    """A recipient whose copy went into the suspect."""

    recipient: str
    round: int
    """That of the copy which shows most."""
    model_id: str
    z: float
    p_value: float
    """Corrected for every recipient, round and reading that was tried."""
    share: float | None
    """How much of its offset is left: 1 for a copy as issued, 0.25 in the mean of four."""
    rounds: tuple[int, ...]
    """Every round whose copy shows on its own."""
    conclusive: bool = False


@dataclass(frozen=True)
class Trace:
    """Who leaked a suspect."""

    clients: tuple[int, ...]
    """The numbers of the recipients, if each of their names is client-N."""
    p_values: tuple[float, ...]
    """One for each recipient that is named."""
    keys_tried: int
    unchecked: tuple[str, ...]
    """For each key or model that gave no answer, the cause."""
    recipients: tuple[str, ...] = ()
    conclusive: bool = False
    """Somebody is named, and no search for a key that fits could have named any of them."""
    method: str = "keys"
    leaks: tuple[Leak, ...] = ()
    scores: dict[str, float] = field(default_factory=dict)
    """Each recipient's highest score."""
    threshold: float | None = None
    tries: int = 0
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        if self.method == "keys":
            lines = [
                f"The suspect carries {len(self.clients) or 'none'} of {self.keys_tried} keys."
            ]
            lines += [
                f"  client {client}: p = {p_value:.2g}, corrected for the number of keys"
                for client, p_value in zip(self.clients, self.p_values)
            ]
        else:
            lines = [self._headline(), *map(_line_of, self.leaks)]
            others = [z for name, z in self.scores.items() if name not in self.recipients]
            highest = f" The highest score not named is {max(others):.1f}." if others else ""
            lines.append(f"Naming needs a score of {self.threshold:.1f}.{highest}")
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def _headline(self) -> str:
        among = f"of {self.keys_tried} recipients, by {self.method}"
        if not self.leaks:
            return f"NOT TRACED: no fingerprint shows, {among}. That clears nobody."
        if self.conclusive:
            return f"TRACED to {len(self.leaks)} {among}."
        reason = (
            "the secret is a research one"
            if _REPEATABLE in self.notes
            else f"a search for offsets that fit could reach a p-value above {CONCLUSIVE:g}"
        )
        return f"TRACED to {len(self.leaks)} {among}, as an indication: {reason}."


def _line_of(leak: Leak) -> str:
    rounds = leak.rounds if len(leak.rounds) > 1 else (leak.round,)
    when = f"round{'s' * (len(rounds) > 1)} {', '.join(map(str, rounds))}"
    share = "" if leak.share is None else f", share {leak.share:.0%}"
    chance = "p < 1e-290" if leak.p_value < 1e-290 else f"p = {leak.p_value:.2g}"
    return f"  {leak.recipient}: {when}{share}, score {leak.z:.1f}, {chance}"


def chance_of(z: float) -> float:
    """That of a standard normal value above `z`. It never underflows to a claim of zero."""
    return max(math.erfc(z / math.sqrt(2)) / 2, 1e-300)


def decide(
    kept: KeeperFolder,
    scores: Sequence[Score],
    forms: int = 1,
    method: str = "weights",
    notes: Sequence[str] = (),
    alone: Callable[[list[Leak]], Sequence[float]] | None = None,
) -> Trace:
    """Names those whose scores chance cannot explain.

    Give `forms` if each score is already the best of that many. If the scores used more than
    their own model, `alone` gives each leak's score from that model alone.
    """
    place = {model_id: place for place, model_id in enumerate(kept.models)}
    series: dict[tuple[str, int], list[Score]] = defaultdict(list)
    for score in sorted(scores, key=lambda score: place[score.model_id]):
        series[score.recipient, score.form].append(score)
    best: dict[str, list[Score]] = {}
    tries = 0
    for (name, _), own in series.items():
        tests = list(_runs(own, len(own) if forms == 1 else 1))
        tries += forms * len(tests)
        best[name] = max([*tests, best.get(name, tests[0])], key=_together)
    threshold = -NormalDist().inv_cdf(THRESHOLD / max(tries, 1))
    highest = {name: _together(best[name]) for name in sorted(best)}
    leaks, remarks = [], [*notes, *[_REPEATABLE] * kept.repeatable]
    for name in (name for name, z in highest.items() if z >= threshold):
        models = [score.model_id for score in best[name]]
        followed = any(kept.models[m].uploaded or place[m] < len(place) - 1 for m in models)
        if followed and highest[name] < _LEAST_OF_LARGEST * max(highest.values()):
            remarks.append(
                f"{name} scores {highest[name]:.1f} and is not named: that is under a tenth of the "
                "highest score, which its own uploads to the global model could explain."
            )
        else:
            own = series[name, best[name][0].form]
            leaks.append(_leak(kept, best[name], own, threshold, tries))
    unaided = {(score.recipient, score.model_id, score.z): score.z for score in scores}
    single = [unaided.get((leak.recipient, leak.model_id, leak.z), 0.0) for leak in leaks]
    if leaks and not kept.repeatable:
        leaks = [
            replace(leak, conclusive=corrected(chance_of(min(z, leak.z)), tries) <= CONCLUSIVE)
            for leak, z in zip(leaks, alone(leaks) if alone else single)
        ]
    names = tuple(leak.recipient for leak in leaks)
    numbers = [name.removeprefix("client-") for name in names if name.startswith("client-")]
    numbered = len(numbers) == len(names) and all(map(str.isdecimal, numbers))
    return Trace(
        clients=tuple(map(int, numbers)) if numbered else (),
        p_values=tuple(leak.p_value for leak in leaks),
        keys_tried=len(highest),
        unchecked=(),
        recipients=names,
        conclusive=bool(leaks) and all(leak.conclusive for leak in leaks),
        method=method,
        leaks=tuple(leaks),
        scores=highest,
        threshold=threshold,
        tries=tries,
        notes=tuple(remarks),
    )


def _runs(scores: list[Score], longest: int) -> Iterator[list[Score]]:
    """Each round, and overlapping runs of 2, 4, 8 or more, which a thief may have averaged."""
    yield from ([score] for score in scores)
    length = 2
    while length < 2 * longest:
        yield from (scores[i : i + length] for i in range(0, longest - length // 2, length // 2))
        length *= 2


def _together(scores: list[Score]) -> float:
    return sum(score.z for score in scores) / math.sqrt(len(scores))


def _leak(
    kept: KeeperFolder, best: list[Score], own: list[Score], threshold: float, tries: int
) -> Leak:
    def round_of(score: Score) -> int:
        return kept.models[score.model_id].recipients[score.recipient]

    top, z = max(best, key=lambda score: score.z), _together(best)
    showing = [score for score in own if score in best or abs(score.z) >= threshold]
    share = None if top.share is None else sum(score.share or 0 for score in showing)
    rounds = tuple(sorted({round_of(score) for score in own if score.z >= threshold}))
    p_value = corrected(chance_of(z), tries)
    return Leak(top.recipient, round_of(top), top.model_id, z, p_value, share, rounds)
