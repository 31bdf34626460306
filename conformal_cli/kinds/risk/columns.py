"""A file of scored items: which columns hold what, how its rows are read, and which items repeat or are missing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow.compute as pc

from conformal_cli import names as known
from conformal_cli.columns.find_classes import NEGATIVES, match_classes, name_classes, positive_class
from conformal_cli.columns.find_probs import Found, family, find_probabilities
from conformal_cli.columns.finder import Finder, document_key, joined_list, other_labels
from conformal_cli.columns.ids import keys_in
from conformal_cli.columns.labels import LabelReader
from conformal_cli.columns.probabilities import ProbabilityReader, probability_request
from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.draws import combine
from conformal_cli.core.membership import Sets
from conformal_cli.core.ranks import is_among
from conformal_cli.core.rows import ItemRows
from conformal_cli.errors import DataError, counted, listed, pasted, quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.cells import groups_of
from conformal_cli.kinds.kind import Discovery, locate_class_scores, locate_label, some_labels
from conformal_cli.kinds.options import NO_TABLE_FOR_EACH, RANDOM_TIES, Accepted, output_columns, taking
from conformal_cli.kinds.reader import ReaderSettings, check_labels, group_column, read_shared, shared_request
from conformal_cli.kinds.risk.scoring import RISK_METHODS, Items, RiskMethod
from conformal_cli.kinds.steps.scoring import Scored
from conformal_cli.kinds.sums import ExampleCounts, Sums, item_counts, item_outcome
from conformal_cli.layout import Layout, converted
from conformal_cli.options import CalibrateOptions, require
from conformal_cli.schema.calibration import Calibration, Recipe
from conformal_cli.values.arrays import is_list, nulls, to_arrow
from conformal_cli.values.keys import Categories, Vocabulary, category_keys, keys_of

# For each figure, the report's count of the labelled examples that it leaves out.
LEFT_OUT = {"recall": "no_positive", "precision": "none_kept"}
_ONLY_IN_TRUTH = "the labels that only --truth has"


def risk_options(recipe: Recipe) -> Accepted:
    accepted = taking("--delta", "sets()") | output_columns(recipe) | NO_TABLE_FOR_EACH
    if not RISK_METHODS[recipe.method].has_ties:
        accepted[RANDOM_TIES] = f"{recipe.method} has no guarantee with ties=random. Leave it out"
    return accepted


def find_risk(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery[Items]:
    return find_items(finder, shared, RISK_METHODS[options.method or next(iter(RISK_METHODS))])


def find_items(finder: Finder, shared: Layout, method: RiskMethod) -> Discovery[Items]:
    flags = finder.flags
    name = f"--method {method.name}"
    require(flags.score_column is None, f"{name} takes its scores from --probs, where higher means keep")
    require(not flags.partial, f"{name} takes any scores as they are, so --partial has no meaning. Leave it out")
    require(
        flags.example or not method.needs_example,
        f"{name} needs --example COL, the answer or query that each row belongs to",
    )
    layout = converted(shared, Items, example=finder.role("example"))
    _refuse_one_label_for_each_example(finder, layout.example)
    pattern = _indicator_pattern(finder)
    require(not (pattern and flags.positive), "each label has a 0/1 column of its own. Leave --positive out")
    label = None if pattern else finder.role("label", known.ROLES["label"] + known.TRUTH_MARKS)
    taken = {*layout.key, layout.example, label, *(family(finder.names, pattern).columns if pattern else ())}
    labels = some_labels(finder, label)
    found = find_probabilities(finder, labels, {name for name in taken if name is not None})
    if found is None and len(scores := finder.named(known.SCORES)) == 1:
        found = Found("single", scores, None, 2)
    wanted = finder.wanted("label", "the truth") if label is None and not pattern else {}
    if found is None:
        raise finder.missing(wanted | {"the model's scores": ["--probs COLS"]})
    if wanted:
        raise finder.missing(wanted)

    if label is not None and (found.shape == "single" or flags.positive or _is_binary(finder, found, label)):
        layout, classes = _one_class(finder, replace(layout, label=label), found, labels)
        return Discovery(method.name, _with_negatives(finder, layout, label), classes)
    require(
        layout.example is None,
        "a long table (--example) has one score for each row. Name that column with --probs. If the scores are lists, "
        "first give each item a row of its own, as pandas' explode does",
    )
    require(found.shape != "single", "a pattern in --label needs a probability column for each label")
    layout, classes = name_classes(finder, layout, found, [])
    layout = replace(layout, label=label, label_is_position=False)
    if pattern:
        layout = replace(layout, indicators=_indicator_columns(finder, pattern, classes))
    return Discovery(method.name, layout, classes)


def locate_items(finder: Finder, threshold: Calibration, layout: Items) -> Items:
    located = locate_class_scores(finder, threshold, layout)
    _refuse_score_of_another_class(finder, layout, located)
    return located


def locate_marks(finder: Finder, threshold: Calibration, calibrated: Items) -> Items:
    _refuse_another_positive(finder, calibrated)
    _refuse_one_label_for_each_example(finder, calibrated.example and finder.role("example"))
    chosen = finder.flags.label
    if chosen is not None and "*" in chosen and finder.lookup(chosen) is None:
        indicators = _indicator_columns(finder, chosen, threshold.classes or [])
    elif chosen is None and finder.present(calibrated.indicators):
        indicators = tuple(finder.column(name, "one of the threshold's labels") for name in calibrated.indicators)
    else:
        return locate_label(finder, threshold, calibrated)
    return replace(calibrated, label=None, indicators=indicators).with_key(finder.key())


def _with_negatives(finder: Finder, layout: Items, label: str) -> Items:
    classes_are_named = layout.shape == "wide" or layout.order
    if layout.positive is None or layout.label_is_position or (layout.positive in NEGATIVES and not classes_are_named):
        return layout
    return replace(layout, negatives=other_labels(finder, label, layout.positive, may_lack_positives=False))


def _refuse_one_label_for_each_example(finder: Finder, example: str | None) -> None:
    if finder.flags.truth is not None and example is not None and finder.key() == (example,):
        raise finder.error(
            f"--truth is joined on {quoted(example)} alone, so all of its items would get one label. Add the column "
            f"that names the item, as in --id {pasted(joined_list([example, 'COL']))}"
        )


def _is_binary(finder: Finder, found: Found, label: str) -> bool:
    """Whether two score columns are the two sides of one 0/1 label, rather than two tags."""
    if found.count != 2 or is_list(finder.source.schema.field(label).type):
        return False
    labels = set(finder.survey.distinct(label, enough=4))
    return any(labels <= {yes, *no} for yes, no in NEGATIVES.items())


def _one_class(finder: Finder, layout: Items, found: Found, labels: list[str]) -> tuple[Items, list[str]]:
    positive = positive_class(finder, found, labels)
    if found.shape == "single":
        columns = (finder.unique(found.columns[0]),)
        return replace(layout, shape="single", probs=columns, positive=positive, logits=finder.flags.logits), [positive]
    layout, classes = name_classes(finder, layout, found, labels, one_class=True)
    keys = keys_of(classes)
    if layout.label_is_position and finder.flags.positive is None:
        positive = keys[1]
    if positive not in keys:
        raise finder.error(f"the positive class {quoted(positive)} is not one of {listed(classes)}. Correct --positive")
    require(not layout.logits, "with --logits, give the positive class's log-odds as one column in --probs")
    if layout.shape == "wide":
        order = layout.order if layout.label_is_position else ()
        layout = replace(layout, probs=(layout.probs[keys.index(positive)],), order=order)
    return replace(layout, positive=positive), [classes[keys.index(positive)]]


def _indicator_pattern(finder: Finder) -> str | None:
    label = finder.flags.label
    if label is not None:
        return label if "*" in label and finder.lookup(label) is None else None
    if finder.named(known.ROLES["label"]):
        return None
    return next((pattern for pattern in known.INDICATORS if family(finder.names, pattern).count > 1), None)


def _indicator_columns(finder: Finder, pattern: str, classes: list[str]) -> tuple[str, ...]:
    found = family(finder.matching(pattern, "--label"), pattern)
    match = match_classes(found.names or [], classes)
    if odd := sorted(match.missing + match.new):
        raise finder.error(f"{listed(odd)} must have both a score column and a column matching {quoted(pattern)}")
    return tuple(finder.unique(found.columns[place]) for place in match.places)


def _refuse_another_positive(finder: Finder, calibrated: Items) -> None:
    if finder.flags.positive is None:
        return
    given = keys_of([finder.flags.positive])[0]
    require(calibrated.positive is not None, "each label has a score of its own, so --positive has no meaning")
    require(
        given == calibrated.positive or {given, calibrated.positive} <= NEGATIVES.keys(),
        f"this threshold is for the class {quoted(calibrated.positive)}. Leave --positive out, and give that class's "
        "scores and labels as calibration had them",
    )


def _refuse_score_of_another_class(finder: Finder, calibrated: Items, located: Items) -> None:
    """Scores need not be probabilities, so those of another class cannot be turned into the one that was cut."""
    _refuse_another_positive(finder, calibrated)
    is_renamed = list(located.probs) != finder.present(calibrated.probs)
    if calibrated.positive is None or located.shape != "single" or not is_renamed:
        return
    negatives = [*calibrated.negatives, *NEGATIVES.get(calibrated.positive, ())]
    found = find_probabilities(finder, [calibrated.positive, *negatives], located.taken)
    if found is not None and found.names and (named := keys_of(found.names)[0]) in negatives:
        raise finder.error(
            f"{quoted(located.probs[0])} speaks of the class {quoted(named)}, but the cut is on the score of "
            f"{quoted(calibrated.positive)}. Export that score or, if this is it, rename the column"
        )


@dataclass(frozen=True)
class ItemReader(ReaderSettings[Items]):
    @cached_property
    def probabilities(self) -> ProbabilityReader:
        return ProbabilityReader(self.layout, self.classes, independent=True)

    @cached_property
    def label_reader(self) -> LabelReader:
        return LabelReader(self.layout, self.classes)

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        return shared_request(self, probability_request(self.layout), others, passed)

    def extract(self, chunk: Chunk) -> ItemRows:
        layout = self.layout
        rows = self.rows_of(self.probabilities.stored(chunk), len(chunk)) if layout.probs else ItemRows(len(chunk))
        read_shared(self, chunk, rows)
        if self.label_columns:
            rows.marks, rows.labelled, rows.unlisted = self.label_reader.marks(chunk)
            check_labels(self, chunk, rows)
        return rows

    def rows_of(self, stored: Any, count: int) -> ItemRows:
        """From the model's numbers as the input has them, once they are checked."""
        return ItemRows(count, probs=self.probabilities.converted(stored))


def judge_label_sets(
    reader: ItemReader, chunk: Chunk, rows: ItemRows, sets: Sets, members: Categories
) -> tuple[Sums, Array]:
    """The sums of each label, and the counts of each row as `item_outcome` takes them."""
    vocabulary, label = Vocabulary(), reader.layout.label
    vocabulary.add(reader.label_reader.keys)
    labelled = rows.labelled if rows.has_labels else np.zeros(rows.count, bool)
    if label is not None:
        sizes, names = reader.label_reader.label_sets(chunk, label)
        truth = Sets(sizes, vocabulary.add(names.keys)[names.codes])
        labelled = ~nulls(chunk.batch.column(label))
    else:
        truth = Sets.of_marks(rows.marks if rows.has_labels else np.zeros((1, rows.count), bool))
    kept = vocabulary.add(members.keys)[sets.members]
    width = max(len(vocabulary.keys), 1)
    # One entry for each item that is true or kept, or both; the rest add to no figure but the share kept.
    entries = np.concatenate([np.unique(truth.rows * width + truth.members) * 2, (sets.rows * width + kept) * 2 + 1])
    entries.sort()
    first = np.append(True, entries[1:] >> 1 != entries[:-1] >> 1)[: len(entries)]
    positive, is_kept = entries[first] & 1 == 0, entries[np.roll(first, -1)] & 1 == 1
    row, item = np.divmod(entries[first] >> 1, width)
    each = item_counts(~labelled[row], positive, is_kept)
    by_label = item_outcome(each).summed(Categories(item, vocabulary.keys))
    per_row = [np.bincount(row, flags, rows.count).astype(np.int64) for flags in each[2:]]
    return by_label, np.stack([np.full(rows.count, len(reader.classes)), ~labelled, *per_row])


def item_key(finder: Finder, example: str | None, counts_items: bool) -> tuple[str, ...]:
    """The columns that must tell the items apart. Empty where they have no ids, or where a repeat changes nothing."""
    if example is None:
        return ()
    if key := document_key(finder.source):
        return key
    if not counts_items:
        return ()
    ids = [name for name in finder.key() if name != example]
    return (example, *ids) if ids else ()


def repeats_remedy(finder: Finder) -> str:
    remedy = "Keep one row for each item"
    needs_key = finder.flags.truth is not None or document_key(finder.source)
    return remedy if needs_key else f"{remedy} or, if these columns do not tell items apart, pass --id none"


def refuse_repeated_items(name: str, key: Sequence[str], repeats: int, remedy: str) -> None:
    if repeats:
        raise DataError(
            f"{name}: {counted(repeats, 'row')} repeat the {listed(key)} of another, as when two exports or runs are "
            f"joined, and would count twice. {remedy}"
        )


def left_out_phrase(method: str, left_out: int, examples: int) -> str:
    reason = "no positive" if method == "recall" else "nothing kept"
    return f"leaves out {left_out:,} of {counted(examples, 'example')} ({left_out / examples:.1%}) with {reason}"


def warn_of_left_out(method: str, left_out: int, examples: int, may_be_cut_short: bool, run: Run) -> None:
    """A long table with labels of its own `may_be_cut_short`, as a list of the top 20 candidates is."""
    if not left_out:
        return
    warning = f"mean {method} {left_out_phrase(method, left_out, examples)}"
    if method == "recall" and may_be_cut_short:
        warning += ". If they have positives that are not listed, those are lost unseen: give them all in --truth FILE"
    run.warn(warning)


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
    chunk = Chunk(source.unmatched_truth([example, *by]), _ONLY_IN_TRUTH, decimal=source.decimal)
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
    missed = is_among(keys, np.sort(examples))
    chunk.batch = pc.filter(chunk.batch, to_arrow(missed))
    return Unlisted(chunk, keys[missed]) if missed.any() else None
