"""A report as tables and notes, and as one CSV table that is safe to open in a spreadsheet."""

import csv
import heapq
import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Literal, NamedTuple

from conformal_cli.errors import abridged, command_line, counted
from conformal_cli.kinds.level_columns import AUTO
from conformal_cli.kinds.measure import Slice
from conformal_cli.kinds.risk.columns import LEFT_OUT, left_out_phrase
from conformal_cli.render.view import Note, Row, Table, View, group_name, number, percentage, printable

_FIGURES = {"Brier": "brier", "log-loss": "log_loss", "calibration error": "calibration_error"}


def judged_probabilities(report: dict[str, Any]) -> dict[str, Any]:
    """The raw ones and the calibrated ones, of those that the report has."""
    content = report.get("probabilities", {})
    return {which: content[which] for which in ("raw", "calibrated") if which in content}


def _row(name: str, figures: dict[str, Any]) -> Row:
    return Row([name, f"{figures['rows']:,}", *(f"{figures[key]:.4f}" for key in _FIGURES.values())])


def probability_view(report: dict[str, Any]) -> View:
    judged = judged_probabilities(report)
    if not judged:
        return []
    view: View = [Table(["probabilities", "rows", *_FIGURES], [_row(which, own) for which, own in judged.items()])]
    for which, own in judged.items():
        if groups := own["groups"]:
            title = f"{which}, by {' / '.join(groups[0]['group'])}"
            rows = [_row(group_name(figures["group"]), figures) for figures in groups]
            worst_first = [-figures["calibration_error"] for figures in groups]
            view.append(Table([title, "rows", *_FIGURES], rows, rankable=True, ranks=worst_first))
    for which, own in judged.items():
        if ruled_out := own["ruled_out"]:
            rows_hit = counted(ruled_out, "row")
            view.append(Note(f"In {rows_hit} the true class has a {which} probability of 0; log-loss takes 1e-15."))
    if "method" not in report:
        view.append(Note("The file has no sets, so no coverage was measured. For that, pass -t FILE."))
    return view


BELOW = "LOW"
_BAR_WIDTH = 20
_WORST_SERIES = 10
# So that a report on forecasts fits one screen.
_MOST_STEPS, _MOST_LOW_SERIES = 8, 5
_BESIDE_BARS = ("rows", "coverage", "95% interval", "mean width")
# On a narrow terminal.
_DROPPED_FIRST = ["single wrong", "unlabelled", "empty", "single", "positives", "anomalies", " ", "Winkler"]


@dataclass(frozen=True)
class Section:
    """One way of slicing the rows. `promised` says that each slice can fairly be held to the target."""

    key: str
    title: str
    names: list[str]
    slices: list[Slice]
    promised: bool = True

    @property
    def in_order(self) -> bool:
        return self.key in ("period", "step", "origin", "origins")


def sections(level: dict[str, Any], whole: bool = False) -> list[Section]:
    """Unless `whole`, forecasts show only their worst series, and their origins in a few stretches."""

    def section(key: str, title: str, slices: list[Slice], promised: bool = True) -> Section:
        name_of = group_name if key == "group" else str
        return Section(key, title, [name_of(figures[key]) for figures in slices], slices, promised)

    groups = level["groups"]
    series = level.get("series", [])
    # A multi-label row has several, so they are not called classes.
    class_title = "label" if "recall" in level["overall"] else "class"
    every_section = [
        section("target", "target", level.get("targets", [])),
        section("class", class_title, level["classes"]),
        *(section("group", title, list(own)) for title, own in groupby(groups, lambda own: " / ".join(own["group"]))),
        section("step", "step", level.get("steps", [])),
        section("series", "series", series) if whole else section("series", "worst series", _worst(series)),
        section("origin", "origin", level.get("origins", []))
        if whole
        else section("origins", "stretch of origins", level.get("trend", [])),
        section("period", "period", level["periods"]),
        section("size", "set size", level.get("sizes", []), promised=False),
        section("width", "width", level.get("widths", []), promised=False),
    ]
    return [section for section in every_section if section.slices]


def brief_sections(level: dict[str, Any]) -> list[Section]:
    """Forecasts show some of their steps, and only the series that are low beyond chance."""
    if "low_series" not in level:
        return sections(level)
    steps = level["steps"]
    places = {round(place * (len(steps) - 1) / (_MOST_STEPS - 1)) for place in range(_MOST_STEPS)}
    shown = {
        "steps": [own for place, own in enumerate(steps) if place in places],
        "series": [],
        "trend": [],
        "widths": [],
    }
    names = level["low_series"][:_MOST_LOW_SERIES]
    low = {own["series"]: own for own in level["series"] if own["series"] in names}
    low_series = [Section("series", "low series", names, [low[name] for name in names])] if names else []
    return [*sections(level | shown), *low_series]


def _worst(series: list[Slice]) -> list[Slice]:
    """By the top of the interval, so that a series with few rows is not the worst by luck alone."""
    judged = [figures for figures in series if figures["coverage"] is not None]
    return heapq.nsmallest(_WORST_SERIES, judged, key=lambda figures: figures["coverage_high"])


def yardstick(level: dict[str, Any], controlled: str) -> float | None:
    """The target; where it is not known, slices are held to the overall figure."""
    if level["alpha"] is None:
        return level["overall"][controlled]
    # A mixture of classes is promised no more than the loosest of their rates.
    return 1 - max([level["alpha"], *level.get("class_alphas", {}).values()])


def targets_of(level: dict[str, Any]) -> str:
    own = [f"{(1 - alpha) * 100:g}% for {name}" for name, alpha in level.get("class_alphas", {}).items()]
    return f"{(1 - level['alpha']) * 100:g}%" + (f" ({abridged(own)})" if own else "")


def is_low(figures: Slice, controlled: str, target: float | None) -> bool:
    """A class may have a target of its own."""
    high = figures[f"{controlled}_high"]
    if "alpha" in figures:
        target = 1 - figures["alpha"]
    return target is not None and high is not None and high < target


def interval(figures: Slice, name: str) -> str:
    low, high = figures[f"{name}_low"], figures[f"{name}_high"]
    return "-" if low is None else f"{low * 100:.1f}-{high:.1%}"


class Shown(NamedTuple):
    """A column of the report's table."""

    title: str
    figure: str
    style: Literal["count", "share", "number", "interval"] = "share"


_ROWS = Shown("rows", "rows", "count")
_UNLISTED = Shown("unlisted", "unlisted", "count")
_MEAN_SIZE = Shown("mean size", "mean_set_size", "number")


def _shown(report: dict[str, Any], overall: Slice) -> list[Shown]:
    """The columns follow from the figures that the report has."""
    if "singleton_rate" in overall:
        return _shown_for_sets(overall)
    if "mean_width" in overall:
        return _shown_for_intervals(overall)
    if "kept_share" in overall:
        return [*_shown_for_items(report, overall), Shown("kept", "kept_share"), _MEAN_SIZE]
    if "flagged" in overall:
        return _shown_for_flags(overall)
    controlled = report["controlled"]
    title = "top class right" if controlled == "accuracy" else controlled
    return [_ROWS, *_once_labelled(overall, *_with_interval(title, controlled))]


def _with_interval(title: str, figure: str = "coverage") -> list[Shown]:
    return [Shown(title, figure), Shown("95% interval", figure, "interval")]


def _once_labelled(overall: Slice, *columns: Shown) -> list[Shown]:
    """None while there are no labels. If some are missing, their count comes first."""
    if overall["rows"] == overall["unlabelled"]:
        return []
    return [Shown("unlabelled", "unlabelled", "count"), *columns] if overall["unlabelled"] else list(columns)


def _shown_for_sets(overall: Slice) -> list[Shown]:
    coverage = _once_labelled(overall, *_with_interval("coverage"))
    if coverage and "unlisted" in overall:
        coverage.append(_UNLISTED)
    shown = [_ROWS, *coverage, _MEAN_SIZE, Shown("empty", "empty_rate"), Shown("single", "singleton_rate")]
    if coverage:
        shown.append(Shown("single wrong", "singleton_error"))
    if "auto_rate" in overall:
        shown.append(Shown(AUTO, "auto_rate"))
        if coverage:
            shown.append(Shown("auto wrong", "auto_error"))
    return shown


def _shown_for_intervals(overall: Slice) -> list[Shown]:
    shown = [_ROWS, *_once_labelled(overall, *_with_interval("coverage")), Shown("mean width", "mean_width", "number")]
    if overall["winkler"] is not None:
        shown.append(Shown("Winkler", "winkler", "number"))
    if overall.get("crps") is not None:
        shown.append(Shown("CRPS", "crps", "number"))
    return shown + [Shown(name, name, "count") for name in ("empty", "unbounded") if overall[name]]


def _shown_for_items(report: dict[str, Any], overall: Slice) -> list[Shown]:
    controlled = report["controlled"]
    others = [Shown(name, name) for name in LEFT_OUT if name != controlled and name in overall]
    if controlled in LEFT_OUT:
        promised = [Shown("positives", "positives", "count"), *_with_interval(controlled, controlled)]
    elif "unlisted" in overall:
        promised = [*_with_interval("hit"), _UNLISTED]
    else:
        promised = _with_interval("all true")
    return [Shown(f"{report.get('unit', 'example')}s", "rows", "count"), *_once_labelled(overall, *promised, *others)]


def _shown_for_flags(overall: Slice) -> list[Shown]:
    coverage = _once_labelled(overall, *_with_interval("normal passed"))
    shown = [_ROWS, *coverage, Shown("flagged", "flagged", "count")]
    if coverage:
        shown.append(Shown("anomalies", "anomalies", "count"))
        shown += [Shown("found", "recall"), Shown("false flags", "false_discovery_rate")]
    return shown


def _cell(shown: Shown, figures: Slice) -> str:
    if shown.style == "interval":
        return interval(figures, shown.figure)
    value = figures[shown.figure]
    if shown.style == "count":
        return f"{value:,}"
    return percentage(value) if shown.style == "share" else number(value)


def _columns(report: dict[str, Any], overall: Slice, section: Section) -> dict[str, Callable[[Slice], str]]:
    table = _shown(report, overall)
    if section.promised:
        columns: dict[str, Callable[[Slice], str]] = {shown.title: partial(_cell, shown) for shown in table}
        if "alpha" in section.slices[0]:
            columns["target"] = lambda figures: f"{(1 - figures['alpha']) * 100:g}%"
        return columns
    tallest = max(figures["rows"] for figures in section.slices)
    return {
        **{shown.title: partial(_cell, shown) for shown in table if shown.title in _BESIDE_BARS},
        "share": lambda figures: percentage(figures["rows"] / overall["rows"]),
        " ": lambda figures: ("#" * round(_BAR_WIDTH * figures["rows"] / tallest)).ljust(_BAR_WIDTH),
    }


def slice_table(report: dict[str, Any], level: dict[str, Any], section: Section | None) -> Table:
    """With no section, the overall row."""
    controlled, overall = report["controlled"], level["overall"]
    is_overall = section is None
    section = section or Section("overall", "", ["overall"], [overall])
    columns = _columns(report, overall, section)
    target = yardstick(level, controlled)
    # Where the gate has passed, its verdict on the whole is the sounder one.
    check = report.get("check", {})
    cleared = is_overall and check.get("passed") and "untested" not in check
    rows = []
    for name, figures in zip(section.names, section.slices, strict=True):
        low = section.promised and not cleared and is_low(figures, controlled, target)
        cells = [name, *(show(figures) for show in columns.values()), BELOW if low else ""]
        rows.append(Row(cells, alert=low, strong=is_overall))
    highs = [figures[f"{controlled}_high"] for figures in section.slices]
    ranks = [math.inf if high is None else high for high in highs]
    rankable = section.promised and not section.in_order
    return Table([section.title, *columns, ""], rows, _DROPPED_FIRST, rankable, ranks)


def headline(report: dict[str, Any], level: dict[str, Any]) -> str:
    overall, name = level["overall"], report["controlled"]
    target = "" if level["alpha"] is None else f", target {targets_of(level)}"
    if overall[name] is None:
        cause = "No labels" if overall["rows"] == overall["unlabelled"] else "Nothing to judge"
        return f"{cause}, so no {name}: {counted(overall['rows'], 'row')}{target}"
    line = f"{name.capitalize()} {percentage(overall[name])} ({interval(overall, name)}){target}"
    if report.get("unit") == "example" and (left_out := overall[LEFT_OUT[name]]):
        line += f"; this {left_out_phrase(name, left_out, overall['rows'] - overall['unlabelled'])}"
    return line


def opening_notes(report: dict[str, Any]) -> list[Note]:
    return [Note(f"{report['no_test']}.", alert=True)] if "no_test" in report else []


def level_notes(report: dict[str, Any], level: dict[str, Any]) -> list[Note]:
    alerts = [Note(text, alert=True) for text in _low_slices(report, level)]
    remarks = list(_remarks(level["overall"], report["controlled"]))
    # The table of classes may be cut short, and is ranked by coverage.
    errors = {own["class"]: own["auto_error"] for own in level["classes"] if own.get("auto_error") is not None}
    remarks += auto_errors_by_class(errors)
    if nonzero := level.get("nonzero"):
        remarks.append(
            f"Most actual values are 0. Coverage of the other {nonzero['rows']:,} is {percentage(nonzero['coverage'])}."
        )
    if level.get("steps") or level.get("series"):
        remarks.append("The 95% intervals treat forecasts as independent, so they are too narrow, and LOW is a hint.")
    return [*alerts, *map(Note, remarks)]


def auto_errors_by_class(errors: dict[str, float]) -> list[str]:
    """A sentence that has the worst classes first, unless no class has a row routed auto."""
    worst_first = sorted(errors, key=lambda name: -errors[name])
    phrases = [f"{percentage(errors[name])} for {name}" for name in worst_first]
    return [f"Automatic error by true class: {abridged(phrases)}."] if phrases else []


def _low_slices(report: dict[str, Any], level: dict[str, Any]) -> Iterator[str]:
    controlled = report["controlled"]
    target = yardstick(level, controlled)
    if is_low(level["overall"], controlled, target) and "check" not in report:
        advice = (
            ""
            if "steps" in level or "method" not in report
            else " --check tells whether chance in calibration explains it."
        )
        yield f"Overall {controlled} is below the target.{advice}"
    bar = "the target"
    if level["alpha"] is None:
        bar = "the overall figure" if "method" in report else "the overall figure (-t adds the target)"
    if low_series := level.get("low_series"):
        yield f"{BELOW}: {len(low_series):,} of {len(level['series']):,} series are below {bar} beyond chance."
    for section in sections(level):
        if "low_series" in level and section.key in ("series", "origins"):
            continue
        named = zip(section.names, section.slices, strict=True)
        low = [(figures[f"{controlled}_high"], name) for name, figures in named if is_low(figures, controlled, target)]
        if low and section.promised:
            worst_first = abridged([name for _, name in sorted(low)])
            yield f"{BELOW}: the whole interval lies below {bar} for {section.title} {worst_first}."


def _remarks(overall: Slice, controlled: str) -> Iterator[str]:
    if "examples" in overall:
        yield (
            f"Coverage is the mean over {counted(overall['examples'], 'example')}, each of which counts once. "
            "All other figures are per row."
        )
    if unlisted := overall.get("unlisted"):
        misses = overall["rows"] - overall["unlabelled"] - overall["covered"]
        yield f"In {unlisted:,} of the {counted(misses, 'miss')} nothing right was listed, which no threshold can mend."
    if (wrong := overall.get("singleton_error")) is not None:
        yield f"{percentage(wrong)} of the single-class sets are wrong; the promise does not bound this."
    if overall.get("auto_rate") is not None:
        routed = f"{percentage(overall['auto_rate'])} of rows are routed auto"
        if overall["auto_error"] is not None:
            routed += f", of which {percentage(overall['auto_error'])} are wrong ({interval(overall, 'auto_error')})"
        yield f"{routed}."
    if 0 < overall["unlabelled"] < overall["rows"]:
        yield f"{counted(overall['unlabelled'], 'row')} without a label count for size, but not for {controlled}."
    if "mean_width" in overall:
        if overall["empty"]:
            yield f"The width leaves out {counted(overall['empty'], 'empty interval')}."
        if overall["unbounded"]:
            yield f"Width and Winkler score leave out {counted(overall['unbounded'], 'unbounded interval')}."


def closing_notes(report: dict[str, Any]) -> list[Note]:
    notes = []
    check = report.get("check", {})
    if unused := report.get("truth", {}).get("unused_labels"):
        notes.append(Note(f"{counted(unused, 'label')} in --truth matched no row."))
    if missed := report.get("truth", {}).get("unlisted_positives"):
        notes.append(Note(f"Misses include {counted(missed, 'positive')} in --truth that the input lacks."))
    if check.get("passed"):
        notes.append(
            Note(f"Check passed at level {check['level']:g} over {counted(check['tested'], 'cell')}.", strong=True)
        )
    if "untested" in check:
        notes.append(Note(f"The check could not test {check['untested']}.", alert=True))
    if small := check.get("too_small"):
        names = abridged([f"{figures['slice']} ({figures['rows']:,})" for figures in small])
        notes.append(Note(f"Too small to judge, since even 20 points below target would pass: {names}."))
    return notes + [Note(f"FAILED: {failure}.", alert=True) for failure in report["failures"]]


_SIGNS = {">=": "≥", "<=": "≤", "==": "is"}


def gap_name(gap: Slice) -> str:
    def phrase(column: str, op: str, value: str | float | None) -> str:
        return f"{column} {_SIGNS[op]} {'(missing)' if value is None else value}"

    return " and ".join(phrase(**condition) for condition in gap["where"])


def gap_notes(report: dict[str, Any], level: dict[str, Any]) -> list[Note]:
    """What --gaps found at this level, if it was asked for."""
    if "gaps" not in level:
        return []
    search = report["gap_search"]
    columns, unit = search["columns"], search["unit"]
    if not columns:
        return [Note("No gaps were sought: there is no column to search. Keep the model's features in the file.", True)]
    if not search["searched"] + search["tested"]:
        return [Note("No gaps were sought: no row has a label.", alert=True)]
    if not search["candidates"]:
        labelled = counted(search["searched"] + search["tested"], f"labelled {unit}")
        return [Note(f"No gaps were sought: with {labelled}, every slice has too few to judge.", alert=True)]
    scope = f"{counted(search['searched'], unit)} in {counted(len(columns), 'column')} ({abridged(columns)})"
    others = counted(search["tested"], f"other {unit}")
    if not level["gaps"]:
        detail = f"Searched {scope}, and tested on {others}. A small or shallow gap can go unseen."
        return [Note("No gap was found.", strong=True), Note(detail)]
    lines = [
        f"{gap_name(gap)}: {percentage(gap['share'])} of the rows, covered {percentage(gap['coverage'])} "
        f"({interval(gap, 'coverage')})"
        for gap in level["gaps"]
    ]
    return [
        Note(f"Coverage is low in {counted(len(lines), 'gap')}:", strong=True),
        *(Note(line, alert=True) for line in lines),
        Note(f"Searched {scope}. Coverage is measured on {others}."),
    ]


def mending_notes(report: dict[str, Any]) -> list[Note]:
    search = report.get("gap_search", {})
    if not search.get("mend"):
        return []
    notes = [Note("The columns below must be known when predicting; if one is not, limit them with --search COLS.")]
    if short := search["short_cell"]:
        of_class = "" if short["class"] is None else f" of class {short['class']}"
        text = (
            f"These flags would leave a group about {counted(short['rows'], 'calibration row')}{of_class} where "
            f"{short['needed']:,} are needed, so its threshold would be infinite. Calibrate on well over "
            f"{short['calibration_rows']:,} rows, or merge groups."
        )
        notes.append(Note(text, alert=True))
    return [*notes, Note(f"To mend, calibrate again with: {command_line(search['mend'])}", strong=True)]


def report_view(report: dict[str, Any]) -> View:
    view: View = [*opening_notes(report)]
    for level in report["levels"]:
        view += [Note(headline(report, level), strong=True), slice_table(report, level, None)]
        view += [slice_table(report, level, section) for section in brief_sections(level)]
        view += [*level_notes(report, level), *gap_notes(report, level)]
    return view + probability_view(report) + closing_notes(report) + mending_notes(report)


def as_cell_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = printable(text)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-\d+(\.\d+)?", text)
    return "'" + text if formula else text


def report_csv(report: dict[str, Any]) -> str:
    buffer = io.StringIO()
    writer, keys = csv.writer(buffer, lineterminator="\n"), list(report["levels"][0]["overall"])
    keys += ["share"] * ("gap_search" in report)
    note = [report["no_test"]] if "no_test" in report else []
    writer.writerow(["alpha", "slice", "name", *keys, *(["no_test"] if note else [])])
    for level in report["levels"]:
        writer.writerow([level["alpha"], "overall", "", *map(level["overall"].get, keys), *note])
        for section in sections(level, whole=True):
            # With a table for each of several columns, a value alone would not say which.
            several = len({tuple(figures["group"]) for figures in level["groups"]}) > 1
            prefix = f"{section.title}=" if section.key == "group" and several else ""
            for name, figures in zip(section.names, section.slices, strict=True):
                writer.writerow(
                    [
                        figures.get("alpha", level["alpha"]),
                        section.key,
                        as_cell_text(prefix + name),
                        *(figures.get(key) for key in keys),
                        *note,
                    ]
                )
        for kind, name, figures in _gap_lines(report, level):
            writer.writerow([level["alpha"], kind, as_cell_text(name), *map(figures.get, keys), *note])
    return buffer.getvalue()


def _gap_lines(report: dict[str, Any], level: dict[str, Any]) -> Iterator[tuple[str, str, Slice]]:
    gaps = level.get("gaps")
    yield from (("gap", gap_name(gap), gap) for gap in gaps or ())
    notes = mending_notes(report) if gaps else gap_notes(report, level)[:1]
    yield from (("note", note.text, {}) for note in notes)
