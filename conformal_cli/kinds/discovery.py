"""Which kind of prediction a calibration file is for. Flags decide first, then names and types, and never values."""

from dataclasses import replace

from conformal_cli.columns.find_probs import Found, find_probabilities
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.series import asks_for_forecasts, refuse_unasked_forecasts
from conformal_cli.columns.target_lists import asks_for_targets
from conformal_cli.errors import MODEL_OUTPUTS
from conformal_cli.kinds.finding import Discovery, no_model_output, some_labels
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.ready_made.finding import find_ready_made, ready_made_column
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.kinds.table import kind_named, kind_with
from conformal_cli.layout import Layout
from conformal_cli.options import PROBABILITY_FLAGS, CalibrateOptions, require
from conformal_cli.roles import LOWER, PRED, REGRESSION_ROLES, SCORE, WEIGHT


def discover(finder: Finder, options: CalibrateOptions, by: tuple[str, ...]) -> tuple[Kind, Discovery]:
    """Sets and intervals may come out with no label, which `require_label` then refuses."""
    source = finder.source
    width = len(finder.names) - source.joined_columns if source.headerless else None
    shared = replace(source.join, by=by, headerless_width=width).with_key(finder.key())
    shared = replace(shared, weight=finder.role(WEIGHT.name))
    if finder.flags.fold is not None:
        require(options.method in (None, "cv+"), f"--fold is for --method cv+, and has no meaning for {options.method}")
        options = replace(options, method="cv+")
    if (kind := _kind_by_flags(finder, options.method, by)) is not None:
        return kind, kind.find(finder, shared, options)

    # Sets, intervals and their ready-made scores need no flag, so the columns must tell.
    known = replace(shared, label=finder.role("label"), example=finder.role("example"))
    asked_for = _asked_for(finder, options.method)
    found = None
    if asked_for is not INTERVALS and finder.flags.score_column is None:
        found = find_probabilities(finder, some_labels(finder, known.label), known.taken)
    if (scores := ready_made_column(finder, known, found)) is not None:
        kind = kind_with(options.method) or kind_named("scores")
        return kind, find_ready_made(finder.with_flags(score_column=scores), shared, options)
    if found is not None and _has_lists(finder, found):
        kind = kind_named("candidate_lists")
    elif found is not None or asked_for is SETS:
        kind = SETS
    else:
        refuse_unasked_forecasts(finder, by)
        if asked_for is None and not _predicts_numbers(finder):
            raise no_model_output(finder, known, list(MODEL_OUTPUTS))
        kind = INTERVALS
    return kind, kind.find(finder, shared, options)


def require_label(finder: Finder, layout: Layout) -> None:
    if not layout.truth_columns and SCORE not in layout.roles:
        raise finder.missing(finder.wanted_label())


def _kind_by_flags(finder: Finder, method: str | None, by: tuple[str, ...]) -> Kind | None:
    """Any kind with methods of its own is found here by its --method. The others share their methods."""
    kind = kind_with(method)
    if kind in (None, INTERVALS) and asks_for_targets(finder):
        if not asks_for_forecasts(finder.flags):
            refuse_unasked_forecasts(finder, by)
        return kind_named("multi_target")
    if asks_for_forecasts(finder.flags):
        return kind_named("forecast")
    return None if kind in (SETS, INTERVALS) else kind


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


def _has_lists(finder: Finder, found: Found) -> bool:
    """With --partial, a column for each class and a vector with --classes are still tables of the same classes."""
    unnamed_vector = found.shape == "vector" and found.names is None and finder.flags.classes is None
    return finder.flags.partial and (found.shape == "pairs" or unnamed_vector)


def _predicts_numbers(finder: Finder) -> bool:
    """A prediction of text is a class."""
    columns = [finder.role(PRED.name), finder.role(LOWER.name)]
    return any(finder.numbers(name) is not None for name in columns if name is not None)
