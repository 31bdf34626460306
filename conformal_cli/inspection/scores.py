"""`inspect` for a score file: how it is read, and why. Every row is checked as `calibrate` would check it."""

from dataclasses import replace
from typing import Any

from conformal_cli.calibration.planning import plan_calibration
from conformal_cli.columns.finder import NO_KEY, Finder, joined_list
from conformal_cli.columns.models import KnownModels, model_column
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.binding import bind
from conformal_cli.kinds.reader import Reader
from conformal_cli.kinds.steps.checking import check_calibration, sample_of
from conformal_cli.kinds.table import is_offered, reader_of, spec_of
from conformal_cli.layout import ClassScores, Layout, converted
from conformal_cli.options import CalibrateOptions, ColumnOptions, as_flags, flag_name
from conformal_cli.roles import NUMBER_ROLES, SCORE
from conformal_cli.schema.calibration import Recipe
from conformal_cli.schema.document import FORMAT_VERSION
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


def inspect_scores(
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
