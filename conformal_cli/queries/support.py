"""Which thresholds have a SQL form. Whatever is not listed here or by a form is refused."""

from collections.abc import Collection, Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from conformal_cli.errors import UsageError, listed
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.table import is_ready_made, kind_of, offered_kinds, short_name
from conformal_cli.options import require
from conformal_cli.queries.form import Sql
from conformal_cli.schema.calibration import Calibration, StoredLayout

# Keys that are all in the limits, that every form follows, or that `predict` does not use.
_KEYS = (
    *("format_version", "task", "method", "params", "guarantee", "provenance", "classes", "columns", "thresholds"),
    *("per_class", "class_alphas", "pool_rare", "each", "bins", "delta", "half_life", "seed", "draws"),
    *("reference", "scores", "residuals", "windows", "counted", "remembered", "replayed"),
)
_ENTRY_KEYS = (
    *("alpha", "group", "class", "cluster", "pooled", "step", "history", "side"),
    *("n", "rank", "threshold", "probability", "tracking"),
)
_COLUMN_KEYS = (
    *("by", "example", "model", "model_values", "id", "headerless_width"),
    *("label", "label_is_position", "indicators", "positive", "negatives", "unscored_labels"),
    *("truth_id", "truth_label", "missing_label"),
)
_PARAMS = ("tuning", "ties")
_REMEDY = "Use predict, or calibrate without that"


def sql_of(kind: Kind[Any]) -> Sql | None:
    """A kind has SQL if this package has a module of its name."""
    module = f"{__package__}.{short_name(kind.name)}"
    return import_module(module).SQL if find_spec(module) else None


def form_for(threshold: Calibration) -> Sql:
    method = threshold.method
    require(not is_ready_made(threshold), "ready-made scores name no model output for SQL to read. Use predict")
    form = sql_of(kind_of(threshold))
    if form is None or method not in form.methods:
        forms = filter(None, map(sql_of, offered_kinds()))
        methods = dict.fromkeys(name for other in forms for name in other.methods)
        raise UsageError(
            f"the method {method} has no SQL form for the task {threshold.task}. Use predict, or calibrate on plain "
            f"columns with one of {', '.join(methods)}"
        )
    require(not threshold.breaks_ties, f"ties=random needs random draws, which SQL cannot repeat. {_REMEDY}")
    require(threshold.columns.weight is None, f"with --weight each row has its own limit, which SQL lacks. {_REMEDY}")
    require(not threshold.columns.quantiles, f"--quantile-columns has no SQL form. {_REMEDY}")
    content = threshold.to_dict()
    unset = vars(StoredLayout())
    columns = [key for key, value in vars(threshold.columns).items() if value != unset[key]]
    _refuse_unknown("key", content, (*_KEYS, *form.keys))
    _refuse_unknown("key", (key for entry in content["thresholds"] for key in entry), _ENTRY_KEYS)
    _refuse_unknown("kind of column", columns, (*_COLUMN_KEYS, *form.column_keys))
    _refuse_unknown("parameter", threshold.params, (*_PARAMS, *form.params))
    return form


def _refuse_unknown(what: str, present: Iterable[str], known: Collection[str]) -> None:
    unknown = sorted(set(present) - set(known))
    require(not unknown, f"this threshold has the {what} {listed(unknown)}, which has no SQL form. {_REMEDY}")
