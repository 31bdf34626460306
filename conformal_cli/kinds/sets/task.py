"""Sets: score the true class, and keep every class whose score would be within its limit."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.membership import Sets
from conformal_cli.core.ranks import exact, rows_needed
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import subtraction_loss, with_tie_slack
from conformal_cli.kinds.cells import class_slots
from conformal_cli.kinds.method import Param
from conformal_cli.kinds.sample import Candidate, Sample
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.sets.learning import cluster_classes, fit_temperature, tempered
from conformal_cli.kinds.sets.methods import SET_METHODS, SetMethod, Settings, for_pooled_classes
from conformal_cli.kinds.sets.order import places_in_order
from conformal_cli.kinds.sets.regions import Grid, all_scores, prediction_sets, true_scores
from conformal_cli.kinds.task import Task
from conformal_cli.options import CalibrateOptions
from conformal_cli.roles import SCORE
from conformal_cli.schema.calibration import Entry, Recipe

TEMPERATURE = Param("temperature", 1.0, least=1e-3, words=("fit",))
CLUSTERS = Param("clusters", 1, least=1)
_MOST_UNSCORED_LABELS = 1000


class SetTask(Task[Sets, SetMethod]):
    method_type = SetMethod
    methods: ClassVar[dict[str, SetMethod]] = SET_METHODS
    cost_name = "mean set size"
    cost_figure = "mean_set_size"

    def __init__(self, recipe: Recipe, method: SetMethod) -> None:
        super().__init__(recipe, method)
        self._settings = Settings(recipe.params, self.learned, places_in_order(recipe))
        self._temperature = recipe.params.get(TEMPERATURE.name, 1)
        self._slots = class_slots(recipe)
        self.slack_unit, self.multiplies = method.slack_unit, method.multiplies

    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        if (given := rows.numbers.get(SCORE.name)) is not None:
            return {None: given - 1 if self.method.complement else given}
        probs = self.prepared(rows).probs
        assert probs is not None and rows.label is not None
        return {None: true_scores(self.method, self._settings, probs, self._draws(rows, stage), rows.label)}

    def prepared(self, rows: Rows) -> Rows:
        if self._temperature == 1 or rows.probs is None:
            return rows
        return replace(rows, probs=tempered(rows.probs, float(self._temperature), self.recipe.columns.logits))

    def region(self, rows: Rows, limits: LevelLimits) -> Sets:
        assert rows.probs is not None
        draws = self._draws(rows, Purpose.PREDICTION)
        grid = Grid(rows.first_cells, self._slots)
        return prediction_sets(self.method, self._settings, rows.probs, draws, grid, limits[None])

    def as_marks(self, region: Sets) -> Array:
        return region.marks(len(self.recipe.classes or ()))

    def every_score(self, rows: Rows) -> Array:
        """Of shape (classes, rows)."""
        probs = self.prepared(rows).probs
        assert probs is not None
        return all_scores(self.method, self._settings, probs, self._draws(rows, Purpose.PREDICTION))

    def _draws(self, rows: Rows, stage: Purpose) -> Array | None:
        if rows.draw_keys is None or not self.recipe.randomised:
            return None
        if self.recipe.draws == "output":
            # Equal outputs must get one draw at calibration and at prediction, or a whole tie could fall outside.
            stage = Purpose.OUTPUT
        return uniform(self.recipe.seed, stage, rows.draw_keys)

    def notes(self, rows: Rows, options: CalibrateOptions) -> dict[str, Array]:
        notes = super().notes(rows, options)
        if self.recipe.randomised and rows.draw_keys is not None:
            notes["draw_keys"] = rows.draw_keys
        if options.max_auto_error is not None:
            truth = self.truth(rows)
            notes["top_class"] = rows.top_class.astype(np.int32)
            notes["wrong"] = (notes["top_class"] != truth) | (truth < 0)
        return notes

    def truth(self, rows: Rows) -> Array:
        """Each row's label as sets name their members; negative where no set can hold it."""
        assert rows.label is not None
        return rows.label

    def file_fields(self, scored: Scored, tuning: Rows | None, options: CalibrateOptions, name: str) -> dict[str, Any]:
        unscored = sorted(label for label, _ in scored.unknown_labels.most_common(_MOST_UNSCORED_LABELS))
        return {"columns": replace(self.recipe.columns, unscored_labels=tuple(unscored))}

    def needs_tuning(self, options: CalibrateOptions) -> bool:
        asked = self._temperature == "fit" or options.clustered or options.max_auto_error is not None
        return asked or super().needs_tuning(options)

    def tuned(self, tuning: Rows, options: CalibrateOptions) -> Recipe:
        """With no tuning rows, each learned thing takes its neutral value."""
        assert tuning.label is not None
        recipe = super().tuned(tuning, options)
        if self._temperature == "fit":
            temperature = 1.0
            if tuning.probs is not None and (tuning.label >= 0).any():
                temperature = fit_temperature(tuning.probs, tuning.label, recipe.columns.logits)
            recipe = recipe.changed(params=recipe.params | {TEMPERATURE.name: temperature})
        if not options.clustered:
            return recipe
        scores = SetTask(recipe, self.method).scores(tuning, Purpose.CALIBRATION)[None]
        wanted = int(recipe.params[CLUSTERS.name]) if CLUSTERS.name in recipe.params else None
        fewest_rows = rows_needed(exact(max(options.alpha)))
        clusters = cluster_classes(scores, tuning.label, len(recipe.classes or ()), fewest_rows, wanted)
        return recipe.changed(clusters=clusters.tolist())

    def candidates(self, sample: Sample, with_distribution: bool) -> list[Candidate]:
        methods = [self.methods[name] for name in dict.fromkeys(self._instead_of(name) for name in self.methods)]
        methods = [method for method in methods if not method.ordered]
        candidates = [Candidate.of(self.recipe, method, {}) for method in methods]
        candidates += [Candidate.of(self.recipe, method, params) for method in methods for params in method.variants]
        if TEMPERATURE.name not in self.recipe.params and not self.recipe.columns.partial:
            candidates.append(Candidate.of(self.recipe, methods[0], {TEMPERATURE.name: "fit"}))
        return candidates

    def _instead_of(self, name: str) -> str:
        return for_pooled_classes(name) if self.recipe.per_class and self.recipe.pool_rare else name

    def costs(self, region: Sets, rows: Rows, alpha: float) -> Array:
        return region.sizes

    def trial(self, region: Sets, rows: Rows, alpha: float) -> dict[str, Array]:
        covered = region.hold(self.truth(rows))
        return {"coverage": covered, "mean_set_size": region.sizes, "singleton_rate": region.sizes == 1}

    def limit(self, entry: Entry) -> float:
        if not self.method.complement or math.isinf(entry.threshold):
            return entry.threshold
        if entry.probability is not None and (not self.ready_made or entry.tracking):
            return -entry.probability
        return entry.threshold - 1 + subtraction_loss(entry.threshold)

    def shown(self, limit: float) -> dict[str, Any]:
        if not self.method.complement or math.isinf(limit):
            return {"threshold": limit, "probability": None}
        threshold = round(1 + limit, 15) if limit < -1e-6 else 1 + limit
        return {"threshold": threshold, "probability": 0.0 - limit}

    def with_slack(self, values: Array) -> Array:
        return with_tie_slack(values, self.method.slack_unit)

    def as_compared(self, scores: Array) -> Array:
        return -self.with_slack(-scores)

    def watched(self, scores: Scores) -> Array:
        # Ready-made scores are 1 - p whether or not their method was named.
        return scores[None] + 1 if self.method.complement and self.ready_made else scores[None]
