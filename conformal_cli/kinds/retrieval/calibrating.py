"""Calibrating retrieval: choose how items are rated, and cut at a rank of the examples' best positives."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.evidence import FEWEST_TRIALS, clear_winner
from conformal_cli.core.limits import Limits
from conformal_cli.core.ranks import at_rank, conformal_rank, exact, numbered
from conformal_cli.core.rows import ItemRows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.promise import WHOLE_LIST
from conformal_cli.kinds.retrieval.methods import AUTO_SCORE, HIT_METHODS, MERITS, SCORE, HitCuts, Merit, merits_among
from conformal_cli.kinds.risk.calibrating import refuse_divided_examples, require_negatives, score_items, whole_examples
from conformal_cli.kinds.risk.cuts import item_arrays
from conformal_cli.kinds.risk.methods import RiskMethod
from conformal_cli.kinds.steps.fitting import finish, split_conformal
from conformal_cli.kinds.steps.review import OutOfReach, require_enough_rows
from conformal_cli.kinds.steps.scoring import score_rows
from conformal_cli.kinds.steps.tuning import set_aside, tuning_share
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration

_MOST_TUNING_ITEMS = 500_000


def calibrate_retrieval(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    method, params = HIT_METHODS[plan.recipe.method], plan.recipe.params
    chooses = params[SCORE.name] == AUTO_SCORE
    tuned = set_aside(plan, run, tuning_share(plan.recipe, chooses), _MOST_TUNING_ITEMS)
    if chooses and tuned.rows is not None:
        params = params | {SCORE.name: _best_merit(method, tuned.rows, options.alpha)}
        tuned = tuned.with_recipe(tuned.recipe.changed(params=params))
    recipe, merit = tuned.recipe, MERITS[str(params[SCORE.name])]

    scored = score_rows(tuned, partial(score_items, recipe), options, run)
    # A hit rests on the positives, but it also needs the examples that have none.
    if run.tally["rejected"]:
        require_negatives(scored, run)
    scored = whole_examples(tuned, scored, merit is MERITS["rank"], run)
    refuse_divided_examples(recipe, scored)

    fit = split_conformal(recipe, scored, (None,), method.calibrator(merit), options.alpha, tuned.rows)
    problem = "no positive item is listed in {count} examples ({share})"
    OutOfReach(problem, "Retrieve more items for each", from_lists=True).review(fit, run)
    require_enough_rows(fit, "examples", f"Those examples get {WHOLE_LIST}", run, no_limit=method.unseen_limit)
    return finish(tuned, fit, None, run)


def _best_merit(method: RiskMethod, tuning: ItemRows, alphas: Sequence[float]) -> str:
    assert tuning.example is not None
    winner = 0
    if len(numbered(tuning.example)[1]) >= FEWEST_TRIALS:
        winner = clear_winner(np.array([_items_kept(method, merit, tuning, alphas) for merit in MERITS.values()]))
    return list(MERITS)[winner]


def _items_kept(method: RiskMethod, merit: Merit | None, tuning: ItemRows, alphas: Sequence[float]) -> Array:
    """How many items each tuning example keeps, averaged over the levels."""
    assert tuning.example is not None
    codes, _ = numbered(tuning.example)
    merits = merits_among(merit, tuning.example, tuning.probs[0], slice(None))
    # At the usual rank: so few examples could seldom show that the lists are long enough.
    scores = np.sort(-HitCuts(merit).positives(item_arrays(tuning)).highest(slice(None)))
    cuts = [-at_rank(scores, conformal_rank(len(scores), exact(alpha))) for alpha in alphas]
    kept = [method.keeps(merits, Limits(np.array([cut])), np.zeros(1, int)) for cut in cuts]
    return np.bincount(codes, np.mean(kept, axis=0))
