"""Draws what the benchmarks of queries recorded: python benchmarks/query_curves.py RECORDS FIGURE

A curve is the mean over seeds, with their range shaded, up to the last look that all reached.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
panels = defaultdict(lambda: defaultdict(list))
for row in (row for row in rows if "curve" in row):
    form, _, case = row["case"].partition(": ")
    if form not in ("scores", "labels"):
        form, case = "text", row["case"]
    elif row["model"] != "cnn":
        case = f"{row['model']}, {case}"
    panels[form]["controls" if "control" in case else case].append(row)

figure = Figure((4.2 * len(panels), 4.6), layout="constrained")
for axes, (form, cases) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items()):
    for case, runs in cases.items():
        if case == "controls":
            points = np.concatenate([run["curve"] for run in runs])
            axes.scatter(*points.T, 10, "grey", marker="x", label="controls, highest innocent")
            continue
        looks = min(len(run["curve"]) for run in runs)
        curves = np.array([run["curve"][:looks] for run in runs])
        counts, scores = curves[:, :, 0].mean(0), curves[:, :, 1]
        (line,) = axes.plot(counts, scores.mean(0), marker="o", markersize=3, label=case)
        axes.fill_between(counts, scores.min(0), scores.max(0), color=line.get_color(), alpha=0.15)
    highest = max(run["threshold"] for runs in cases.values() for run in runs)
    axes.axhline(highest, color="black", linestyle="--", linewidth=1, label="threshold")
    axes.set(title=form.capitalize(), xscale="log", ylabel="score of the least exposed leaker")
    axes.set(xlabel="tokens" if form == "text" else "queries", ylim=(0, None))
    axes.set_xticks([125, 250, 500, 1000, 2000, 4000])
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.legend(fontsize=7, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.16))
figure.savefig(sys.argv[2], dpi=90)
