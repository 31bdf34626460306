"""Sets in SQL, for the methods whose score rises as a class's own probability falls."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.membership import top_classes
from conformal_cli.kinds.level_columns import AUTO, DECISION, REVIEW, ROUTE
from conformal_cli.kinds.predictor import SplitPredictor
from conformal_cli.kinds.sets.methods import least_probability
from conformal_cli.kinds.sets.scoring import CLUSTERS, TEMPERATURE, Router, SetScoring
from conformal_cli.queries.form import CLASS_KEYS, Added, ClassTerms, Cuts, Sql, Translation
from conformal_cli.queries.terms import Term, call, case, clipped, count_true, greatest, total

# Some engines raise an error where EXP would give 0.
_LEAST_EXPONENT = -700.0


def _added(translation: Translation) -> Added:
    terms = ClassTerms(translation, independent=False)
    return Added(dict(_SetTerms(translation, terms).columns()), terms.dropped)


class _SetTerms:
    def __init__(self, translation: Translation, terms: ClassTerms) -> None:
        self.query, self.threshold, self.layout = translation.query, translation.threshold, terms.layout
        self.levels, self.route = translation.levels, translation.route
        self.fitted: SplitPredictor[SetScoring] = translation.fitted
        self.terms = terms

    def columns(self) -> Iterator[tuple[str, Term]]:
        by_level = [self._inside(alpha) for alpha, _ in self.levels]
        for inside, (_, suffix) in zip(by_level, self.levels, strict=True):
            yield from self.terms.set_columns(inside, suffix)
        if self.threshold.auto_lane is not None:
            auto, decision = self._learned_route(by_level[0])
        elif self.route:
            auto = self.query.step("sole", count_true(by_level[-1]).equals(1))
            decision = case((auto, self._first(by_level[-1])))
        else:
            return
        yield ROUTE, case((auto, AUTO), otherwise=REVIEW)
        yield DECISION, decision

    def _inside(self, alpha: float) -> list[Term]:
        scoring = self.fitted.scoring

        def marks(probs: Array, prepare: bool) -> Array:
            rows = scoring.prepared(self.terms.rows(probs)) if prepare else self.terms.rows(probs)
            return scoring.region(rows, self.fitted.limits(rows, alpha)).marks(len(self.terms.classes))

        if self._is_single or self._temperature == 1:
            return self._passing(lambda probs: marks(probs, prepare=True))
        return self._reaching(self._tempered, lambda probs: marks(probs, prepare=False))

    def _passing(self, rule: Callable[[Array], Array]) -> list[Term]:
        """As `passing`, also where a class's probability is not in a column of its own."""
        if self._is_single:
            return [self._passing_by_one_column(rule, place) for place in range(len(self.terms.classes))]
        if self.layout.logits and not self.layout.partial:
            return self._reaching(self._probs, rule)
        return self.terms.passing(rule)

    def _passing_by_one_column(self, rule: Callable[[Array], Array], place: int) -> Term:
        terms = self.terms
        (number,) = terms.stored
        at_ends = terms.reader.converted(np.array([[0.0, 1.0]]))[place]

        def passes(values: Array) -> Array:
            return rule(terms.reader.converted(values))[[place]]

        if at_ends[1] > at_ends[0]:
            return number >= terms.cut(0, terms.cuts(passes, 1)[0])
        return number < terms.cut(0, terms.cuts(lambda values: ~passes(values), 1)[0])

    def _reaching(self, probs: Sequence[Term], rule: Callable[[Array], Array]) -> list[Term]:
        """For probabilities that the query works out."""
        cuts = Cuts.of(rule, (len(probs), len(self.terms.first_cells)), 0.0, 2.0).wide
        return [p >= self.terms.of_group("cut", own) for p, own in zip(probs, cuts, strict=True)]

    @property
    def _is_single(self) -> bool:
        return self.layout.shape == "single"

    @property
    def _temperature(self) -> float:
        return float(self.threshold.params.get(TEMPERATURE.name, 1))

    @cached_property
    def _probs(self) -> list[Term]:
        if not self.layout.logits:
            return self.terms.stored
        return [_exp(log) for log in self.terms.stored] if self.layout.partial else self._softmax(self.terms.stored)

    @cached_property
    def _tempered(self) -> list[Term]:
        least = least_probability(self.layout.logits)
        logs = [call("LN", clipped(p, least, None)) / self._temperature for p in self._probs]
        return self._softmax([self.query.step("log", log) for log in logs])

    def _softmax(self, logits: Sequence[Term]) -> list[Term]:
        step = self.query.step
        top = step("top_logit", greatest(logits))
        weights = [step("weight", _exp(logit - top)) for logit in logits]
        # Only a rejected row has a sum below 1, and that must not divide by 0.
        whole = step("weights", clipped(total(weights), 1.0, None))
        return [step("probability", weight / whole) for weight in weights]

    def _learned_route(self, smallest_set: list[Term]) -> tuple[Term, Term]:
        router = Router(self.fitted)
        count = len(self.terms.first_cells)
        has_rows = np.broadcast_to(
            router.in_calibrated_group(self.terms.rows(np.ones((len(self.terms.classes), count)))), count
        )
        confident = self._passing(lambda probs: probs.astype(np.float32) >= router.cuts[:, None])
        is_top = self._is_top()
        decision = self._first(is_top)
        auto = case(*zip(is_top, confident, strict=True))
        if self.threshold.per_class:
            in_set = self.query.step("top_in_set", case(*zip(is_top, smallest_set, strict=True)))
            auto, decision = auto & in_set, case((in_set, decision))
        return auto & self.terms.of_group("calibrated", has_rows), decision

    def _is_top(self) -> list[Term]:
        if self._is_single:
            return self._passing(lambda probs: top_classes(probs) == np.arange(len(probs))[:, None])
        narrow = [self.query.step("narrow", p.rounded_to_float32()) for p in self._probs]
        top = self.query.step("top", greatest(narrow))
        return [p.equals(top) for p in narrow]

    def _first(self, conditions: Sequence[Term]) -> Term:
        return case(*zip(conditions, self.terms.classes, strict=True))


def _exp(exponent: Term) -> Term:
    return case((exponent > _LEAST_EXPONENT, call("EXP", exponent)), otherwise=0.0)


SQL = Sql(
    _added,
    methods=("lac", "pas"),
    column_keys=CLASS_KEYS,
    keys=("clusters", "priors", "auto_lane"),
    params=(TEMPERATURE.name, CLUSTERS.name),
)
