"""A chunk's numbers, and its class probabilities from any layout, with a fault for every cell that is not one."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from conformal_cli.columns.vectors import from_logs, unpack, unpack_with_names
from conformal_cli.core import Array
from conformal_cli.core.draws import column_keys
from conformal_cli.core.membership import softmax
from conformal_cli.core.ties import to_float64
from conformal_cli.errors import DataError, NotProbability, counted, listed, quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.layout import ClassScores
from conformal_cli.values.arrays import matches, texts
from conformal_cli.values.keys import match_keys, places_in
from conformal_cli.values.text import MARKED_NUMBER, as_text, parse_numbers

# Past this, a difference or a square could overflow.
LARGEST = 1e150

# Wide enough for a softmax computed in half precision.
SUM_TOLERANCE = 0.005
HIGHEST = 1 + 1e-6
_HIGHEST_LOG = 1e-6
_IF_PARTIAL = "If rows list only some classes, or score each on its own, calibrate with --partial"
NO_LOG_PROBABILITY = (
    "is no log-probability, which is what --logits means with --partial: nothing tells what the logits of only some "
    "classes are worth. Export probabilities or their logarithms"
)
_ROWS_THAT_MAY_BE_ROUNDED = 4
_FLOATS = {pa.float32(), pa.float64()}


def _note_wrong_text(chunk: Chunk, name: str, wrong: Array | None) -> None:
    if wrong is None or not wrong.any():
        return
    other_mark = "." if chunk.decimal == "," else ","
    marked = wrong & matches(as_text(chunk.batch.column(name)), MARKED_NUMBER)
    reason = (
        f"is not a number with the decimal mark '{chunk.decimal}'. If '{other_mark}' is the mark, pass "
        f"--decimal '{other_mark}'; if thousands are marked, export without that"
    )
    chunk.fault(marked, name, reason)
    chunk.fault(wrong & ~marked, name, "is not a number. Correct it, or remove the row")


def raw_numbers(chunk: Chunk, name: str) -> Array:
    column = chunk.batch.column(name)
    if pa.types.is_temporal(column.type):
        raise DataError(
            f"column {quoted(name)} is of type {column.type}. Convert it to a plain number, such as seconds"
        )
    numbers, wrong = parse_numbers(column, chunk.decimal)
    _note_wrong_text(chunk, name, wrong)
    return numbers


def _note_not_finite(chunk: Chunk, name: str, numbers: Array, optional: bool = False) -> None:
    # A NaN fails this comparison too.
    if not len(numbers) or -LARGEST < float(numbers.min()) <= float(numbers.max()) < LARGEST:
        return
    if not optional:
        chunk.fault(np.isnan(numbers), name, "stands where a number is needed. Fill it in, or remove the row")
    chunk.fault(np.abs(numbers, dtype=np.float64) >= LARGEST, name, "is infinite or too large. Correct it")


def finite_numbers(chunk: Chunk, name: str, optional: bool = False) -> Array:
    """As float64. If `optional`, a missing value is NaN rather than a fault."""
    numbers = raw_numbers(chunk, name)
    _note_not_finite(chunk, name, numbers, optional)
    return to_float64(numbers)


def _excess(probs: Array) -> Array:
    if probs.flags.f_contiguous:
        # Where each row's values lie together, `sum` is several times slower.
        return np.einsum("cr->r", probs) - 1
    return probs.sum(axis=0) - 1


def sums_to_one(probs: Array) -> Array:
    """Whether each row could be probabilities, perhaps rounded to two decimals or more."""
    excess = _excess(probs)
    fine = np.abs(excess) <= SUM_TOLERANCE
    for scale in (1e2, 1e3, 1e4, 1e5, 1e6):
        if fine.all():
            break
        near = np.flatnonzero(~fine & (np.abs(excess) <= len(probs) * 0.5 / scale + 1e-6))
        scaled = probs[:, near].astype(np.float64) * scale
        rounded = (np.abs(scaled - np.rint(scaled)) <= 2e-7 * scale).all(axis=0)
        # A zero can only have been rounded down.
        fine[near] = rounded & (excess[near] <= np.count_nonzero(scaled, axis=0) * 0.5 / scale + 1e-6)
    return fine


def probability_request(layout: ClassScores) -> Request:
    if layout.shape in ("wide", "single"):
        return Request(layout.probs, numeric=layout.probs)
    if layout.probs and layout.candidates is not None:
        return Request([*layout.probs, layout.candidates])
    return Request(layout.probs)


class ProbabilityReader:
    def __init__(self, layout: ClassScores, classes: Sequence[str], independent: bool) -> None:
        """`independent` scores, as in multi-label files, are any finite numbers and need not sum to 1."""
        self._layout, self._classes, self._independent = layout, classes, independent
        self.value_range = (-LARGEST, LARGEST) if layout.logits or independent else (0.0, HIGHEST)
        if layout.logits and layout.partial:
            self.value_range = (-math.inf, _HIGHEST_LOG)
        self.is_summed = not (layout.logits or layout.partial or independent or layout.shape == "single")

    @cached_property
    def _file_keys(self) -> pa.Array:
        return match_keys(texts(self._layout.order))

    @cached_property
    def _pair_keys(self) -> pa.Array:
        if self._layout.pairs_by_position:
            return texts([str(place) for place in range(len(self._layout.order))])
        return self._file_keys

    @cached_property
    def _chosen(self) -> Array | None:
        """Where each class stands in the file's own order, unless the two orders are one."""
        if not self._layout.order or self._layout.shape == "wide" or list(self._layout.order) == list(self._classes):
            return None
        return places_in(match_keys(texts(self._classes)), self._file_keys)

    def stored(self, chunk: Chunk) -> Array:
        """The file's own numbers, checked."""
        values = self._columns(chunk) if self._layout.shape in ("wide", "single") else self._packed(chunk)
        if values.size and not self.plainly_valid(values):
            self._note_faults(chunk, values)
        if not chunk.start_in_file:
            self.refuse_probabilities_as_logits(chunk.file, values)
        return values

    def plainly_valid(self, values: Array) -> bool:
        """True for nearly all good values, and never for a bad one."""
        least, most = self.value_range
        if not float(values.min()) >= least:
            return False
        if self.is_summed:
            # Values from 0 up that sum to 1 need no look at their maximum.
            return bool(np.abs(_excess(values)).max() <= SUM_TOLERANCE or sums_to_one(values).all())
        return float(values.max()) <= most

    def refuse_probabilities_as_logits(self, name: str, values: Array) -> None:
        """Rows that keep the contract of probabilities have two readings, and a second softmax would flatten them."""
        if not self._layout.logits or self._layout.partial or self._independent or len(values) == 1 or not values.size:
            return
        if values.min() < 0 or values.max() > HIGHEST:
            return
        # A row or two of logits can come near a sum of 1 by chance, but hardly meet it.
        are_many = values.shape[1] >= _ROWS_THAT_MAY_BE_ROUNDED
        if (sums_to_one(values) if are_many else np.abs(_excess(values)) <= 1e-6).all():
            raise DataError(
                f"{name}: {listed(self._layout.probs, 4)} should hold logits, but every row holds probabilities. Give "
                "logits, or calibrate on probabilities without --logits"
            )

    def _in_class_order(self, values: Array) -> Array:
        lone_logit = len(values) < len(self._classes)
        if self._chosen is None or lone_logit:
            return values
        return values[self._chosen]

    def converted(self, values: Array) -> Array:
        """A probability for each class, from what `stored` gave."""
        if self._layout.logits:
            values = self._from_logits(values)
        elif self._layout.shape == "single" and not self._independent:
            positive = np.minimum(to_float64(values[0]), 1)
            values = np.stack([1 - positive, positive])
        return self._in_class_order(values)

    def _from_logits(self, logits: Array) -> Array:
        if self._layout.partial:
            return from_logs(logits)
        with np.errstate(invalid="ignore", over="ignore"):
            if self._independent:
                return 1 / (1 + np.exp(-logits, dtype=np.float64))
            if self._layout.shape == "single":
                return 1 / (1 + np.exp(np.concatenate([logits, -logits]), dtype=np.float64))
            return softmax(logits)

    def output_keys(self, stored: Array, probs: Array) -> Array:
        """A key for each row's output, the same from every file format."""
        if self._layout.logits:
            # A softmax would turn the last digits of a float32 and of its text into different keys.
            return column_keys(self._in_class_order(stored))
        return column_keys(probs)

    def _columns(self, chunk: Chunk) -> Array:
        if not len(chunk):
            return np.empty((len(self._layout.probs), 0), np.float32)
        columns = chunk.batch.select(self._layout.probs)
        if columns.num_columns > 1 and set(columns.schema.types) <= _FLOATS:
            return columns.to_tensor(null_to_nan=True, row_major=False).to_numpy().T
        return np.stack([raw_numbers(chunk, name) for name in self._layout.probs])

    def _packed(self, chunk: Chunk) -> Array:
        name, width = self._layout.probs[0], len(self._layout.order)
        if self._layout.candidates is None:
            packed = unpack(chunk.batch.column(name), self._layout.shape)
        else:
            packed = unpack_with_names(chunk.batch.column(name), chunk.batch.column(self._layout.candidates))
        misshapen = packed.lengths != width
        advice = " (with Hugging Face pipelines, pass top_k=None)" if packed.names else ""
        if packed.names and not self._independent:
            advice += f". {_IF_PARTIAL}"
        chunk.fault(misshapen, name, f"does not hold {counted(width, 'value')}. Export one for every class{advice}")
        if packed.places is None and packed.names is None and not misshapen.any():
            probs = packed.values.reshape(-1, width).T
            return np.ascontiguousarray(probs) if width < 128 else probs
        rows = np.repeat(np.arange(len(chunk)), packed.counts)
        places = packed.names.places_in(self._pair_keys) if packed.names else packed.places
        probs = np.full((width, len(chunk)), np.nan if packed.names else 0, packed.values.dtype)
        if places is None:
            # Only the misshapen rows matter now; the others are read again without them.
            probs[0] = 1
            return probs
        known = (places >= 0) & (places < width)
        chunk.fault(rows[~known], name, f"names a class other than {listed(self._layout.order)}. Calibrate anew")
        probs[places[known], rows[known]] = packed.values[known]
        if packed.were_logs and self._layout.logits:
            with np.errstate(divide="ignore"):
                return np.log(probs)
        return probs

    def _note_faults(self, chunk: Chunk, probs: Array) -> None:
        logits = self._layout.logits
        least, most = self.value_range
        fine = sums_to_one(probs) if self.is_summed else None
        wrong = ~((probs >= np.float64(least)) & (probs <= np.float64(most)))
        if logits:
            # A masked class has the logit -inf.
            wrong &= ~(np.isneginf(probs) & np.isfinite(probs).any(axis=0))
        reason = "is not a finite number. Correct it, or remove the row"
        if most == HIGHEST:
            reason = "is not a probability from 0 to 1. Correct it, or name the right columns with --probs"
        if most == _HIGHEST_LOG:
            reason = NO_LOG_PROBABILITY
        for place in np.flatnonzero(wrong.any(axis=1)):
            name = self._layout.probs[place if self._layout.shape == "wide" else 0]
            missing = np.isnan(probs[place])
            problem = (
                "stands where a number is needed" if self._layout.shape in ("wide", "single") else "lacks a number"
            )
            chunk.fault(missing, name, f"{problem}. Fill it in, or remove the row")
            chunk.fault(wrong[place] & ~missing, name, reason, NotProbability if most == HIGHEST else DataError)
        if fine is not None and (off := ~fine & ~wrong.any(axis=0)).any():
            total = "" if chunk.tolerant else f" but to {probs[:, off.argmax()].sum():.6g}"
            chunk.fault(
                off,
                None,
                f"the probabilities in {listed(self._layout.probs, 4)} do not sum to 1{total}. Name every class "
                f"column, and no other, with --probs. {_IF_PARTIAL}; where a row can have several labels, use "
                "--method recall",
            )
