"""Lists of candidates as a table."""

from conformal_cli.columns.finder import Finder
from conformal_cli.kinds.lists.finding import locate_lists
from conformal_cli.kinds.sets.columns import SetColumns
from conformal_cli.layout import Layout
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must


class ListColumns(SetColumns):
    def locate(self, finder: Finder, layout: Layout) -> Layout:
        return locate_lists(finder, layout)

    def check_file(self, file: Calibration) -> None:
        layout = file.columns
        must(layout.has_lists and len(layout.probs) == 1 and not file.classes, "the columns are not those of lists")
        must(layout.weight is None and layout.score_column is None, "lists have no weights or ready-made scores")
