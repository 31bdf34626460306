"""A kind of prediction: everything that the rest of the program asks of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformal_cli.columns.finder import Finder
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Source
from conformal_cli.kinds.accepted import Accepted
from conformal_cli.kinds.columns import TaskColumns
from conformal_cli.kinds.fitted import Fitted
from conformal_cli.kinds.level_columns import LevelColumns
from conformal_cli.kinds.measure import Measure
from conformal_cli.kinds.method import TUNING, Param
from conformal_cli.kinds.outputs import OutputColumns
from conformal_cli.kinds.own_pass import OwnPass
from conformal_cli.kinds.promise import Promise
from conformal_cli.kinds.reader import Reader
from conformal_cli.kinds.task import Task
from conformal_cli.schema.calibration import Calibration, ParamValue, Recipe


@dataclass(frozen=True)
class Kind:
    """`name` is the threshold file's `task`; `title` heads its methods in the help."""

    name: str
    title: str
    methods: dict[str, Any]
    options: Callable[[Recipe], Accepted]
    task: type[Task[Any, Any]]
    columns: type[TaskColumns]
    # From the recipe, its method, and the columns of the file at hand.
    reader: Callable[[Recipe, Any, Any], Reader[Any]]
    outputs: type[OutputColumns]
    promise: type[Promise]
    # The columns of each level that `predict` wrote; none in a file of raw scores.
    written: Callable[[Finder, Calibration], list[LevelColumns]]
    measure: type[Measure]
    # The values of a report's `kind` that `measure` writes.
    report_kinds: tuple[str, ...]
    # Parameters that any of its methods takes. They are written to the file only when given.
    params: tuple[Param, ...] = (TUNING,)
    offers_auto: bool = False
    fitted: Callable[[Calibration, Any], Fitted] = Fitted
    # In the place of scoring each row and taking ranks. It gives the keys of the threshold file that it settles.
    own_pass: Callable[[OwnPass, Run], dict[str, Any]] | None = None
    # In the place of adapting row by row under --online. It reads the input, and gives what then predicts it.
    backtest: Callable[[Fitted, Source, Reader[Any], Run], Fitted] | None = None

    def __post_init__(self) -> None:
        for method in self.methods.values():
            if type(method) is not self.task.method_type:
                raise TypeError(
                    f"{method.name} is not a method of {self.name}: make it a {self.task.method_type.__name__}"
                )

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
