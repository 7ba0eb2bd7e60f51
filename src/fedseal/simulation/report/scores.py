"""The figure of a trace: every recipient's score against the threshold."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import ScalarFormatter

from fedseal.errors import FedsealError
from fedseal.fingerprints.result import Trace
from fedseal.simulation.report.canvas import BAD, GOOD, Panel, png
from fedseal.storage import write_atomically

_MOST_LABELS = 20


def write_scores(traces: Mapping[str, Trace], path: Path) -> None:
    """A panel for each trace, under its title."""
    if not all(found.scores for found in traces.values()):
        raise FedsealError("The figure shows fingerprints' scores, and this folder has only keys.")
    panels = [Panel(title, "", partial(draw_scores, found=f)) for title, f in traces.items()]
    write_atomically(path, png(panels, titled=len(panels) > 1))


def draw_scores(axes: Axes, found: Trace) -> None:
    names = sorted(found.scores, key=lambda name: (len(name), name))
    for label, is_named, colour in (("not named", False, GOOD), ("named", True, BAD)):
        places = [i for i, name in enumerate(names) if (name in found.recipients) == is_named]
        if places:
            axes.scatter(places, [found.scores[names[i]] for i in places], 14, colour, label=label)
    axes.axhline(found.threshold or 0, color="grey", linestyle="--", linewidth=1, label="threshold")
    axes.set_yscale("symlog", linthresh=10, linscale=1.5)
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.set_ylim(min(-1, *found.scores.values()) - 1, 2 * max(5, *found.scores.values()))
    axes.set(xlabel=f"{len(names)} recipients", ylabel="highest score, in deviations")
    shown = names if len(names) <= _MOST_LABELS else found.recipients[:_MOST_LABELS]
    labels = [name[:20] for name in shown]
    axes.set_xticks([names.index(name) for name in shown], labels, rotation=90, fontsize=7)
    axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), borderaxespad=1.5)
