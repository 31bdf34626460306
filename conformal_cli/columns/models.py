"""The column that says which model made each row, and whether that is a model that calibration saw."""

from msgspec import Struct

from conformal_cli.columns.finder import Finder
from conformal_cli.core import Array
from conformal_cli.errors import listed, quoted
from conformal_cli.io.source import Chunk
from conformal_cli.layout import Layout
from conformal_cli.names import MODELS
from conformal_cli.options import require
from conformal_cli.values.keys import Categories

NO_MODEL = "none"


def model_column(finder: Finder) -> str | None:
    """For a calibration: by the flag, else by a common name."""
    if finder.flags.model == NO_MODEL:
        return None
    return finder.role("model", MODELS)


class KnownModels(Struct, frozen=True):
    column: str
    values: tuple[str, ...]

    @classmethod
    def find(cls, finder: Finder, calibrated: Layout, needed: bool) -> "KnownModels | None":
        """None if there is nothing to check. Unless the column is `needed`, a file may lack it."""
        given = finder.flags.model
        if given == NO_MODEL:
            return None
        if calibrated.model is None:
            require(given is None, "this threshold records no model. Leave --model out, or calibrate with it")
            return None
        if given is not None:
            return cls(finder.column(given, "--model"), calibrated.model_values)
        if columns := finder.present([finder.remembered.model]):
            return cls(columns[0], calibrated.model_values)
        if needed:
            raise finder.error(
                f"the threshold is for rows whose {quoted(calibrated.model)} is {listed(calibrated.model_values)}, but "
                "that column is missing. If the rows are from that model, pass --model none; if another column "
                "tells, name it with --model COL"
            )
        return None

    def others(self, chunk: Chunk) -> Array:
        """Which rows are from another model."""
        return Categories.of(chunk.batch.column(self.column)).places_among(self.values) < 0

    def refuse_others(self, chunk: Chunk) -> None:
        reason = (
            f"is not a model that the threshold was calibrated on ({listed(self.values)}). Calibrate on this model's "
            "scores; if only the name has changed, pass --model none"
        )
        chunk.fault(self.others(chunk), self.column, reason)
