"""What calibration keeps of its rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.checks import Agreement
from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.cells import too_many_cells
from conformal_cli.values.keys import Categories, Vocabulary

# Past this many different unknown labels, only the commonest of each chunk are counted.
_MOST_UNKNOWN_LABELS = 10_000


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
