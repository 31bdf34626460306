"""NumPy in, NumPy out: no files, no Arrow, no printing."""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array: TypeAlias = NDArray[Any]
else:
    # `--help` reads the table of methods in this package, and should not wait for NumPy.
    Array = Any
