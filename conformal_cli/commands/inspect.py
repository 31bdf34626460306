"""`inspect`: how a score file is read, what a threshold promises, and how two thresholds differ."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from conformal_cli.columns.finder import NO_KEY, Finder, joined_list
from conformal_cli.columns.selection import KnownModels, model_column
from conformal_cli.commands.keywords import INSPECT, InspectFiles
from conformal_cli.commands.planning import plan_calibration
from conformal_cli.commands.results import result_format, write_json, write_text, write_view
from conformal_cli.commands.session import Data, Path, Session, paths_in
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.binding import bind
from conformal_cli.kinds.cells import describe
from conformal_cli.kinds.promise import summary_of
from conformal_cli.kinds.reader import Reader
from conformal_cli.kinds.steps.checking import check_calibration, sample_of
from conformal_cli.kinds.table import is_offered, kind_of, reader_of, spec_of
from conformal_cli.layout import NUMBER_ROLES, SCORE, ClassScores, Layout, converted
from conformal_cli.options import CalibrateOptions, ColumnOptions, RunOptions, as_flags, flag_name, require
from conformal_cli.render.summaries import inspection_view
from conformal_cli.render.view import printable
from conformal_cli.schema.calibration import Entry, Recipe
from conformal_cli.schema.document import FORMAT_VERSION, is_document
from conformal_cli.threshold import Threshold

_ONE_COLUMN_ROLES = (
    "label",
    "candidates",
    *(role.name for role in NUMBER_ROLES),
    "fold",
    "example",
    "model",
    "time",
    "origin",
    "step",
)
# A column with two parts is shown with the later of these, or else with one of these.
_SHOWN_FIRST = ("id", "series", "features", "quantile_columns")

# Keys that hold data by the thousand. Each is shown as its length, and compared whole.
_BULK = (
    "scores",
    "residuals",
    "windows",
    "counted",
    "reference",
    "series_history",
    "learned",
    "categories",
    "quantile_bounds",
    "probability_steps",
)


def _inspect_scores(
    source: Source,
    threshold: Threshold | None,
    flags: ColumnOptions,
    typed: ColumnOptions,
    options: CalibrateOptions,
    run: Run,
) -> dict[str, Any]:
    """With a threshold, the file is read as `predict` and `report` would read it.

    `typed` are the flags as they were given, before a join named the label.
    """
    recipe: Recipe
    if threshold is None:
        plan = plan_calibration(source, flags, options, run, labelled=False)
        finder = plan.finder
        recipe = plan.recipe.changed(columns=replace(plan.recipe.columns, model=model_column(finder)))
        layout = spec_of(recipe)
    else:
        finder = Finder(source, flags, spec_of(threshold))
        recipe, layout = bind(threshold, finder, labelled=True)
        models = KnownModels.find(finder, spec_of(threshold), needed=False)
        layout = replace(layout, model=models.column if models else None)
    labelled = _check_rows(finder, reader_of(recipe, layout, "optional"), None if threshold else recipe, run)
    to_calibrate = None if threshold else _flags(recipe, typed, options)
    if to_calibrate is not None and not layout.truth_columns and SCORE not in layout.roles:
        run.warn(f"no column of {source.name} is known to hold the label, which calibrate needs. Name it with --label")
        to_calibrate = None
    of_classes = converted(layout, ClassScores)
    return {
        "format_version": FORMAT_VERSION,
        "kind": "scores",
        "format": source.title,
        "task": recipe.task,
        "method": recipe.method,
        "rows": run.tally["rows"],
        "labelled_rows": labelled,
        "classes": recipe.classes,
        "positive": of_classes.positive,
        "labels_are_positions": of_classes.label_is_position,
        "columns": _columns(finder.with_flags(time=typed.time), layout, recipe),
        "flags": to_calibrate,
    }


def _check_rows(finder: Finder, reader: Reader[Any], to_calibrate: Recipe | None, run: Run) -> int:
    """Returns how many rows have a label."""

    def read(chunk: Chunk) -> tuple[int, Rows]:
        rows = chunk.checked(reader.extract)
        return int(rows.labelled.sum()) if rows.has_labels else 0, sample_of(rows, chunk)

    parts = list(scan(finder.source, reader.request(), read, run))
    if to_calibrate is not None:
        check_calibration(finder.source.name, to_calibrate, [sample for _, sample in parts], run)
    return sum(count for count, _ in parts)


def _columns(finder: Finder, layout: Layout, recipe: Recipe) -> list[dict[str, Any]]:
    parts: dict[str, dict[str, str]] = {}
    columns = layout.parts
    in_order = [*(role for role in columns if role not in (*_SHOWN_FIRST, "probs")), *_SHOWN_FIRST]
    named = [(role, name) for role in in_order for name in columns.get(role, ())]
    for role, name in named:
        # A model's column that is also a group is shown as the group.
        if not (role == "model" and name in parts):
            parts[name] = {"part": role, "why": _why(finder, role)}
    for name in finder.present([finder.flags.time]):
        parts.setdefault(name, {"part": "time", "why": _why(finder, "time")})
    layout = converted(layout, ClassScores)
    for place, name in enumerate(layout.probs):
        parts[name] = {"part": "logits" if layout.logits else "probs", "why": _why_probs(finder, layout)}
        if layout.shape == "wide" and recipe.classes:
            parts[name]["class"] = recipe.classes[place]
        elif layout.shape == "single" and layout.positive is not None:
            parts[name]["class"] = layout.positive
    unused = {"part": None, "why": "not needed"}
    schema = finder.source.schema
    return [{"name": field.name, "type": str(field.type), **parts.get(field.name, unused)} for field in schema]


def _why(finder: Finder, role: str) -> str:
    if role == "label" and finder.flags.truth is not None:
        return "joined from --truth"
    if getattr(finder.flags, role, None):
        return f"named by {flag_name(role)}"
    if finder.remembered.parts.get(role):
        return "remembered by the threshold"
    return "named by --by" if role == "by" else "a common name"


def _why_probs(finder: Finder, layout: ClassScores) -> str:
    if finder.flags.probs is not None or finder.remembered.parts.get("probs"):
        return _why(finder, "probs")
    if layout.pattern is not None:
        return f"matches {layout.pattern}"
    if finder.source.headerless:
        return "the file has no header, and nothing else claims it"
    reasons = {"wide": "named as a class", "vector": "holds a list of numbers", "pairs": "holds classes with scores"}
    return reasons.get(layout.shape, "a common name")


def _flags(recipe: Recipe, given: ColumnOptions, options: CalibrateOptions) -> list[str]:
    """The flags of `calibrate` that give this reading and leave nothing to be found by name."""
    spec = spec_of(recipe)
    layout = converted(spec, ClassScores)
    spelt: dict[str, Any] = {role: spec.column(role) for role in _ONE_COLUMN_ROLES if not getattr(given, role)}
    if given.truth is not None:
        spelt.pop("label", None)
    elif len(spec.truth_columns) > 1 and not given.label:
        spelt["label"] = spec.truth_columns[0].partition("_")[0] + "_*"
    if "series" in spec.parts and not given.series:
        spelt["series"] = joined_list(spec.parts["series"]) or NO_KEY
    if layout.key and not given.id:
        spelt["id"] = (joined_list(layout.key),)
    if layout.probs and not given.probs and (layout.positive is None or layout.shape != "wide"):
        spelt["probs"] = layout.pattern or joined_list(layout.probs)
    if layout.positive is not None and not given.positive:
        spelt["positive"] = layout.positive
    if layout.order and not given.classes and layout.shape != "pairs" and type(spec) is ClassScores:
        spelt["classes"] = joined_list(layout.order)
    method = recipe.method if is_offered(recipe) else None
    return [*as_flags(replace(options, method=method)), *as_flags(replace(given, **spelt))]


def _settings(threshold: Threshold) -> dict[str, Any]:
    """Every key but the cells, with those inside an object written as `columns.label`."""
    settings: dict[str, Any] = {}
    for key, value in threshold.to_dict().items():
        if isinstance(value, dict) and key not in _BULK:
            settings |= {f"{key}.{inner}": item for inner, item in value.items()}
        elif key not in ("format_version", "thresholds") and value is not None:
            settings[key] = value
    return settings


def _cell(entry: Entry) -> dict[str, Any]:
    return {"cell": describe(entry), **entry.naming()}


def _inspect_threshold(threshold: Threshold) -> dict[str, Any]:
    settings = {key: value for key, value in _settings(threshold).items() if key not in _BULK}
    cells = [_cell(entry) | {"n": entry.n, "threshold": entry.threshold} for entry in threshold.thresholds]
    for cell, entry in zip(cells, threshold.thresholds, strict=True):
        if entry.tracking is not None:
            cell |= {"labels": entry.tracking.labels, "misses": entry.tracking.misses}
    description = kind_of(threshold).describe(threshold)
    return {
        "format_version": FORMAT_VERSION,
        "kind": "threshold",
        "task": settings.pop("task"),
        "method": settings.pop("method"),
        "guarantee": settings.pop("guarantee"),
        "summary": summary_of(threshold, description),
        "widening": list(description.widening),
        "settings": settings,
        "cells": cells,
    }


def _compare_thresholds(first: Threshold, second: Threshold) -> dict[str, Any]:
    """`same` says that they give the same predictions: where and when each was made does not count."""
    before, after = _settings(first), _settings(second)
    settings: list[dict[str, Any]] = []
    for key in before | after:
        if before.get(key) != after.get(key):
            pair = [side.get(key) for side in (before, after)]
            if key in _BULK:
                pair = [f"{len(value):,} stored" if value else None for value in pair]
            settings.append({"key": key, "first": pair[0], "second": pair[1]})
    cells = _changed_cells(first, second)
    return {
        "format_version": FORMAT_VERSION,
        "kind": "difference",
        "same": not cells and all(setting["key"].startswith("provenance.") for setting in settings),
        "settings": settings,
        "cells": cells,
    }


def _changed_cells(first: Threshold, second: Threshold) -> list[dict[str, Any]]:
    before, after = ({repr(_cell(entry)): entry for entry in file.thresholds} for file in (first, second))
    changed = []
    for key, entry in (before | after).items():
        pair = [side.get(key) for side in (before, after)]
        if pair[0] != pair[1]:
            values = [one and {"n": one.n, "threshold": one.threshold} for one in pair]
            changed.append(_cell(entry) | {"first": values[0], "second": values[1]})
    return changed


def inspect(
    data: "Data | Threshold | Sequence[Threshold]", threshold: Threshold | Path | None = None, **options: Any
) -> dict[str, Any]:
    """How scores are read, what a threshold promises, or how two differ. Returns what `--json` prints.

    >>> [column["part"] for column in inspect({"yhat": [1.5, 2.5], "y": [1.0, 3.1], "note": ["a", "b"]})["columns"]]
    ['pred', 'label', None]
    """
    with Session(INSPECT, data, options) as session:
        files, chosen = session.take(InspectFiles), session.take(CalibrateOptions)
        kind = result_format(files.output, None, files.json, ("table", "json"))
        output = session.open(files.output)
        inputs = data if isinstance(data, list | tuple) else [data]
        if any(map(_is_threshold, inputs)):
            flags = [*as_flags(chosen), *as_flags(session.columns), *as_flags(session.reading)]
            require(not flags and threshold is None, "a threshold file is inspected with no flags but --json and -o")
            result = _thresholds(session, inputs)
        else:
            require(threshold is None or not as_flags(chosen), "with -t, the threshold sets the method and groups")
            result = _scores(session, None if threshold is None else session.threshold(threshold), chosen)
        if output is not None and kind == "json":
            write_json(output, result)
        elif output is not None:
            write_view(output, inspection_view(result))
            if "command" in result:
                # Apart from the table, so that a narrow terminal does not break it.
                write_text(output, f"\n{printable(result['command'])}\n")
    return result


def _is_threshold(item: object) -> bool:
    return isinstance(item, Threshold) or any(map(is_document, paths_in(item) or ()))


def _thresholds(session: Session, inputs: Sequence[Any]) -> dict[str, Any]:
    require(len(inputs) <= 2, "inspect takes one threshold file, or two to compare")
    thresholds = [session.threshold(item) for item in inputs]
    return _inspect_threshold(*thresholds) if len(thresholds) == 1 else _compare_thresholds(*thresholds)


def _scores(session: Session, threshold: Threshold | None, chosen: CalibrateOptions) -> dict[str, Any]:
    source, flags = session.source(threshold, rereadable=True)
    result = _inspect_scores(source, threshold, flags, session.columns, chosen, session.run)
    if (words := result.pop("flags")) is not None:
        result["command"] = session.calibrate_line(
            [*words, *as_flags(RunOptions(allow=session.running.allow))], session.paths
        )
    return result
