"""From options and a file's layout to a recipe. A combination that has no guarantee is refused here."""

import json
from typing import Any

from conformal_cli.columns.finder import Finder, split_list
from conformal_cli.errors import UsageError, quoted
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Source
from conformal_cli.kinds.accepted import RANDOM_TIES, given_flags
from conformal_cli.kinds.discovery import discover, require_label
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.table import (
    is_ready_made,
    kind_of,
    method_of,
    require_offered,
    require_taken,
    spec_of,
    takes,
)
from conformal_cli.layout import converted
from conformal_cli.options import CalibrateOptions, ColumnOptions, require
from conformal_cli.schema.calibration import ParamValue, Recipe, StoredLayout

# Each of these has no guarantee together with those after it.
_WEIGHTED_OR_KEPT = ("--weight", "--half-life", "--keep-scores")
_APART = {
    "--each": ("--by", "--clustered", "--pool-rare", "--delta", *_WEIGHTED_OR_KEPT, "--example", RANDOM_TIES),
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
        seed=options.seed,
    )
    _check_fit(recipe, options, flags)
    for alpha in options.alpha:
        if alpha > kind_of(recipe).highest_usual_alpha:
            run.warn(f"--alpha {alpha:g} is the miss rate: for {alpha * 100:g}% coverage, pass --alpha {1 - alpha:g}")
    recipe = recipe.changed(delta=options.delta or method_of(recipe).default_delta)
    # Ready-made scores have had their draws already, each its own.
    if recipe.randomised and not is_ready_made(recipe):
        recipe = recipe.changed(draws="output")
    return Plan(recipe, bins, finder)


def check_options(options: CalibrateOptions, flags: ColumnOptions) -> None:
    """What can be refused before any file is opened."""
    require_offered(options.method)
    require(options.per_class or options.by or not options.pool_rare, "--pool-rare needs --per-class or --by")
    require(not (options.per_class and options.clustered), "--per-class and --clustered exclude each other. Choose one")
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
    require_taken(recipe, *given)
    for name, others in _APART.items():
        for other in others if name in given else ():
            require(other not in given, f"{name} and {other} have no guarantee together. Choose one")
    require(
        not recipe.breaks_ties or recipe.columns.key or recipe.columns.example,
        "ties=random gives each row a draw of its own, which follows its id. Name one with --id COL",
    )
    require("clusters" not in recipe.params or options.clustered, "--param clusters needs --clustered")


def _params(kind: Kind, method: str, given: tuple[str, ...]) -> dict[str, ParamValue]:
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
