"""The result of `calibrate`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from conformal_cli.core import Array
from conformal_cli.schema.calibration import NAMING_KEYS, Calibration, StoredLayout
from conformal_cli.schema.document import Document
from conformal_cli.threshold.soundness import check_threshold

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from conformal_cli.threshold.arrays import IntervalArrays, SetArrays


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
