import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from tests import support
from tests.importers.reference import make_flax_params
from tests.importers.serializers import serialize_cleanrl_jax, serialize_dopamine


@pytest.fixture(autouse=True)
def enter_checkpoint_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ckpt.199").write_bytes(serialize_dopamine(make_flax_params(6 * 51)))


@pytest.fixture
def run_import(capsys):
    def run_import(arguments, expected_status=0):
        assert cli.run(shlex.split(f"import {arguments}")) == expected_status
        return capsys.readouterr()

    return run_import


def test_import_command_writes_model_and_lists_assumed_config(run_import):
    arguments = "ckpt.199 --game pong --out new/pong.safetensors --set env.sticky_actions=0"
    stdout, stderr = run_import(f"{arguments} --json")
    summary = json.loads(stdout)
    assert summary["library"] == "Dopamine (JAX)"
    assert (summary["head"], summary["atoms"]) == ("categorical", 51)
    assert summary["assumed"]["network.head.v_max"] == 10
    assert "env.sticky_actions" not in summary["assumed"]
    assert "--set" in stderr
    model = jt.load_model(summary["model"])
    assert model.hash == jt.import_model("ckpt.199", "Pong").hash
    assert model.card.protocol.sticky_actions == 0
    assert "network.head.v_max" in run_import(arguments).out  # The command is idempotent.
    stderr = run_import("new/pong.safetensors --game Pong --out o", 2).err
    assert "already a jaxtransfer model" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ckpt.199 --game Pong --out ckpt.199", "exists with different content"),
        ("ckpt.199 --game Pong --out .", "is a directory"),
        ("ckpt.199 --game Freeway --out o", "Freeway has 3 actions"),
        ("ckpt.199 --out o", "--game"),
        ("ckpt.198 --game Pong --out o", "does not exist"),
        (". --game Pong --out o", "not a file"),
        ("s3://bucket/ckpt.199 --game Pong --out o", "not a local path"),
    ],
)
def test_import_command_modifies_no_file_on_invalid_input(run_import, arguments, message):
    original_files = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run_import(arguments, 2).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_files


def test_load_model_suggests_import_for_external_checkpoint():
    with pytest.raises(jt.InputError, match="jaxtransfer import"):
        jt.load_model("ckpt.199")


def test_imported_model_supports_ranking_grafting_and_training(pong_states):
    Path("dqn.cleanrl_model").write_bytes(serialize_cleanrl_jax(make_flax_params(padding="valid")))
    for file_name in ("ckpt.199", "dqn.cleanrl_model"):
        source_model = jt.import_model(file_name, "Pong", out=f"sources/{file_name}.safetensors")
    config = support.make_tiny_config("dqn", "Boxing", {"steps": 200, "probe.states": 16})
    assert len(jt.measure(config, "sources").rank(alpha=0.5).order) == 2

    target_model, graft_summary = jt.graft("Boxing", source_model)
    assert graft_summary.exact
    np.testing.assert_allclose(
        target_model.features(pong_states), source_model.features(pong_states), atol=1e-6
    )
    config = jt.preset("dqn", {"env.num_envs": 4, "replay.warmup_steps": 100}, game="Boxing")
    config = config.replace({"steps": 120, "devices": 1, "eval.episodes": 0})
    trained_model = jt.train(config, "run", init=target_model, progress=False).model
    assert trained_model.card.steps == 120
    assert trained_model.hash != target_model.hash
