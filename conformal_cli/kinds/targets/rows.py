"""The rows of several targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from conformal_cli.checks import Agreement
from conformal_cli.columns.evidence import agreement_of
from conformal_cli.core import Array
from conformal_cli.core.lazy import lazy
from conformal_cli.core.rows import NumberRows, Rows, as_type
from conformal_cli.roles import REGRESSION_ROLES

LABEL = "label"
ROLE_NAMES = tuple(role.name for role in REGRESSION_ROLES)


@dataclass(kw_only=True)
class TargetRows(Rows):
    """A row is labelled if it has every label. The first target's label and output tell rows apart."""

    # Each with only its own numbers and label.
    targets: list[NumberRows]

    @lazy
    def output(self) -> Array:
        return self.targets[0].output

    @property
    def predictions(self) -> list[Array]:
        return [pred for own in self.targets for pred in own.predictions]

    @property
    def each(self) -> list[NumberRows]:
        """The rows of each target, as if it were the only one."""
        was_float32 = any(own.was_float32 for own in self.targets)
        return [
            as_type(self, NumberRows, numbers=own.numbers, label=own.label, was_float32=was_float32)
            for own in self.targets
        ]


def joined(targets: Sequence[NumberRows]) -> TargetRows:
    """What the targets share is taken from the first."""
    alone = [
        NumberRows(own.count, numbers=own.numbers, label=own.label, was_float32=own.was_float32) for own in targets
    ]
    rows = as_type(targets[0], TargetRows, targets=alone)
    if rows.has_labels:
        rows.labelled = reduce(np.logical_and, (own.labelled for own in targets))
    return rows


@agreement_of.register
def _first_target_agreement(rows: TargetRows) -> Agreement | None:
    return agreement_of(rows.targets[0])
