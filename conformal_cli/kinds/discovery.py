"""What kind of score file this is, and which columns its method needs. Flags decide first, then names and types."""

from dataclasses import replace

from conformal_cli import names as known
from conformal_cli.columns.find_classes import given_classes, name_classes
from conformal_cli.columns.find_probs import (
    ONLY_TOP_CLASS,
    Found,
    check_class_names,
    find_probabilities,
    named_as_logits,
)
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.quantiles import quantiles_note, refuse_long_form
from conformal_cli.columns.series import asks_for_forecasts, refuse_unasked_forecasts
from conformal_cli.columns.target_lists import asks_for_targets
from conformal_cli.columns.vectors import paths_to_pairs
from conformal_cli.errors import DataError, pasted, quoted
from conformal_cli.kinds.columns import Discovery
from conformal_cli.kinds.intervals.columns import checked_columns, implied_method, interval_columns, with_any_features
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.kinds.ready_made.binding import GIVEN
from conformal_cli.kinds.ready_made.kind import READY_MADE
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.kinds.sets.methods import for_pooled_classes
from conformal_cli.kinds.sets.order import check_order
from conformal_cli.kinds.table import kind_named, kind_with
from conformal_cli.layout import Layout
from conformal_cli.options import PROBABILITY_FLAGS, CalibrateOptions, require
from conformal_cli.roles import LOWER, PRED, REGRESSION_ROLES, SCORE, WEIGHT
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
            from conformal_cli.kinds.lists.finding import discover_lists

            return discover_lists(finder, layout, found, method)
        method = method or SETS.default_method
        if options.per_class and options.pool_rare:
            method = for_pooled_classes(method)
        layout, classes = name_classes(finder, layout, found, labels)
        if method in SETS.methods and SETS.methods[method].ordered:
            check_order(finder, layout, classes, options.order)
        return Discovery(SETS.name, method, layout, classes)
    if asked_for is SETS:
        raise _no_model_output(finder, layout, ["--probs COLS"])
    refuse_unasked_forecasts(finder, layout.by)
    # A prediction of text is a class.
    named = [name for name in (finder.role(PRED.name), finder.role(LOWER.name)) if name is not None]
    if asked_for is None and all(finder.numbers(name) is None for name in named):
        raise _no_model_output(finder, layout, ["--probs COLS", "--pred COL", "--score-column COL"])
    if finder.flags.pred is None:
        refuse_long_form(finder, layout)
    method = method or implied_method(finder)
    layout = checked_columns(finder, interval_columns(finder, layout, method))
    return with_any_features(finder, INTERVALS.name, method, layout)


def require_label(finder: Finder, found: Discovery) -> None:
    if not found.layout.truth_columns and found.layout.score_column is None:
        raise finder.missing(finder.wanted_label())


def _no_model_output(finder: Finder, layout: Layout, flags: list[str]) -> DataError:
    wanted = finder.wanted_label() | {"the model's output": flags}
    return finder.missing(wanted, _layout_note(finder, layout))


def _layout_note(finder: Finder, layout: Layout) -> str:
    """What the names and types say of a file that needs a flag all the same."""
    if len(logits := named_as_logits(finder, finder.spare(layout.taken))) == 1 and not finder.flags.logits:
        return f"If {quoted(logits[0].choice)} holds logits, pass --logits"
    if finder.named([known.LIKELIHOODS]):
        return f"For lm-evaluation-harness, pass --probs {pasted(f'{known.LIKELIHOODS}.*.0')} --logits"
    paths = [path for field in finder.source.schema for path in paths_to_pairs(field.name, field.type)]
    if len(paths) == 1 and paths[0] not in finder.names:
        return f"For the classes with scores that are nested in it, pass --probs {pasted(paths[0])}"
    if finder.named(known.TOP_CLASS + PRED.common_names):
        return ONLY_TOP_CLASS
    if finder.named(known.SCORES + known.ANOMALY_SCORES):
        return f"Scores that rank items or anomalies need a --method, such as recall, hit or outlier. {ONLY_TOP_CLASS}"
    return quantiles_note(finder, layout.taken)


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
    pred = finder.role(PRED.name)
    if (plainly_named or layout.label is not None) and (found or pred):
        other = f"--probs {pasted(found.choice)}" if found else f"--pred {pasted(pred)}"
        problem = f"it can be read in two ways. Choose with --score-column {pasted(column)} or {other}"
        raise finder.not_found(problem, ["--score-column COL", "--probs COLS" if found else "--pred COL"])
    # Beside a predicted class, or a mark on the rows that are right, a plain `score` may be the model's own.
    if plainly_named and finder.named(known.TOP_CLASS + known.TRUTH_MARKS + known.RELEVANCE):
        return None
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
