"""What a job does with its tables between passes: loading, checkpoints, publications and the end of the day."""

import time
from collections.abc import Callable

import safetensors.torch

from psgpu.checkpoint import manifest
from psgpu.client.held_tables import HeldTables, newest_publication
from psgpu.distributed.collectives import Group
from psgpu.system.storage import locate
from psgpu.table.lifecycle import Selection
from psgpu.worker.dense.dense_model import Tensors, Tower
from psgpu.worker.job_plan import JobState, Note, Start, Task

CHECKPOINT_SECONDS = 1800


class Saver:
    """Every worker makes the same calls, once its own write-backs are acknowledged."""

    def __init__(
        self,
        task: Task,
        state: JobState,
        tables: HeldTables,
        tower: Tower,
        group: Group,
        report: Callable[[Note], None],
    ) -> None:
        self._task, self._state, self._tables, self._tower, self._group = task, state, tables, tower, group
        self._root, self._report, self._saved = task.output / "checkpoint", report, time.monotonic()

    @property
    def overdue(self) -> bool:
        return not self._task.config.checkpoint_every and time.monotonic() - self._saved > CHECKPOINT_SECONDS

    def start(self, start: Start) -> None:
        task, config = self._task, self._task.config
        if not start.keep_tables:
            loaded = self._tables.load(task.checkpoint if "tables" in task.parts else None)
            if task.checkpoint and "tables" in task.parts and not loaded:
                self._note(f"the servers hold {task.checkpoint.directory} already")
        if config.publish and not self._tables.follows(root := locate(config.publish)):
            newest = self._group.broadcast_object(None if self._group.rank else newest_publication(root))
            if newest or config.publish_every:
                self.publish("eligible")
        if start.keep_tables:  # nothing else could bring a resumed job back to these rows
            self.save({})

    def save(self, statistics: Tensors, best: bool = False) -> None:
        if not self._task.config.checkpoint:
            return
        others, first = self._model_files(), self._group.rank == 0
        if first:
            others[manifest.OPTIMIZER] = safetensors.torch.save(self._tower.optimizer_state())
            others |= {manifest.STATISTICS: safetensors.torch.save(statistics)} if statistics else {}
        if best:
            self._state.best = self._group.broadcast_object(max(manifest.complete_numbers(self._root), default=0) + 1)
        self._tables.save(self._root, others, model=self._task.model, progress=self._state.to_record())
        self._saved = time.monotonic()
        if first:
            self._discard(manifest.complete_numbers(self._root)[: -self._task.config.keep_checkpoints])

    def publish(self, selection: Selection) -> None:
        assert self._task.config.publish
        published = self._tables.publish(
            locate(self._task.config.publish), selection, self._model_files(), model=self._task.model
        )
        keys = sum(table.keys for table in published.manifest.tables)
        self._note(f"published {published.directory}: a {published.manifest.kind} of {keys:,} keys")

    def end_day(self) -> None:
        self._note(f"the shrink deleted {sum(self._tables.shrink().values()):,} keys")
        if self._task.config.publish:
            self.publish("base")
        self._tables.age()

    def return_to_best(self) -> Tensors:
        """Make the best checkpoint the newest, and the tables its own. Returns its root scope."""
        best = manifest.open_checkpoint(manifest.numbered(self._root, self._state.best))
        self._tables.load(best)
        if self._group.rank == 0:
            self._discard(manifest.complete_numbers(self._root, after=self._state.best)[::-1])
        return safetensors.torch.load(best.read(manifest.ROOT_SCOPE))

    def _discard(self, numbers: list[int]) -> None:
        for number in numbers:
            if number != self._state.best:
                manifest.discard(manifest.numbered(self._root, number))

    def _model_files(self) -> dict[str, bytes]:
        if self._group.rank:
            return {}
        feed = {manifest.FEED: self._task.feed.encode()} if self._task.feed else {}
        return feed | {manifest.ROOT_SCOPE: safetensors.torch.save(self._tower.variables())}

    def _note(self, text: str) -> None:
        if self._group.rank == 0:
            self._report(Note(text))
