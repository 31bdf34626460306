"""A chunk as the rows of several targets, each read as a lone target would be."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property

from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.intervals.reader import NumberReader, NumberSettings
from conformal_cli.kinds.targets.rows import TargetRows, joined
from conformal_cli.kinds.targets.spec import Targets


@dataclass(frozen=True)
class TargetsReader(NumberSettings[Targets]):
    @cached_property
    def _readers(self) -> list[NumberReader]:
        """The first also reads what the targets share: groups, features, weights and keys."""
        first, *others = self.layout.per_target
        settings = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        reader = replace(NumberReader(**settings), layout=first)
        alone = [replace(own, by=(), features=(), weight=None, example=None).with_key(()) for own in others]
        return [reader, *(replace(reader, layout=own, binned=(), categorical=(), keyed=False) for own in alone)]

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        readers = [replace(self._readers[0], layout=own) for own in self.layout.per_target]
        requests = [reader.request(*others, passed=passed) for reader in readers]
        columns = {name for request in requests for name in request.columns or ()}
        numeric = {name for request in requests for name in request.numeric}
        return Request(columns, numeric, requests[0].repetitive)

    def extract(self, chunk: Chunk) -> TargetRows:
        return joined([reader.extract(chunk) for reader in self._readers])
