"""A kind of prediction: everything that the rest of the program asks of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from conformal_cli.columns.finder import Finder
from conformal_cli.core.conformal import Scoring
from conformal_cli.io.scan import Run
from conformal_cli.kinds.accepted import Accepted
from conformal_cli.kinds.finding import Discovery, locate_label
from conformal_cli.kinds.first_pass import FirstPass
from conformal_cli.kinds.fitted import Predictor, SplitPredictor
from conformal_cli.kinds.level_columns import LevelColumns
from conformal_cli.kinds.method import TUNING, Param
from conformal_cli.kinds.outputs import Job, Outputs
from conformal_cli.kinds.plan import Comparable, Plan
from conformal_cli.kinds.promise import EACH_GROUP, coverage_summary
from conformal_cli.kinds.reader import Reader
from conformal_cli.kinds.sample import Sample
from conformal_cli.layout import Layout
from conformal_cli.options import CalibrateOptions, PredictOptions
from conformal_cli.schema.calibration import Calibration, ParamValue, Recipe

if TYPE_CHECKING:
    from conformal_cli.kinds.sql.form import Sql


if TYPE_CHECKING:
    from conformal_cli.kinds.measure import Measure, Measured


@dataclass(frozen=True, kw_only=True)
class Kind:
    """`name` is the threshold file's `task`; `title` heads its methods in the help."""

    name: str
    title: str
    methods: dict[str, Any]
    options: Callable[[Recipe], Accepted]
    # Its arithmetic, from the recipe and its method.
    task: Callable[[Recipe, Any], Scoring[Any]]
    spec: type[Layout]
    # Its columns in a calibration file. It is given those that all kinds share: the key, groups and weights.
    find: Callable[[Finder, Layout, CalibrateOptions], Discovery]
    # Each takes the spec as calibrated, and gives it with a later file's output, or with its labels and key.
    locate: Callable[[Finder, Calibration, Any], Layout]
    locate_labels: Callable[[Finder, Calibration, Any], Layout] = locate_label
    # Raises ValueError if a threshold file does not fit this kind.
    check_file: Callable[[Calibration], None]
    # From the recipe, its method, and the columns of the file at hand.
    reader: Callable[[Recipe, Any, Any], Reader[Any]]
    outputs: Callable[[Any, Job], Outputs]
    calibrate: Callable[[Plan, CalibrateOptions, Run], Calibration]
    # The promise in words. Its second argument says whether the limits adapt.
    guarantee: Callable[[Calibration, bool], str]
    # What the rows of a group that calibration never saw are given.
    unseen_effect: Callable[[Calibration], str]
    # The columns of each level that `predict` wrote; none in a file of raw scores.
    written: Callable[[Finder, Calibration], list[LevelColumns]]
    measure: Callable[[Finder, "Measured[Any]"], "Measure[Any]"]
    # Parameters that any of its methods takes. They are written to the file only when given.
    params: tuple[Param, ...] = (TUNING,)
    # Past this, --alpha is likely to be the coverage by mistake. Truths that are often out of reach raise it.
    highest_usual_alpha: float = 0.5
    # What is promised only on average, where there are no cells: "not for each ...".
    averaged_over: str = EACH_GROUP
    # Sentences for the summary of `calibrate`, and for `inspect` the features that widen the result.
    summary: Callable[[Calibration], list[str]] = coverage_summary
    widening: Callable[[Calibration], list[dict[str, Any]]] = lambda threshold: []
    # For kinds that offer `compare` and `auto`.
    comparable: Callable[[Plan, Sample, CalibrateOptions], Comparable] | None = None
    # From the threshold and its task.
    load: Callable[[Calibration, Any], Predictor] = SplitPredictor
    # For results that depend on other rows of the input, which is then read twice.
    first_pass: Callable[[Calibration, PredictOptions], FirstPass | None] = lambda threshold, options: None
    # Its SQL form, which is imported only when asked for, since that needs an extra.
    sql: Callable[[], "Sql"] | None = None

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
