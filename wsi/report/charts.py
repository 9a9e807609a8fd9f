"""Small self-contained SVG charts for reports and publications."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wsi.report import html
from wsi.types import Array

type Dot = tuple[float, float, str]
"""x, y and name."""

_MAX_INTEGER_BINS = 16
# More dots hide each other, and only enlarge the report.
_MAX_DOTS = 2000
_WIDTH, _HEIGHT, _WIDTH_PER_GROUP = 340, 250, 84
_LEFT, _TOP, _RIGHT, _BOTTOM = 62, 14, 16, 54
_LINE_HEIGHT, _CHARACTER_WIDTH = 13, 7


class Axis(NamedTuple):
    """A chart axis from `low` to `high`, in data units."""

    label: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    """(value, text) pairs. A text may have several lines."""


class HorizontalLine(NamedTuple):
    """A horizontal line from `left` to `right`, in data units."""

    y: float
    left: float
    right: float
    dashed: bool = False
    text: str = ""


def _build_axis(
    label: str, values: Sequence[float] | Array, *, integer_ticks: bool = False
) -> Axis:
    """Return an axis that covers `values` and ends on round ticks."""
    low, high = float(np.min(values)), float(np.max(values))
    approximate_step = (high - low or abs(high) or 1) / 5
    decade = 10.0 ** math.floor(math.log10(approximate_step))
    step = min(size * decade for size in (1, 2, 5, 10) if size * decade >= approximate_step)
    step = max(step, 1) if integer_ticks else step
    first = math.floor(low / step)
    ticks = [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
    return Axis(label, ticks[0], ticks[-1], [(tick, f"{tick:,.6g}") for tick in ticks])


def _render_chart(title: str, x: Axis, y: Axis, width: int = _WIDTH, **marks: object) -> str:
    """Render a chart whose `marks` are bars (left, right, bottom, top), dots and lines."""
    right, bottom = width - _RIGHT, _HEIGHT - _BOTTOM
    extra_line_count = max(text.count("\n") for _, text in x.ticks)
    return html.render_template(
        "chart.svg",
        title=title,
        x=x,
        y=y,
        size=(width, _HEIGHT + _LINE_HEIGHT * extra_line_count),
        line_height=_LINE_HEIGHT,
        frame=(_LEFT, _TOP, right, bottom),
        to_pixel_x=lambda value: round(float(np.interp(value, x[1:3], (_LEFT, right))), 1),
        to_pixel_y=lambda value: round(float(np.interp(value, y[1:3], (bottom, _TOP))), 1),
        **marks,
    )


def render_histogram(label: str, count_label: str, values: Array) -> str:
    """Return an SVG histogram of `values`, with one bar per value if all are small integers."""
    if (values == values.round()).all() and 0 <= values.min() <= values.max() < _MAX_INTEGER_BINS:
        counts = np.bincount(values.astype(np.int64))
        edges = np.arange(len(counts) + 1) - 0.5
        x = Axis(label, edges[0], edges[-1], [(n, str(n)) for n in range(len(counts))])
    else:
        x = _build_axis(label, values)
        counts, edges = np.histogram(values, (len(x.ticks) - 1) * 4, x[1:3])
    bars = [(edges[i], edges[i + 1], 0, count) for i, count in enumerate(counts) if count]
    return _render_chart(
        label, x, _build_axis(count_label, [0, int(counts.max())], integer_ticks=True), bars=bars
    )


def render_group_plot(
    label: str,
    grouping: str,
    groups: Mapping[str, Mapping[str, float]],
    outliers: Container[str] = (),
) -> str:
    """Return an SVG strip plot of `groups`, with the median and quartiles of each group.

    `groups` maps each group name to its values by name. `grouping` labels the x axis. The dots
    whose names are in `outliers` are highlighted.
    """
    bars, dots, lines, ticks = [], [], [], []
    for index, (group, value_by_name) in enumerate(groups.items()):
        lower, median, upper = np.percentile(list(value_by_name.values()), (25, 50, 75))
        bars.append((index - 0.3, index + 0.3, lower, upper))
        lines.append(HorizontalLine(median, index - 0.3, index + 0.3))
        # Golden-ratio offsets separate dots of similar value deterministically.
        for rank, name in enumerate(sorted(value_by_name, key=value_by_name.__getitem__)):
            dots.append(
                (index + 0.44 * ((0.5 + rank * 0.618) % 1 - 0.5), value_by_name[name], name)
            )
        quartiles = "{} ({} to {})".format(*map(html.format_value, (median, lower, upper)))
        ticks.append((index, f"{group}\nn = {len(value_by_name)}\n{quartiles}"))
    x = Axis(grouping, -0.5, len(groups) - 0.5, ticks)
    y = _build_axis(label, [0, *(value for _, value, _ in dots)])
    max_text_length = max(len(line) for _, text in ticks for line in text.splitlines())
    group_width = max(_WIDTH_PER_GROUP, _CHARACTER_WIDTH * max_text_length)
    width = max(_WIDTH, _LEFT + _RIGHT + group_width * len(groups))
    marks = {"bars": bars, "dots": _thin_dots(dots, outliers), "lines": lines, "outliers": outliers}
    return _render_chart(f"{label} by {grouping}", x, y, width, **marks)


def render_scatter_plot(
    x_label: str,
    y_label: str,
    dots: Sequence[Dot],
    reference_lines: Sequence[tuple[float, str]] = (),
    width: int = _WIDTH,
    outliers: Container[str] = (),
) -> str:
    """Return an SVG scatter plot of `dots`, each given as (x, y, name).

    `reference_lines` are (y, text) pairs. The first is solid and the others are dashed.
    """
    y_values = [0, *(dot[1] for dot in dots), *(level for level, _ in reference_lines)]
    x = _build_axis(x_label, _pad_range([dot[0] for dot in dots]))
    y = _build_axis(y_label, _pad_range(y_values) if reference_lines else y_values)
    lines = [
        HorizontalLine(level, x.low, x.high, index > 0, text)
        for index, (level, text) in enumerate(reference_lines)
    ]
    title = f"{y_label} against {x_label}"
    dots = _thin_dots(dots, outliers)
    return _render_chart(title, x, y, width, dots=dots, lines=lines, outliers=outliers)


def _thin_dots(dots: Sequence[Dot], outliers: Container[str]) -> list[Dot]:
    """Return an even sample of at most `_MAX_DOTS` of the `outliers`, and of the other `dots`."""
    subsets = ([dot for dot in dots if (dot[2] in outliers) == flag] for flag in (False, True))
    return [dot for subset in subsets for dot in subset[:: math.ceil(len(subset) / _MAX_DOTS) or 1]]


def _pad_range(values: Sequence[float]) -> list[float]:
    """Return the range of `values` with a margin. A positive range is not extended below 0."""
    low, high = min(values), max(values)
    margin = 0.08 * (high - low) or 1
    return [max(low - margin, 0) if low > 0 else low - margin, high + margin]
