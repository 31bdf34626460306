"""What outlier flags promise."""

from conformal_cli.kinds.promise import Promise


class OutlierPromise(Promise):
    units = "normal rows"

    def claim(self, levels: str, bound: str) -> str:
        return f"At least {levels} of new normal rows are not flagged"


def discovery_guarantee(rate: float | None) -> str:
    """What flags made with --fdr promise in place of the threshold's own guarantee."""
    most = "the share given to --fdr" if rate is None else f"{rate * 100:g}%"
    return (
        f"At most {most} of the flags are false, over the whole input, on average over inputs and calibration sets. "
        "This assumes that new normal rows are independent and distributed like calibration rows that the model never "
        "trained on."
    )
