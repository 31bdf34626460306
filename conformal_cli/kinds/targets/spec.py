"""The columns and the rows of several targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import msgspec
import numpy as np

from conformal_cli.checks import Agreement
from conformal_cli.columns.evidence import agreement_of
from conformal_cli.columns.finder import split_list
from conformal_cli.core import Array
from conformal_cli.core.lazy import lazy
from conformal_cli.core.rows import NumberRows, Rows, as_type
from conformal_cli.layout import REGRESSION_ROLES, Layout, Parts, Predictions, converted

LABEL = "label"
ROLE_NAMES = tuple(role.name for role in REGRESSION_ROLES)


class Target(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    label: str | None = None
    pred: str | None = None
    sigma: str | None = None
    lower: str | None = None
    upper: str | None = None


@dataclass(frozen=True, kw_only=True)
class Targets(Layout):
    """Every target has columns for the same parts."""

    targets: tuple[Target, ...]
    features: tuple[str, ...] = ()

    def columns_of(self, part: str) -> tuple[str, ...]:
        """One for each target, or none."""
        return tuple(name for target in self.targets if (name := getattr(target, part)) is not None)

    @property
    def truth_columns(self) -> tuple[str, ...]:
        return self.columns_of("label")

    @property
    def parts(self) -> Parts:
        own = {part: self.columns_of(part) for part in Target.__struct_fields__}
        return super().parts | {"features": self.features} | own

    @property
    def per_target(self) -> list[Predictions]:
        """The spec of each target, as if it were the only one."""
        return [converted(self, Predictions, **msgspec.structs.asdict(target)) for target in self.targets]

    def with_label(self, label: str | None) -> Self:
        """Only the targets have labels."""
        return self

    def without_model_output(self) -> Self:
        return replace(self, targets=tuple(Target(target.label) for target in self.targets), features=(), weight=None)


def target_names(layout: Layout) -> list[str]:
    """As they stand in added columns and reports: the labels' names, without any prefix that a join gave them."""
    in_truth = split_list(layout.truth_label or "")
    if len(in_truth) == len(layout.truth_columns) > 1:
        return in_truth
    return list(layout.truth_columns)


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
