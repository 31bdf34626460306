"""The columns that `predict --probabilities` adds after Venn-Abers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import ClassRows
from conformal_cli.kinds.outputs import Column, Job
from conformal_cli.kinds.sets.outputs import CALIBRATED, SetOutputs, probability_columns
from conformal_cli.kinds.venn_abers.fitted import VennAbersPredictor
from conformal_cli.values.arrays import to_arrow

ENDS = ("low", "high")


class VennAbersOutputs:
    def __init__(self, predictor: VennAbersPredictor, job: Job) -> None:
        self._predictor, self._options = predictor, job.options
        self._sets = SetOutputs(predictor.sets, job._replace(options=replace(job.options, probabilities=False)))
        self.warn, self.ease = self._sets.warn, self._sets.ease

    def columns(self, rows: ClassRows, regions: Sequence[Sets], tally: Counter[str]) -> Iterator[Column]:
        yield from self._sets.columns(rows, regions, tally)
        if not self._options.probabilities:
            return
        pair = self._predictor.pair(rows)
        yield from probability_columns(self._predictor.threshold, self._predictor.merged(*pair))
        for end, values in zip(ENDS, pair, strict=True):
            yield f"{CALIBRATED}_{end}", to_arrow(values)
