"""One look for all figures, without touching the caller's matplotlib state."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Draw = Callable[[Axes], object]
GOOD, BAD = "#1f77b4", "#d62728"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a class or a run may be named with dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "axes.titlesize": 10,
}


@dataclass(frozen=True)
class Panel:
    """A chart with its title and caption."""

    title: str
    caption: str
    draw: Draw


def png(panels: Sequence[Panel], titled: bool = True) -> bytes:
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows, content = -(-len(panels) // columns), io.BytesIO()
    # A name in a script that the font lacks must not fill the terminal with warnings.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((4.6 * columns, 3.3 * rows), layout="constrained")
        for number, panel in enumerate(panels):
            axes = figure.add_subplot(rows, columns, number + 1)
            panel.draw(axes)
            axes.set_title(panel.title if titled else "")
        figure.savefig(content, format="png", dpi=130, metadata={"Software": None})
    return content.getvalue()
