"""The result of `calibrate`, and the checks that keep an edited or damaged file from giving a wrong answer."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, ClassVar

from conformal_cli.core import Array
from conformal_cli.kinds.cells import Cells, class_slots
from conformal_cli.kinds.predictor import bounds_on
from conformal_cli.kinds.table import check_listed, kind_of, scoring_of, spec_of
from conformal_cli.schema.calibration import NAMING_KEYS, Calibration, Cell, StoredLayout
from conformal_cli.schema.document import Document
from conformal_cli.schema.strict import must

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from conformal_cli.threshold.arrays import IntervalArrays, SetArrays

_REFERENCE_EDGES = 31


def check_threshold(file: Calibration) -> None:
    check_listed(file)
    _check_columns(file)
    _check_learned(file)
    _check_cells(file)
    _check_numbers(file)
    for side in dict.fromkeys(entry.side for entry in file.quantile_bounds):
        _check_cells(bounds := bounds_on(file, side))
        _check_numbers(bounds)


def _check_columns(file: Calibration) -> None:
    columns = file.columns
    classes = file.classes or []
    must(len(set(classes)) == len(classes), "a class is listed twice")
    must(file.bins.keys() <= set(columns.by), "bins are given for a column that is not in columns.by")
    must(columns.weight is None or file.scores, "weights need the stored scores")
    must(file.categories.keys() <= set(columns.features), "categories are given for a column that is no feature")
    kind_of(file).check_file(file)
    must(hasattr(spec_of(file), "targets") or not columns.targets, "targets are listed for a task that has none")


def _check_learned(file: Calibration) -> None:
    for per_class in (file.priors, file.clusters):
        fits = per_class is None or len(per_class) == len(file.classes or ())
        must(fits, "priors or clusters do not fit the classes")
    if file.class_alphas:
        with_cells = {entry.class_ for entry in file.thresholds}
        must(file.class_alphas.keys() <= with_cells and len(file.alphas) == 1, "class_alphas do not fit the thresholds")
    if (lane := file.auto_lane) is not None:
        lengths = {len(own) for own in (lane.class_cuts, lane.passed_by_class, lane.wrong_by_class) if own}
        must(lengths <= {len(file.classes or ())}, "the automatic route does not fit the classes")
    must(not file.scale or 0 < len(file.scale.pred) == len(file.scale.error), "the scale's knots do not pair up")
    for ordered in (*file.bins.values(), file.scale.pred if file.scale else []):
        must(all(low < high for low, high in pairwise(ordered)), "bin edges or knots are out of order")


def _check_cells(file: Calibration) -> None:
    classes = set(file.classes or ())
    by = file.columns.by
    sides = scoring_of(file).sides
    clusters = max(file.clusters or [-1]) + 1

    def checked_group(cell: Cell) -> tuple[str | None, ...]:
        if cell.pooled:
            must(
                file.pool_rare and not (cell.group or cell.class_ or cell.cluster),
                "a pooled cell does not fit the file",
            )
            return ()
        group = cell.group or {}
        must(group.keys() == set(by), "a group does not have the columns in columns.by")
        must(cell.class_ in classes if file.per_class else cell.class_ is None, "a class does not fit the file")
        must(cell.cluster in range(clusters) if clusters else cell.cluster is None, "a cluster does not fit the file")
        return tuple(group[name] for name in by)

    entries = file.thresholds
    distinct = {
        (checked_group(entry), entry.alpha, entry.class_, entry.cluster, entry.step, entry.history, entry.side)
        for entry in entries
    }
    must(all(entry.side in sides for entry in entries), "a side does not fit the method")
    groups = {group for group, *_ in distinct}
    expected = len(file.alphas) * _cell_count(file) * len(sides)
    must(len(distinct) == len(entries) == expected, "a threshold is missing, or is listed twice")
    for stored in (*file.scores, *file.residuals, *file.windows):
        must(checked_group(stored) in groups, "scores are stored for a group that has no threshold")
        must(stored.weights is None or len(stored.weights) == len(stored.values), "scores and weights do not pair up")


def _cell_count(file: Calibration) -> int:
    if file.pool_rare:
        must(any(entry.pooled for entry in file.thresholds), "the pooled threshold is missing")
        return len(Cells.of(file).calibrated)
    has_steps = any(entry.step or entry.history for entry in file.thresholds)
    must(file.series_history or not has_steps, "a step does not fit the file")
    groups = {(frozenset((entry.group or {}).items()), entry.step, entry.history) for entry in file.thresholds}
    slots = class_slots(file)
    return len(groups) * (1 if slots is None else int(slots.max()) + 1)


def _check_numbers(file: Calibration) -> None:
    references = [edges for edges in (file.reference.scores, file.reference.outputs) if edges is not None]
    for edges in references:
        must(len(edges.values) == len(edges.draws) == min(edges.n, _REFERENCE_EDGES), "the reference is incomplete")
    for entry in file.thresholds:
        agrees = entry.probability is None or abs(entry.threshold + entry.probability - 1) <= 2e-7
        must(agrees, "a threshold is not 1 minus its probability")
    lists = [stored.values for stored in (*file.scores, *file.residuals, *file.windows)]
    lists += [edges.values for edges in references]
    numbers = chain((entry.threshold for entry in file.thresholds), *lists)
    must(not any(map(math.isnan, numbers)), "a threshold or score is not a number")
    for stored in (*file.scores, *file.residuals):
        must(stored.values == sorted(stored.values), "stored scores are out of order")


class Threshold(Calibration, Document, dict=True, frozen=True, kw_only=True):
    """The result of `calibrate`: all that `predict` needs, and the promise that it keeps."""

    kind: ClassVar[str] = "threshold file"
    remedy: ClassVar[str] = "Make it with `conformal calibrate`"

    def sets(
        self,
        probs: "ArrayLike",
        *,
        alpha: float | None = None,
        ids: Any = None,
        columns: Mapping[str, Any] | None = None,
    ) -> Array:
        """Whether each class is in each row's set. `probs` and the result have a column for each of `classes`.

        >>> import conformal_cli
        >>> scores = {"probs": [[0.8, 0.2], [0.3, 0.7]] * 10, "label": ["cat", "dog"] * 10}
        >>> threshold = conformal_cli.calibrate(scores, classes=["cat", "dog"])
        >>> threshold.sets([0.9, 0.1]).tolist()
        [True, False]
        """
        return self._set_arrays(probs, alpha, ids, columns)

    def intervals(
        self,
        pred: "ArrayLike | None" = None,
        *,
        alpha: float | None = None,
        ids: Any = None,
        columns: Mapping[str, Any] | None = None,
        **outputs: "ArrayLike",
    ) -> tuple[Any, Any]:
        """The lower and upper ends, NaN where an interval is empty. `outputs` are the model's others, by name.

        >>> import conformal_cli
        >>> threshold = conformal_cli.calibrate({"pred": [10.5, 20.5] * 10, "label": [12.5, 19.5] * 10})
        >>> threshold.intervals(30)
        (28.0, 32.0)
        """
        if pred is not None:
            outputs["pred"] = pred
        return self._interval_arrays(outputs, alpha, ids, columns)

    @cached_property
    def _set_arrays(self) -> "SetArrays":
        from conformal_cli.threshold.arrays import SetArrays

        return SetArrays(self)

    @cached_property
    def _interval_arrays(self) -> "IntervalArrays":
        from conformal_cli.threshold.arrays import IntervalArrays

        return IntervalArrays(self)

    def check(self, content: dict[str, Any]) -> None:
        if unknown := content["columns"].keys() - vars(self.columns):
            raise ValueError(f"Object contains unknown field `{min(unknown)}` - at `$.columns`")
        check_threshold(self)

    def to_dict(self) -> dict[str, Any]:
        """With the keys in the order that a reader wants them."""
        content = super().to_dict()
        columns = vars(StoredLayout()) | vars(self.columns)
        content["columns"] = {key: columns[key] for key, unset in vars(StoredLayout()).items() if columns[key] != unset}
        content["thresholds"] = [_led_by(NAMING_KEYS, entry) for entry in content["thresholds"]]
        if "quantile_bounds" in content:
            content["quantile_bounds"] = [_led_by(NAMING_KEYS, entry) for entry in content["quantile_bounds"]]
        if "series_history" in content:
            # Its long lists go last.
            content["series_history"] = content.pop("series_history")
        return _led_by(("format_version", "task", "method", "guarantee"), content)

    def __repr__(self) -> str:
        return f"<Threshold {self.method}: {self.guarantee}>"

    __str__ = __repr__


def _led_by(keys: Sequence[str], content: dict[str, Any]) -> dict[str, Any]:
    return {key: content[key] for key in keys if key in content} | content
