"""Positives that --truth has and a long table lacks. They were never scored, so each is a miss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from conformal_cli.columns.ids import keys_in
from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.draws import combine
from conformal_cli.errors import DataError, counted, quoted
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.cells import groups_of
from conformal_cli.kinds.items import item_counts
from conformal_cli.kinds.reader import group_column
from conformal_cli.kinds.risk.reader import ItemReader
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.sums import ExampleCounts
from conformal_cli.values.arrays import to_arrow
from conformal_cli.values.keys import Categories, category_keys

_PLACE = "the labels that only --truth has"


@dataclass(frozen=True)
class Unlisted:
    """The truth file's rows for these positives, and the key of each one's example."""

    chunk: Chunk
    examples: Array

    def groups(self, by: Mapping[str, Sequence[float] | None]) -> Categories | None:
        """Each one's group, if the truth file has the columns. `by` has the bin edges of those that have any."""
        if not set(by) <= set(self.chunk.batch.schema.names):
            return None
        columns = self.chunk.checked(lambda chunk: [group_column(chunk, name, by[name] is not None) for name in by])
        return groups_of(columns, list(by.values()))

    def _places_like(self, examples: Array, values: Array, what: str) -> Array:
        """For each, a place in `examples` that has its example, all of whose places must have one value."""
        order = np.lexsort((values, examples))
        ordered = examples[order]
        first = order[np.searchsorted(ordered, self.examples)]
        last = order[np.searchsorted(ordered, self.examples, side="right") - 1]
        if (values[first] != values[last]).any():
            raise DataError(
                f"--truth has positives that the input lacks, and their {what} cannot be told, since it varies within "
                "an example. Give the input a row for each of them, with the lowest score"
            )
        return first

    def added_to(self, scored: Scored, groups: Categories | None) -> Scored:
        """With a row for each that no cut can keep. With no `groups`, each is in its example's."""
        count = len(self.examples)
        if groups is None and scored.groups is not None:
            groups = scored.groups[self._places_like(scored.scores["example"], category_keys(scored.groups), "group")]
        scores: Scores = {
            "probs": np.full((1, count), -np.inf, scored.scores["probs"].dtype),
            "marks": np.ones((1, count), bool),
            "example": self.examples,
            "labelled": np.ones(count, bool),
        }
        return Scored.gathered([scored, Scored(count, scores, {}, groups)], ())

    def as_counts(self, table: ExampleCounts, slices: Categories | None, dimension: str) -> ExampleCounts:
        """What they add to a report's reduced table. With no `slices`, each is in its example's."""
        if slices is None:
            values = category_keys(table.slices[0])
            slices = table.slices[0][self._places_like(table.examples[0], values, dimension.removesuffix("s"))]
        nothing = np.zeros(len(self.examples), bool)
        keys = self.examples if dimension == "overall" else combine(self.examples, category_keys(slices))
        return ExampleCounts([keys], [item_counts(nothing, ~nothing, nothing)], [slices], [self.examples])


def unlisted_positives(source: Source, reader: ItemReader, by: Sequence[str], examples: Array) -> Unlisted | None:
    """After a whole pass. Those of other `examples`, such as the other half of a split, are no misses."""
    example = reader.layout.example
    if not hasattr(source, "unmatched_truth") or example is None:
        return None
    chunk = Chunk(source.unmatched_truth([example, *by]), _PLACE, decimal=source.decimal)
    positive = chunk.checked(reader.label_reader.marks)[0][0]
    if not positive.any():
        return None
    if example not in chunk.batch.schema.names:
        raise DataError(
            f"--truth has {counted(int(positive.sum()), 'positive')} that {source.name} lacks. Those of its examples "
            f"are misses, but --truth does not say which they are. Give it the column {quoted(example)}"
        )
    chunk.batch = pc.filter(chunk.batch, to_arrow(positive))
    keys = chunk.checked(lambda chunk: keys_in(chunk, [example]))
    missed = np.isin(keys, examples)
    chunk.batch = pc.filter(chunk.batch, to_arrow(missed))
    return Unlisted(chunk, keys[missed]) if missed.any() else None
