"""The columns of lists of candidates."""

from dataclasses import dataclass

from conformal_cli.layout import ClassScores


@dataclass(frozen=True, kw_only=True)
class Candidates(ClassScores):
    """Each row has classes of its own, with their scores in the one column of `probs`."""

    partial: bool = True
