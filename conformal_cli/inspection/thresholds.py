"""`inspect` for threshold files: what one promises, and how two differ."""

from typing import Any

from conformal_cli.kinds.cells import describe
from conformal_cli.kinds.table import kind_of
from conformal_cli.schema.calibration import Entry
from conformal_cli.schema.document import FORMAT_VERSION
from conformal_cli.threshold import Threshold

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


def inspect_threshold(threshold: Threshold) -> dict[str, Any]:
    settings = {key: value for key, value in _settings(threshold).items() if key not in _BULK}
    cells = [_cell(entry) | {"n": entry.n, "threshold": entry.threshold} for entry in threshold.thresholds]
    for cell, entry in zip(cells, threshold.thresholds, strict=True):
        if entry.tracking is not None:
            cell |= {"labels": entry.tracking.labels, "misses": entry.tracking.misses}
    return {
        "format_version": FORMAT_VERSION,
        "kind": "threshold",
        "task": settings.pop("task"),
        "method": settings.pop("method"),
        "guarantee": settings.pop("guarantee"),
        "summary": kind_of(threshold).summary(threshold),
        "widening": kind_of(threshold).widening(threshold),
        "settings": settings,
        "cells": cells,
    }


def compare_thresholds(first: Threshold, second: Threshold) -> dict[str, Any]:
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
