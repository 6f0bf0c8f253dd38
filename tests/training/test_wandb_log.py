"""Runs the real client in offline mode, in a network namespace with only a loopback interface."""

import json
import struct
import sys
from pathlib import Path

import pytest

import jaxtransfer as jt
from tests import isolation, support

BLOCK_BYTES = 32_768
HEADER = struct.Struct("<IHB")


def read_records(path):
    """Yields the records of a .wandb file, which is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    offset = HEADER.size
    fragments = []
    while offset < len(content):
        if -offset % BLOCK_BYTES < HEADER.size:
            offset += -offset % BLOCK_BYTES
        _, length, kind = HEADER.unpack_from(content, offset)
        offset += HEADER.size + length
        fragments.append(content[offset - length : offset])
        if kind in (1, 4):  # A whole record, or its last fragment.
            yield Record.FromString(b"".join(fragments))
            fragments = []


def parse_items(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def check_stacked_runs(directory):
    """Checks that each of two runs in one stack sends its own config, rows and final score."""
    from jaxtransfer.models.model import init_model
    from jaxtransfer.storage.run import RunOrigin
    from jaxtransfer.training.session import train_runs
    from jaxtransfer.training.trainer import Trainer

    base = support.make_tiny_config("dqn", changes={"log.wandb": True, "eval.episodes": 1})
    trainers = []
    for seed in range(2):
        config = base.replace(seed=seed)
        run = jt.Run(directory / f"seed-{seed}")
        trainers.append(Trainer(config, run, init_model(config), RunOrigin()))
    train_runs(trainers, lambda *_: None)

    for seed, run in enumerate(trainer.run for trainer in trainers):
        [path] = run.path.glob("wandb/offline-*/*.wandb")
        records = list(read_records(path))
        [start] = [record.run for record in records if record.HasField("run")]
        assert start.run_id == (run.path / "wandb-id").read_text()
        assert parse_items(start.config.update)["seed"] == seed
        history = [parse_items(r.history.item) for r in records if r.HasField("history")]
        expected = [(row["steps"], row["loss"]) for row in run.read_rows()]
        assert [(row["_step"], row.get("loss")) for row in history] == expected
        summary = parse_items(item for record in records for item in record.summary.update)
        assert summary["final_score"] == run.summary()["eval_score"]


@pytest.mark.skipif(not isolation.can_isolate_network(), reason="needs a network namespace")
@pytest.mark.slow
def test_each_run_of_a_stack_sends_its_log(tmp_path):
    environment = {"HOME": str(tmp_path), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    result = isolation.run_isolated_module(__name__, [], environment)
    assert result.returncode == 0, result.stderr
    assert not result.stdout


def test_missing_extra_is_an_input_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(jt.InputError, match=r"log\.wandb needs the extra `wandb`"):
        jt.train(support.make_tiny_config("dqn", changes={"log.wandb": True}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


if __name__ == "__main__":
    isolation.assert_network_is_isolated()
    check_stacked_runs(Path.home())
