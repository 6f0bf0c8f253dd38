import itertools
import signal
import threading

import pytest

import jaxtransfer as jt
from jaxtransfer.training.session import TrainingSession
from jaxtransfer.workflows.training import build_trainer
from tests.support import assert_trees_equal, make_tiny_config

CONFIG = make_tiny_config("per", changes={"steps": 240, "checkpoint.every_steps": 200})


def get_rows_without_timings(run):
    timing_keys = ("seconds", "steps_per_second")
    return [{key: row[key] for key in row if key not in timing_keys} for row in run.read_rows()]


def test_interleaved_sessions_match_separate_runs(tmp_path):
    configs = [CONFIG, CONFIG.replace(seed=1)]
    first, second = (build_trainer(config, tmp_path / f"seed-{config.seed}") for config in configs)
    step_count = 0
    with TrainingSession([first]) as first_session, TrainingSession([second]) as second_session:
        while any([first_session.step(), second_session.step()]):
            step_count += 1
    assert step_count >= 59  # A call takes at most 4 of the 240 steps, and the last is not counted.
    assert first.run.model.hash != second.run.model.hash

    for config, trainer in zip(configs, (first, second), strict=True):
        reference = jt.train(config, tmp_path / f"reference-{config.seed}", progress=False)
        assert trainer.is_finished
        assert trainer.run.status.trained_samples > 0
        assert_trees_equal(trainer.run.model.params, reference.model.params)
        assert get_rows_without_timings(trainer.run) == get_rows_without_timings(reference)


def test_session_saves_on_stop_request_without_a_signal_handler(tmp_path):
    trainer = build_trainer(CONFIG, tmp_path)
    stop_event = threading.Event()
    handler = signal.getsignal(signal.SIGTERM)
    with TrainingSession([trainer], should_stop=stop_event.is_set) as session:
        for _ in range(3):  # The reset, and two steps of four environments.
            assert session.step()
        assert signal.getsignal(signal.SIGTERM) == handler
        stop_event.set()
        with pytest.raises(jt.Interrupted, match="Saved at 12 steps"):
            session.step()
        assert (trainer.run.status.state, trainer.run.is_live) == ("interrupted", False)
        assert not session.step()
    assert trainer.checkpoints.get_latest_steps() == 12


def test_session_error_does_not_fail_another_open_run(tmp_path):
    failing = build_trainer(CONFIG, tmp_path / "failing")
    other = build_trainer(CONFIG, tmp_path / "other")

    def raise_error(trainer, rows):
        raise ConnectionError

    def step_both():
        with TrainingSession([failing], raise_error) as first, TrainingSession([other]) as second:
            assert other.run.is_live
            for session in itertools.cycle([first, second]):
                assert session.step()

    with pytest.raises(ConnectionError):
        step_both()
    assert (failing.run.status.state, failing.run.is_live) == ("failed", False)
    assert (other.run.status.state, other.run.is_live) == ("interrupted", False)


def test_keep_models_keeps_the_model_of_every_checkpoint(tmp_path):
    checkpoint = {"every_steps": 200, "keep_models": True}
    config = make_tiny_config("dqn", changes={"checkpoint": checkpoint})
    run = jt.train(config, tmp_path, progress=False)
    first, last = map(jt.load_model, sorted((tmp_path / "models").iterdir()))
    assert 200 <= first.card.steps < 204
    assert first.name.endswith(f"/{first.card.steps}.safetensors")
    assert first.hash != last.hash == run.model.hash
