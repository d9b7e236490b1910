"""What is due between passes, without any process."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from psgpu.worker.job_state import JobState, Phase, PhaseEnd, best_epoch, deciding_metric
from psgpu.worker.schedule import Action, Schedule

TRAIN_AND_EVAL = (Phase.TRAIN, Phase.EVAL)


def walk(schedule, passes=3, aucs=(), pause_at=None, overdue_at=()):
    """Go through a job as the loop does. Returns the actions after each pass, by names such as "train 1.0"."""
    state = JobState(place=schedule.first)
    log = {}
    while state.place:
        place = state.place
        name = f"{place.phase.label} {place.epoch}.{place.number}"
        ends_phase = place.number + 1 == (passes if place.phase is Phase.TRAIN else 2)
        state.place = schedule.after(place, ends_phase)
        if place.phase is Phase.TRAIN:
            state.passes += 1
        if ends_phase:
            auc = aucs[place.epoch - 1] if aucs else 0.5
            state.ended.append(PhaseEnd(place.phase, place.epoch, {"auc": auc, "logloss": 1 / place.epoch}))
        before = copy.deepcopy(state)
        log[name] = schedule.due(state, place, pause_asked=name == pause_at, overdue=name in overdue_at)
        assert state == before
        if Action.STOP_EARLY in log[name] or Action.PAUSE in log[name]:
            break
    return log


def only_busy(log):
    return {name: actions for name, actions in log.items() if actions}


def test_each_epoch_trains_and_then_evaluates():
    assert list(walk(Schedule(phases=TRAIN_AND_EVAL, epochs=2), passes=1)) == [
        *("train 1.0", "eval 1.0", "eval 1.1"),
        *("train 2.0", "eval 2.0", "eval 2.1"),
    ]


def test_a_prediction_is_one_phase_with_nothing_between_its_passes():
    assert walk(Schedule(phases=(Phase.PREDICT,)), overdue_at=["eval 1.0"]) == {"eval 1.0": [], "eval 1.1": []}


def test_checkpoints_count_training_passes_across_epochs_and_the_last_one_always_saves():
    schedule = Schedule(phases=TRAIN_AND_EVAL, epochs=3, checkpoints=True, checkpoint_every=4)
    log = walk(schedule, overdue_at=["train 1.0"])
    assert only_busy(log) == {"train 2.0": [Action.SAVE], "train 3.1": [Action.SAVE], "train 3.2": [Action.SAVE]}


def test_the_clock_saves_only_during_training():
    schedule = Schedule(phases=TRAIN_AND_EVAL, checkpoints=True)
    log = walk(schedule, overdue_at=["train 1.0", "eval 1.0"])
    assert only_busy(log) == {"train 1.0": [Action.SAVE], "train 1.2": [Action.SAVE]}


def test_the_end_of_the_day_replaces_the_last_delta_and_comes_before_the_checkpoint():
    settings = {"phases": TRAIN_AND_EVAL, "checkpoints": True, "publish_to": "models", "publish_every": 2}
    assert only_busy(walk(Schedule(**settings))) == {
        "train 1.1": [Action.PUBLISH_DELTA],
        "train 1.2": [Action.PUBLISH_DELTA, Action.SAVE],
    }
    assert only_busy(walk(Schedule(**settings, end_of_day=True), passes=4)) == {
        "train 1.1": [Action.PUBLISH_DELTA],
        "train 1.3": [Action.END_DAY, Action.SAVE],
    }


def test_early_stopping_saves_each_better_epoch_and_stops_when_patience_is_out():
    schedule = Schedule(phases=TRAIN_AND_EVAL, epochs=9, checkpoints=True, patience=2)
    log = walk(schedule, aucs=[0.6, 0.5, 0.7, 0.7, 0.65, 0.9], pause_at="eval 5.1")
    assert only_busy(log) == {
        "eval 1.1": [Action.SAVE_BEST],
        "eval 3.1": [Action.SAVE_BEST],
        "eval 5.1": [Action.STOP_EARLY],  # the job is over, so there is nothing to pause
    }


def test_without_an_auc_the_logloss_decides():
    schedule = Schedule(phases=TRAIN_AND_EVAL, epochs=2, checkpoints=True, patience=1)
    assert only_busy(walk(schedule, aucs=[None, None])) == {
        "eval 1.1": [Action.SAVE_BEST],
        "eval 2.1": [Action.SAVE_BEST],
    }


@pytest.mark.parametrize(
    ("wanted", "undefined", "deciding", "epoch"),
    [
        ("auc", (), "auc", 2),
        ("gauc", (), "gauc", 3),
        ("logloss", (), "logloss", 4),
        ("gauc", ("gauc",), "auc", 2),
        ("gauc", ("gauc", "auc"), "logloss", 4),
        ("logloss", ("gauc", "auc", "logloss"), "rmse", 5),
        ("auc", ("gauc", "auc", "logloss", "rmse"), None, 1),
    ],
)
def test_the_best_epoch_goes_by_the_wanted_metric_or_by_the_next_that_is_defined(wanted, undefined, deciding, epoch):
    middling = {"auc": 0.5, "gauc": 0.5, "logloss": 0.5, "rmse": 0.5}
    improvements = [{}, {"auc": 0.6}, {"gauc": 0.6}, {"logloss": 0.4}, {"rmse": 0.4}]
    ended = [
        PhaseEnd(Phase.EVAL, number, middling | improvement | dict.fromkeys(undefined))
        for number, improvement in enumerate(improvements, 1)
    ]
    assert (deciding_metric(ended, wanted), best_epoch(ended, wanted)) == (deciding, epoch)


def test_early_stopping_goes_by_the_schedules_metric():
    schedule = Schedule(phases=TRAIN_AND_EVAL, epochs=2, checkpoints=True, patience=1, stop_metric="logloss")
    assert walk(schedule, aucs=[0.7, 0.6])["eval 2.1"] == [Action.SAVE_BEST]


def test_a_request_to_pause_saves_and_pauses_unless_the_job_is_over():
    schedule = Schedule(phases=TRAIN_AND_EVAL, checkpoints=True)
    assert walk(schedule, pause_at="train 1.0") == {"train 1.0": [Action.SAVE, Action.PAUSE]}
    assert walk(schedule, pause_at="eval 1.0")["eval 1.0"] == [Action.SAVE, Action.PAUSE]
    assert walk(schedule, pause_at="eval 1.1")["eval 1.1"] == []


schedules = st.builds(
    Schedule,
    phases=st.sampled_from([(Phase.TRAIN,), TRAIN_AND_EVAL]),
    epochs=st.integers(1, 3),
    checkpoints=st.booleans(),
    checkpoint_every=st.integers(0, 4),
    end_of_day=st.booleans(),
    publish_every=st.integers(0, 4),
)


@given(schedules, st.integers(1, 4))
def test_what_a_job_has_trained_is_saved_and_published_and_its_day_ends_once(schedule, passes):
    log = walk(schedule, passes)
    everything = [action for actions in log.values() for action in actions]
    after_training = log[f"train {schedule.epochs}.{passes - 1}"]
    assert len([name for name in log if name.startswith("train")]) == schedule.epochs * passes
    assert everything.count(Action.END_DAY) == after_training.count(Action.END_DAY) == int(schedule.end_of_day)
    assert (Action.SAVE in everything) == (after_training[-1:] == [Action.SAVE]) == schedule.checkpoints
    if schedule.publish_every:
        assert after_training[0] in (Action.END_DAY, Action.PUBLISH_DELTA)
    assert not any(actions for name, actions in log.items() if name.startswith("eval"))
