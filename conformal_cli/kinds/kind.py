"""A kind of prediction: everything that the rest of the program asks of it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from msgspec import Struct

from conformal_cli import names as known
from conformal_cli.columns.find_classes import locate_classes
from conformal_cli.columns.find_probs import ONLY_TOP_CLASS, named_as_logits
from conformal_cli.columns.finder import Finder, joined_list
from conformal_cli.columns.vectors import paths_to_pairs
from conformal_cli.core import Array
from conformal_cli.core.conformal import Scoring
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, pasted, quoted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.level_columns import LevelColumns
from conformal_cli.kinds.method import TUNING, Method, Param
from conformal_cli.kinds.options import Accepted
from conformal_cli.kinds.predictor import FirstPass, Job, Outputs, Predictor, SplitPredictor
from conformal_cli.kinds.promise import Description
from conformal_cli.kinds.reader import Reader
from conformal_cli.layout import PRED, Layout, OfClasses
from conformal_cli.options import CalibrateOptions, PredictOptions
from conformal_cli.schema.calibration import Calibration, ParamValue, Recipe
from conformal_cli.schema.strict import must

if TYPE_CHECKING:
    from conformal_cli.kinds.measure import Measure, Measured

# What holds the level, in a file with a row for each quantile. A plain `quantile` may as well be a feature.
LEVEL_NAMES = ("quantile_level", ".quantile_levels", "output_type_id")
WIDEN = "Give each level a column of its own, as pandas' pivot does, and name those with --quantile-columns"


S = TypeVar("S", bound=Layout)
X = TypeVar("X", bound=Rows)


@dataclass(frozen=True, eq=False, repr=False)
class Discovery(Generic[S]):
    """How a calibration file is to be read."""

    method: str
    layout: S
    classes: Sequence[str] = ()
    # The features that are not numbers.
    categorical: Sequence[str] = ()
    # Whether the model's output may leave the truth out, so that a miss rate above a half is no sign of a mistake.
    may_omit_truth: bool = False


def some_labels(finder: Finder, label: str | None) -> list[str]:
    """Two are enough to tell binary labels. The reader checks on every row whatever else is concluded from them."""
    return [] if label is None else finder.survey.distinct(label, enough=2)


def locate_label(
    finder: Finder, threshold: Calibration, calibrated: S, names: Sequence[str] = known.ROLES["label"]
) -> S:
    """`calibrated` with a later file's label, which may be absent, and its key."""
    return calibrated.with_label(finder.role("label", names)).with_key(finder.key())


def locate_class_scores(finder: Finder, threshold: Calibration, layout: OfClasses) -> OfClasses:
    return locate_classes(finder, layout, threshold.classes or [])


def check_class_scores(file: Calibration) -> None:
    layout = file.columns
    if layout.score_column is None:
        expected = len(file.classes or ()) if layout.shape == "wide" else 1
        must(file.classes and layout.shape and len(layout.probs) == expected, "the columns do not fit the classes")


def no_model_output(finder: Finder, layout: Layout, flags: list[str]) -> DataError:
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


def quantiles_note(finder: Finder, taken: Collection[str]) -> str:
    """Empty unless the names speak of quantiles."""
    if levels := finder.named((*LEVEL_NAMES, "quantile", "quantiles")):
        return f"It may be in long form, with a row for each {quoted(levels[0])}. {WIDEN}"
    names = [name for name in finder.names if name not in taken and re.search(r"(?<![\d.])0\.\d+$", name)]
    if len(names) < 2:
        return ""
    return f"If its columns are quantiles, pass --quantile-columns {pasted(joined_list(names))}"


class Sample(Struct, Generic[X], frozen=True):
    """The labelled rows whose draw is below `cut`. The draw follows the row's key, so file order does not matter."""

    rows: X
    cut: float
    # Of all the rows that these were drawn from: the least prediction of each target, and how many have a label.
    least_predictions: Sequence[float]
    labelled_in_all: int


class Candidate(Struct, frozen=True):
    """`name` is the method, followed by the flags that its parameters need."""

    name: str
    recipe: Recipe
    # Whether what it learns would flatter it on the rows that it was learned from.
    overfits: bool = False

    @classmethod
    def of(
        cls, recipe: Recipe, method: Method, params: Mapping[str, ParamValue], overfits: bool = False
    ) -> "Candidate":
        flags = "".join(f" --param {name}={str(value).lower()}" for name, value in params.items())
        recipe = recipe.changed(method=method.name, params={**method.defaults, **params, **recipe.params})
        if recipe.randomised:
            recipe = recipe.changed(draws="output")
        return cls(method.name + flags, recipe, overfits)


class Plan(Struct, frozen=True):
    """The recipe before anything is learned, and how many bins each binned column is to have."""

    recipe: Recipe
    bins: dict[str, int]
    finder: Finder


class Comparable(Protocol[X]):
    """How a kind's methods are tried against each other, on rows of its own type that are in memory."""

    # What `costs` are called in a sentence, and among the `figures`.
    cost_name: str
    cost_figure: str

    @property
    def not_tried(self) -> str | None:
        """A method that had to be left out for want of a library."""

    def candidates(self, recipe: Recipe, sample: Sample[X]) -> list[Candidate]:
        """The methods that these rows allow, the default first."""

    def tuning_share(self, recipe: Recipe) -> float:
        """0 if there is nothing to learn."""

    def learn(self, recipe: Recipe, tuning: X) -> Recipe: ...

    def fit(self, recipe: Recipe, rows: X, alphas: Sequence[float], tuning: X) -> Predictor: ...

    def costs(self, recipe: Recipe, region: Any, rows: X, alpha: float) -> Array:
        """For each row; lower is better."""

    def figures(self, recipe: Recipe, region: Any, rows: X, alpha: float) -> dict[str, Array]:
        """Values whose means `compare` shows. The first, `coverage`, has one for each row."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Kind(Generic[S]):
    """`name` is the threshold file's `task`; `title` heads its methods in the help. `S` is its spec."""

    name: str
    title: str
    methods: dict[str, Any]
    # Parameters that any of its methods takes. They are written to the file only when given.
    params: tuple[Param, ...] = (TUNING,)
    options: Callable[[Recipe], Accepted]

    # Columns and rows

    spec: type[S]
    # Its columns in a calibration file. It is given those that all kinds share: the key, groups and weights.
    find: Callable[[Finder, Layout, CalibrateOptions], Discovery[S]]
    # Each takes the spec as calibrated, and gives it with a later file's output, or with its labels and key.
    locate: Callable[[Finder, Calibration, S], S]
    locate_labels: Callable[[Finder, Calibration, S], S] = locate_label
    # From the recipe, its method, and the columns of the file at hand.
    reader: Callable[[Recipe, Any, S], Reader[Rows]]

    # Calibrating

    # Its arithmetic, from the recipe and its method.
    scoring: Callable[[Recipe, Any], Scoring[Any]]
    calibrate: Callable[[Plan, CalibrateOptions, Run], Calibration]
    # For kinds that offer `compare` and `auto`.
    comparable: Callable[[Plan, Sample[Any], CalibrateOptions], Comparable[Any]] | None = None
    # The promise in words. Its second argument says whether the limits adapt.
    guarantee: Callable[[Calibration, bool], str]
    describe: Callable[[Calibration], Description]

    # Predicting

    # Raises ValueError if a threshold file does not fit this kind.
    check_file: Callable[[Calibration], None]
    # From the threshold and its scoring.
    load: Callable[[Calibration, Any], Predictor] = SplitPredictor
    # For results that depend on other rows of the input, which is then read twice.
    first_pass: Callable[[Calibration, PredictOptions], FirstPass | None] = lambda threshold, options: None
    outputs: Callable[[Any, Job], Outputs]

    # Reporting

    # The columns of each level that `predict` wrote; none in a file of raw scores.
    written: Callable[[Finder, Calibration], list[LevelColumns]]
    measure: Callable[[Finder, "Measured[Any]"], "Measure[Any]"]

    def __post_init__(self) -> None:
        method_type = type(self.methods[self.default_method])
        for method in self.methods.values():
            if type(method) is not method_type:
                raise TypeError(f"{method.name} is not a method of {self.name}: make it a {method_type.__name__}")

    @property
    def offers_auto(self) -> bool:
        return self.comparable is not None

    @property
    def default_method(self) -> str:
        return next(iter(self.methods))

    def defaults(self, method: str) -> dict[str, ParamValue]:
        """`auto` has none until it has chosen."""
        return self.methods[method].defaults if method in self.methods else {}

    def check_param(self, method: str, name: str, value: ParamValue) -> None:
        own = self.methods[method].params if method in self.methods else ()
        params = {param.name: param for param in (*own, *self.params)}
        if name not in params:
            raise ValueError(f"the method {method} has no parameter {name!r}; it takes {', '.join(params) or 'none'}")
        params[name].check(value)
