"""The one table of kinds and methods."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from conformal_cli.core.conformal import Scoring
from conformal_cli.errors import UsageError, quoted
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.kinds.options import Accepted, enforce, general_refusals
from conformal_cli.kinds.predictor import FirstPass, Predictor, WholeInput
from conformal_cli.kinds.reader import Labels, Reader
from conformal_cli.layout import ClassScores, GivenScores, Layout, Predictions, converted
from conformal_cli.options import PredictOptions
from conformal_cli.schema.calibration import Calibration, Recipe
from conformal_cli.schema.strict import must

# The module of each kind whose methods --method can name, by the `task` of its threshold files. It holds the kind under
# its `short_name` in capitals. A kind is loaded when it is first asked for, so the common ones come first.
_OFFERED = {
    "classification": "sets.kind",
    "regression": "intervals.kind",
    "candidate_lists": "lists.kind",
    "binary_probabilities": "venn_abers",
    "cross_validation": "folds",
    "multi_target": "targets.kind",
    "forecast": "forecasts.kind",
    "risk": "risk.kind",
    "retrieval": "retrieval",
    "outlier": "outliers",
}
MODULES = _OFFERED | {"scores": "ready_made"}


def short_name(task: str) -> str:
    return MODULES[task].partition(".")[0]


@cache
def kind_named(task: str) -> Kind[Any]:
    return getattr(import_module(f"{__package__}.{MODULES[task]}"), short_name(task).upper())


def offered_kinds() -> Iterator[Kind[Any]]:
    return map(kind_named, _OFFERED)


def is_offered(recipe: Recipe) -> bool:
    return recipe.task in _OFFERED


def method_names() -> list[str]:
    return [*dict.fromkeys(name for kind in offered_kinds() for name in kind.methods), AUTO_METHOD]


def require_offered(method: str | None) -> None:
    if method not in (None, AUTO_METHOD) and kind_with(method) is None:
        raise UsageError(f"--method {quoted(method)} is not one of {', '.join(method_names())}")


def kind_with(method: str | None) -> Kind[Any] | None:
    if method in (None, AUTO_METHOD):
        return None
    return next((kind for kind in offered_kinds() if method in kind.methods), None)


def kind_of(recipe: Recipe) -> Kind[Any]:
    return kind_named(recipe.task)


def method_of(recipe: Recipe) -> Any:
    """While the method is still to be chosen, the kind's default."""
    kind = kind_of(recipe)
    still_to_choose = kind.offers_auto and recipe.method == AUTO_METHOD
    return kind.methods[kind.default_method if still_to_choose else recipe.method]


def scoring_of(recipe: Recipe) -> Scoring[Any]:
    """Its kind's options say what else it can do."""
    return kind_of(recipe).scoring(recipe, method_of(recipe))


def is_ready_made(recipe: Recipe) -> bool:
    """Whether it has the method's scores in the place of the model's output, which a later file must then supply."""
    return recipe.columns.score_column is not None and issubclass(kind_of(recipe).spec, (ClassScores, Predictions))


def spec_of(recipe: Recipe) -> Layout:
    """The columns of the calibration file."""
    if is_ready_made(recipe):
        return converted(recipe.columns, GivenScores)
    return converted(recipe.columns, kind_of(recipe).spec)


def _options_of(recipe: Recipe) -> Accepted:
    subject = f"{recipe.method} on this file" if is_offered(recipe) else "ready-made scores with no --method"
    accepted = {**general_refusals(recipe.method, subject), **kind_of(recipe).options(recipe)}
    return {"--online": accepted["adapt"], **accepted}


def require_taken(recipe: Recipe, *wanted: str) -> None:
    enforce(_options_of(recipe), wanted)


def takes(recipe: Recipe, wanted: str) -> bool:
    return _options_of(recipe).get(wanted) is None


def reader_of(recipe: Recipe, layout: Layout, labels: Labels, keyed: bool = False) -> Reader[Any]:
    reader = kind_of(recipe).reader(recipe, method_of(recipe), layout)
    return replace(reader, labels=labels, keyed=keyed)


def fitted_from(threshold: Calibration) -> Any:
    return kind_of(threshold).load(threshold, scoring_of(threshold))


def first_pass_of(threshold: Calibration, options: PredictOptions) -> FirstPass | None:
    return kind_of(threshold).first_pass(threshold, options)


def predictor_for(threshold: Calibration, options: PredictOptions, whole: WholeInput) -> Predictor:
    """It has taken its first pass over this input, if it needs one."""
    predictor = fitted_from(threshold)
    first_pass = first_pass_of(threshold, options)
    return predictor if first_pass is None else first_pass(predictor, whole)


def check_listed(file: Recipe) -> None:
    """Raise ValueError unless the table has the file's task, method and parameters."""
    must(file.task in MODULES, f"the task {file.task!r} is not known")
    kinds = map(kind_named, (file.task, *MODULES))
    must(any(file.method in kind.methods for kind in kinds), f"the method {file.method!r} is not known")
    kind = kind_of(file)
    must(file.method in kind.methods, f"the method {file.method} is not for {file.task}")
    must(kind.methods[file.method].defaults.keys() <= file.params.keys(), "a parameter of the method is missing")
    for name, value in file.params.items():
        if not _is_idle(name, kind, file.method):
            kind.check_param(file.method, name, value)
        must(value != "fit", "the temperature was never fitted")


def _is_idle(param: str, kind: Kind[Any], method: str) -> bool:
    """A parameter of another kind does nothing, but was once accepted, so files hold it."""
    if any(param == own.name for own in (*kind.params, *kind.methods[method].params)):
        return False
    return any(param == shared.name for other in offered_kinds() for shared in other.params)
