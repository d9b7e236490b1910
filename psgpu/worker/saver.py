"""What a job does with its tables between passes: loading, checkpoints, publications and the end of the day."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures

import safetensors.torch
from torch import Tensor

from psgpu.checkpoint import manifest
from psgpu.checkpoint.model_record import model_record
from psgpu.client.leased.held_tables import HeldTables, SaveOvertaken, newest_publication
from psgpu.client.leased.team import Team
from psgpu.distributed.process_groups import Groups
from psgpu.errors import InputError, JobError, PeerError, ServiceError, counted
from psgpu.system.storage import locate
from psgpu.table.lifecycle import Selection
from psgpu.worker.dense.dense_model import DenseModel
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import JobState, Phase
from psgpu.worker.messages import Caution, Event, Note

_SECONDS_AFTER_FAILURE = 10


class Saver:
    """Every worker makes the same calls, once the servers have its rows. The first worker adds the dense model.

    A checkpoint is written on a thread of its own, while the job goes on. Call `wait` before anything else here.
    A publication that cannot be written does not stop the training. If it was the last, `finish` raises.
    """

    def __init__(
        self, plan: JobPlan, tables: HeldTables, model: DenseModel, groups: Groups, report: Callable[[Event], None]
    ) -> None:
        self._plan = plan
        self._schedule = plan.schedule
        self._tables = tables
        self._model = model
        self._group = groups.workers
        self._saving_group = groups.saving
        self._report = report
        self._is_first = self._group.rank == 0
        self._root = plan.output / "checkpoint"
        self._record = model_record(plan.options, plan.schema)
        self._saved_at = time.monotonic()
        self._saving: futures.Future[None] = futures.Future()
        self._saving.set_result(None)
        self._overtaken: SaveOvertaken | None = None  # what became of the last checkpoint, if that
        self._unpublished: Exception | None = None  # why the last publication failed
        self._newest_publication = 0  # its number, if a delta is known to be able to follow it
        self.holds_back = False  # the last publication was left out, as it would have been an empty first base

    @property
    def overdue(self) -> bool:
        is_old = time.monotonic() - self._saved_at > self._schedule.checkpoint_seconds
        return self._saving.done() and (is_old or self._overtaken is not None)

    @property
    def was_overtaken(self) -> bool:
        """Whether the last checkpoint has been given up. Workers learn that at different moments."""
        return self._saving.done() and self._overtaken is not None

    @property
    def has_failed_to_publish(self) -> bool:
        return self._unpublished is not None

    def check(self) -> None:
        """Raise if the last checkpoint has failed."""
        if self._saving.done():
            self._saving.result()

    def wait(self) -> None:
        """Return once the last checkpoint is complete, or raise why it is not."""
        self._saving.result()

    def finish(self) -> None:
        """Like `wait`, at the end of the job. It also raises if the last publication has failed."""
        self.wait()
        if self._overtaken:
            raise self._overtaken
        if self._unpublished and self._schedule.checkpoints:
            raise JobError(f"{self._unpublished}. The model is saved in {self._root}, and --resume publishes it.")
        if self._unpublished:
            raise self._unpublished
        if self.holds_back:
            self._report(Caution(f"the job ends without a publication in {self._schedule.publish_to}"))

    def wait_after_failure(self) -> None:
        """Give a checkpoint that is under way a little time, as it is from before the failure."""
        futures.wait([self._saving], _SECONDS_AFTER_FAILURE)

    def prepare_tables(self, state: JobState, keep: bool) -> None:
        """Make the servers' tables those that the job starts from, or `keep` them as they are."""
        if not keep:
            checkpoint = self._plan.start.source_of("tables")
            loaded = self._tables.load(checkpoint)
            if checkpoint and not loaded:
                self._report(Note(f"the servers hold {checkpoint.directory} already"))
        if self._schedule.publish_to and not self._plan.watch:  # that has its own times
            self._align_publications(state)
        if keep and self._schedule.checkpoints:  # nothing else could bring a resumed job back to these rows
            self.save(state, statistics={})
            self.wait()

    def next_number(self) -> int:
        """Return the number that the next checkpoint will have."""
        number: int = self._group.broadcast_object(manifest.next_number(self._root))
        return number

    def save(self, state: JobState, statistics: dict[str, Tensor]) -> None:
        """Begin a checkpoint, which removes the oldest ones. `statistics` are those of an unfinished phase."""
        files = self._model_files()
        if self._is_first:
            files[manifest.OPTIMIZER] = safetensors.torch.save(self._model.optimizer_state())
            if statistics:
                files[manifest.STATISTICS] = safetensors.torch.save(statistics)
        finish = self._tables.begin_save(self._root, files, model=self._record, progress=state.to_record())
        self._saving = futures.Future()
        threading.Thread(target=self._finish_save, args=(finish, state.best), name="checkpoint", daemon=True).start()
        if self._schedule.patience and self._plan.uses_running_servers:
            self.wait()  # it may be the best epoch's, so it must not be overtaken

    def publish(self, selection: Selection) -> None:
        try:
            self._publish(selection)
            self._unpublished = None
        except (ServiceError, PeerError):
            raise  # no checkpoint could be made either
        except (JobError, InputError) as error:
            self._report(Caution(f"a publication has failed, and the job goes on without it: {error}"))
            self._unpublished = error

    def publish_next(self, base_every: int) -> None:
        """Publish a delta, or a base if its number is a multiple of `base_every` or no delta could follow."""
        is_base = not self._newest_publication or (self._newest_publication + 1) % base_every == 0
        self.publish("base" if is_base else "delta")

    def needs_publishing(self, state: JobState) -> bool:
        """At the start: whether the job has a trained model that the newest publication lacks."""
        root = locate(self._schedule.publish_to)
        if not self._is_trained(state):
            return False
        if not self._tables.follows(root, self._schedule.publish_precision):
            return True
        newest = self._group.broadcast_object(newest_publication(root) if self._is_first else None)
        self._newest_publication = newest.manifest.sequence
        return not self._group.broadcast_object(self._has_this_model(newest))

    def end_day(self) -> None:
        deleted = sum(self._tables.shrink().values())
        self._report(Note(f"the shrink deleted {counted(deleted, 'key')}"))
        if self._schedule.publish_to:
            self.publish("base")
        self._tables.age()

    def return_to_checkpoint(self, number: int) -> dict[str, Tensor]:
        """Load its tables into the servers, remove the later checkpoints, and return its root scope."""
        checkpoint = manifest.open_checkpoint(manifest.numbered(self._root, number))
        self._tables.load(checkpoint)
        if self._is_first:
            self._discard(reversed(manifest.complete_numbers(self._root, after=number)))
        return safetensors.torch.load(checkpoint.read(manifest.ROOT_SCOPE))

    def _would_be_empty_first_base(self, selection: Selection) -> bool:
        """Its model would know no key, and replicas would take it in place of any good one."""
        if self._newest_publication or not self._plan.schema.sparse:
            return False
        root = locate(self._schedule.publish_to)
        if selection == "delta" and self._tables.follows(root, self._schedule.publish_precision):
            return False
        return not self._tables.has_eligible_keys()

    def _publish(self, selection: Selection) -> None:
        was_holding_back = self.holds_back
        self.holds_back = self._would_be_empty_first_base(selection)
        if self.holds_back:
            if not was_holding_back:
                advice = "--base-threshold lowers the score that it takes"
                self._report(Caution(f"nothing is published until a key passes the thresholds. {advice}."))
            return
        root = locate(self._schedule.publish_to)
        precision = self._schedule.publish_precision
        self._tables.publish(
            root, selection, self._model_files(), model=self._record, precision=precision, report=self._note_published
        )

    def _note_published(self, published: manifest.Checkpoint) -> None:
        self._newest_publication = published.manifest.sequence
        keys = counted(sum(table.keys for table in published.manifest.tables), "key")
        self._report(Note(f"published {published.directory}: a {published.manifest.kind} of {keys}"))

    def _finish_save(self, finish: Callable[[Team], manifest.Checkpoint], best: int) -> None:
        try:
            saved = finish(self._saving_group)
            if ledger := saved.manifest.progress and saved.manifest.progress.ledger:
                files = counted(ledger.files_begun, "file")
                self._report(Note(f"saved {saved.directory}: {ledger.samples:,} samples of {files}"))
            if self._is_first:
                older = manifest.complete_numbers(self._root)[: -self._schedule.keep_checkpoints]
                self._discard(number for number in older if number != best)
            self._saved_at = time.monotonic()
            self._overtaken = None
            self._saving.set_result(None)
        except SaveOvertaken as error:
            self._report(Caution(f"{error}. The next one takes its place."))
            self._overtaken = error
            self._saving.set_result(None)
        except BaseException as error:
            self._saving.set_exception(error)

    def _align_publications(self, state: JobState) -> None:
        """Publish a base if the directory's newest publication is not the last one that this job has given."""
        if not self._is_trained(state):
            return  # the first delta brings its base along
        if self._has_trained_all(state):  # its last publication may have failed
            is_needed = self.needs_publishing(state)
        else:  # without deltas and in an empty directory, the end of the day brings the first base
            root = locate(self._schedule.publish_to)
            follows = self._tables.follows(root, self._schedule.publish_precision)
            newest = self._group.broadcast_object(newest_publication(root) if self._is_first else None)
            is_needed = not follows and bool(newest or self._schedule.publish_every)
        if is_needed:
            self._publish("eligible")

    def _is_trained(self, state: JobState) -> bool:
        """Whether both the rows and the dense weights that the job starts with have come from training."""
        start = self._plan.start
        if state.passes:
            return True
        if start.resumes or not (start.source_of("tables") and start.source_of("dense")):
            return False
        assert start.checkpoint
        return start.checkpoint.manifest.progress is None or state.earlier_passes > 0

    def _has_trained_all(self, state: JobState) -> bool:
        place = state.place
        return place is None or (place.phase is not Phase.TRAIN and place.epoch == self._schedule.epochs)

    def _has_this_model(self, publication: manifest.Checkpoint) -> bool:
        """Only the first worker can tell."""
        root_scope = self._model_files().get(manifest.ROOT_SCOPE)
        return (
            self._is_first
            and publication.has(manifest.ROOT_SCOPE)
            and publication.read(manifest.ROOT_SCOPE) == root_scope
        )

    def _discard(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            manifest.discard(manifest.numbered(self._root, number))

    def _model_files(self) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        if self._is_first:
            if self._plan.data.feed_text:
                files[manifest.FEED] = self._plan.data.feed_text.encode()
            files[manifest.ROOT_SCOPE] = safetensors.torch.save(self._model.variables())
        return files
