"""The files that outlive a run: the threshold file and the drift state."""

from conformal_cli.threshold.model import Cell, Entry, Recipe, Threshold

__all__ = ["Cell", "Entry", "Recipe", "Threshold"]
