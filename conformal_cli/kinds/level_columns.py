"""The columns that `predict` adds: written, and read back."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.columns.finder import Finder, interval_suffixes, names_several, names_with_intervals
from conformal_cli.columns.labels import yes_or_no
from conformal_cli.columns.probabilities import finite_numbers, raw_numbers
from conformal_cli.core import Array
from conformal_cli.core.membership import Sets, SmallSets
from conformal_cli.errors import listed
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.reader import ReaderSettings
from conformal_cli.names import COVERAGE_IN_NAME, INTERVAL_ENDS, PREDICTION_SET, plain
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.arrays import coded, is_list, lists, nulls, texts, to_arrow
from conformal_cli.values.keys import Categories, Vocabulary, match_keys
from conformal_cli.values.set_text import split_arrays, split_at_bars, split_sets
from conformal_cli.values.text import decoded

SET, SIZE = PREDICTION_SET, "set_size"
QUANTILE = "quantile_"
CUMULATIVE_PRED = "cumulative_pred"
INTERVAL_LOWER, INTERVAL_UPPER = INTERVAL_ENDS
# Only a SQL query adds it, since `predict` leaves such rows out.
INTERVAL_REJECTED = "interval_rejected"
KEEP, OUTLIER, P_VALUE = "keep", "outlier", "p_value"
ROUTE, DECISION = "route", "decision"
AUTO, REVIEW = "auto", "review"
SET_TYPE = pa.list_(pa.field("element", pa.string()))
_UNPREDICTED = "If a query of conformal sql made the file, it rejected this row. Leave such rows out"


def percent(alpha: float) -> str:
    """The coverage level without rounding: 0.025 gives 97.5."""
    return f"{((1 - Decimal(repr(alpha))) * 100).normalize():f}"


def suffixes_for(alphas: list[float]) -> list[str]:
    return [f"_{percent(alpha)}" for alpha in alphas] if len(alphas) > 1 else [""]


def set_columns(sets: Sets, class_names: pa.Array, suffix: str) -> Iterator[tuple[str, pa.Array]]:
    """Members travel as codes; so do whole sets, where there are few."""
    if isinstance(sets, SmallSets):
        distinct, codes = sets.distinct()
        yield SET + suffix, coded(codes, lists(distinct.sizes, coded(distinct.members, class_names)))
    else:
        yield SET + suffix, lists(sets.sizes, coded(sets.members, class_names))
    yield SIZE + suffix, to_arrow(sets.sizes.astype(np.int32, copy=False))


def by_route(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
    """The rows routed auto, and those for review."""
    auto = Categories.of(batch.column(ROUTE)).places_in(texts([AUTO])) == 0
    return [pc.filter(batch, to_arrow(auto)), pc.filter(batch, to_arrow(~auto))]


@dataclass(frozen=True)
class LevelColumns:
    """The columns of one level in a file that `predict` wrote."""

    kind: str
    alpha: float | None
    columns: tuple[str, ...]
    # Made by another tool, so missing ends need not mean an empty interval.
    foreign: bool = False
    # The last of the columns, if a SQL query made these intervals.
    rejected: str | None = None

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        if self.kind != INTERVAL_LOWER:
            return self.columns[1:]
        return tuple(name for name in self.columns if name != self.rejected)

    def sets(self, chunk: Chunk, reader: ReaderSettings[Any]) -> tuple[Sets, Categories]:
        """The sets, whose members are codes into the categories' keys."""
        column = chunk.batch.column(self.columns[0])
        if (arrays := split_arrays(column)) is None or _names_a_class(column, chunk, reader):
            sizes, members = split_sets(column)
            remedy = "The file was changed or cut; run predict again"
        else:
            sizes, members = arrays
            remedy = "If a class has a comma in its name, export the table as Parquet or JSON"
        if is_list(column.type):
            chunk.fault(nulls(column), self.columns[0], f"stands where a set is needed. {_UNPREDICTED}")
        if len(self.columns) > 1:
            # Text, and BigQuery's arrays, have only this to tell no set from an empty one.
            stated = finite_numbers(chunk, self.columns[1], optional=True)
            chunk.fault(np.isnan(stated), self.columns[1], f"stands where a size is needed. {_UNPREDICTED}")
            chunk.fault(stated != sizes, self.columns[1], f"is not the size of the set in {self.columns[0]}. {remedy}")
        return Sets(sizes, members.codes), members

    def ends(self, chunk: Chunk) -> tuple[Array, Array]:
        """Both are NaN where an interval is empty."""
        if self.rejected is not None:
            is_rejected, _ = yes_or_no(chunk, self.rejected)
            chunk.fault(is_rejected, self.rejected, f"marks a row that has no interval. {_UNPREDICTED}")
        first, second = self.columns[:2]
        lower, upper = (raw_numbers(chunk, name).astype(np.float64, copy=False) for name in (first, second))
        if not (lower <= upper).all():
            remedy = "Correct the row" if self.foreign else "The file was changed; run predict again"
            crossed = (lower > upper) | (np.isnan(lower) != np.isnan(upper))
            chunk.fault(crossed, first, f"does not make an interval with {second}. {remedy}")
            if self.foreign:
                chunk.fault(np.isnan(lower), first, "stands where an end is needed. Fill it in, or remove the row")
        return lower, upper

    def flags(self, chunk: Chunk) -> Array:
        flags, present = yes_or_no(chunk, self.columns[0])
        chunk.fault(~present, self.columns[0], f"stands where true or false is needed. {_UNPREDICTED}")
        return flags


def labels_held(sets: Sets, members: Categories, labels: Categories) -> Array:
    """`Sets.hold` by name. The sets' members are codes into `members.keys`."""
    vocabulary = Vocabulary()
    member_codes = vocabulary.add(members.keys)
    spelt_twice = len(vocabulary.keys) < len(member_codes)
    if spelt_twice:
        sets = Sets(sets.sizes, member_codes.take(sets.members))
    return sets.hold(labels.places_in(vocabulary.keys))


def _names_a_class(sets: pa.Array, chunk: Chunk, reader: ReaderSettings[Any]) -> bool:
    """A class may itself be named like an array, as [UNK] is. With no list of classes, the labels stand in for it."""
    _, members = split_at_bars(decoded(sets))
    if reader.classes:
        return bool((members.places_in(match_keys(texts(reader.classes))) >= 0).any())
    if reader.layout.label is None:
        return False
    labels = Categories.of(chunk.batch.column(reader.layout.label))
    return bool((members.places_in(labels.keys) >= 0).any())


def find_levels(finder: Finder, kinds: tuple[str, ...] = (SET, INTERVAL_LOWER, OUTLIER, KEEP)) -> list[LevelColumns]:
    """One entry for each level of the first kind of prediction that the file has."""
    for kind in kinds:
        # In BigQuery, 97.5 is 97_5.
        pattern = re.compile(rf"{kind}(?:[_ ](\d+(?:\.\d+|_\d*[1-9])?))?", re.IGNORECASE)
        matches = filter(None, map(pattern.fullmatch, finder.names))
        if levels := [_level(finder, kind, match[0], match[1]) for match in matches]:
            return sorted(levels, key=lambda level: -(level.alpha or 0))
    return []


def written_sets(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    return calibrated_levels(finder, threshold, find_levels(finder, (SET,)))


def written_intervals(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    return calibrated_levels(finder, threshold, find_levels(finder, (INTERVAL_LOWER,)))


def calibrated_levels(finder: Finder, threshold: Calibration, levels: list[LevelColumns]) -> list[LevelColumns]:
    """`levels`, each with its alpha. Refuses predictions that this threshold cannot have made."""
    alphas = threshold.alphas
    if not levels and (others := find_levels(finder, (SET, INTERVAL_LOWER))):
        raise finder.error(
            f"{listed(others[0].columns)} cannot have come from this {threshold.method} threshold. Check -t"
        )
    if not levels and len(targets := written_targets(finder)) > 1:
        raise finder.error(f"its intervals for {listed(targets)} cannot have come from this threshold. Check -t")
    if len(levels) == 1 and levels[0].alpha is None and len(alphas) == 1:
        return [replace(levels[0], alpha=alphas[0])]
    if any(level.alpha not in alphas for level in levels):
        raise finder.error(
            f"its levels are not those of the threshold ({', '.join(map(percent, alphas))}%). Pass the threshold "
            "that made these predictions"
        )
    return levels


def _level(finder: Finder, kind: str, name: str, coverage: str | None) -> LevelColumns:
    suffix = f"_{coverage}" if coverage else ""
    columns = [finder.unique(name)]
    rejected = None
    if kind == INTERVAL_LOWER:
        columns.append(finder.column(INTERVAL_UPPER + suffix, f"the other end of {name}"))
        if (rejected := finder.lookup(INTERVAL_REJECTED)) is not None:
            columns.append(rejected)
    elif kind == SET and (size := finder.lookup(SIZE + suffix)) is not None:
        columns.append(size)
    return LevelColumns(kind, _alpha_of(coverage), tuple(columns), rejected=rejected)


def _alpha_of(coverage: str | None) -> float | None:
    return float(1 - Decimal(coverage.replace("_", ".")) / 100) if coverage else None


def target_ends(target: str, suffix: str) -> tuple[str, str]:
    """The columns of one of several targets. The level comes last, so no two targets' columns can share a name."""
    return f"{INTERVAL_LOWER}_{target}{suffix}", f"{INTERVAL_UPPER}_{target}{suffix}"


def written_targets(finder: Finder) -> list[str]:
    """The columns that have intervals named after them."""
    return finder.named(names_with_intervals(finder))


def is_about_targets(finder: Finder) -> bool:
    """For a report with no threshold: whether it is on intervals that each belong to a target of their own."""
    flags = finder.flags
    if flags.lower is not None or flags.upper is not None:
        return any(names_several(finder, role) for role in ("label", "lower", "upper"))
    if finder.lookup(INTERVAL_LOWER) is not None:
        return names_several(finder, "label")
    if not interval_suffixes(finder):
        return False
    named = written_targets(finder)
    if flags.label is not None:
        return names_several(finder, "label") or finder.lookup(flags.label) in named
    has_only_levels = all(re.fullmatch(COVERAGE_IN_NAME, suffix) for suffix in interval_suffixes(finder))
    if has_only_levels:
        return len(named) > 1
    return bool(named) or not find_levels(finder)


def target_levels(finder: Finder, targets: Sequence[str]) -> list[LevelColumns]:
    """The levels that every target has. Each one's columns are the two ends of each target in turn."""
    pattern = re.compile(rf"{re.escape(plain(targets[0]))}(?:_{COVERAGE_IN_NAME})?")
    levels = []
    for coverage in {match[1] for match in map(pattern.fullmatch, interval_suffixes(finder)) if match}:
        ends = [target_ends(target, f"_{coverage}" if coverage else "") for target in targets]
        if all(finder.lookup(lower) for lower, _ in ends):
            columns = tuple(finder.column(end, f"the other end of {pair[0]}") for pair in ends for end in pair)
            levels.append(LevelColumns(INTERVAL_LOWER, _alpha_of(coverage), columns))
    return sorted(levels, key=lambda level: -(level.alpha or 0))


def route_columns(finder: Finder, levels: Sequence[LevelColumns], always_routed: bool) -> tuple[str, str] | None:
    """The route and decision that `predict` added. Columns that it passed through stand before the sets."""
    routes = finder.lookup(ROUTE)
    decisions = finder.lookup(DECISION)
    if not levels or levels[0].kind != SET or routes is None or decisions is None:
        return None
    added = finder.names.index(routes) > finder.names.index(levels[0].columns[0])
    return (routes, decisions) if always_routed or added else None
