"""Examples that mean recall or mean precision says nothing of."""

from conformal_cli.errors import counted
from conformal_cli.io.scan import Run

# For each figure, the report's count of the labelled examples that it leaves out.
LEFT_OUT = {"recall": "no_positive", "precision": "none_kept"}


def left_out_phrase(method: str, left_out: int, examples: int) -> str:
    reason = "no positive" if method == "recall" else "nothing kept"
    return f"leaves out {left_out:,} of {counted(examples, 'example')} ({left_out / examples:.1%}) with {reason}"


def warn_of_left_out(method: str, left_out: int, examples: int, may_be_cut_short: bool, run: Run) -> None:
    """A long table with labels of its own `may_be_cut_short`, as a list of the top 20 candidates is."""
    if not left_out:
        return
    warning = f"mean {method} {left_out_phrase(method, left_out, examples)}"
    if method == "recall" and may_be_cut_short:
        warning += ". If they have positives that are not listed, those are lost unseen: give them all in --truth FILE"
    run.warn(warning)
