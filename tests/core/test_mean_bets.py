"""The betting bounds keep their level, and are tighter where values vary little."""

import numpy as np
import pytest

from conformal_cli.core.certify import loss_budget, raised_by_bets, recall_cut
from conformal_cli.core.evidence import bounded_mean_interval, loss_is_below
from conformal_cli.core.ranks import exact

# Each has the mean 0.1.
LOSSES = {
    "all or nothing": lambda rng, shape: 1.0 * (rng.random(shape) < 0.1),
    "steady": lambda rng, shape: rng.beta(5, 45, shape),
    "steady but for rare disasters": lambda rng, shape: np.where(rng.random(shape) < 0.02, 1, 0.08 / 0.98),
}


@pytest.mark.parametrize("draw", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("count", [20, 100, 1000])
def test_the_bounds_keep_their_level(draw, count):
    losses = draw(np.random.default_rng(0), (1500, count))
    assert np.mean([loss_is_below(own, 0.1, 0.1) for own in losses]) <= 0.1
    low, high = bounded_mean_interval(losses.sum(axis=1), (losses**2).sum(axis=1), np.full(1500, count))
    assert max((low > 0.1).mean(), (high < 0.1).mean()) <= 0.025


def test_steady_values_get_a_narrow_interval():
    values = LOSSES["steady"](np.random.default_rng(0), 1000)
    steady, jumpy = (
        np.ptp(bounded_mean_interval(np.array([values.sum()]), np.array([squares]), np.array([1000])))
        for squares in ((values**2).sum(), values.sum())
    )
    assert steady < 0.4 * jumpy


def test_bets_raise_the_cut_of_steady_examples_but_not_past_the_target():
    scores, examples = np.random.default_rng(0).random(20_000), np.arange(20_000) // 200
    shares = np.full(20_000, 1 / 200)
    cut = recall_cut(scores, shares, loss_budget(100, exact(0.1), 0.1, whole=False))
    assert cut + 0.005 < raised_by_bets(cut, scores, shares, examples, 0.1, 0.025) < 0.1
