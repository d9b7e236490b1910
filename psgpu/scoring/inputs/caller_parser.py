"""The parser that training uses for tables, as callers need it: without labels, and with no row left out."""

import numpy as np
import pyarrow as pa

from psgpu.config.slot import Slot
from psgpu.data.columns import choose_columns
from psgpu.data.formats.parser import Parsed
from psgpu.data.formats.tables.table_block import TableBlock
from psgpu.data.formats.tables.tabular import TableParser
from psgpu.data.samples import Samples
from psgpu.errors import InputError, warn
from psgpu.schema import Schema


class CallerParser(TableParser):
    """Safe from any thread."""

    def __init__(self, schema: Schema) -> None:
        names = dict.fromkeys([*schema.dense, *schema.with_mode("raw", "hashed")])
        columns = choose_columns(schema, [Slot(name, holds_keys=True) for name in names], ins_id=None)
        super().__init__(columns, most_bad=0)
        self._warned: set[str] = set()

    def parse_table(self, table: pa.Table, source: str, first_row: int = 0) -> Samples:
        """The table has the `wanted` columns, in that order. A bad row is raised by its number."""
        row_numbers = np.arange(first_row, first_row + len(table))
        samples = self.samples_of(self.convert(TableBlock(table, row_numbers, len(table), bad=[], size=0), source))
        for subject in self.notes.copy().keys() - self._warned:
            self._warned.add(subject)
            warn(self.notes[subject])
        return samples

    def samples_of(self, parsed: Parsed) -> Samples:
        if parsed.bad:
            raise InputError(f"row {parsed.bad[0].line}: {parsed.bad[0]}")
        return parsed.samples
