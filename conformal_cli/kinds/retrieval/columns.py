"""Retrieval as a table: a row for each item of each example."""

from conformal_cli.columns.finder import Finder
from conformal_cli.errors import quoted
from conformal_cli.kinds.columns import Discovery
from conformal_cli.kinds.retrieval.methods import AUTO_SCORE, HIT_METHODS, SCORE
from conformal_cli.kinds.risk.columns import RiskColumns
from conformal_cli.kinds.risk.finding import find_items
from conformal_cli.layout import Layout
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must

NAME = "retrieval"


class HitColumns(RiskColumns):
    @classmethod
    def find(cls, finder: Finder, layout: Layout, method: str) -> Discovery:
        return Discovery(NAME, method, *find_items(finder, layout, HIT_METHODS[method]))

    def locate(self, finder: Finder, layout: Layout) -> Layout:
        if self.task.needs_first_pass and layout.example is None:
            raise finder.error(
                f"each item is judged beside the others of its {quoted(self.recipe.columns.example)}, and that column "
                "is missing. Add it under that name"
            )
        return super().locate(finder, layout)

    def check_file(self, file: Calibration) -> None:
        super().check_file(file)
        must(file.columns.example and file.columns.positive, "the columns are not those of a long table")
        must(file.params[SCORE.name] != AUTO_SCORE, "the score was never chosen")
