"""From options and a file's columns to a kind and its recipe. A combination that has no guarantee is refused here."""

import json
from dataclasses import replace
from typing import Any

from conformal_cli.columns.find_probs import Found, find_probabilities
from conformal_cli.columns.finder import (
    Finder,
    asks_for_forecasts,
    asks_for_targets,
    refuse_unasked_forecasts,
    split_list,
)
from conformal_cli.errors import MODEL_OUTPUTS, UsageError, listed, quoted
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Source
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.kind import Discovery, Kind, Plan, no_model_output, some_labels
from conformal_cli.kinds.options import RANDOM_TIES, given_flags
from conformal_cli.kinds.ready_made import find_ready_made, ready_made_column
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.kinds.table import (
    is_ready_made,
    kind_named,
    kind_with,
    method_of,
    require_offered,
    require_taken,
    spec_of,
    takes,
)
from conformal_cli.layout import LOWER, PRED, REGRESSION_ROLES, SCORE, WEIGHT, Layout, converted
from conformal_cli.options import PROBABILITY_FLAGS, CalibrateOptions, ColumnOptions, require
from conformal_cli.schema.calibration import ParamValue, Recipe, StoredLayout
from conformal_cli.values.keys import Spellings, keys_of


def discover(finder: Finder, options: CalibrateOptions, by: tuple[str, ...]) -> tuple[Kind[Any], Discovery[Any]]:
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


def _kind_by_flags(finder: Finder, method: str | None, by: tuple[str, ...]) -> Kind[Any] | None:
    """Any kind with methods of its own is found here by its --method. The others share their methods."""
    kind = kind_with(method)
    if kind in (None, INTERVALS) and asks_for_targets(finder):
        if not asks_for_forecasts(finder.flags):
            refuse_unasked_forecasts(finder, by)
        return kind_named("multi_target")
    if asks_for_forecasts(finder.flags):
        return kind_named("forecast")
    return None if kind in (SETS, INTERVALS) else kind


def _asked_for(finder: Finder, method: str | None) -> Kind[Any] | None:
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


# Each of these has no guarantee together with those after it.
_WEIGHTED_OR_KEPT = ("--weight", "--half-life", "--keep-scores")
_APART = {
    "--each": ("--by", "--clustered", "--pool-rare", "--delta", *_WEIGHTED_OR_KEPT, "--example", RANDOM_TIES),
    "--class-alpha": ("--each", "--weight", "--half-life"),
    "--pool-rare": ("--clustered", *_WEIGHTED_OR_KEPT, "--example"),
    "--example": ("--delta", *_WEIGHTED_OR_KEPT, "--max-auto-error", RANDOM_TIES),
    RANDOM_TIES: _WEIGHTED_OR_KEPT,
}


def plan_calibration(
    source: Source, flags: ColumnOptions, options: CalibrateOptions, run: Run, labelled: bool = True
) -> Plan:
    check_options(options, flags)
    finder = Finder(source, flags, run=run)
    by, bins = finder.groups(options.by or options.each)
    kind, found = discover(finder, options, by)
    if labelled:
        require_label(finder, found.layout)
    recipe = Recipe(
        task=kind.name,
        method=found.method,
        params=_params(kind, found.method, options.param),
        classes=list(found.classes) or None,
        columns=converted(found.layout, StoredLayout),
        bins={name: [] for name in bins},
        categories={name: [] for name in found.categorical},
        order=split_list(options.order) if options.order else [],
        per_class=options.per_class,
        pool_rare=options.pool_rare,
        each=bool(options.each),
        delta=options.delta,
        half_life=options.half_life,
        side=options.side,
        min=options.min,
        max=options.max,
        whole=options.whole,
        cumulative=options.cumulative,
        seed=options.seed,
    )
    _check_fit(recipe, options, flags)
    recipe = recipe.changed(class_alphas=_class_alphas(recipe, options, run))
    for alpha in options.alpha:
        if alpha > 0.5 and not found.may_omit_truth:
            run.warn(f"--alpha {alpha:g} is the miss rate: for {alpha * 100:g}% coverage, pass --alpha {1 - alpha:g}")
    recipe = recipe.changed(delta=options.delta or method_of(recipe).default_delta)
    # Ready-made scores have had their draws already, each its own.
    if recipe.randomised and not is_ready_made(recipe):
        recipe = recipe.changed(draws="output")
    return Plan(recipe, bins, finder)


def _class_alphas(recipe: Recipe, options: CalibrateOptions, run: Run) -> dict[str, float]:
    """Under the classes' own spellings, and in their order."""
    if not options.class_alpha:
        return {}
    classes = recipe.classes or []
    by_key = dict(zip(keys_of(classes), classes, strict=True))
    spellings, rates = Spellings(by_key), {}
    for given, rate in options.class_rates:
        name = by_key.get(spellings.known_as(keys_of([given])[0]))
        if name is None:
            raise UsageError(f"--class-alpha names {quoted(given)}, which is no class. Choose among {listed(classes)}")
        require(name not in rates, f"--class-alpha is given twice for {quoted(name)}. Keep one")
        rates[name] = rate
        if rate > 0.5:
            run.warn(f"--class-alpha is a miss rate: for {rate * 100:g}% coverage of {quoted(name)}, give {1 - rate:g}")
    return {name: rates[name] for name in classes if name in rates}


def check_options(options: CalibrateOptions, flags: ColumnOptions) -> None:
    """What can be refused before any file is opened."""
    require_offered(options.method)
    require(options.per_class or options.by or not options.pool_rare, "--pool-rare needs --per-class or --by")
    per_class = "--class-alpha" if options.class_alpha else "--per-class"
    require(
        not (options.per_class and options.clustered), f"{per_class} and --clustered exclude each other. Choose one"
    )
    require(
        not (flags.weight and options.half_life),
        "--weight and --half-life have no guarantee together: each rests on its own assumption about the shift",
    )
    if flags.weight or options.half_life:
        weighting = "--weight" if flags.weight else "--half-life"
        for name, given in (("--delta", options.delta), ("--max-auto-error", options.max_auto_error)):
            require(
                not given,
                f"{name} has no guarantee with {weighting}: it needs independent rows from the distribution to come",
            )


def _check_fit(recipe: Recipe, options: CalibrateOptions, flags: ColumnOptions) -> None:
    for name in set(recipe.columns.by) & set(spec_of(recipe).truth_columns):
        flag = "--each" if options.each else "--by"
        advice = "--per-class" if takes(recipe, "--per-class") else f"{flag} on the prediction, such as {flag} pred:4"
        raise UsageError(f"{flag} {quoted(name)} is the label, which is unknown when predicting. Use {advice}")
    # A column counts whether a flag named it or it was found, and so does the method.
    also_given = {
        "--features": flags.features is not None,
        "--quantile-columns": flags.quantile_columns is not None,
        "--weight": recipe.columns.weight is not None,
        "--example": recipe.columns.example is not None and not spec_of(recipe).rows_are_items,
        "--param temperature": "temperature" in recipe.params,
        RANDOM_TIES: recipe.breaks_ties,
        "--method": True,
    }
    given = [*given_flags(options), *(name for name, is_given in also_given.items() if is_given)]
    require(
        not options.class_alpha or takes(recipe, "--per-class"),
        f"--class-alpha implies --per-class, which {recipe.method} does not take on this file. Leave it out",
    )
    require_taken(recipe, *given)
    for name, others in _APART.items():
        for other in others if name in given else ():
            require(other not in given, f"{name} and {other} have no guarantee together. Choose one")
    require(
        not recipe.breaks_ties or recipe.columns.key or recipe.columns.example,
        "ties=random gives each row a draw of its own, which follows its id. Name one with --id COL",
    )
    require("clusters" not in recipe.params or options.clustered, "--param clusters needs --clustered")


def _params(kind: Kind[Any], method: str, given: tuple[str, ...]) -> dict[str, ParamValue]:
    params = {}
    for pair in given:
        name, equals, text = (part.strip() for part in pair.lower().partition("="))
        require(equals, f"--param is written NAME=VALUE, such as temperature=fit; got {quoted(pair)}")
        require(name not in params, f"--param {name} is given twice. Keep one")
        params[name] = _param_value(text)
        try:
            kind.check_param(method, name, params[name])
        except ValueError as error:
            raise UsageError(f"--param {quoted(pair)}: {error}") from None
    return kind.defaults(method) | params


def _param_value(text: str) -> Any:
    try:
        return json.loads("0" + text if text.startswith(".") else text)
    except ValueError:
        return text
