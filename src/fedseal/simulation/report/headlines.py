"""A run's answer in plain words, for the terminal and for the top of the report."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedseal.wording import as_ranges

Summary = dict[str, Any]
ATTACK_COLUMNS = ("Attack", "Strength", "Accuracy", "Match", "p", "Mark")
_BACKDOOR_WORKS = 0.2
_MOST_LISTED = 20


@dataclass(frozen=True)
class Headline:
    """One finding of a run, as a sentence."""

    topic: str
    text: str
    is_bad: bool = False


def percent(rate: float | None) -> str:
    return "–" if rate is None else f"{rate:.1%}"


def _clients(ids: list[int]) -> str:
    more = f" and {len(ids) - _MOST_LISTED} more" * (len(ids) > _MOST_LISTED)
    return f"client{'s' * (len(ids) > 1)} {as_ranges(ids[:_MOST_LISTED])}{more}"


def headlines(summary: Summary) -> Iterator[Headline]:
    for name in ("loss", "metric"):
        if summary.get(name) is not None:
            yield Headline(name.capitalize(), f"{summary[name]:.4g} on the test set.")
    if summary["accuracy"] is not None:
        yield Headline("Accuracy", _accuracy(summary))
    yield _verification(summary)
    if summary["flagged"] or any("slice_match_rate" in row for row in summary["clients"]):
        yield _tampering(summary)
    if summary.get("asr") is not None:
        yield _backdoors(summary)
    if "triggers_found" in summary:
        yield _triggers(summary)
    if found := summary.get("fresh_search"):
        text = f"The strongest trigger that it finds steers {percent(found['success'])} of images."
        yield Headline("Fresh search", text, found["is_strong"])
    if summary["research_keys"]:
        yield Headline("Keys", "Derived from the seed, for research: they prove nothing.")


def _accuracy(summary: Summary) -> str:
    accuracy = percent(summary["accuracy"])
    if summary["head"]:
        whole = percent(summary["accuracy_global"])
        return f"{accuracy} on clients' own label mixes, {whole} on all classes."
    if "undefended_accuracy" in summary:
        return f"{accuracy}; undefended, {percent(summary['undefended_accuracy'])}."
    return f"{accuracy} on the test set."


def _verification(summary: Summary) -> Headline:
    rows = summary["clients"]
    if all(row["verified"] is None for row in rows):
        return Headline("Verified", "Nobody: this scheme has no keys.")
    failing = [row["id"] for row in rows if not row["verified"]]
    text = f"{len(rows) - len(failing)} of {len(rows)} clients"
    text += f"; not {_clients(failing)}." if failing else "."
    if "false_claims" in summary:
        other = "another's model" if summary["head"] else "the model before relearning"
        claims = summary["false_claims"]
        text += (
            f" {claims} checks wrongly verify {other}." if claims else f" No key verifies {other}."
        )
    return Headline("Verified", text, bool(failing or summary.get("false_claims")))


def _tampering(summary: Summary) -> Headline:
    flagged, malicious = set(summary["flagged"]), set(summary["malicious"])
    uploaded = {row["id"] for row in summary["clients"] if row["uploads"]}
    missed, wronged = sorted(malicious & uploaded - flagged), sorted(flagged - malicious)
    text = f"{_clients(sorted(flagged)).capitalize()}." if flagged else "Nobody."
    if missed:
        text += f" Tamperers missed: {_clients(missed)}."
    if wronged:
        text += f" Honest, and flagged wrongly: {_clients(wronged)}."
    if flagged and not (missed or wronged):
        text += " That is every tamperer who uploaded, and no honest client."
    return Headline("Flagged", text, bool(missed or wronged))


def _backdoors(summary: Summary) -> Headline:
    survives = summary["asr_worst"] >= _BACKDOOR_WORKS
    text = (
        f"{'A backdoor survives' if survives else 'None survives'}: triggers steer "
        f"{percent(summary['asr'])} of images, and the strongest {percent(summary['asr_worst'])}."
    )
    if "undefended_asr" in summary:
        text += f" Undefended, they steer {percent(summary['undefended_asr'])}"
        if refreshed := summary.get("undefended_asr_refreshed"):
            text += f", and {percent(refreshed)} with BatchNorm's statistics from clean images"
        text += "."
    return Headline("Backdoors", text, survives)


def _triggers(summary: Summary) -> Headline:
    rows = summary["clients"]
    lacking = [row["id"] for row in rows if not row["trigger_found"]]
    wronged = [row["id"] for row in rows if row["trigger_found"] and "target" not in row]
    text = f"Found in {summary['triggers_found']} of {len(rows)} clients."
    text += f" {summary['targets_right']} of the keys have the right target."
    if lacking:
        text += f" None in {_clients(lacking)}."
    if wronged:
        text += f" Clean, and reported wrongly: {_clients(wronged)}."
    return Headline("Triggers", text, bool(wronged))


def attack_rows(results: Summary) -> Iterator[tuple[str, ...]]:
    for row in (results["untouched"], *results["attacks"]):
        yield (
            row.get("attack", "none"),
            f"{row['strength']:g} ({row['measure']})" if "attack" in row else "",
            percent(row["accuracy"]),
            percent(row["match_rate"]),
            "–" if row["p_value"] is None else f"{row['p_value']:.0e}",
            ("holds" if row["verified"] else "lost") + _leak_note(row.get("fingerprint")),
        )


def _leak_note(leak: Summary | None) -> str:
    if not leak:
        return ""
    score = "" if leak["score"] is None else f" (score {leak['score']:.1f})"
    wrong = f", {leak['innocents']} INNOCENT NAMED" if leak["innocents"] else ""
    return f"; {'traced' if leak['traced'] else 'not traced'}{score}{wrong}"


def attack_outcome(results: Summary) -> Iterator[str]:
    if not results["untouched"]["verified"]:
        yield "The mark does not verify even before an attack."
    elif results["attacks"] and not results["wins"]:
        yield "None of these attacks removes the mark."
    for win in results["wins"]:
        cost = f"a cost of {100 * win['cost']:.1f} points" if win["cost"] > 0 else "no cost"
        yield f"Wins: {win['attack']} at {win['strength']:g}, with {cost} in accuracy."
    if forgery := results.get("forgery"):
        without, with_ = (
            "verifies" if forgery[f"verified_{case}_registry"] else "fails"
            for case in ("without", "with")
        )
        yield f"A forged key {without} without the registry, and {with_} with it."
    for claim in results["false_claims"]:
        alone = "is conclusive" if claim["conclusive"] else "is only an indication"
        with_base = "verifies" if claim["verified_with_base"] else "fails"
        fares = f"{alone}, and {with_base} with --base" if claim["verified"] else "fails"
        yield f"Against an innocent fine-tune, a {claim['claim']} {fares}."
