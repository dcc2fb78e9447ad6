"""Describes a matplotlib figure's data, as a chart of E2B's API."""

# mypy: disable-error-code="import-not-found"

import math
import re
from typing import Any

from matplotlib import dates
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import Wedge

Chart = dict[str, Any]


def chart_of(figure: Any) -> Chart:
    charts = [chart_of_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) == 1:
        return {**charts[0], "title": charts[0]["title"] or figure.get_suptitle() or None}
    return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}


def chart_of_axes(axes: Any) -> Chart:
    chart: Chart = {"title": axes.get_title() or None}
    for name, label in (("x", axes.get_xlabel()), ("y", axes.get_ylabel())):
        unit = re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", label)
        chart |= {f"{name}_label": label or None, f"{name}_unit": unit and unit[1]}
    for describe in (pie, bars, boxes, scatter, lines):
        found = describe(axes)
        if found["elements"]:
            return chart | found
    return chart | {"type": "unknown", "elements": []}


def number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def label_of(artist: Any, otherwise: str) -> str:
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label


def tick_label(axis: Any, position: float) -> str:
    """Returns the name of the category nearest to a position, or else the position."""
    ticks = {float(at): label.get_text() for at, label in zip(axis.get_ticklocs(), axis.get_ticklabels())}
    nearest = min(ticks, key=lambda at: abs(at - position), default=None)
    is_numeric = type(axis.get_major_locator()).__name__ not in ("StrCategoryLocator", "FixedLocator")
    return f"{position:g}" if nearest is None or is_numeric else str(ticks[nearest])


def pie(axes: Any) -> Chart:
    wedges = [patch for patch in axes.patches if isinstance(patch, Wedge)]
    return {"type": "pie", "elements": [{"label": w.get_label(), "angle": number(w.theta2 - w.theta1), "radius": number(w.r)} for w in wedges]}


def bars(axes: Any) -> Chart:
    elements = []
    for n, group in enumerate(c for c in axes.containers if isinstance(c, BarContainer)):
        axis, across = (axes.yaxis, 1) if group.orientation == "horizontal" else (axes.xaxis, 0)
        for bar, value in zip(group, group.datavalues):
            label = tick_label(axis, bar.get_center()[across])
            elements.append({"label": label, "group": label_of(group, f"Group {n}"), "value": number(value)})
    return {"type": "bar", "elements": elements}


def boxes(axes: Any) -> Chart:
    """Recognises what boxplot() draws for each box: its outline, two whiskers, two caps, a median and the outliers."""
    drawn = [line.get_xydata() for line in axes.lines]
    if not axes.patches:  # the outlines are lines too, and say no more than the whiskers
        drawn = [points for points in drawn if len(points) not in (5, 11) or (points[0] != points[-1]).any()]
    elements = []
    for i in range(0, len(drawn), 6):
        parts = drawn[i : i + 6]
        if len(parts) < 6 or any(len(part) != 2 for part in parts[:5]):
            return {"elements": []}
        low, high, low_cap, high_cap, median, outliers = parts
        along = int(median[0][1] == median[1][1])
        if low_cap[0][along] != low[1][along] or high_cap[0][along] != high[1][along]:
            return {"elements": []}
        values = {"min": low[1], "first_quartile": low[0], "median": median[0], "third_quartile": high[0], "max": high[1]}
        elements.append(
            {name: number(point[along]) for name, point in values.items()}
            | {"label": tick_label(axes.xaxis if along else axes.yaxis, low[0][1 - along])}
            | {"outliers": [number(point[along]) for point in outliers]}
        )
    return {"type": "box_and_whisker", "elements": elements}


def scatter(axes: Any) -> Chart:
    groups = [c for c in axes.collections if isinstance(c, PathCollection)]
    return points_chart("scatter", axes, [(label_of(c, f"Group {n}"), c.get_offsets()) for n, c in enumerate(groups)])


def lines(axes: Any) -> Chart:
    return points_chart("line", axes, [(label_of(line, f"Line {n}"), line.get_xydata()) for n, line in enumerate(axes.lines)])


def scale_of(axis: Any) -> str:
    locator = axis.get_major_locator()
    if isinstance(locator, dates.DateLocator):
        return "datetime"
    return "categorical" if type(locator).__name__ == "StrCategoryLocator" else str(axis.get_scale())


def coordinates(axis: Any, values: Any) -> list[Any]:
    """Turns positions on an axis back into the dates, names or numbers that were plotted."""
    scale = scale_of(axis)
    if scale == "datetime":
        return [dates.num2date(v).isoformat() if math.isfinite(v) else None for v in values]
    return axis.get_major_formatter().format_ticks(values) if scale == "categorical" else [number(v) for v in values]


def points_chart(kind: str, axes: Any, series: list[tuple[str, Any]]) -> Chart:
    chart: Chart = {"type": kind, "elements": []}
    for label, points in series:
        pairs = zip(coordinates(axes.xaxis, points[:, 0]), coordinates(axes.yaxis, points[:, 1]))
        chart["elements"].append({"label": label, "points": list(pairs)})
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"] = scale_of(axis)
        chart[f"{name}_ticks"] = coordinates(axis, axis.get_ticklocs())
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    return chart
