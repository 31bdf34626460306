"""The rows that `report --gaps` works on: which columns it may read, and a sample that no row order can change."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli import names as known
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import keys_in, unchecked_keys
from conformal_cli.core import Array
from conformal_cli.core.draws import combine, mix, value_keys
from conformal_cli.errors import quoted
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.measure import Measured
from conformal_cli.layout import PRED, SCORE
from conformal_cli.options import require
from conformal_cli.values.arrays import is_number, matches, to_arrow, value_type
from conformal_cli.values.keys import Categories, category_keys
from conformal_cli.values.text import as_text, parse_numbers

MOST_ROWS = 60_000
_FEWEST_ROWS = 5000
_MOST_VALUES = 1_800_000
# A longer text is no category, and is cut so that the sample stays small.
LONGEST_TEXT = 200
_WRITTEN = re.compile(
    r"(prediction_set|set_size|interval|p_value|calibrated|quantile|prob_above)(_.*)?|route|decision|confidence|credibility"
)
_WORDS_OF_TRUTH = {"label", "true", "truth", "actual", "residual", "resid", "correct", "covered", "nonconformity"}
_NAMES_OF_ERRORS = re.compile(r"((abs|absolute|squared|sq|pred|prediction|is)_)?(error|err|loss|miss|missed|wrong|hit)")
_DATE = r"^\s*\d{4}-\d\d-\d\d"
_ODD_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def _searchable_columns(finder: Finder, measured: Measured[Any], choice: str | None) -> list[str]:
    """Those that are known before the label is, by name. `choice` is --search, which only a column's part overrules."""
    layout, threshold = measured.reader.layout, measured.threshold
    barred = {*layout.taken, *finder.key(), *(name for level in measured.written for name in level.columns)}
    barred.update(finder.present([layout.column(SCORE.name), threshold.columns.score_column if threshold else None]))
    if choice is not None:
        names = finder.matching(choice, "--search")
        for name in barred.intersection(names):
            require("*" in choice, f"--search names {quoted(name)}, which is a label, id or result. Leave it out")
    else:
        barred.update(finder.present([finder.flags.time, layout.model]), finder.source.repeated)
        if threshold is not None and len(threshold.columns.probs) > 2:
            barred.update(finder.present(threshold.columns.probs))
        outputs = finder.present(name for spec in _outputs(measured) for name in spec)
        names = [
            name for name in finder.spare(barred) if name in outputs or not _follows_truth(name, layout.truth_columns)
        ]
    names = [name for name in names if name not in barred]
    finder.samples(names)
    return sorted(name for name in names if _holds_plain_values(finder, name))


def _outputs(measured: Measured[Any]) -> list[Sequence[str]]:
    """The model's own columns, whose names may well hold that of the label."""
    if measured.threshold is None:
        return []
    columns = measured.threshold.columns
    of_targets = [[name for part, name in target.items() if part != "label"] for target in columns.targets]
    return [list(columns.roles.values()), columns.probs, columns.features, columns.by, *of_targets]


def _follows_truth(name: str, labels: Sequence[str]) -> bool:
    """Whether the name is that of an id, a label, an error or a column that `predict` adds."""
    plain, words = known.plain(name), set(known.words(name))
    if any(known.is_prediction_of(name, label) for label in labels):
        return False
    if plain in known.ROLES["id"] or _WRITTEN.fullmatch(plain) or _NAMES_OF_ERRORS.fullmatch(plain):
        return True
    return known.speaks_of_truth(name) or bool(words & _WORDS_OF_TRUTH)


def _holds_plain_values(finder: Finder, name: str) -> bool:
    """A time is left out, since no threshold can be made for a day to come."""
    kind = finder.type_of(name)
    if kind == "text":
        sample = finder.sample(name)
        return not pa.types.is_binary(value_type(sample.type)) and not matches(as_text(sample), _DATE).any()
    return kind in ("number", "empty")


@dataclass
class Sample:
    """Entries of labelled rows. Rows that nothing but their outcome tells apart share one entry."""

    # Of the entry's example, or else its id, or else its values. The lowest are kept.
    draws: Array
    # Of each example, only the entry with the lowest of these is kept.
    picks: Array
    # A line for the rows of each entry, then one for those missed at each level.
    counts: Array
    # The searched columns, then the labels.
    values: pa.Table

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(
            np.concatenate([self.draws, other.draws]),
            np.concatenate([self.picks, other.picks]),
            np.concatenate([self.counts, other.counts], axis=1),
            pa.concat_tables([self.values, other.values]),
        )

    def lowest(self, size: int) -> "Sample":
        """In the order of the draws, each of which then occurs once."""
        if not len(self.draws):
            return self
        order = np.lexsort((self.picks, self.draws)) if self.picks.any() else np.argsort(self.draws)
        draws, picks = self.draws[order], self.picks[order]
        is_first = np.append(True, draws[1:] != draws[:-1])
        starts = np.flatnonzero(is_first)
        is_picked = picks == picks[starts][np.cumsum(is_first) - 1]
        counts = np.add.reduceat(self.counts[:, order] * is_picked, starts, axis=1)
        kept = starts[:size]
        return Sample(draws[kept], picks[kept], counts[:, :size], self.values.take(to_arrow(order[kept])))


class Sampler:
    """Holds nothing of the source, so that it can be sent to another machine."""

    def __init__(self, finder: Finder, measured: Measured[Any], choice: str | None) -> None:
        layout, schema = measured.reader.layout, finder.source.schema
        self.columns = _searchable_columns(finder, measured, choice)
        self.labels, self.example, self.key = layout.truth_columns, layout.example, finder.key()
        self.texts = {name for name in self.columns if finder.type_of(name) == "text"}
        remembered = finder.remembered.parts.get(PRED.name, ())
        self.predictions = {*finder.present([finder.flags.pred, *remembered]), *finder.named(PRED.common_names)}
        self._stored = [*self.columns, *self.labels]
        self._numbers = {name for name in self._stored if is_number(value_type(schema.field(name).type))}
        self.size = min(MOST_ROWS, max(_MOST_VALUES // max(len(self.columns), 1), _FEWEST_ROWS))
        # No higher draw can be in the sample any more. A worker that sees an older value only hands over more rows.
        self._highest_draw = np.uint64(2**64 - 1)

    def __call__(self, chunk: Chunk, flags: Sequence[dict[str, Array]]) -> Sample:
        """`flags` says, for each level, which rows are labelled and which covered."""
        draws = mix(mix(self._units(chunk)))
        places = np.flatnonzero((draws <= self._highest_draw) & flags[0]["labelled"])
        batch = chunk.batch.select(self._stored).take(to_arrow(places))
        picks = np.zeros(len(places), np.uint64)
        if self.example is not None:
            picks = combine(draws[places], self._contents(batch, chunk.decimal))
            if self.key:
                picks = combine(picks, unchecked_keys(chunk, self.key)[places])
        counts = np.array([np.ones(len(places)), *(~own["covered"][places] for own in flags)], np.int64)
        columns = {name: self._to_store(name, batch.column(name)) for name in self._stored}
        return Sample(draws[places], picks, counts, pa.table(columns))

    def merged(self, first: Sample, second: Sample) -> Sample:
        both = first + second
        if len(both.draws) < 1.5 * self.size:
            return both
        both = both.lowest(self.size)
        if len(both.draws) == self.size:
            self._highest_draw = both.draws[-1]
        return both

    def _units(self, chunk: Chunk) -> Array:
        if self.example is not None:
            return keys_in(chunk, [self.example])
        return keys_in(chunk, self.key) if self.key else self._contents(chunk.batch, chunk.decimal)

    def _contents(self, batch: pa.RecordBatch, decimal: str) -> Array:
        """A key for each row's searched values, the same from every file format."""
        keys = np.zeros(batch.num_rows, np.uint64)
        for name in self.columns:
            column = batch.column(name)
            if name in self.texts:
                categories = Categories.of(column)
                keys += _value_keys(categories.keys, decimal).take(categories.codes)
            else:
                keys += _value_keys(column, decimal)
            keys *= _ODD_FACTOR
        return keys

    def _to_store(self, name: str, column: pa.Array) -> pa.Array:
        if name in self._numbers:
            return to_arrow(as_float32(parse_numbers(column)[0]))
        text = as_text(column)
        # Measuring is far faster than cutting.
        is_long = (pc.max(pc.binary_length(text)).as_py() or 0) > LONGEST_TEXT
        return pc.utf8_slice_codeunits(text, 0, LONGEST_TEXT) if is_long else text


def as_float32(numbers: Array) -> Array:
    """The precision that every file format keeps."""
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32, copy=False)


def _value_keys(values: pa.Array, decimal: str) -> Array:
    numbers, is_text = parse_numbers(values, decimal)
    keys = value_keys(numbers)
    # A NaN has many spellings in bits.
    keys[np.isnan(numbers)] = 1
    if is_text is not None and is_text.any():
        keys[is_text] = category_keys(Categories.of(values.filter(to_arrow(is_text))))
    return keys
