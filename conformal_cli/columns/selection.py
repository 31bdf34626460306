"""Which rows of an input count: those of a window of time, and of the threshold's own model and calibration."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from conformal_cli.columns.models import KnownModels
from conformal_cli.columns.window import Window
from conformal_cli.errors import counted, listed, quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk


class RowSelection(Struct, frozen=True):
    """Holds nothing of the source, so that it can be sent to another machine."""

    window: Window | None = None
    models: KnownModels | None = None
    # Whether a row of another model is a bad row, rather than skipped.
    refuses_other_models: bool = False
    # The digest that a file should carry, if it carries one.
    calibration: str | None = None
    # Whether a file with another is skipped, rather than warned of.
    skips_other_calibrations: bool = False

    @property
    def columns(self) -> list[str]:
        names = [] if self.window is None else [self.window.time.name]
        return names if self.models is None else [*names, self.models.column]

    def widened(self, request: Request) -> Request:
        if request.columns is None:
            return request
        repetitive = list(request.repetitive)
        if self.models is not None and self.models.column not in request.columns:
            repetitive.append(self.models.column)
        return Request([*request.columns, *self.columns], request.numeric, repetitive)

    def apply(self, chunk: Chunk) -> None:
        if self.window is not None:
            chunk.skip(~self.window.holds(chunk))
        if self.calibration is not None and chunk.calibration not in (None, self.calibration):
            chunk.tally["other_calibration"] += len(chunk)
            if self.skips_other_calibrations:
                chunk.skip(np.ones(len(chunk), bool))
        if self.models is None:
            return
        if self.refuses_other_models:
            chunk.checked(self.models.refuse_others)
        else:
            chunk.tally["other_model"] += chunk.skip(self.models.others(chunk))

    def warnings(self, name: str, tally: Counter[str]) -> Iterator[str]:
        if self.models is not None and tally["other_model"]:
            yield (
                f"skipped {counted(tally['other_model'], 'row')} of {name} whose {quoted(self.models.column)} is not "
                f"the threshold's ({listed(self.models.values)}). To count them, pass --model none"
            )
        if not tally["other_calibration"]:
            return
        rows = f"{counted(tally['other_calibration'], 'row')} of {name}"
        if self.skips_other_calibrations:
            yield f"skipped {rows} that another calibration predicted, whose misses say nothing of this threshold"
        else:
            yield f"another calibration predicted {rows}, so this threshold's promise is not theirs. Check -t"
