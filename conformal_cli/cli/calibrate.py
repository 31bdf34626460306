from conformal_cli.cli.flags import LABELS, MODEL_OUTPUT, Command
from conformal_cli.cli.running import Invocation
from conformal_cli.maths.methods import METHODS
from conformal_cli.options import Calibrating, Columns, flag, require
from conformal_cli.records import record


@record
class Files:
    output: str | None = flag(None, "Where to write the threshold JSON. Default: standard output.", "FILE")


def run(invocation: Invocation) -> int:
    files, options = invocation.take(Files), invocation.take(Calibrating)
    require(
        not (files.output or "").lower().endswith((".gz", ".zst")), "a threshold file is plain JSON. End -o in .json"
    )
    from conformal_cli.render.summaries import threshold_view
    from conformal_cli.steps.calibrate import calibrate
    from conformal_cli.steps.planning import check_options

    check_options(options, invocation.columns)
    with invocation.session as session:
        output = session.outputs.open(files.output, durable=True)
        source, flags = invocation.source(again=True)
        threshold = calibrate(source, flags, options, session.run)
        invocation.end_progress()
        output.write(threshold.to_json().encode())
    invocation.summarise(lambda: threshold_view(threshold))
    return 0


def _method_list() -> str:
    lines = ["\b", "Methods (the first of each kind is its default):"]
    for name, method in METHODS.items():
        params = ", ".join(f"{key}={str(value).lower()}" for key, value in method.defaults.items())
        lines.append(f"  {name:<11} {method.summary}" + (f" [{params}]" if params else ""))
    lines.append(f"  {'auto':<11} the set or interval method that does best on some tuning rows")
    return "\n".join([*lines, "For recall and precision, --label may be a pattern of 0/1 columns, such as 'y_*'."])


COMMAND = Command(
    run,
    about="Learn a threshold from labelled scores.\n\nThe rows must be ones that the model never trained on.",
    inputs="Labels with probabilities or predictions.",
    options=[(Files, None), (Calibrating, None), (Columns, (*MODEL_OUTPUT, *LABELS, "weight", "example"))],
    notes=_method_list(),
    examples=[
        "calibration.csv --alpha 0.1 -o threshold.json",
        "calibration.csv --per-class --by sex -o threshold.json",
        "prices.parquet --method auto -o threshold.json",
    ],
)
