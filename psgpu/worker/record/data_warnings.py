"""What a job's first epoch shows about its data that makes the results misleading."""

from collections.abc import Iterator

from psgpu.data.formats.lines.line_parser import LineFormat
from psgpu.data.formats.parser import read_slots
from psgpu.distributed.collectives import Group
from psgpu.embedding.found_keys import missing_keys_warning
from psgpu.errors import listing
from psgpu.worker.feed.preparation import Pass
from psgpu.worker.feed.reading.parsed import Reading
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase, PhaseEnd, deciding_metric

_DATA_NAMES = {Phase.TRAIN: "the training data", Phase.EVAL: "the evaluation data", Phase.PREDICT: "the data"}
_PREDICTIONS_FOR_TWO_CLASSES = 100  # clicks are rare, so fewer rows often have none


class DataWarnings:
    """All workers make the same calls, and get the same warnings."""

    def __init__(self, plan: JobPlan, group: Group) -> None:
        self._plan = plan
        self._group = group
        self._noted_slots: set[str] = set()
        self._has_named_unread_slots = False

    def after_pass(self, current: Pass, end: PhaseEnd | None) -> list[str]:
        """`end` is given if the pass has ended its phase."""
        if current.place.epoch > 1:
            return []
        warnings = [self._missing_keys(current)]
        if end:
            if end.phase is self._plan.schedule.first.phase and not self._plan.start.resumes:
                warnings.append(self._idle_slots(current.reading))
            warnings += self._new_notes(current.reading)
            warnings.append(self._unlabelled_rows(end))
            warnings += self._labels_of_one_class(end)
        return [warning for warning in warnings if warning]

    def after_watched_pass(self, current: Pass) -> list[str]:
        """Under --watch no phase ends, so each warning comes after the first pass that shows its cause."""
        warnings = [self._missing_keys(current), *self._new_notes(current.reading)]
        if not self._has_named_unread_slots and (unread := self._idle_slots(current.reading)):
            self._has_named_unread_slots = True
            warnings.append(unread)
        return [warning for warning in warnings if warning]

    def _missing_keys(self, current: Pass) -> str | None:
        found = current.found_keys
        phase = current.place.phase
        if found is None:
            return None
        if phase is Phase.TRAIN:  # a new day may well have few of the old keys
            start = self._plan.start
            continues_tables = start.source_of("tables") and not start.resumes
            return missing_keys_warning("the first pass", found.unknown_slots) if continues_tables else None
        if not current.reading.ends_phase:
            return None
        has_keys = found.share > 0 or bool(found.unknown_slots)
        return missing_keys_warning(_DATA_NAMES[phase], found.unknown_slots, found.share if has_keys else None)

    def _idle_slots(self, last: Reading) -> str | None:
        everyone = self._group.gather_objects((set(last.unknown_slots), set(last.empty_slots)))
        groups = {
            "in the data and not read": self._slots_that_the_model_lacks().union(*(unknown for unknown, _ in everyone)),
            "always empty": set.intersection(*(empty for _, empty in everyone)),
        }
        notes = [f"{len(names):,} {kind} ({listing(sorted(names), 12)})" for kind, names in groups.items() if names]
        return f"slots: {'; '.join(notes)}" if notes else None

    def _slots_that_the_model_lacks(self) -> set[str]:
        """A job that trains on a checkpoint's features prints no roles, and its lines may have gained a slot."""
        plan = self._plan
        format = plan.data.format
        trains_on = plan.schedule.first.phase is Phase.TRAIN and plan.start.source_of("dense")
        lines_name_their_slots = isinstance(format, LineFormat) and not format.has_every_slot
        if not trains_on or not lines_name_their_slots:
            return set()
        return {slot.name for slot in format.slots if slot.used and not slot.left_out} - read_slots(plan.data.columns)

    def _new_notes(self, last: Reading) -> list[str]:
        new_notes: dict[str, str] = {}
        for notes in self._group.gather_objects(last.notes):
            for slot in notes.keys() - self._noted_slots:
                new_notes.setdefault(slot, notes[slot])
        self._noted_slots.update(new_notes)
        return [new_notes[slot] for slot in sorted(new_notes)]

    def _unlabelled_rows(self, end: PhaseEnd) -> str | None:
        if end.phase is not Phase.PREDICT:
            return None
        rows = end.metrics["samples"]
        counts = [
            f'"{label}" in {rows - own["samples"]:,}'
            for label, own in end.metrics["labels"].items()
            if label in self._plan.data.columns.values and own["samples"] < rows
        ]
        if not counts:
            return None
        return (
            f"the label is missing or not valid: {', '.join(counts)} of {rows:,} rows. "
            "They have their predictions, and are left out of that label's metrics."
        )

    def _labels_of_one_class(self, end: PhaseEnd) -> Iterator[str]:
        for target in self._plan.schema.targets:
            own = end.metrics["labels"][target.name]
            if target.loss != "binary" or not own["samples"] or own["auc"] is not None:
                continue
            if end.phase is Phase.PREDICT and own["samples"] < _PREDICTIONS_FOR_TWO_CLASSES:
                continue
            warning = (
                f'one class only: the label "{target.name}" is {1 if own["clicks"] else 0} in all of '
                f"{_DATA_NAMES[end.phase]}, so AUC is undefined"
            )
            if end.phase is Phase.TRAIN:
                warning += ", and the model cannot learn to tell the classes apart"
            elif self._plan.schedule.patience and target.name == self._plan.schema.label:
                warning += f", and --early-stop goes by {deciding_metric([end], self._plan.schedule.stop_metric)}"
            yield warning
