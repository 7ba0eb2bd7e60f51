"""The numbers that a table may ask of a finished run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedseal.simulation.experiment.evaluation import mean
from fedseal.simulation.report.view import RunView


@dataclass(frozen=True)
class Measure:
    """A column of a table, and how to read it from a run."""

    title: str
    of: Callable[[RunView], float | None] | None
    """None for those that need no training: see sizes.py."""
    is_rate: bool = True


def _summary(name: str, title: str) -> dict[str, Measure]:
    return {name: Measure(title, lambda run: run.summary.get(name))}


def _flagged_among(run: RunView, malicious: bool) -> float | None:
    summary = run.summary
    uploaded = [row["id"] for row in summary["clients"] if row["uploads"]]
    return mean(
        [c in summary["flagged"] for c in uploaded if (c in summary["malicious"]) == malicious]
    )


def _slices(run: RunView, malicious: bool) -> float | None:
    return mean([rate for _, rate in run.match_rates(malicious)])


def _of_clients(run: RunView, needed: str, test: Callable[[dict[str, Any]], bool]) -> float | None:
    return mean([test(row) for row in run.summary["clients"] if row.get(needed) is not None])


def _targets_right(run: RunView) -> float | None:
    return _of_clients(run, "target", lambda row: row.get("recovered_target") == row["target"])


def _after(run: RunView, attack: str, strength: float) -> float | None:
    rows = run.attacks["attacks"] if run.attacks else []
    return next(
        (r["match_rate"] for r in rows if (r["attack"], r["strength"]) == (attack, strength)), None
    )


def _server_seconds(run: RunView) -> float | None:
    return mean([line["server"] for line in run.timing["rounds"]]) if run.timing else None


MEASURES = {
    **_summary("accuracy", "Accuracy"),
    **_summary("accuracy_own_mix", "Accuracy, own mix"),
    **_summary("accuracy_global", "Accuracy, all classes"),
    **_summary("match_rate", "Match rate"),
    **_summary("wdr", "WDR"),
    **_summary("wdr_true_trigger", "WDR, true trigger"),
    **_summary("asr", "ASR"),
    **_summary("asr_with_target", "ASR with the target class"),
    **_summary("asr_any", "ASR to either target"),
    **_summary("undefended_asr", "Undefended ASR"),
    "verified": Measure(
        "Verified", lambda run: _of_clients(run, "verified", lambda r: r["verified"])
    ),
    "targets_right": Measure("Targets right", _targets_right),
    "caught": Measure("Caught", lambda run: _flagged_among(run, True)),
    "false_alarms": Measure("False alarms", lambda run: _flagged_among(run, False)),
    "honest_slices": Measure("Honest slices", lambda run: _slices(run, False)),
    "tampered_slices": Measure("Tampered slices", lambda run: _slices(run, True)),
    "match_pruned": Measure("Match, 70% pruned", lambda run: _after(run, "pruning", 0.7)),
    "match_tuned": Measure("Match, 25 rounds tuned", lambda run: _after(run, "fine-tuning", 25)),
    "server_seconds": Measure("Server seconds", _server_seconds, is_rate=False),
    "memory_mb": Measure("MB", None, is_rate=False),
    "parameters": Measure("Parameters, thousands", None, is_rate=False),
    "subnet_parameters": Measure("Subnet's, thousands", None, is_rate=False),
    "subnet_share": Measure("Subnet's share", None),
}
