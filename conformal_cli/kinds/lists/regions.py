"""The set formulas over lists of candidates. A set's members are places in its row's list."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.lazy import lazy
from conformal_cli.core.limits import Limits
from conformal_cli.core.membership import Ragged, Sets
from conformal_cli.kinds.lists.candidates import Lists
from conformal_cli.kinds.sets.candidates import BLOCK_ROWS, Candidates
from conformal_cli.kinds.sets.methods import SetMethod, Settings
from conformal_cli.kinds.sets.regions import within_limits

# Working on this many entries at a time keeps the temporary arrays in the cache.
_BLOCK_ENTRIES = 2**16


@dataclass(frozen=True)
class _Block(Ragged):
    probs: Array
    draws: Array | None

    @lazy
    def top(self) -> Array:
        return self.reduced(np.maximum, self.probs).astype(np.float64)

    @lazy
    def runner_up(self) -> Array:
        """0 in a list of one, as if the classes that it leaves out had no probability."""
        is_top = self.probs == np.repeat(self.top, self.sizes)
        below = self.reduced(np.maximum, self.probs * ~is_top)
        return np.where(self.reduced(np.add, is_top.astype(np.int32)) > 1, self.top, below)


def _scored_blocks(
    method: SetMethod, settings: Settings, lists: Lists, draws: Array | None
) -> Iterator[tuple[slice, _Block, Array]]:
    """Each block's rows, and the score of each of its entries."""
    for rows, entries in lists.blocks(_BLOCK_ENTRIES, BLOCK_ROWS):
        block = _Block(lists.sizes[rows], lists.probs[entries], None if draws is None else draws[rows])
        if not method.ranked:
            # Only a method that learns looks at a candidate's class, and lists take none of those.
            yield rows, block, method.score(Candidates(block, block.rows, np.empty(0, int), block.probs), settings)
            continue
        class_places = lists.class_places[entries]
        ranked = Candidates.in_rank_order(block, block.rows, class_places, block.probs)
        starts = block.starts.take(block.rows)
        in_class_order = np.empty(len(starts))
        in_class_order[starts + ranked.label] = method.score(ranked, settings)
        yield rows, block, in_class_order.take(starts + class_places)


def true_scores(method: SetMethod, settings: Settings, lists: Lists, draws: Array | None, places: Array) -> Array:
    """Each row's score for its truth; infinite where that is not listed (a negative place)."""
    scores = np.full(len(places), np.inf)
    for rows, block, entry_scores in _scored_blocks(method, settings, lists, draws):
        listed = np.flatnonzero(places[rows] >= 0)
        scores[listed + rows.start] = entry_scores[block.starts[listed] + places[rows][listed]]
    return scores


def prediction_sets(
    method: SetMethod, settings: Settings, lists: Lists, draws: Array | None, cells: Array | None, limits: Limits
) -> Sets:
    sizes = np.zeros(len(lists.sizes), np.int64)
    members = [np.empty(0, np.int32)]
    for rows, block, scores in _scored_blocks(method, settings, lists, draws):
        entry_rows = block.rows + rows.start
        inside = within_limits(method, scores, limits, 0 if cells is None else cells[entry_rows], entry_rows)
        member_rows, places = block.located(np.flatnonzero(inside))
        sizes[rows] = np.bincount(member_rows, minlength=len(block.sizes))
        members.append(places.astype(np.int32))
    return Sets(sizes, np.concatenate(members))
