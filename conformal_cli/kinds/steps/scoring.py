"""The pass that scores the calibration rows, and what it keeps of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.checks import Agreement
from conformal_cli.columns.ids import count_repeats, dependent_rows, keys_to_count
from conformal_cli.columns.selection import model_column
from conformal_cli.core import Array
from conformal_cli.core.calibrators import EXAMPLES, TIE_DRAWS, WEIGHTS, Scores
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.rows import ClassRows, NumberRows, Rows
from conformal_cli.core.ties import to_float32
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.cells import recipe_groups, too_many_cells
from conformal_cli.kinds.steps.checking import check_calibration, sample_of
from conformal_cli.kinds.steps.provenance import Digester, count_models
from conformal_cli.kinds.steps.tuning import Tuned
from conformal_cli.kinds.table import spec_of
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Recipe
from conformal_cli.values.keys import Categories, Vocabulary

# Past this many different unknown labels, only the commonest of each chunk are counted.
_MOST_UNKNOWN_LABELS = 10_000
_FEWEST_TUNING_ROWS = 10
_PREVIEW_ROWS = 64
_PREVIEW_NUMBERS = 1000


@dataclass(frozen=True)
class Scored:
    """`scores` and `extras` have a row on their last axis; the other fields are about the rows as they were read."""

    count: int
    scores: Scores
    extras: dict[str, Array]
    groups: Categories | None
    unknown_labels: Counter[str] = field(default_factory=Counter)
    # A few whole rows, on which to try the finished threshold.
    preview: Rows | None = None
    # A chunk at a time: the rows' keys, and a sample of them for the checks.
    ids: list[Array | range] = field(default_factory=list)
    samples: list[Rows] = field(default_factory=list)
    has_negative_labels: bool = False
    # Once the pass is over: the input's name, how many rows repeat an id, and how the sample agrees with the model.
    name: str = ""
    repeated_ids: int = 0
    agreement: Agreement | None = None

    def take(self, chosen: Array) -> "Scored":
        return replace(
            self,
            count=len(chosen),
            scores={name: array[..., chosen] for name, array in self.scores.items()},
            extras={name: array[chosen] for name, array in self.extras.items()},
            groups=self.groups and self.groups[chosen],
        )

    @classmethod
    def gathered(cls, parts: Iterable["Scored"], by: Sequence[str]) -> "Scored":
        scores: dict[str | None, list[Array]] = defaultdict(list)
        extras: dict[str, list[Array]] = defaultdict(list)
        vocabulary, codes = Vocabulary(), []
        whole = cls(0, {}, {}, None)
        for part in parts:
            for name, array in part.scores.items():
                scores[name].append(array)
            for name, array in part.extras.items():
                extras[name].append(array)
            if part.groups is not None:
                codes.append(vocabulary.add(part.groups.keys)[part.groups.codes])
            if len(vocabulary.keys) > limits.CELLS:
                raise too_many_cells(by, len(vocabulary.keys))
            crowded = len(whole.unknown_labels) > _MOST_UNKNOWN_LABELS
            whole.unknown_labels.update(dict(part.unknown_labels.most_common(100 if crowded else None)))
            whole.ids.extend(part.ids)
            whole.samples.extend(part.samples)
            whole = replace(whole, has_negative_labels=whole.has_negative_labels or part.has_negative_labels)
            whole = replace(whole, count=whole.count + part.count, preview=whole.preview or part.preview)
        groups = Categories(np.concatenate(codes), vocabulary.keys) if codes else None
        return replace(whole, scores=_joined(scores), extras=_joined(extras), groups=groups)


def _joined(columns: dict[Any, list[Array]]) -> dict[Any, Array]:
    # Each list is let go as it is joined, so that only one column is held twice.
    return {name: np.concatenate(columns.pop(name), axis=-1) for name in list(columns)}


# It is given a chunk's rows, with and without labels. It may run in another process, so it must hold no source.
Scorer = Callable[[Any], Scored]


def with_scores(recipe: Recipe, rows: Rows, scores: Scores, outputs: Array | None = None) -> Scored:
    """The scores with each row's weight, example, draw and group. `outputs` are for `drift` to compare with."""
    if rows.weights is not None:
        scores[WEIGHTS] = rows.weights
    if rows.example is not None:
        scores[EXAMPLES] = rows.example
    if rows.tie_keys is not None:
        scores[TIE_DRAWS] = uniform(recipe.seed, Purpose.CALIBRATION_TIES, rows.tie_keys)
    # Ready-made scores come without the model's output.
    extras = {} if outputs is None or recipe.columns.score_column is not None else {"output": to_float32(outputs)}
    groups = recipe_groups(recipe, rows.by)
    return Scored(rows.count, scores, extras, groups and groups.used(), Counter(rows.unknown_labels))


def score_rows(tuned: Tuned, score: Scorer, options: CalibrateOptions, run: Run) -> Scored:
    """Score every row that is not for tuning, and put a sample of them to the checks."""
    source = tuned.finder.source
    scored = scan_scores(tuned, score, run, model_column(tuned.finder))
    agreement = check_calibration(source.name, tuned.recipe, scored.samples, run)
    repeats = _repeated_ids(source, tuned.recipe, scored, options)
    require_rows(scored)
    if tuned.rows is not None and tuned.rows.count < _FEWEST_TUNING_ROWS:
        few = counted(tuned.rows.count, "row")
        run.warn(f"only {few} could be set aside for tuning, so little was learned. Add rows")
    return replace(scored, agreement=agreement, repeated_ids=repeats)


def require_rows(scored: Scored) -> None:
    if not scored.count:
        raise DataError(f"{scored.name} has no usable rows left to calibrate on. Add labelled rows")


def scan_scores(tuned: Tuned, score: Scorer, run: Run, model: str | None = None) -> Scored:
    """The values of the `model` column are counted on the way."""
    recipe, reader, source = tuned.recipe, tuned.reader, tuned.finder.source
    digester = Digester.of(spec_of(recipe))
    tuning_cut = tuned.sample.cut if tuned.sample else None
    # In a long table the unit is the example, whatever ids its items have.
    key = recipe.columns.key if recipe.columns.example is None else ()

    def score_chunk(chunk: Chunk) -> Scored:
        rows = chunk.checked(reader.extract)
        if rows.has_labels:
            chunk.tally["unlabelled"] += rows.count - int(np.count_nonzero(rows.labelled))
        if model is not None:
            count_models(chunk, model, rows.labelled)
        sample = sample_of(rows, chunk)
        if tuning_cut is not None:
            rows = rows.take(uniform(recipe.seed, Purpose.TUNING, rows.keys) >= tuning_cut)
        if chunk.selected_before_in_file < limits.RECOGNISED_ROWS:
            chunk.tally["digest"] += digester(chunk)
        ids = [keys_to_count(chunk, key)] if key else []
        preview = None if chunk.selected_before_in_file else _preview(rows.with_labels())
        return replace(score(rows), ids=ids, samples=[sample], preview=preview)

    request = reader.request(*recipe.columns.key, model)
    return replace(Scored.gathered(scan(source, request, score_chunk, run), recipe.columns.by), name=source.name)


def _preview(rows: Rows) -> Rows | None:
    """A few rows, on which to try the threshold."""
    if rows.count and isinstance(rows, ClassRows):
        return rows.take(np.arange(min(rows.count, _PREVIEW_ROWS)))
    if rows.count and isinstance(rows, NumberRows):
        # Plain numbers cost little, so more of them are taken, from all over the chunk.
        return rows.take(np.arange(0, rows.count, max(rows.count // _PREVIEW_NUMBERS, 1)))
    return None


def _repeated_ids(source: Source, recipe: Recipe, scored: Scored, options: CalibrateOptions) -> int:
    repeats = count_repeats(scored.ids)
    if repeats and (recipe.delta or options.max_auto_error):
        needed_by = "--delta" if recipe.delta else "--max-auto-error"
        raise dependent_rows(source.name, recipe.columns.key, repeats, needed_by, joined=bool(source.join.key))
    if repeats and recipe.breaks_ties:
        raise DataError(
            f"{source.name}: {counted(repeats, 'row')} repeat the {listed(recipe.columns.key)} of another, but "
            "ties=random needs a draw for each row. Name a key that tells rows apart with --id"
        )
    return repeats
