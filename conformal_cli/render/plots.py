"""Inline SVG plots."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from conformal_cli.kinds.measure import Sketch
from conformal_cli.render.report import Section, gap_name, is_low
from conformal_cli.render.view import percentage, printable

_INK, _LOW, _GREY = "#1f5f8b", "#c0392b", "#666666"
_SECOND = "#d9822b"
_MOST_NAMED, _LONGEST_NAME, _INCHES = 30, 28, 8.4
STYLE: Any = {
    # Text stays text, so the browser supplies the glyphs, and a $ in a label is not mathematics.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "conformal",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
}


def _axes(height: float) -> Axes:
    return Figure(figsize=(_INCHES, height), layout="constrained").add_subplot()


def _svg(axes: Axes) -> str:
    buffer, figure = io.StringIO(), axes.figure
    assert isinstance(figure, Figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = buffer.getvalue()
    # Inside HTML, an SVG needs no namespaces, and the page then names no address at all.
    head, body = svg[svg.index("<svg") :].split(">", 1)
    return re.sub(r' (xmlns(:\w+)?|width|height)="[^"]*"', "", head) + ">" + body


def _short(name: str, longest: int = _LONGEST_NAME) -> str:
    name = printable(name)
    return name if len(name) <= longest else name[: longest - 1] + "…"


def _tick_some(axes: Axes, names: Sequence[str]) -> None:
    step = -(-len(names) * (max(map(len, names)) + 3) // 100)
    axes.set_xticks(range(0, len(names), step), [_short(name) for name in names[::step]])


@rc_context(STYLE)
def coverage_plot(section: Section, controlled: str, target: float | None, bar: str) -> tuple[str, str]:
    """Each slice with its interval, and a caption."""
    known = [
        (name, figures)
        for name, figures in zip(section.names, section.slices, strict=True)
        if figures[controlled] is not None
    ]
    known.sort(key=lambda pair: pair[1][f"{controlled}_high"])
    shown = sorted(known[:_MOST_NAMED], key=lambda pair: pair[1][controlled])
    axes = _axes(0.9 + 0.22 * len(shown))
    for place, (_, figures) in enumerate(shown):
        colour = _LOW if is_low(figures, controlled, target) else _INK
        axes.plot(
            [figures[f"{controlled}_low"], figures[f"{controlled}_high"]], [place, place], color=colour, linewidth=1.4
        )
        axes.plot(
            figures[controlled], place, "D" if colour == _LOW else "o", color=colour, markersize=4.5, clip_on=False
        )
    axes.set_yticks(range(len(shown)), [_short(name) for name, _ in shown])
    axes.set_ylim(len(shown) - 0.4, -0.6)
    if "alpha" in shown[0][1]:
        places, targets = np.arange(len(shown)), [1 - figures["alpha"] for _, figures in shown]
        axes.vlines(targets, places - 0.5, places + 0.5, color=_GREY, linestyle="--", linewidth=1)
        bar = "class's own target, which is dashed"
    elif target is not None:
        axes.axvline(target, color=_GREY, linestyle="--", linewidth=1)
        axes.annotate(
            f"{bar} {target:.1%}",
            (target, 1),
            xycoords=("data", "axes fraction"),
            xytext=(0, 3),
            textcoords="offset points",
            ha="center",
            color=_GREY,
        )
    left, right = axes.get_xlim()
    axes.set_xlim(max(left, -0.01), min(right, 1.005))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x")
    which = f"The {len(shown)} worst of {len(known):,}, each" if len(shown) < len(known) else "Each one"
    return _svg(axes), f"{which} with its 95% interval. A red diamond marks an interval wholly below the {bar}."


@rc_context(STYLE)
def gap_plot(level: dict[str, Any], target: float | None, bar: str) -> tuple[str, str]:
    """A bar for all rows, and one for each gap."""
    gaps = [(f"{_short(gap_name(gap), 80)}: {percentage(gap['share'])} of the rows", gap) for gap in level["gaps"]]
    axes = _axes(0.6 + 0.55 * (len(gaps) + 1))
    for place, (name, figures) in enumerate([("All rows", level["overall"]), *gaps]):
        coverage = figures["coverage"]
        axes.barh(place, coverage, 0.36, color=_LOW if place else _INK)
        axes.hlines(place, figures["coverage_low"], figures["coverage_high"], color="black", linewidth=1.4)
        axes.text(0.004, place - 0.25, name, va="bottom")
        axes.text(1.01, place, percentage(coverage), va="center", fontweight="bold")
    if target is not None:
        axes.axvline(target, color=_GREY, linestyle="--", linewidth=1)
        axes.text(target, -0.72, f"{bar} {target:.1%}", ha="center", va="bottom", color=_GREY)
    axes.set(xlim=(0, 1), ylim=(len(gaps) + 0.4, -0.7), yticks=[], xlabel="coverage")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _svg(axes), "Each gap's coverage on rows that the search did not see. The black line is its 95% interval."


@rc_context(STYLE)
def period_plot(section: Section, controlled: str, target: float | None, bar: str) -> tuple[str, str]:
    axes, places = _axes(2.8), range(len(section.slices))
    values, low, high = (
        [float("nan") if figures[controlled + end] is None else figures[controlled + end] for figures in section.slices]
        for end in ("", "_low", "_high")
    )
    axes.fill_between(places, low, high, color=_INK, alpha=0.15, linewidth=0)
    axes.plot(places, values, "o-" if len(values) <= 60 else "-", color=_INK, markersize=3.5, linewidth=1.2)
    below = [place for place in places if is_low(section.slices[place], controlled, target)][:2000]
    axes.plot(below, [values[place] for place in below], "D", color=_LOW, markersize=4.5 if len(values) <= 60 else 2.5)
    if target is not None:
        axes.axhline(target, color=_GREY, linestyle="--", linewidth=1)
    _tick_some(axes, section.names)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    return _svg(axes), f"Each {section.title}, with its 95% interval shaded. The dashed line is the {bar}."


@rc_context(STYLE)
def band_plot(sketch: Sketch) -> tuple[str, str]:
    axes, places = _axes(2.4), np.arange(len(sketch.names))
    axes.plot(places, sketch.values, color="black", linewidth=0.9)
    axes.plot(places[sketch.missed], sketch.values[sketch.missed], "D", color=_LOW, markersize=3.5)
    # An unbounded end runs to the edge of the picture.
    numbers = np.concatenate([sketch.values, sketch.lower, sketch.upper])
    numbers = numbers[np.isfinite(numbers)] if np.isfinite(numbers).any() else np.zeros(1)
    margin = float(np.ptp(numbers)) / 20 or 1
    edges = (numbers.min() - margin, numbers.max() + margin)
    lower, upper = np.clip([sketch.lower, sketch.upper], *edges)
    axes.fill_between(places, lower, upper, color=_INK, alpha=0.2, linewidth=0, step="mid")
    axes.set_ylim(*edges)
    _tick_some(axes, sketch.names)
    axes.grid(axis="y")
    return _svg(axes), "The true values, in the band of the latest forecast for each. A red diamond marks a miss."


@rc_context(STYLE)
def size_plot(section: Section) -> tuple[str, str]:
    axes, counts = _axes(2.4), [figures["rows"] for figures in section.slices]
    if section.key == "size":
        axes.bar([figures["size"] for figures in section.slices], counts, color=_INK)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    else:
        axes.bar(range(len(counts)), counts, color=_INK)
        axes.set_xticks(range(len(counts)), section.names)
    left, right = axes.get_xlim()
    margin = max(4 - (right - left), 0) / 2
    axes.set_xlim(left - margin * (section.key != "size"), right + margin)
    axes.set(xlabel=section.title, ylabel="rows")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.grid(axis="y")
    return _svg(axes), f"How many rows have each {section.title}."


@rc_context(STYLE)
def reliability_plot(judged: dict[str, Any], binned_class: str | None) -> tuple[str, str]:
    """`judged` has the figures of the raw probabilities, and perhaps of the calibrated ones."""
    axes, counts = Figure(figsize=(_INCHES, 3.8), layout="constrained").subplots(1, 2, width_ratios=(5, 4))
    axes.plot([0, 1], [0, 1], color=_GREY, linestyle="--", linewidth=1)
    for place, (which, figures) in enumerate(judged.items()):
        colour, marker = ((_INK, "o"), (_SECOND, "s"))[place]
        bins = {key: np.array([own[key] for own in figures["reliability"]]) for key in figures["reliability"][0]}
        axes.vlines(bins["stated"], bins["observed_low"], bins["observed_high"], color=colour, alpha=0.45)
        axes.plot(bins["stated"], bins["observed"], marker=marker, color=colour, markersize=4.5, label=which)
        width = 0.9 * (bins["to"] - bins["from"]) / len(judged)
        counts.bar(bins["from"] + 0.005 + place * width, bins["rows"], width, align="edge", color=colour)
    subject = "the top class" if binned_class is None else f"class {_short(binned_class)}"
    edges = (-0.02, 1.02)
    axes.set(xlabel=f"probability of {subject}", ylabel="share of rows with that label", xlim=edges, ylim=edges)
    counts.set(xlabel=f"probability of {subject}", ylabel="rows", xlim=edges)
    for axis in (axes.xaxis, axes.yaxis, counts.xaxis):
        axis.set_major_formatter(PercentFormatter(1))
    counts.yaxis.set_major_locator(MaxNLocator(integer=True))
    counts.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.legend(frameon=False, loc="upper left")
    axes.grid()
    counts.grid(axis="y")
    caption = (
        "Reliability: each bin with its 95% interval, and how many rows it has. Calibrated probabilities lie on the "
        "dashed line; those below it are too high."
    )
    return _svg(axes), caption


@rc_context(STYLE)
def trade_plot(curves: dict[str, list[tuple[float, float | None]]], size: str) -> tuple[str, str]:
    """`curves` has each method's coverage and size at each level, the best method first."""
    axes, lines = _axes(3.8), []
    for points, marker in zip(curves.values(), "osD^vPX*", strict=False):
        coverages, sizes = np.array(points, float).T
        lines += axes.plot(coverages, sizes, marker=marker, markersize=4.5, linewidth=1.2)
    axes.legend(lines, [printable(name) for name in curves][: len(lines)], frameon=False)
    axes.set(xlabel="coverage", ylabel=size)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    which = f"The best {len(lines)} of {len(curves)} methods" if len(lines) < len(curves) else "Each method"
    return _svg(axes), f"{which}, with a point for each level. Lower is better."


@rc_context(STYLE)
def evidence_plot(history: list[tuple[int, float]], alarm_at: float, began: int | None) -> tuple[str, str]:
    axes = _axes(2.8)
    axes.plot(*zip((0, 0.0), *history, strict=True), color=_INK, linewidth=1.2)
    axes.axhline(alarm_at, color=_LOW, linestyle="--", linewidth=1)
    if began is not None:
        axes.axvline(began, color=_GREY, linestyle=":", linewidth=1.2)
    axes.set_yscale("symlog", linthresh=10)
    axes.set(xlabel="rows", ylabel="evidence, as a power of ten")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.grid(axis="y")
    start = " The dotted line is about where the change began." if began is not None else ""
    return _svg(axes), f"The dashed line is the alarm.{start}"
