"""The figures of kept items. The unit is the example, whose items may lie in any chunk."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import Keys, count_repeats, keys_to_count
from conformal_cli.columns.probabilities import finite_numbers
from conformal_cli.core import Array, Side
from conformal_cli.core.draws import combine
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import ItemRows
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.level_columns import KEEP, SET, LevelColumns, calibrated_levels, find_levels
from conformal_cli.kinds.measure import (
    Check,
    FiguresOf,
    Findings,
    Keyed,
    Measured,
    Slice,
    Slices,
    Slicing,
    Totals,
    coverage_figures,
    coverage_tests,
    level_figures,
)
from conformal_cli.kinds.risk.columns import (
    LEFT_OUT,
    ItemReader,
    item_key,
    judge_label_sets,
    refuse_repeated_items,
    repeats_remedy,
    unlisted_positives,
    warn_of_left_out,
)
from conformal_cli.kinds.risk.scoring import has_single_items
from conformal_cli.kinds.sums import (
    ExampleCounts,
    Figures,
    Sums,
    by_number,
    gate,
    item_figures,
    item_outcome,
    marked_counts,
    ratio,
    whole,
)
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.keys import Categories, category_keys


class RiskMeasure:
    def __init__(self, finder: Finder, measured: Measured[ItemReader]) -> None:
        self.measured, self.reader = measured, measured.reader
        fitted, written = measured.fitted, measured.written
        self._controlled = fitted.scoring.method.controlled if fitted else "recall"
        self._has_truth_file = finder.flags.truth is not None
        self._multi_label = written[0].kind == SET if written else self.reader.layout.positive is None
        # For a binary file read with no threshold, each level's set size, which its `keep` must agree with.
        self._sizes = sizes_beside(finder, written) if fitted is None else ()
        self._classes = Categories(np.empty(0, int), self.reader.label_reader.keys)
        counts_items = fitted is None or fitted.scoring.counts_items
        self._item_key = item_key(finder, self.reader.layout.example, counts_items)
        self._repeats_remedy = repeats_remedy(finder)

    def request(self) -> Request:
        request = self.measured.request(*self._sizes, *self._item_key)
        sets = request.repetitive if self._multi_label else ()
        return Request(request.columns, [*request.numeric, *self._sizes], sets)

    def add(self, chunk: Chunk, rows: ItemRows, slices: Slices) -> Keyed[Totals, Keys]:
        slices |= self.measured.gate_cells(rows) | {"overall": whole(rows.count)}
        item_keys = [keys_to_count(chunk, self._item_key)] if self._item_key else []
        marks = self.measured.predicted(rows)
        totals = Totals()
        for level in range(len(self.measured.alphas)):
            if self._multi_label:
                if marks:
                    sets, members = Sets.of_marks(marks[level]), self._classes
                else:
                    sets, members = self.measured.written[level].sets(chunk, self.reader)
                totals.tables[level, "classes"], counts = judge_label_sets(self.reader, chunk, rows, sets, members)
            else:
                counts = marked_counts(rows, marks[level][0] if marks else self._read_flags(chunk, level))
            if rows.example is None:
                totals.add(level, item_outcome(counts), slices)
                continue
            for name, categories in slices.items():
                keys = rows.example if name == "overall" else combine(rows.example, category_keys(categories))
                totals.tables[level, name] = ExampleCounts([keys], [counts], [categories], [rows.example]).reduced()
        return Keyed(totals, item_keys)

    def _read_flags(self, chunk: Chunk, level: int) -> Array:
        flags = self.measured.written[level].flags(chunk)
        if self._sizes:
            reason = f"does not agree with {self._sizes[level]}. If the column is your own, rename it or pass -t FILE"
            chunk.fault(
                finite_numbers(chunk, self._sizes[level]) != flags, self.measured.written[level].columns[0], reason
            )
        return flags

    def finish(self, totals: Keyed[Totals, Keys], slicing: Slicing, source: Source, run: Run) -> Findings:
        if self._controlled not in LEFT_OUT:
            return self.findings(totals, "claims", _claim_figures, slicing, source)
        truth = self._add_unlisted(totals.totals, slicing.by, source)
        content, sums = self.findings(totals, "items", _kept_item_figures, slicing, source)
        unit = "row" if has_single_items(self.reader.layout) else "example"
        if unit == "example":
            self._warn_of_left_out(content["levels"], run)
        return Findings(content | truth | {"unit": unit}, sums)

    def findings(
        self, totals: Keyed[Totals, Keys], kind: str, figures: FiguresOf, slicing: Slicing, source: Source
    ) -> Findings:
        """With these `figures` for each slice, once the counts of each example are whole."""
        refuse_repeated_items(source.name, self._item_key, count_repeats(totals.keys), self._repeats_remedy)
        tables = {key: _as_sums(table) for key, table in totals.totals.settled().tables.items()}
        sums = Totals(tables).by_level(self.measured.alphas)
        levels = [level_figures(level, figures, slicing, self.reader.classes) for level in sums]
        for level in levels:
            if level["classes"] and not self.reader.classes:
                # Without the list of labels, there is no telling how many items there are.
                level["overall"]["kept_share"] = None
            level["classes"] = [_among_all_rows(label, level["overall"]) for label in level["classes"]]
        return Findings({"kind": kind, "controlled": self._controlled, "levels": levels}, sums)

    def _add_unlisted(self, totals: Totals, by: Mapping[str, Sequence[float] | None], source: Source) -> dict[str, Any]:
        """Positives that only --truth has count as misses in every table. Returns the report's count of them."""
        if not self._has_truth_file or self.reader.layout.example is None or self._controlled != "recall":
            return {}
        tables = {key: table.reduced() for key, table in totals.settled().tables.items()}
        fitted = self.measured.fitted
        cells = fitted.cells if fitted and self.measured.gated else None
        calibrated_by = {}
        if cells is not None:
            pairs = zip(self.reader.layout.by, cells.recipe.columns.by, strict=True)
            calibrated_by = {name: cells.recipe.bins.get(calibrated_as) for name, calibrated_as in pairs}
        unlisted = unlisted_positives(source, self.reader, [*by, *calibrated_by], tables[0, "overall"].examples[0])
        if unlisted is None:
            return {"truth": {"unlisted_positives": 0}}
        slices = {"groups": unlisted.groups(by)}
        if cells is not None and (first_cells := cells.first_cells(unlisted.groups(calibrated_by))) is not None:
            slices["cells"] = by_number(first_cells)
        for (level, name), table in tables.items():
            totals.tables[level, name] = table + unlisted.as_counts(table, slices.get(name), name)
        return {"truth": {"unlisted_positives": len(unlisted.examples)}}

    def _warn_of_left_out(self, levels: Sequence[dict[str, Any]], run: Run) -> None:
        left_out = LEFT_OUT[self._controlled]
        overall = max((level["overall"] for level in levels), key=lambda figures: figures[left_out])
        may_be_cut_short = self.reader.layout.example is not None and not self._has_truth_file
        labelled = overall["rows"] - overall["unlabelled"]
        warn_of_left_out(self._controlled, overall[left_out], labelled, may_be_cut_short, run)

    def check(self, check: Check) -> dict[str, Any]:
        count = self._controlled_shares if self._controlled in LEFT_OUT else _all_kept_true
        return gate(coverage_tests(check, count), check.false_alarm_rate)

    def _controlled_shares(self, sums: Sums, side: Side | None) -> tuple[Array, Array]:
        among = "positive" if self._controlled == "recall" else "kept"
        return sums.amount(self._controlled), sums.count("labelled", among)


def _as_sums(table: Sums | ExampleCounts) -> Sums:
    if isinstance(table, Sums):
        return table
    examples = table.reduced()
    return item_outcome(examples.counts[0]).summed(examples.slices[0])


def _all_kept_true(sums: Sums, side: Side | None) -> tuple[Array, Array]:
    return sums.count("labelled", "clean"), sums.count("labelled")


def _all_positives_kept(sums: Sums, side: Side | None) -> tuple[Array, Array]:
    return sums.count("labelled", "positive", "complete"), sums.count("labelled", "positive")


def _claim_figures(sums: Sums) -> Figures:
    return coverage_figures(sums, _all_kept_true) | kept_figures(sums)


def _kept_item_figures(sums: Sums) -> Figures:
    return coverage_figures(sums, _all_positives_kept) | kept_figures(sums)


def kept_figures(sums: Sums) -> Figures:
    rows = sums.count()
    return item_figures(sums) | {
        "positives": sums.count("labelled", "positive"),
        "no_positive": sums.count("labelled", false=["positive"]),
        "none_kept": sums.count("labelled", false=["kept"]),
        "kept_share": ratio(sums.amount("size"), sums.amount("items")),
        "mean_set_size": ratio(sums.amount("size"), rows),
        "empty_rate": ratio(sums.count(false=["kept"]), rows),
    }


def sizes_beside(finder: Finder, keeps: list[LevelColumns]) -> tuple[str, ...]:
    """For a binary file, `predict` puts each `keep` after a set and its size; a user's own `keep` stands before."""
    sets = find_levels(finder, (SET,))
    if len(sets) != len(keeps):
        return ()
    for keep, level in zip(keeps, sets, strict=True):
        if keep.kind != KEEP or len(level.columns) < 2:
            return ()
        if finder.names.index(keep.columns[0]) < finder.names.index(level.columns[0]):
            return ()
    return tuple(level.columns[1] for level in sets)


def _among_all_rows(label: Slice, overall: Slice) -> Slice:
    """A label's sums hold only the rows where it is true or kept, but its shares are of all rows."""
    kept = float(f"{round(label['mean_set_size'] * label['rows']) / overall['rows']:.10g}")
    absent = (overall["rows"] - overall["unlabelled"]) - (label["rows"] - label["unlabelled"])
    counts = {name: overall[name] for name in ("rows", "unlabelled")}
    counts |= {name: label[name] + absent for name in LEFT_OUT.values()}
    return label | counts | {"kept_share": kept, "mean_set_size": kept, "empty_rate": float(f"{1 - kept:.10g}")}


def written_items(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    column = SET if threshold.columns.positive is None else KEEP
    return calibrated_levels(finder, threshold, find_levels(finder, (column,)))
