"""What kind of score file this is, and which columns its method needs.

Flags decide first, then column names and types. Values can refuse a reading, but never choose another.
"""

from dataclasses import replace

from conformal_cli import names as known
from conformal_cli.columns.advice import label_flags
from conformal_cli.columns.find_classes import given_classes, name_classes
from conformal_cli.columns.find_probs import check_class_names, find_probabilities
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.found import Found, top_class_only
from conformal_cli.columns.quantiles import quantiles_hint, refuse_long_form
from conformal_cli.columns.series import asks_for_forecasts, refuse_unasked_forecasts
from conformal_cli.columns.target_lists import asks_for_targets
from conformal_cli.errors import pasted
from conformal_cli.layout import Layout
from conformal_cli.options import PROBABILITY_FLAGS, CalibrateOptions, require
from conformal_cli.roles import LOWER, PRED, REGRESSION_ROLES, SCORE, WEIGHT
from conformal_cli.tasks.columns import Discovery
from conformal_cli.tasks.intervals.columns import checked_columns, implied_method, interval_columns, with_any_features
from conformal_cli.tasks.intervals.kind import INTERVALS
from conformal_cli.tasks.kind import Kind
from conformal_cli.tasks.method import AUTO_METHOD
from conformal_cli.tasks.ready_made.binding import GIVEN
from conformal_cli.tasks.ready_made.kind import READY_MADE
from conformal_cli.tasks.refusals import (
    no_model_output,
    refuse_classifier_output,
    refuse_marked_scores,
    refuse_top_probability,
)
from conformal_cli.tasks.sets.kind import SETS
from conformal_cli.tasks.sets.methods import for_pooled_classes
from conformal_cli.tasks.sets.order import refuse_doubtful_order
from conformal_cli.tasks.table import kind_named, kind_with
from conformal_cli.values.keys import natural_order


def discover(finder: Finder, options: CalibrateOptions, by: tuple[str, ...]) -> Discovery:
    """Sets and intervals may come out with no label, which `require_label` then refuses."""
    source, method = finder.source, options.method
    width = len(finder.names) - source.joined_columns if source.headerless else None
    layout = replace(source.join, by=by, headerless_width=width).with_key(finder.key())
    layout = layout.with_roles({WEIGHT: finder.role(WEIGHT.name)})
    if finder.flags.fold is not None:
        method = method or "cv+"
        require(method == "cv+", f"--fold is for --method cv+, and has no meaning for {method}")
    kind = kind_with(method)
    if kind in (None, INTERVALS) and asks_for_targets(finder):
        if not asks_for_forecasts(finder.flags):
            refuse_unasked_forecasts(finder, by)
        return kind_named("multi_target").columns.find(finder, layout, method)
    if asks_for_forecasts(finder.flags):
        return kind_named("forecast").columns.find(finder, layout, method)
    if method is not None and kind is not None and kind not in (SETS, INTERVALS):
        return kind.columns.find(finder, layout, method)
    return _sets_or_intervals(
        finder, replace(layout, label=finder.role("label"), example=finder.role("example")), options
    )


def _asked_for(finder: Finder, method: str | None) -> Kind | None:
    """The kind that the flags ask for, if they do."""
    flags = finder.flags
    sets = method in SETS.methods or any(getattr(flags, name) for name in (*PROBABILITY_FLAGS, "positive"))
    intervals = method in INTERVALS.methods or any(getattr(flags, role.name) for role in REGRESSION_ROLES)
    intervals = intervals or flags.quantile_columns is not None or (flags.features is not None and not sets)
    require(
        not (sets and intervals),
        "the options ask for both sets (--probs, --classes, a set method) and intervals (--pred, --sigma, --lower, "
        "an interval method). Choose one kind",
    )
    require(
        not (flags.score_column and (flags.probs or flags.pred or flags.quantile_columns)),
        "--score-column takes the place of --probs and --pred. Choose one",
    )
    if sets:
        return SETS
    return INTERVALS if intervals else None


def _sets_or_intervals(finder: Finder, layout: Layout, options: CalibrateOptions) -> Discovery:
    method = options.method
    asked_for = _asked_for(finder, method)
    # Two are enough to tell binary labels; the reader checks whatever else is concluded from them on every row.
    labels = finder.survey.distinct(layout.label, enough=2) if layout.label is not None else []
    found = None
    if asked_for is not INTERVALS and finder.flags.score_column is None:
        found = find_probabilities(finder, labels, layout.taken)
    if (scores := _score_column(finder, layout, found)) is not None:
        return _ready_made(finder, layout.with_roles({SCORE: scores}), method, options.per_class)
    if found is not None:
        if _has_lists(finder, found):
            from conformal_cli.tasks.lists.finding import discover_lists

            return discover_lists(finder, layout, found, method)
        if found.shape == "single":
            refuse_top_probability(finder, found.columns[0])
        method = method or SETS.default_method
        if options.per_class and options.pool_rare:
            method = for_pooled_classes(method)
        layout, classes = name_classes(finder, layout, found, labels)
        if method in SETS.methods and SETS.methods[method].ordered:
            refuse_doubtful_order(finder, layout, classes)
        return Discovery(SETS.name, method, layout, classes)
    if asked_for is not SETS:
        refuse_unasked_forecasts(finder, layout.by)
    if asked_for is INTERVALS or (asked_for is None and (finder.role(PRED.name) or finder.role(LOWER.name))):
        has_ends = any(option is not None for option in (options.min, options.max, options.side))
        return _intervals(finder, layout, method or implied_method(finder), asked_for is INTERVALS or has_ends)
    if asked_for is SETS and (predicted := _predicted_classes(finder)):
        raise top_class_only(finder, predicted[0])
    if hint := quantiles_hint(finder, layout.taken):
        raise finder.error(hint)
    raise no_model_output(finder, layout.label, labels, layout.taken)


def _predicted_classes(finder: Finder) -> list[str]:
    return [name for name in finder.named(known.TOP_CLASS + PRED.common_names) if finder.numbers(name) is None]


def require_label(finder: Finder, found: Discovery) -> None:
    layout = found.layout
    if layout.truth_columns or layout.score_column is not None:
        return
    taken = {*layout.taken, *layout.probs, *layout.roles.values()}
    likely = label_flags(finder, taken, found.classes, layout.pred or layout.lower)
    raise finder.error(
        f"no column holds the true {'class' if layout.probs else 'value'}. Name it with "
        f"{' or '.join(likely) or '--label COL'}, or join it from another file with --truth FILE"
    )


def _intervals(finder: Finder, layout: Layout, method: str, asked_for: bool) -> Discovery:
    layout = checked_columns(finder, interval_columns(finder, layout, method))
    if finder.flags.pred is None:
        refuse_long_form(finder, layout)
    if layout.label is not None and layout.pred is not None and not asked_for:
        refuse_classifier_output(finder, layout.label, layout.pred)
    return with_any_features(finder, INTERVALS.name, method, layout)


def _score_column(finder: Finder, layout: Layout, found: Found | None) -> str | None:
    """The ready-made scores, if there are any. A plain `score` counts only where no label could be scored anew."""
    if finder.flags.probs or finder.flags.pred or finder.flags.quantile_columns:
        return None
    column = finder.role(SCORE.name)
    plainly_named = column is None and layout.label is None
    if plainly_named:
        column = next(iter(finder.named(["score"])), None)
    if column is None or finder.flags.score_column is not None:
        return column
    if plainly_named and found is None and (predicted := _predicted_classes(finder)):
        raise top_class_only(finder, predicted[0])
    pred = finder.role(PRED.name)
    if (plainly_named or layout.label is not None) and (found or pred):
        other = f"--probs {pasted(found.choice)}" if found else f"--pred {pasted(pred)}"
        raise finder.error(f"it can be read in two ways. Choose with --score-column {pasted(column)} or {other}")
    if plainly_named:
        refuse_marked_scores(finder, column)
    return column


def _has_lists(finder: Finder, found: Found) -> bool:
    """With --partial, a column for each class and a vector with --classes are still tables of the same classes."""
    unnamed_vector = found.shape == "vector" and found.names is None and finder.flags.classes is None
    return finder.flags.partial and (found.shape == "pairs" or unnamed_vector)


def _ready_made(finder: Finder, layout: Layout, method: str | None, per_class: bool) -> Discovery:
    learns = method in SETS.methods and (SETS.methods[method].learn is not None or SETS.methods[method].ordered)
    learns = learns or (method in INTERVALS.methods and INTERVALS.methods[method].has_features)
    require(
        method != AUTO_METHOD and not learns, f"--method {method} needs the model's own output, not ready-made scores"
    )
    require(not finder.flags.partial, "--partial describes probabilities, not ready-made scores. Leave it out")
    task = (kind_with(method) or READY_MADE).name
    if not per_class:
        return Discovery(task, method or GIVEN, replace(layout, label=None))
    label = finder.needed("label", "the true class")
    classes = given_classes(finder) or sorted(finder.survey.distinct(label), key=natural_order)
    check_class_names(finder, classes)
    return Discovery(task, method or GIVEN, layout, classes)
