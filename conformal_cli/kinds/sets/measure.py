"""The figures of sets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from conformal_cli.columns.evidence import note_agreement
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.labels import near_miss_reason
from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, listed, quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.figures import Figures, ratio, share
from conformal_cli.kinds.gate import Test
from conformal_cli.kinds.level_columns import AUTO, REVIEW, labels_held, route_columns
from conformal_cli.kinds.measure import Measure, Measured, Shown, Slice, Slices, Totals, add_sums, coverage_columns
from conformal_cli.kinds.sets.accuracy import RAW_PROBABILITIES, AccuracyMeasure
from conformal_cli.kinds.sets.probability_figures import (
    CALIBRATED,
    RAW,
    positive_place,
    probability_report,
    probability_sums,
    table_name,
)
from conformal_cli.kinds.sets.promise import never_covered
from conformal_cli.kinds.sets.routing import Router, routed_verdict
from conformal_cli.kinds.sets.task import TEMPERATURE
from conformal_cli.kinds.sums import Outcome, Sums, by_number, whole
from conformal_cli.values.arrays import blank, texts
from conformal_cli.values.keys import Categories, keys_of, loose


class TrueClasses(NamedTuple):
    names: Categories
    # As a predicted set has its members, where that is known.
    codes: Array | None
    # With --partial, whether the row has a probability for it.
    listed: Array | None


class _Predicted(list[Sets]):
    """The sets of each level, with the rows that they were made from: those are dear to prepare again."""

    prepared: Rows


class SetMeasure(Measure):
    kind = "sets"
    has_each = True
    # Labels are read by name rather than as codes, since one with no class still has its line in the report.
    labels = "unused"
    _by: Sequence[str] = ()
    _by_class: Sums | None = None

    def __init__(self, finder: Finder, measured: Measured) -> None:
        super().__init__(finder, measured)
        self._positive = positive_place(self.threshold)
        learned_route = self.threshold is not None and self.threshold.auto_lane is not None
        self._route_columns = route_columns(finder, self.written, learned_route)
        self._router = Router(self.fitted) if self.fitted and learned_route and not self.written else None

    def request(self) -> Request:
        request = super().request()
        routes = self._route_columns or ()
        return Request([*(request.columns or ()), *routes], request.numeric, [*request.repetitive, *routes])

    def predicted(self, rows: Rows) -> list[Sets]:
        fitted = self.fitted
        assert fitted is not None
        prepared = fitted.task.prepared(rows)
        regions = _Predicted(fitted.predict_prepared(rows, prepared))
        regions.prepared = prepared
        return regions

    def calibrated(self, prepared: Rows) -> Array | None:
        """The calibrated probabilities, if the threshold has any."""
        assert self.threshold is not None
        return prepared.probs if TEMPERATURE.name in self.threshold.params else None

    def add(self, chunk: Chunk, rows: Rows, regions: Sequence[Sets] | None, slices: Slices, totals: Totals) -> None:
        truth = self._truth(chunk, rows, slices, totals)
        flags = {"labelled": (~blank(truth.names.keys)).take(truth.names.codes)}
        if (label := self.reader.layout.label) is not None and truth.codes is not None and not chunk.faulty:
            labelled = replace(rows, label=truth.codes, listed_at=truth.codes, labelled=flags["labelled"])
            note_agreement(chunk, label, labelled)
        if truth.listed is not None:
            flags["listed"] = truth.listed
        elif isinstance(regions, _Predicted) and truth.codes is not None and not chunk.faulty:
            for which, probs in ((RAW, rows.probs), (CALIBRATED, self.calibrated(regions.prepared))):
                if probs is not None:
                    sums = probability_sums(probs, truth.codes, flags["labelled"], slices.get("groups"), self._positive)
                    totals.tables[table_name(which)] = sums
        # Before the routes, so that a row with no prediction is named as such.
        written = [level.sets(chunk, self.reader) for level in self.written]
        if self._route_columns is not None:
            flags |= _read_routes(chunk, *self._route_columns, truth.names)
        elif self._router is not None and regions is not None:
            auto, decisions = self._router.routes(rows, *regions)
            flags |= {"auto": auto, "right": decisions == truth.codes}
        for level in range(len(self.measured.alphas)):
            if regions is None:
                sets, members = written[level]
                self._note_members(members, totals)
                covered = labels_held(sets, members, truth.names)
            else:
                sets = regions[level]
                covered = np.zeros(rows.count, bool) if truth.codes is None else sets.hold(truth.codes)
            sizes = sets.sizes
            results = {"covered": covered, "empty": sizes == 0, "singleton": sizes == 1}
            outcome = Outcome(flags | results, {"size": sizes.astype(float)})
            add_sums(totals, level, outcome, slices | {"sizes": by_number(sizes)})

    def finish(self, source: Source, by: Mapping[str, Sequence[float] | None], totals: Totals) -> dict[str, int]:
        self._by = list(by)
        self._by_class = totals.tables.get((0, "classes"))
        return {}

    def _truth(self, chunk: Chunk, rows: Rows, slices: Slices, totals: Totals) -> TrueClasses:
        """Also adds the slices that depend on it."""
        labels = whole(rows.count)
        codes = None
        if self.reader.layout.label is not None:
            slices["classes"] = labels = self.reader.label_names(chunk)
            if self.reader.classes:
                codes, unknown_labels = self.reader.label_reader.codes(chunk, labels)
                totals.unknown_labels.update(unknown_labels)
        slices |= self.gate_cells(rows, codes)
        listed = codes >= 0 if codes is not None and self.reader.layout.partial else None
        return TrueClasses(labels, codes, listed)

    def _note_members(self, members: Categories, totals: Totals) -> None:
        totals.members |= set(members.keys.to_pylist())

    def own_figures(self, sums: Sums) -> Figures:
        rows = sums.count()
        wrong_singletons = sums.count("labelled", "singleton", false=["covered"])
        figures = {
            "mean_set_size": ratio(sums.amount("size"), rows),
            "empty": sums.count("empty"),
            "empty_rate": ratio(sums.count("empty"), rows),
            "singleton_rate": ratio(sums.count("singleton"), rows),
            "singleton_error": ratio(wrong_singletons, sums.count("labelled", "singleton")),
        }
        if "listed" in sums.flags:
            unlisted = sums.count("labelled", false=["listed"])
            figures |= {"unlisted": unlisted, "unlisted_rate": ratio(unlisted, sums.count("labelled"))}
        if "auto" in sums.flags:
            figures["auto_rate"] = ratio(sums.count("auto"), rows)
            wrong = sums.count("labelled", "auto", false=["right"])
            figures |= share("auto_error", wrong, sums.count("labelled", "auto"))
        return figures

    def complete_level(self, level: dict[str, Any], tables: dict[str, Sums]) -> None:
        level["sizes"] = [{"size": int(key), **figures} for key, figures in self.slices(tables["sizes"])]

    def review(self, content: dict[str, Any], totals: Totals, name: str, run: Run) -> None:
        if table_name(RAW) in totals.tables:
            content |= probability_report(totals, self.reader.classes, self._by, self._positive)
        if self.threshold is None or self.threshold.columns.score_column is not None:
            labels = {figures["class"] for figures in content["levels"][0]["classes"]}
            _match_labels_to_members(labels, totals.members, name, run)
            return
        if foreign := sorted(totals.members - {*keys_of(self.threshold.classes or []), ""}):
            raise DataError(f"{name}: the sets hold {listed(foreign)}, which the threshold does not know. Check -t")
        if totals.unknown_labels:
            run.warn(never_covered(totals.unknown_labels))

    def verdict(self, tests: list[Test], whole: Sums, level: float, name: str, tally: Counter[str]) -> dict[str, Any]:
        assert self.threshold is not None
        # Lists of candidates have no classes.
        by_class = whole if self._by_class is None else self._by_class.pooled(self._by_class.keys.to_pylist())
        return routed_verdict(self.threshold, tests, by_class, self._route_columns is not None, level, name)

    @staticmethod
    def table(report: dict[str, Any], overall: Slice) -> list[Shown]:
        if report["kind"] == RAW_PROBABILITIES:
            return AccuracyMeasure.table(report, overall)
        coverage = coverage_columns(report, overall, "coverage")
        if coverage and "unlisted" in overall:
            coverage.append(Shown("unlisted", "unlisted", "count"))
        sizes = [
            Shown("mean size", "mean_set_size", "number"),
            Shown("empty", "empty_rate", "share"),
            Shown("single", "singleton_rate", "share"),
        ]
        wrong = [Shown("single wrong", "singleton_error", "share")] if coverage else []
        routed = [Shown("auto", "auto_rate", "share")] if "auto_rate" in overall else []
        if routed and coverage:
            routed.append(Shown("auto wrong", "auto_error", "share"))
        return [Shown("rows", "rows", "count"), *coverage, *sizes, *wrong, *routed]


def _read_routes(chunk: Chunk, route_column: str, decision_column: str, labels: Categories) -> dict[str, Array]:
    routes = Categories.of(chunk.batch.column(route_column)).places_in(texts([AUTO, REVIEW]))
    chunk.fault(routes < 0, route_column, "is not auto or review. If the column is your own, rename it")
    decisions = Categories.of(chunk.batch.column(decision_column))
    as_sets = Sets(np.ones(len(chunk), int), decisions.codes)
    return {"auto": routes == 0, "right": labels_held(as_sets, decisions, labels)}


def _match_labels_to_members(labels: set[str], members: set[str], name: str, run: Run) -> None:
    """With no list of classes, the sets' members stand in for it."""
    by_loose_name = {loose(member): member for member in members}
    for label in sorted(labels - members):
        member = by_loose_name.get(loose(label) or label)
        if member is not None and (member not in labels or member.casefold() == label.casefold()):
            raise DataError(f"{name}: the label {quoted(label)} {near_miss_reason(member)}, or pass -t FILE")
        if "|" in label and not members.isdisjoint(label.split("|")):
            raise DataError(f"{name}: {quoted(label)} could be one label or several. Pass -t FILE, which tells")
    if not labels or not members or not labels.isdisjoint(members):
        return
    problem = f"no label ({listed(sorted(labels), 3)}) is a class in any set ({listed(sorted(members), 3)})"
    if all(map(str.isdigit, labels)) and not any(map(str.isdigit, members)):
        raise DataError(f"{name}: {problem}. If the labels are class positions, pass -t FILE, which has their order")
    if labels | members <= {"0", "1", "false", "true"} and not all(map(str.isdigit, labels | members)):
        raise DataError(f"{name}: {problem}. If true stands for 1, pass -t FILE, which knows the classes")
    run.warn(f"{problem}. Check --label")
