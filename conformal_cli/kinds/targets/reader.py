"""A chunk as the rows of several targets, each read as a lone target would be."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property

from conformal_cli.columns.rows import RowReader
from conformal_cli.core.rows import Rows
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.targets.rows import joined
from conformal_cli.layout import Layout
from conformal_cli.roles import REGRESSION_ROLES


@dataclass(frozen=True)
class TargetsReader(RowReader):
    """A row counts as labelled if it has the label of every target."""

    @cached_property
    def _readers(self) -> list[RowReader]:
        """The first also reads what the targets share: groups, features, weights and keys."""
        first, *others = self.layout.per_target
        settings = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        readers = [replace(RowReader(**settings), layout=first)]
        for own in others:
            layout = Layout(label=own.label).with_roles({role: own.roles.get(role) for role in REGRESSION_ROLES})
            readers.append(
                RowReader(layout, self.truth, labels=self.labels, checks=self.checks, target_range=self.target_range)
            )
        return readers

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        readers = [replace(self._readers[0], layout=own) for own in self.layout.per_target]
        requests = [reader.request(*others, passed=passed) for reader in readers]
        columns = {name for request in requests for name in request.columns or ()}
        numeric = {name for request in requests for name in request.numeric}
        return Request(columns, numeric, requests[0].repetitive)

    def extract(self, chunk: Chunk) -> Rows:
        return joined([reader.extract(chunk) for reader in self._readers])
