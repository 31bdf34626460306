"""The figures of sets, and of the probabilities behind them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

import numpy as np

from conformal_cli import checks
from conformal_cli.columns.evidence import note_agreement, note_spelling
from conformal_cli.columns.find_classes import name_classes
from conformal_cli.columns.find_probs import find_probabilities
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.labels import near_miss_reason
from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import ClassRows, Rows
from conformal_cli.errors import DataError, counted, listed, quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.cells import group_order
from conformal_cli.kinds.level_columns import AUTO, REVIEW, labels_held, route_columns
from conformal_cli.kinds.measure import (
    Check,
    Findings,
    LevelSums,
    Measured,
    Slice,
    Slices,
    Slicing,
    Totals,
    coverage_figures,
    coverage_tests,
    covered_counts,
    level_figures,
)
from conformal_cli.kinds.predictor import Predictor, SplitPredictor
from conformal_cli.kinds.sets.columns import ClassReader
from conformal_cli.kinds.sets.scoring import TEMPERATURE, Router, SetScoring, never_covered
from conformal_cli.kinds.sums import (
    Figures,
    Outcome,
    Sums,
    Test,
    by_number,
    gate,
    not_applied,
    ratio,
    records,
    share,
    whole,
)
from conformal_cli.layout import ClassScores
from conformal_cli.options import require
from conformal_cli.schema.calibration import Calibration, Recipe
from conformal_cli.values.arrays import blank, texts
from conformal_cli.values.keys import Categories, keys_of, loose, split_key

BINS = 10
RAW, CALIBRATED = "raw", "calibrated"
# Keeps one row from making the log-loss infinite.
_SMALLEST_PROBABILITY = 1e-15
# A probability on a bin's edge belongs to the lower bin, as float32 and as text alike.
_EDGE_SLACK = 1e-5
_IN_EACH_BIN = ("rows", "stated", "happened")
_AMOUNTS = ("brier", "log_loss", "ruled_out", *(f"{name} {place}" for name in _IN_EACH_BIN for place in range(BINS)))
_ON_ALL_ROWS = "Report on both of its files together, or on the raw scores"
# Calibration makes an input with one route only unsurprising if it would come about this often.
_UNSURPRISING = 0.01


# Probabilities


def _top_class_credit(probs: Array, true: Array, top: Array, squares: Array) -> Array:
    """1 where the true class is the likeliest; classes that tie share it."""
    is_top = true == top
    credit = is_top.astype(np.float64)
    # Two classes at the top need this sum of squares, which spares most rows the count.
    may_tie = np.flatnonzero(is_top & (squares >= 1.9999 * top * top))
    at_top = probs.take(may_tie, axis=1) == top.take(may_tie)
    credit[may_tie] = 1 / at_top.sum(axis=0, dtype=np.int32)
    return credit


def _true_probability(probs: Array, labels: Array) -> Array:
    """0 for a label that has no column."""
    rows = np.arange(len(labels))
    known = labels >= 0
    places = labels.astype(np.intp) if known.all() else np.where(known, labels, 0).astype(np.intp)
    true = probs.reshape(-1).take(places * len(labels) + rows) if probs.flags.c_contiguous else probs[places, rows]
    return true if known.all() else np.where(known, true, 0)


def positive_place(recipe: Recipe | None) -> int:
    """Of two classes: the one that --positive named, or else the second."""
    if recipe is None or recipe.columns.positive is None:
        return 1
    first, positive = keys_of([(recipe.classes or [""])[0], recipe.columns.positive])
    return int(first != positive)


def _probability_sums(
    probs: Array, labels: Array, labelled: Array, groups: Categories | None, positive: int = 1
) -> Sums:
    """`probs` is (classes, rows), and a negative label has no column. Two classes are binned by the positive one."""
    codes = None if groups is None else groups.codes.astype(np.intp)
    if not labelled.all():
        probs, labels = probs.compress(labelled, axis=1), labels[labelled]
        codes = None if codes is None else codes[labelled]
    keys = texts([""]) if groups is None else groups.keys

    def summed(values: Array) -> Array:
        return np.bincount(codes, values, len(keys)) if codes is not None else values.sum(dtype=float, keepdims=True)

    true = _true_probability(probs, labels)
    squares = np.einsum("cr,cr->r", probs, probs)
    # Rounding could take a perfect row below 0.
    brier = np.maximum(squares - 2 * true + 1, 0)
    if len(probs) == 2:
        brier /= 2
        stated, happened = probs[positive], labels == positive
    else:
        stated = probs.max(axis=0)
        happened = _top_class_credit(probs, true, stated, squares)
    log_loss = -summed(np.log(np.clip(true, _SMALLEST_PROBABILITY, 1)))
    bins = np.minimum(stated * BINS - _EDGE_SLACK, BINS - 1).astype(np.intp)
    if codes is not None:
        bins += codes * BINS
    by_bin = [np.bincount(bins, values, len(keys) * BINS).reshape(-1, BINS) for values in (None, stated, happened)]
    totals = [by_bin[0].sum(axis=1), summed(brier), log_loss, summed(true <= _SMALLEST_PROBABILITY)]
    return Sums((), _AMOUNTS, keys, np.column_stack([*totals, *by_bin]))


def _table_name(which: str) -> str:
    """Among a report's totals. No level changes these sums, so they are kept with the first."""
    return f"groups of {which} probabilities"


def _probability_report(
    first_level: Mapping[str, Sums], classes: Sequence[str], by: Sequence[str], positive: int = 1
) -> dict[str, Any]:
    """The report's `probabilities`, or nothing if no labelled row had any."""
    content: dict[str, Any] = {}
    for which in (RAW, CALIBRATED):
        sums = first_level.get(_table_name(which))
        if sums is None or not sums.count().any():
            continue
        total = sums.total()
        details = {"reliability": _reliability(total), "groups": _groups(sums, by)}
        content[which] = records(_figures(total))[0] | details
    if not content:
        return {}
    return {"probabilities": {"binned_class": classes[positive] if len(classes) == 2 else None, **content}}


def _groups(sums: Sums, by: Sequence[str]) -> list[dict[str, Any]]:
    if not by:
        return []
    by_key = dict(zip(sums.keys.to_pylist(), records(_figures(sums)), strict=True))
    return [
        {"group": dict(zip(by, split_key(key, len(by)), strict=True)), **by_key[key]}
        for key in sorted(by_key, key=group_order)
    ]


def _by_bin(sums: Sums, name: str) -> Array:
    return np.column_stack([sums.amount(f"{name} {place}") for place in range(BINS)])


def _figures(sums: Sums) -> Figures:
    rows = sums.count()
    gaps = np.abs(_by_bin(sums, "stated") - _by_bin(sums, "happened")).sum(axis=1)
    return {
        "rows": rows,
        "brier": _rounded(ratio(sums.amount("brier"), rows)),
        "log_loss": _rounded(ratio(sums.amount("log_loss"), rows)),
        "calibration_error": _rounded(ratio(gaps, rows)),
        "ruled_out": sums.amount("ruled_out").astype(np.int64),
    }


def _rounded(values: Array) -> Array:
    """To what float32 probabilities can tell, and without a -0."""
    return values.round(6) + 0.0


def _reliability(total: Sums) -> list[dict[str, Any]]:
    rows, stated, happened = (_by_bin(total, name)[0] for name in _IN_EACH_BIN)
    edges = np.arange(BINS + 1) / BINS
    figures = {"from": edges[:-1], "to": edges[1:], "rows": rows.astype(np.int64)}
    figures |= {"stated": _rounded(ratio(stated, rows))} | share("observed", happened, rows)
    return [own for own in records(figures) if own["rows"]]


# Sets


class TrueClasses(NamedTuple):
    names: Categories
    # As a predicted set has its members, where that is known.
    codes: Array | None = None
    # Where not every class is listed, whether the row has a probability for it.
    listed: Array | None = None

    @property
    def labelled(self) -> Array:
        return (~blank(self.names.keys)).take(self.names.codes)


@dataclass
class ClassTotals:
    totals: Totals
    # The labels that are none of the classes, and all that the written sets hold.
    unknown_labels: Counter[str]
    members: set[str] = field(default_factory=set)

    def __add__(self, other: "ClassTotals") -> "ClassTotals":
        self.totals += other.totals
        self.unknown_labels.update(other.unknown_labels)
        self.members |= other.members
        return self


@runtime_checkable
class Recalibrates(Protocol):
    """A predictor that calibrates probabilities in a way of its own."""

    def calibrated(self, prepared: ClassRows) -> Array: ...


class SetMeasure:
    def __init__(self, finder: Finder, measured: Measured[ClassReader]) -> None:
        # Labels are read by name rather than as codes, since one with no class still has its line in the report.
        self.reader = replace(measured.reader, labels="unused")
        self.measured = replace(measured, reader=self.reader)
        fitted, threshold = measured.fitted, measured.threshold
        self._positive = positive_place(threshold)
        learned_route = threshold is not None and threshold.auto_lane is not None
        self._route_columns = route_columns(finder, measured.written, learned_route)
        self._router = Router(fitted) if fitted and learned_route and not measured.written else None

    def request(self) -> Request:
        routes = self._route_columns or ()
        request = self.measured.request(*routes)
        return Request(request.columns, request.numeric, [*request.repetitive, *routes])

    def add(self, chunk: Chunk, rows: ClassRows, slices: Slices) -> ClassTotals:
        truth = TrueClasses(whole(rows.count))
        unknown_labels: Mapping[str, int] = {}
        if self.reader.layout.label is not None:
            slices["classes"] = labels = self.reader.label_names(chunk)
            truth = TrueClasses(labels)
            if self.reader.classes:
                codes, unknown_labels = self.reader.label_reader.codes(chunk, labels)
                truth = TrueClasses(labels, codes, codes >= 0 if self.reader.layout.partial else None)
        slices |= self.measured.gate_cells(rows, truth.codes)

        totals = Totals()
        written = self.read(chunk)
        predicted = []
        if not written and (fitted := cast("SplitPredictor[SetScoring] | None", self.measured.fitted)) is not None:
            prepared = fitted.scoring.prepared(rows)
            predicted = [fitted.scoring.region(prepared, fitted.limits(rows, alpha)) for alpha in fitted.alphas]
            if truth.codes is not None and truth.listed is None and not chunk.faulty:
                labelled, groups = truth.labelled, slices.get("groups")
                for which, probs in ((RAW, rows.probs), (CALIBRATED, _calibrated(fitted, prepared))):
                    if probs is not None:
                        sums = _probability_sums(probs, truth.codes, labelled, groups, self._positive)
                        totals.tables[0, _table_name(which)] = sums
        for level, (sets, outcome) in enumerate(self.outcomes(chunk, rows, truth, written, predicted)):
            totals.add(level, outcome, slices | {"sizes": by_number(sets.sizes)}, rows.example)
        members = {name for _, names in written for name in names.keys.to_pylist()}
        return ClassTotals(totals, Counter(unknown_labels), members)

    def read(self, chunk: Chunk) -> list[tuple[Sets, Categories]]:
        """The written sets of each level, with the names of their members."""
        return [level.sets(chunk, self.reader) for level in self.measured.written]

    def outcomes(
        self,
        chunk: Chunk,
        rows: Rows,
        truth: TrueClasses,
        written: Sequence[tuple[Sets, Categories]],
        predicted: Sequence[Sets],
    ) -> Iterator[tuple[Sets, Outcome]]:
        """For each level, whose sets are either `written` or `predicted`."""
        flags = {"labelled": truth.labelled}
        if (label := self.reader.layout.label) is not None and truth.codes is not None and not chunk.faulty:
            labelled = replace(rows, label=truth.codes, labelled=flags["labelled"])
            note_agreement(chunk, label, labelled)
        if truth.listed is not None:
            flags["listed"] = truth.listed
        if self._route_columns is not None:
            flags |= _read_routes(chunk, *self._route_columns, truth.names)
        elif self._router is not None:
            auto, decisions = self._router.routes(rows, *predicted)
            flags |= {"auto": auto, "right": decisions == truth.codes}
        for sets, members in written:
            yield sets, _set_outcome(sets, labels_held(sets, members, truth.names), flags)
        for sets in predicted:
            covered = np.zeros(rows.count, bool) if truth.codes is None else sets.hold(truth.codes)
            yield sets, _set_outcome(sets, covered, flags)

    def finish(self, totals: ClassTotals, slicing: Slicing, source: Source, run: Run) -> Findings:
        content, sums = self.findings(totals.totals, slicing)
        content |= _probability_report(sums[0].sums, self.reader.classes, list(slicing.by), self._positive)
        threshold = self.measured.threshold
        if threshold is None or threshold.columns.score_column is not None:
            labels = {figures["class"] for figures in content["levels"][0]["classes"]}
            _match_labels_to_members(labels, totals.members, source.name, run)
        elif foreign := sorted(totals.members - {*keys_of(threshold.classes or []), ""}):
            raise DataError(
                f"{source.name}: the sets hold {listed(foreign)}, which the threshold does not know. Check -t"
            )
        elif totals.unknown_labels:
            run.warn(never_covered(totals.unknown_labels))
        return Findings(content, sums)

    def findings(self, totals: Totals, slicing: Slicing) -> Findings:
        sums = totals.by_level(self.measured.alphas)
        levels = [
            level_figures(level, _set_figures, slicing, self.reader.classes) | {"sizes": _by_size(level)}
            for level in sums
        ]
        if (threshold := self.measured.threshold) is not None and threshold.class_alphas:
            (level,) = levels
            level["class_alphas"] = threshold.class_alphas
            for figures in level["classes"]:
                figures["alpha"] = threshold.miss_rate(figures["class"], threshold.alphas[0])
        return Findings({"kind": "sets", "controlled": "coverage", "levels": levels}, sums)

    def check(self, check: Check) -> dict[str, Any]:
        tables = check.sums[0].sums
        # Lists of candidates have no classes.
        by_class = tables["classes"] if "classes" in tables else tables["cells"].total()
        tests, has_routes = coverage_tests(check), self._route_columns is not None
        return _routed_verdict(check.fitted.threshold, tests, by_class, has_routes, check.false_alarm_rate, check.name)


def _calibrated(fitted: Predictor, prepared: ClassRows) -> Array | None:
    """The calibrated probabilities, if the threshold has any."""
    if isinstance(fitted, Recalibrates):
        return fitted.calibrated(prepared)
    return prepared.probs if TEMPERATURE.name in fitted.threshold.params else None


def _set_outcome(sets: Sets, covered: Array, flags: dict[str, Array]) -> Outcome:
    results = {"covered": covered, "empty": sets.sizes == 0, "singleton": sets.sizes == 1}
    return Outcome(flags | results, {"size": sets.sizes.astype(float)})


def _set_figures(sums: Sums) -> Figures:
    rows = sums.count()
    wrong_singletons = sums.count("labelled", "singleton", false=["covered"])
    figures = coverage_figures(sums) | {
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


def _by_size(level: LevelSums) -> list[Slice]:
    return [{"size": int(key), **figures} for key, figures in level.slices("sizes", _set_figures).items()]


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
            note_spelling(run, f"the label {quoted(label)} {near_miss_reason(member)}")
        elif "|" in label and not members.isdisjoint(label.split("|")):
            raise DataError(f"{name}: {quoted(label)} could be one label or several. Pass -t FILE, which tells")
    if not labels or not members or not labels.isdisjoint(members):
        return
    problem = f"no label ({listed(sorted(labels), 3)}) is a class in any set ({listed(sorted(members), 3)})"
    if all(map(str.isdigit, labels)) and not any(map(str.isdigit, members)):
        raise DataError(f"{name}: {problem}. If the labels are class positions, pass -t FILE, which has their order")
    if labels | members <= {"0", "1", "false", "true"} and not all(map(str.isdigit, labels | members)):
        raise DataError(f"{name}: {problem}. If true stands for 1, pass -t FILE, which knows the classes")
    run.warn(f"{problem}. Check --label")


# The gate


def _routed_verdict(
    threshold: Calibration, coverage: list[Test], by_class: Sums, from_columns: bool, level: float, name: str
) -> dict[str, Any]:
    """The gate over coverage and the automatic route. `from_columns` says that the input has a route column."""
    route_tests = list(_route_tests(threshold, by_class))
    untested = None
    if threshold.auto_lane is not None and not route_tests:
        untested = "the error of the automatic route, since no labelled row is marked as routed auto"
    if from_columns and (route := _only_route(threshold, by_class.total())):
        one_file = f"every row is routed {route}, as in one file of predict --review, where coverage is not promised"
        if not route_tests:
            _refuse_if_low(name, one_file, coverage, level)
            return gate(coverage, level)
        coverage = []
        untested = f"coverage, since {one_file}. {_ON_ALL_ROWS}"
    verdict = gate([*coverage, *route_tests], level)
    return verdict | {"untested": untested} if untested and verdict["applies"] else verdict


def _route_tests(threshold: Calibration, by_class: Sums) -> Iterator[Test]:
    """A test for each bound of --max-auto-error that has labelled auto rows. A right decision counts as covered."""
    lane = threshold.auto_lane
    if lane is None or "auto" not in by_class.flags:
        return
    rows = by_class.count("labelled", "auto")
    right = by_class.count("labelled", "auto", "right")
    naming = {"alpha": lane.max_error, "route": AUTO, "slice": "the rows routed auto"}
    target = 1 - lane.max_error
    if rows.any():
        yield Test(naming, target, int(rows.sum()), int(right.sum()), counts_rows=True)
    promised = keys_of(threshold.classes or []) if lane.class_cuts else []
    for name, own_rows, own_right in zip(by_class.keys.to_pylist(), rows.tolist(), right.tolist(), strict=True):
        if own_rows and name in promised:
            own_naming = naming | {"class": name, "slice": f"the rows of class {name} routed auto"}
            yield Test(own_naming, target, own_rows, own_right, counts_rows=True)


def _only_route(threshold: Calibration, whole: Sums) -> str | None:
    """The route of every row, if there is just one and calibration does not explain that."""
    rows, auto = int(whole.count()[0]), int(whole.count("auto")[0])
    if 0 < auto < rows:
        return None
    if (learned := threshold.auto_lane) is not None:
        share = learned.passed / learned.n if auto else 1 - learned.passed / learned.n
        if share**rows >= _UNSURPRISING:
            return None
    return AUTO if auto else REVIEW


def _refuse_if_low(name: str, one_file: str, coverage: list[Test], level: float) -> None:
    """A model that has broken can also send all rows one way, and that must not end in exit 0."""
    if coverage and not gate(coverage, level)["passed"]:
        raise DataError(f"{name}: coverage is low, but --check cannot judge it: {one_file}. {_ON_ALL_ROWS}")


# Raw probabilities, with no threshold


class AccuracyMeasure:
    def __init__(self, measured: Measured[ClassReader]) -> None:
        self.measured, self.reader = measured, measured.reader

    def request(self) -> Request:
        return self.measured.request()

    def add(self, chunk: Chunk, rows: ClassRows, slices: Slices) -> ClassTotals:
        outcome = Outcome({"labelled": rows.labelled, "covered": rows.top_class == rows.label}, {})
        totals = Totals()
        totals.add(0, outcome, slices | {"classes": self.reader.label_names(chunk), "overall": whole(rows.count)})
        totals.tables[0, _table_name(RAW)] = _probability_sums(
            rows.probs, rows.label, rows.labelled, slices.get("groups")
        )
        return ClassTotals(totals, Counter(rows.unknown_labels))

    def finish(self, totals: ClassTotals, slicing: Slicing, source: Source, run: Run) -> Findings:
        sums = totals.totals.by_level([None])
        level = level_figures(sums[0], _accuracy_figures, slicing, self.reader.classes)
        if unknown := totals.unknown_labels:
            labelled = level["overall"]["rows"] - level["overall"]["unlabelled"]
            problem = f"the label {listed(unknown)} has no probability column, in {counted(unknown.total(), 'row')}"
            # A lone probability took its two classes from the first rows, and these labels refute that reading.
            if self.reader.layout.shape == "single" or 2 * unknown.total() > labelled:
                refusal = f"{source.name}: {problem}. Check --label and --probs"
                checks.refuse(checks.WORSE_THAN_NOTHING, refusal, run.allowed)
            run.warn(f"{problem}, which count as having probability 0")
        content = {"kind": "raw_probabilities", "controlled": "accuracy", "levels": [level]}
        return Findings(content | _probability_report(sums[0].sums, self.reader.classes, list(slicing.by)), sums)

    def check(self, check: Check) -> dict[str, Any]:
        return not_applied("raw probabilities promise nothing")


def _accuracy_figures(sums: Sums) -> Figures:
    """With no coverage, which would be taken for that of sets."""
    rows = sums.count()
    return {"rows": rows, "unlabelled": rows - sums.count("labelled")} | share("accuracy", *covered_counts(sums))


def raw_probabilities(finder: Finder) -> Measured[ClassReader] | None:
    """None unless the file has a label and a probability for every class."""
    layout = ClassScores(label=finder.role("label")).with_key(finder.key())
    if layout.label is None or finder.flags.partial:
        return None
    labels = finder.distinct(layout.label)
    found = find_probabilities(finder, labels, layout.taken)
    if found is None:
        return None
    require(
        finder.flags.example is None and finder.flags.weight is None,
        "raw probabilities are judged row by row, and all alike. Leave --example and --weight out, or pass -t FILE",
    )
    layout, classes = name_classes(finder, layout, found, labels)
    return Measured(ClassReader(layout, classes, "optional"), [])
