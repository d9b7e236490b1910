"""The tensors of a request, to samples."""

from psgpu.data.derived.crosses import Crosses
from psgpu.data.formats.parser import Parsed
from psgpu.data.samples import Samples
from psgpu.schema import Feature, Schema
from psgpu.scoring.inputs.caller_parser import CallerParser
from psgpu.scoring.inputs.model_inputs import Arrangement, ModelInputs, check_value_count
from psgpu.scoring.inputs.quick_columns import QuickColumns
from psgpu.scoring.inputs.tensor_table import table_of
from psgpu.scoring.inputs.tensors import TEXT, Tensors

_BETWEEN_PRINTED_ITEMS = b", \t\n\r\f"


class RequestParser(CallerParser):
    """The parser that training uses for tables, with a quicker way for the usual request. Safe from any thread."""

    def __init__(self, schema: Schema, most_rows: int) -> None:
        super().__init__(schema)
        self.inputs = ModelInputs(schema, self.wanted)
        self._most_rows = most_rows
        self._quick = QuickColumns(self.columns, self.inputs, most_rows)
        self._binary = {feature.name for feature in schema.features if feature.spelling == "bytes"}

    def parse(self, tensors: Tensors) -> Samples:
        """A bad row is raised by its number, from 0."""
        samples = self.parse_if_usual(tensors)
        return self.parse_as_table(tensors) if samples is None else samples

    def parse_if_usual(self, tensors: Tensors) -> Samples | None:
        plan = self._quick.planner.plan(tensors.headers)
        if plan is None:
            return None
        samples = self._quick.read(plan, tensors, self._new_values(plan.rows))
        if samples is None:
            return None
        return self.samples_of(self._finish(Parsed(samples, lines=plan.rows, bad=[], size=0)))

    def parse_as_table(self, tensors: Tensors) -> Samples:
        arrangement = self.inputs.arrange(tensors.headers, self._most_rows)
        check_value_count(sum(self._most_items(feature, arrangement, tensors) for feature in self._features))
        return self.parse_table(table_of(tensors, arrangement, self._binary), "the request")

    def _most_items(self, feature: Feature, arrangement: Arrangement, tensors: Tensors) -> int:
        """Return a bound on the values that a feature has in all rows once its text is split, without splitting it."""
        source = arrangement.sources.get(feature.name)
        if source is None:  # it is made of a time
            return 0
        items = source.header.size
        if source.header.datatype == TEXT and not source.has_lists:
            content = tensors.contents[source.position]
            if separator := feature.separator or self.columns.schema.list_separator:
                items += content.count(separator.encode())
            if (feature.separator or feature.printed_lists) and b"[" in content:
                items += sum(map(content.count, _BETWEEN_PRINTED_ITEMS))
        return items * (arrangement.rows if source.rows == 1 else 1)

    def _with_crosses(self, parsed: Parsed, crosses: Crosses) -> Parsed:
        check_value_count(len(parsed.samples.keys.data) + crosses.sizes(parsed.samples).sum())
        return super()._with_crosses(parsed, crosses)
