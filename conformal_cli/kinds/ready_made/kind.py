"""Ready-made scores with no method. They can be calibrated; a later file decides what they predict."""

from typing import Any

from conformal_cli.columns.finder import Finder
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, SET, LevelColumns, calibrated_levels, find_levels
from conformal_cli.kinds.method import Method, by_name
from conformal_cli.kinds.ready_made.binding import GIVEN, UNDECIDED_TASK
from conformal_cli.kinds.ready_made.options import undecided_options
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.sets.columns import SetColumns
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.kinds.sets.promise import SetPromise
from conformal_cli.kinds.sets.reader import ClassReader
from conformal_cli.kinds.task import Task
from conformal_cli.options import CalibrateOptions
from conformal_cli.roles import SCORE
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must

_UNDECIDED = "a file of the model's output must first decide between sets and intervals"


class UndecidedTask(Task[None, Method]):
    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        return {None: rows.numbers[SCORE.name]}

    def region(self, rows: Rows, limits: LevelLimits) -> None:
        raise NotImplementedError(_UNDECIDED)

    def file_fields(self, scored: Scored, tuning: Rows | None, options: CalibrateOptions, name: str) -> dict[str, Any]:
        scores = scored.scores[None]
        return {"score_range": (float(scores.min()), float(scores.max()))}


class UndecidedColumns(SetColumns):
    def check_file(self, file: Calibration) -> None:
        must(file.score_range, "ready-made scores need their score_range")


def _written_sets_or_intervals(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    return calibrated_levels(finder, threshold, find_levels(finder, (SET, INTERVAL_LOWER)))


class UndecidedPromise(SetPromise):
    averaged_over = "group or row"

    def claim(self, levels: str, bound: str) -> str:
        return f"The set or interval holds the truth for {bound} {levels} of new rows"


READY_MADE = Kind(
    name=UNDECIDED_TASK,
    title="Ready-made scores",
    methods=by_name(
        Method(
            GIVEN,
            "scores as they are",
            paper="Vovk (2012), Conditional Validity of Inductive Conformal Predictors",
        )
    ),
    options=undecided_options,
    task=UndecidedTask,
    columns=UndecidedColumns,
    reader=ClassReader.of,
    outputs=SETS.outputs,
    promise=UndecidedPromise,
    written=_written_sets_or_intervals,
    measure=SETS.measure,
    report_kinds=(),
)
