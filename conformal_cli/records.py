"""Dataclasses that cost little at start-up, and their computed fields."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, dataclass_transform

Kind = TypeVar("Kind")


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def mutable(kind: type[Kind]) -> type[Kind]:
    """With only `__init__`: each other method would be compiled anew at every start."""
    # With no docstring, dataclass spends as long again on making one.
    kind.__doc__ = kind.__doc__ or kind.__name__
    return dataclass(eq=False, repr=False, match_args=False)(kind)


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def record(kind: type[Kind]) -> type[Kind]:
    """Frozen, for mypy alone."""
    return mutable(kind)


class lazy(cached_property[Kind]):
    """For one chunk's values. Before Python 3.12, `cached_property` makes all instances take turns at one lock."""

    def __get__(self, instance: Any, owner: Any = None) -> Kind:  # type: ignore[override]
        assert self.attrname is not None
        value = instance.__dict__[self.attrname] = self.func(instance)
        return value
