"""The charts, each drawn on axes that it is given."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter
from torch import Tensor
from torch.nn import functional as F

from fedseal.simulation.report.canvas import BAD, GOOD
from fedseal.simulation.report.view import RunView
from fedseal.watermarks.triggers import Trigger

_MOST_IN_A_LEGEND, _MOST_TICKS = 12, 20
_GROUPS = (("honest", False, GOOD), ("tamperers", True, BAD))


def _by_round(axes: Axes, label: str) -> None:
    axes.set(xlabel="round", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _as_rates(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1, symbol="%"))


def curves(
    axes: Axes, lines: Mapping[str, tuple[RunView, str]], are_rates: bool = True, axis: str = ""
) -> None:
    """Each line is a run and the name of one of its metrics."""
    for label, (run, metric) in lines.items():
        points = [(m["round"], m[metric]) for m in run.metrics if m.get(metric) is not None]
        if points:
            axes.plot(*zip(*points), label=label, marker="." if len(points) < 20 else "")
    _by_round(axes, axis)
    if are_rates:
        _as_rates(axes)
        axes.set_ylim(0, 1.03)
    axes.legend()


def before_and_after(axes: Axes, run: RunView) -> None:
    """A line for each trigger, from its attack success without relearning to that with it."""
    summary, rows = run.summary, run.summary["backdoors"]
    places, after = range(len(rows)), [row["asr"] for row in rows]
    axes.vlines(places, after, summary["undefended_asr_each"], color="lightgrey", zorder=1)
    axes.scatter(places, summary["undefended_asr_each"], 24, BAD, label="before relearning")
    if fresh := summary.get("undefended_asr_each_refreshed"):
        axes.scatter(places, fresh, 24, BAD, marker="x", label="before, fresh BatchNorm")
    axes.scatter(places, after, 24, GOOD, label="after")
    shown = places[:: -(-len(rows) // _MOST_TICKS)]
    axes.set_xticks(shown, [str(rows[place]["client"]) for place in shown])
    axes.set(xlabel="trigger of client", ylabel="attack success", ylim=(-0.03, 1.03))
    axes.set_xlim(-0.5, len(rows) - 0.5)
    _as_rates(axes)
    axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))


def label_mix(axes: Axes, run: RunView) -> None:
    counts = np.array([row["labels"] for row in run.summary["clients"]])
    shares, names = counts / counts.sum(1, keepdims=True), run.summary["classes"]
    if len(names) > _MOST_IN_A_LEGEND or len(counts) > 100:
        image = axes.imshow(shares.T, aspect="auto", cmap="Blues", vmin=0)
        axes.figure.colorbar(image, label="share of the client's examples")
        axes.set_ylabel("class")
    else:
        edges, layers = np.arange(len(counts) + 1) - 0.5, np.vstack([shares, shares[-1]]).T
        colours = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"](range(len(names)))
        bands = axes.stackplot(edges, layers, step="post", colors=colours)
        axes.legend(
            bands, [name[:16] for name in names], loc="center left", bbox_to_anchor=(1, 0.5)
        )
        axes.set(xlim=edges[[0, -1]], ylim=(0, 1))
        _as_rates(axes)
    axes.set_xlabel("client")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def keys_against_models(axes: Axes, run: RunView) -> None:
    table = run.summary["keys_against_models"]
    image = axes.imshow(table["rates"], vmin=0.3, vmax=1, cmap="magma")
    axes.figure.colorbar(image, label="match rate")
    axes.set(xlabel="model of client", ylabel="key of client")
    names = dict(enumerate(table["clients"]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))
        axis.set_major_formatter(FuncFormatter(lambda at, _: str(names.get(round(at), ""))))


def detector_scores(axes: Axes, run: RunView) -> None:
    for label, malicious, colour in _GROUPS:
        if points := sorted(set(run.match_rates(malicious))):
            rounds, rates = zip(*points)
            axes.scatter(rounds, rates, s=14, color=colour, label=label, alpha=0.7)
    _by_round(axes, "slice's match rate")
    _as_rates(axes)
    axes.legend()


def quantiles(axes: Axes, run: RunView) -> None:
    for label, malicious, colour in _GROUPS:
        if rates := sorted(rate for _, rate in run.match_rates(malicious)):
            normal = np.array(
                [NormalDist().inv_cdf((n + 0.5) / len(rates)) for n in range(len(rates))]
            )
            axes.scatter(normal, rates, s=10, color=colour, label=label)
            axes.plot(normal, np.mean(rates) + np.std(rates) * normal, color=colour, linewidth=0.8)
    axes.set(xlabel="normal quantile", ylabel="slice's match rate")
    _as_rates(axes)
    axes.legend()


def pictures(axes: Axes, rows: Mapping[str, Sequence[Tensor]], columns: Sequence[int]) -> None:
    """A row of CHW images for each name, and a column for each client."""
    framed = [[F.pad(image, (1, 1, 1, 1), value=1) for image in row] for row in rows.values()]
    sheet = torch.cat([torch.cat(row, 2) for row in framed], 1)
    sheet = sheet if len(sheet) == 3 else sheet.mean(0).expand(3, -1, -1)
    axes.imshow(sheet.permute(1, 2, 0).clamp(0, 1), interpolation="nearest")
    height, width = framed[0][0].shape[1:]
    axes.set_xticks((np.arange(len(columns)) + 0.5) * width, map(str, columns))
    axes.set_yticks((np.arange(len(rows)) + 0.5) * height, rows)
    axes.set_xlabel("client")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def trigger_rows(run: RunView, clients: Sequence[int]) -> dict[str, list[Tensor]]:
    """Stamped on grey, where both light and dark pixels show, or if they warp, on a grid."""
    kinds = {"true": run.true_triggers, "recovered": run.recovered_triggers}
    grey = torch.full_like(next(iter(run.true_triggers.values())).pattern, 0.5)
    grid = grey.clone()
    grid[:, 2::4], grid[:, :, 2::4] = 0, 0

    def picture(trigger: Trigger | None) -> Tensor:
        return trigger.stamp((grey if trigger.flow is None else grid)[None])[0] if trigger else grey

    return {
        name: [picture(found.get(client)) for client in clients]
        for name, found in kinds.items()
        if found
    }


def attack_curve(axes: Axes, rows: Sequence[Mapping[str, Any]]) -> None:
    strengths = [f"{row['strength']:g}" for row in rows]
    axes.plot(strengths, [row["accuracy"] for row in rows], "o-", color="grey", label="accuracy")
    axes.plot(strengths, [row["match_rate"] for row in rows], "o-", color=GOOD, label="match rate")
    if lost := [
        (s, row["match_rate"] or 0) for s, row in zip(strengths, rows) if not row["verified"]
    ]:
        places, rates = zip(*lost)
        axes.scatter(places, rates, marker="x", s=90, color=BAD, zorder=3, label="mark lost")
    axes.set(xlabel=rows[0]["measure"], ylim=(0, 1.05))
    _as_rates(axes)
    axes.legend()


def seconds(axes: Axes, run: RunView) -> None:
    assert run.timing
    for stage, label in (("round", "whole round"), ("server", "server's part")):
        values = [line[stage] for line in run.timing["rounds"]]
        axes.plot(
            range(1, len(values) + 1), values, label=label, marker="." if len(values) < 20 else ""
        )
    _by_round(axes, "seconds")
    axes.set_ylim(bottom=0)
    axes.legend()
