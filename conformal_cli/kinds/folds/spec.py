"""The columns of cross-validation."""

from dataclasses import dataclass

from conformal_cli.layout import Parts, Predictions, as_parts


@dataclass(frozen=True, kw_only=True)
class Folds(Predictions):
    """A calibration file has `pred` and `fold`. A later file has `fold_preds`, one for each of `folds`."""

    folds: tuple[str, ...]
    fold: str | None = None
    fold_preds: tuple[str, ...] = ()

    @property
    def parts(self) -> Parts:
        return {"pred": self.fold_preds} | super().parts | as_parts({"fold": self.fold})
