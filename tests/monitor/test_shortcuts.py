"""What is done in a quicker way gives what the plain way gives."""

import math
from collections import deque

import numpy as np
import pytest

from conformal_cli.core import bets
from conformal_cli.core.ranks import at_rank
from conformal_cli.core.tracking import LevelTracker
from conformal_cli.monitor.sequence import Series

ROWS = 3000
SCORES = {
    "steady": lambda rng: rng.normal(size=ROWS),
    "falling": lambda rng: rng.normal(size=ROWS) - np.arange(ROWS) / 50,
    "jumping": lambda rng: rng.normal(size=ROWS) + np.arange(ROWS) // 400 % 2 * 9,
    "tied": lambda rng: rng.choice([0, 1, 2, np.inf], ROWS, p=[0.6, 0.3, 0.08, 0.02]),
}


@pytest.mark.parametrize("first_scores", [0, 200])
@pytest.mark.parametrize("kind", SCORES)
def test_an_online_limit_is_a_rank_of_the_whole_window(kind, first_scores):
    rng = np.random.default_rng(0)
    scores, first = SCORES[kind](rng).tolist(), rng.normal(size=first_scores).tolist()
    window, level, expected = deque(first, 200), 0.1, []
    for score in scores:
        expected.append(at_rank(sorted(window), math.ceil((len(window) + 1) * (1 - level) - 1e-9)))
        level += 0.01 if score <= expected[-1] else -0.09
        window.append(score)
    tracker = LevelTracker(0.1, 0.1, window=deque(first, 200))
    limits = tracker.follow((score, turn, 0.01, -0.09, score) for turn, score in enumerate(scores))
    assert limits[:-1] == expected
    assert [tracker.limit_at(level) for level in (0, 0.999, 1)] == [math.inf, min(window), -math.inf]


TIMES = {
    "rising": lambda rng: np.arange(ROWS),
    "tied": lambda rng: np.sort(rng.integers(-9, 9, ROWS)),
    "all one": lambda rng: np.zeros(ROWS, np.int64),
    "far apart and close together": lambda rng: rng.choice([-(2**62), 2**62], ROWS) + rng.integers(0, 50, ROWS),
    "fractions": lambda rng: rng.integers(-9, 9, ROWS) / 4,
}


@pytest.mark.parametrize("kind", TIMES)
def test_rows_go_by_time_then_hash_then_place(kind):
    rng = np.random.default_rng(0)
    times = TIMES[kind](rng)
    hashes = rng.choice(rng.integers(0, 2**63, 20, np.uint64) * 2, ROWS) + rng.integers(0, 4, ROWS, np.uint64)
    series = Series(hashes, times, {"place": np.arange(ROWS)})
    np.testing.assert_array_equal(series.in_order().values["place"], np.lexsort((hashes, times)))


@pytest.mark.parametrize("bound", [1e-9, 0.15, 0.999])
def test_loss_evidence_survives_long_runs_of_misses_and_of_none(bound, monkeypatch):
    monkeypatch.setattr(bets, "_PART", 700)
    rates = np.repeat([0, 1, 0, 1], [500, 400, 900, 100])
    by_bet, expected = np.full(len(bets._STAKES), -np.inf), []
    for number, rate in enumerate(rates):
        unstaked = 365 / (366 + number)
        by_bet = np.logaddexp(by_bet, np.log(bets._SHARES * unstaked / (365 + number)))
        by_bet += np.log1p(bets._STAKES * (rate / bound - 1))
        expected.append(np.logaddexp.reduce([*by_bet, np.log(unstaked)]))
    np.testing.assert_allclose(bets.loss_evidence(rates, bound, 99).log_wealth, expected, rtol=1e-6, atol=1e-6)
