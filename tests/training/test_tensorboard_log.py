import signal
import sys

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.config import tables
from tests import support

CONFIG = support.make_tiny_config("dqn", changes={"eval.episodes": 2})
TENSORBOARD_CONFIG = CONFIG.replace({"log.tensorboard": True})


def read_curve(reader, tag):
    """Returns the current points of `tag`, through TensorBoard's own reader."""
    events = reader.Reload().Tensors(tag)
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events]


def get_expected_curve(rows, key):
    return [(row["steps"], pytest.approx(row[key])) for row in rows if row[key] is not None]


def test_live_reader_matches_the_log_after_interrupt_and_crash(tmp_path):
    reader = EventAccumulator(str(tmp_path))
    callback_rows = []

    def check_and_interrupt(row):
        callback_rows.append(row)
        assert read_curve(reader, "episodes") == get_expected_curve(callback_rows, "episodes")
        if len(callback_rows) == 1:
            signal.raise_signal(signal.SIGINT)

    def check_and_raise(row):
        if row["steps"] >= 300:
            assert read_curve(reader, "episodes")[-1][0] == row["steps"]
            raise ConnectionError

    with pytest.raises(jt.Interrupted):
        jt.train(TENSORBOARD_CONFIG, tmp_path, progress=False, callback=check_and_interrupt)
    with pytest.raises(ConnectionError):
        jt.train(TENSORBOARD_CONFIG, tmp_path, progress=False, callback=check_and_raise)
    run = jt.train(TENSORBOARD_CONFIG, tmp_path, progress=False, callback=callback_rows.append)
    assert callback_rows == run.read_rows()
    for accumulator in (reader, EventAccumulator(str(tmp_path))):
        for key in ("score", "loss", "epsilon"):
            assert read_curve(accumulator, key) == get_expected_curve(run.read_rows(), key)
        assert read_curve(accumulator, "final_score") == get_expected_curve(
            [run.summary()], "eval_score"
        )
    assert sum(file.stat().st_size > 0 for file in tmp_path.glob("*tfevents*")) == 1


def test_tensorboard_flag_exports_a_finished_run(tmp_path):
    run = jt.train(CONFIG, tmp_path / "run", progress=False)
    assert not list(run.path.glob("*tfevents*"))
    config_path = tmp_path / "config.toml"
    config_path.write_text(tables.dump_toml(CONFIG.to_dict()))
    command = ["train", "CartPole", f"--config={config_path}", f"--out={run.path}"]
    assert cli.run([*command, "--tensorboard"]) == 0
    assert read_curve(EventAccumulator(str(run.path)), "loss") == get_expected_curve(
        run.read_rows(), "loss"
    )


def test_event_file_is_written_to_a_bucket(bucket, tmp_path):
    run = jt.train(TENSORBOARD_CONFIG, f"{bucket}/run", progress=False)
    (file,) = run.path.glob("events.*")
    (tmp_path / file.name).write_bytes(file.read_bytes())
    assert read_curve(EventAccumulator(str(tmp_path)), "loss") == get_expected_curve(
        run.read_rows(), "loss"
    )


def test_missing_extra_is_rejected_before_any_write(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(jt.InputError, match=r"\.\[tensorboard\]"):
        jt.train(TENSORBOARD_CONFIG, tmp_path / "run")
    assert not any(tmp_path.iterdir())
