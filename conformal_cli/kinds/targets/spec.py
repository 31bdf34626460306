"""The columns of several targets."""

from dataclasses import dataclass, replace
from typing import Self

import msgspec

from conformal_cli.columns.finder import split_list
from conformal_cli.layout import Layout, Parts, Predictions, converted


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
