"""Which charts a run gets, and what is said under each."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from fedseal.simulation.report import charts
from fedseal.simulation.report.canvas import Panel
from fedseal.simulation.report.view import RunView

PICTURED_CLIENTS = 5
CURVES = {
    "accuracy": "accuracy",
    "asr": "attack success",
    "match_rate": "private marks",
    "slices_honest": "honest slices",
    "slices_malicious": "tamperers' slices",
}


def panels_of(run: RunView) -> Iterator[Panel]:
    summary = run.summary
    lines = {label: (run, metric) for metric, label in CURVES.items()}
    caption = "Estimated on a few hundred test examples."
    caption += " Relearning comes after the last round." * ("triggers_found" in summary)
    if "undefended_asr_each" in summary and summary.get("backdoors"):
        note = "How often each true trigger sends an image to its target."
        yield Panel("Backdoors before and after", note, partial(charts.before_and_after, run=run))
    if any(line.get(metric) is not None for line in run.metrics for metric in CURVES):
        yield Panel("By round", caption, partial(charts.curves, lines=lines))
    for name in ("loss", "metric"):
        if any(line.get(name) is not None for line in run.metrics):
            draw = partial(charts.curves, lines={name: (run, name)}, are_rates=False)
            yield Panel(f"{name.capitalize()} by round", caption, draw)
    if summary["clients"][0]["labels"]:
        yield Panel("Label mix", "What each client holds.", partial(charts.label_mix, run=run))
    if "keys_against_models" in summary:
        caption = "A key should light up its own model alone. Chance is 0.5."
        yield Panel("Keys against models", caption, partial(charts.keys_against_models, run=run))
    if run.match_rates(False) or run.match_rates(True):
        caption = "How much of its slice each upload carried."
        yield Panel("Detector's scores", caption, partial(charts.detector_scores, run=run))
        caption = (
            "The published detector takes the rates to be normal: they would lie on the lines."
        )
        yield Panel("Q-Q plot", caption, partial(charts.quantiles, run=run))
    if clients := list(run.true_triggers)[:PICTURED_CLIENTS]:
        draw = partial(charts.pictures, rows=charts.trigger_rows(run, clients), columns=clients)
        yield Panel("Triggers", "The first clients' triggers, stamped on grey.", draw)
    if run.timing and run.timing["rounds"]:
        timing = run.timing
        memory = (
            f" Peak memory {timing['peak_memory_mb']:.0f} MB." if timing["peak_memory_mb"] else ""
        )
        caption = (
            f"The {timing['engine']} engine on {timing['hardware']}. The steps after the last "
            f"round took {timing['finish']:.0f} s.{memory}"
        )
        yield Panel("Time and memory", caption, partial(charts.seconds, run=run))


def attack_panels(results: Mapping[str, Any]) -> list[Panel]:
    rows = defaultdict(list)
    for row in results["attacks"]:
        rows[row["attack"]].append(row)
    return [
        Panel(name[0].upper() + name[1:], "", partial(charts.attack_curve, rows=own))
        for name, own in rows.items()
    ]


def compared(runs: Sequence[RunView]) -> Iterator[Panel]:
    """Runs with private heads are tested on easier data, so their accuracy has its own axes."""
    own = [run for run in runs if run.summary["head"]]
    shared = [run for run in runs if not run.summary["head"]]
    groups = [
        ("accuracy", "Personalised accuracy", "Each client's model, on its own label mix.", own),
        ("accuracy", "Global accuracy", "The shared model, on all classes.", shared),
        ("asr", "Attack success", "Before any relearning.", runs),
        ("match_rate", "Private marks", "The share of their bits that read back.", runs),
    ]
    for metric, title, caption, group in groups:
        lines = {r.name: (r, metric) for r in group if r.metrics[-1].get(metric) is not None}
        if lines and len(runs) > 1 and (metric == "accuracy" or len(lines) > 1):
            draw = partial(charts.curves, lines=lines, axis=title.lower())
            yield Panel(f"{title} by round", caption, draw)
