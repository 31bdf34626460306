"""Knowing the calibration rows when `report` is given them again: in any order, raw or as predictions."""

from dataclasses import replace
from typing import Any

from conformal_cli.columns.finder import Finder
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.locations import is_pipe
from conformal_cli.io.scan import Run, scan
from conformal_cli.kinds.steps.digests import Digester, output_columns
from conformal_cli.kinds.steps.provenance import first_rows
from conformal_cli.kinds.table import spec_of
from conformal_cli.layout import Layout
from conformal_cli.schema.calibration import Calibration

NO_TEST = "These are the rows that the threshold was calibrated on, so this is no test"


class Recognition:
    """Only an input of the calibration's size can be it, so files are read for their digests only then."""

    def __init__(self, finder: Finder, threshold: Calibration, layout: Layout, run: Run) -> None:
        self._finder, self._threshold, self._layout = finder, threshold, layout
        self._digester = _digester(finder, threshold, layout)
        files = finder.source.files
        rereadable = bool(files) and not any(map(is_pipe, files))
        # A join, and a run that sets bad rows aside, read these columns anyway.
        later = rereadable and finder.flags.truth is None and run.reject is None
        # What the report's own pass must sum into the tally, where there will be no other.
        self.during_pass = None if later else self._digester

    def is_calibration_file(self, overall: dict[str, Any], run: Run) -> bool:
        made, digester = self._threshold.provenance, self._digester
        if made.rows != run.tally["rows"] or self._covers_otherwise(overall):
            return False
        if digester is None:
            return made.first_rows == first_rows(self._finder, self._layout)
        total = run.tally["digest"]
        if self.during_pass is None:
            total = sum(scan(self._finder.source, Request(digester.columns), digester, run.preliminary()))
        return digester.named(total).items() <= made.digests.items()

    def _covers_otherwise(self, overall: dict[str, Any]) -> bool:
        """For sets. Other rows can have the same ids and labels, but hardly the number covered as well."""
        then = self._threshold.provenance.covered
        if then is None or "singleton_rate" not in overall or self._threshold.adapted:
            return False
        # --non-empty leaves no empty set and only adds cover, so there the digests must decide.
        may_be_filled = self._digester is not None and not overall["empty"] and overall["covered"] > then
        return overall["covered"] != then and not may_be_filled


def _digester(finder: Finder, threshold: Calibration, layout: Layout) -> Digester | None:
    """The calibration's digester under this file's column names, without the columns that the file lacks."""
    calibrated = spec_of(threshold)
    then, now = Digester.of(calibrated), Digester.of(layout)
    if not threshold.provenance.digests or (then.labels and len(then.labels) != len(now.labels)):
        return None
    output = None
    if then.output is not None:
        kind = output_columns(calibrated).index(then.output)
        output = output_columns(layout)[kind] or finder.lookup(then.output)
    ids = now.ids if len(now.ids) == len(then.ids) else ()
    # Ids alone tell nothing, since they often restart at 0.
    if output is None and not (ids and then.labels):
        return None
    return replace(then, ids=ids, output=output, labels=now.labels if then.labels else ())
