"""The figures of kept items. The unit is the example, whose items may lie in any chunk."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import count_repeats, keys_to_count
from conformal_cli.columns.numbers import finite_numbers
from conformal_cli.core import Array, Side
from conformal_cli.core.draws import combine
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import Rows
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.figures import Figures, ratio
from conformal_cli.kinds.items import item_figures, item_outcome, marked_counts
from conformal_cli.kinds.level_columns import KEEP, SET, LevelColumns, calibrated_levels, find_levels
from conformal_cli.kinds.measure import Measure, Measured, Shown, Slice, Slices, Totals, add_sums, coverage_columns
from conformal_cli.kinds.risk.label_sets import judge_label_sets
from conformal_cli.kinds.risk.left_out import LEFT_OUT, warn_of_left_out
from conformal_cli.kinds.risk.repeats import item_key, refuse_repeated_items, repeats_remedy
from conformal_cli.kinds.risk.task import has_single_items
from conformal_cli.kinds.risk.unlisted import unlisted_positives
from conformal_cli.kinds.sums import ExampleCounts, Sums, by_number, whole
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.keys import Categories, category_keys


class RiskMeasure(Measure):
    def __init__(self, finder: Finder, measured: Measured) -> None:
        super().__init__(finder, measured)
        self.controlled = self.fitted.task.method.controlled if self.fitted else "recall"
        self.kind = "items" if self.controlled in LEFT_OUT else "claims"
        self._has_truth_file = finder.flags.truth is not None
        self._multi_label = self.written[0].kind == SET if self.written else self.reader.layout.positive is None
        # For a binary file read with no threshold, each level's set size, which its `keep` must agree with.
        self._sizes = sizes_beside(finder, self.written) if self.fitted is None else ()
        self._classes = Categories(np.empty(0, int), self.reader.label_reader.keys)
        counts_items = self.fitted is None or self.fitted.task.counts_items
        self._item_key = item_key(finder, self.reader.layout.example, counts_items)
        self._repeats_remedy = repeats_remedy(finder)

    def request(self) -> Request:
        request = super().request()
        sets = request.repetitive if self._multi_label else ()
        columns = [*(request.columns or ()), *self._sizes, *self._item_key]
        return Request(columns, [*request.numeric, *self._sizes], sets)

    def add(self, chunk: Chunk, rows: Rows, regions: Sequence[Array] | None, slices: Slices, totals: Totals) -> None:
        slices |= self.gate_cells(rows) | {"overall": whole(rows.count)}
        if self._item_key:
            totals.notes.append(keys_to_count(chunk, self._item_key))
        for level in range(len(self.measured.alphas)):
            if not self._multi_label:
                counts = marked_counts(rows, self._read_flags(chunk, level) if regions is None else regions[level][0])
            elif regions is None:
                totals.tables[level, "classes"], counts = judge_label_sets(
                    self.reader, chunk, rows, *self.written[level].sets(chunk, self.reader)
                )
            else:
                sets = Sets.of_marks(regions[level])
                totals.tables[level, "classes"], counts = judge_label_sets(
                    self.reader, chunk, rows, sets, self._classes
                )
            if rows.example is None:
                add_sums(totals, level, item_outcome(counts), slices)
                continue
            for name, categories in slices.items():
                keys = rows.example if name == "overall" else combine(rows.example, category_keys(categories))
                totals.tables[level, name] = ExampleCounts([keys], [counts], [categories], [rows.example]).reduced()

    def _read_flags(self, chunk: Chunk, level: int) -> Array:
        flags = self.written[level].flags(chunk)
        if self._sizes:
            reason = f"does not agree with {self._sizes[level]}. If the column is your own, rename it or pass -t FILE"
            chunk.fault(finite_numbers(chunk, self._sizes[level]) != flags, self.written[level].columns[0], reason)
        return flags

    def finish(self, source: Source, by: Mapping[str, Sequence[float] | None], totals: Totals) -> dict[str, int]:
        """Positives that only --truth has count as misses in every table."""
        if not self._has_truth_file or self.reader.layout.example is None or self.controlled != "recall":
            return {}
        tables = {key: table.reduced() for key, table in totals.tables.items()}
        cells = self.fitted.cells if self.fitted and self.measured.gated else None
        calibrated_by = {}
        if cells is not None:
            pairs = zip(self.reader.layout.by, cells.recipe.columns.by, strict=True)
            calibrated_by = {name: cells.recipe.bins.get(calibrated_as) for name, calibrated_as in pairs}
        unlisted = unlisted_positives(source, self.reader, [*by, *calibrated_by], tables[0, "overall"].examples[0])
        if unlisted is None:
            return {"unlisted_positives": 0}
        slices = {"groups": unlisted.groups(by)}
        if cells is not None and (first_cells := cells.first_cells(unlisted.groups(calibrated_by))) is not None:
            slices["cells"] = by_number(first_cells)
        for (level, name), table in tables.items():
            totals.tables[level, name] = table + unlisted.as_counts(table, slices.get(name), name)
        return {"unlisted_positives": len(unlisted.examples)}

    def as_sums(self, table: Sums | ExampleCounts) -> Sums:
        if isinstance(table, Sums):
            return table
        examples = table.reduced()
        return item_outcome(examples.counts[0]).summed(examples.slices[0])

    def covered(self, sums: Sums) -> tuple[Array, Array]:
        if self.kind == "claims":
            return sums.count("labelled", "clean"), sums.count("labelled")
        return sums.count("labelled", "positive", "complete"), sums.count("labelled", "positive")

    def own_figures(self, sums: Sums) -> Figures:
        rows = sums.count()
        return item_figures(sums) | {
            "positives": sums.count("labelled", "positive"),
            "no_positive": sums.count("labelled", false=["positive"]),
            "none_kept": sums.count("labelled", false=["kept"]),
            "kept_share": ratio(sums.amount("size"), sums.amount("items")),
            "mean_set_size": ratio(sums.amount("size"), rows),
            "empty_rate": ratio(sums.count(false=["kept"]), rows),
        }

    def complete_level(self, level: dict[str, Any], tables: dict[str, Sums]) -> None:
        if level["classes"] and not self.reader.classes:
            # Without the list of labels, there is no telling how many items there are.
            level["overall"]["kept_share"] = None
        level["classes"] = [_among_all_rows(figures, level["overall"]) for figures in level["classes"]]

    def heading(self, tally: Counter[str]) -> dict[str, Any]:
        if self.kind == "claims":
            return {}
        return {"unit": "row" if has_single_items(self.reader.layout) else "example"}

    def review(self, content: dict[str, Any], totals: Totals, name: str, run: Run) -> None:
        refuse_repeated_items(name, self._item_key, count_repeats(totals.notes), self._repeats_remedy)
        if content.get("unit") != "example":
            return
        left_out = LEFT_OUT[self.controlled]
        overall = max((level["overall"] for level in content["levels"]), key=lambda figures: figures[left_out])
        may_be_cut_short = self.reader.layout.example is not None and not self._has_truth_file
        labelled = overall["rows"] - overall["unlabelled"]
        warn_of_left_out(self.controlled, overall[left_out], labelled, may_be_cut_short, run)

    def gate_counts(self, sums: Sums, side: Side | None) -> tuple[Array, Array]:
        if self.kind == "claims":
            return self.covered(sums)
        among = "positive" if self.controlled == "recall" else "kept"
        return sums.amount(self.controlled), sums.count("labelled", among)

    @staticmethod
    def table(report: dict[str, Any], overall: Slice) -> list[Shown]:
        if report["kind"] == "claims":
            shown = [Shown("examples", "rows", "count"), *coverage_columns(report, overall, "all true")]
        else:
            positives = Shown("positives", "positives", "count")
            shown = [
                Shown(f"{report.get('unit', 'row')}s", "rows", "count"),
                *coverage_columns(report, overall, report["controlled"], positives),
            ]
        if overall["rows"] > overall["unlabelled"]:
            shown += [Shown(name, name, "share") for name in LEFT_OUT if name != report["controlled"]]
        return [*shown, Shown("kept", "kept_share", "share"), Shown("mean size", "mean_set_size", "number")]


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
