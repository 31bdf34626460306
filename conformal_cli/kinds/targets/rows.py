"""The rows of several targets as one `Rows`.

The first target's numbers and label stand where a lone target's would, so that they identify the row wherever rows are
sampled or counted. Those of the others are among `numbers`, with their place in the key.
"""

from collections.abc import Sequence
from dataclasses import replace

from conformal_cli.core.rows import Rows
from conformal_cli.roles import REGRESSION_ROLES

LABEL = "label"
ROLE_NAMES = tuple(role.name for role in REGRESSION_ROLES)


def number_key(role: str, place: int) -> str:
    return f"{role} {place}" if place else role


def of_target(rows: Rows, place: int) -> Rows:
    """As an interval task takes them."""
    numbers = {role: rows.numbers[number_key(role, place)] for role in ROLE_NAMES if role in rows.numbers}
    label = rows.numbers.get(number_key(LABEL, place)) if place else rows.label
    return replace(rows, numbers=numbers, label=label)


def joined(targets: Sequence[Rows]) -> Rows:
    rows = targets[0]
    for place, own in enumerate(targets[1:], 1):
        rows.numbers |= {number_key(role, place): values for role, values in own.numbers.items()}
        rows.was_float32 |= own.was_float32
        if rows.labelled is not None and own.labelled is not None and own.label is not None:
            rows.numbers[number_key(LABEL, place)] = own.label
            rows.labelled = rows.labelled & own.labelled
    return rows
