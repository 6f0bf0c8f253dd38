"""Tests the assignment of runs to arms, and of baselines to arms."""

import json

import numpy as np
import safetensors.numpy

import jaxtransfer as jt
from tests.analysis.synthetic import RAMP, write_arm, write_run, write_transfer


def load_baselines_by_arm(directory):
    runs = jt.load_runs(directory).drop_duplicates("arm")
    return dict(zip(runs.arm, runs.baseline, strict=True))


def write_model_metadata(run_directory, steps, **options):
    graft = {"sources": ["Gopher@abcdef"], "options": {"strategy": "select"} | options}
    metadata = json.dumps({"steps": steps, "graft": graft})
    safetensors.numpy.save_file({}, run_directory / "model.safetensors", {"jaxtransfer": metadata})


def test_arm_names_contain_varying_settings(tmp_path):
    write_arm(tmp_path / "a", RAMP, changes={"agent.discount": 0.9})
    write_arm(tmp_path / "b", RAMP, changes={"agent.discount": 0.5, "log.every_steps": 7})
    write_arm(tmp_path / "c", RAMP, changes={"agent.discount": 0.5}, init="0123456789")
    assert load_baselines_by_arm(tmp_path) == {
        "scratch (agent.discount=0.9)": "",
        "scratch (agent.discount=0.5)": "",
        "init from 01234567": "scratch (agent.discount=0.5)",
    }


def test_arms_separate_runs_with_different_evaluation_epsilons(tmp_path):
    write_arm(tmp_path / "greedy", RAMP)
    write_arm(tmp_path / "random", RAMP, changes={"eval.epsilon": 1})
    assert load_baselines_by_arm(tmp_path).keys() == {"eval.epsilon=0.001", "eval.epsilon=1.0"}


def test_arm_names_are_unaffected_by_one_short_run(tmp_path):
    write_arm(tmp_path / "long", RAMP, seeds=6)
    write_run(tmp_path / "short", RAMP[:1], seed=9, every_steps=100)
    results = jt.compare(jt.load_runs(tmp_path))
    table = results.table().set_index("arm")
    assert (results.budgets, table.seeds["scratch"]) == ({"Pong": 50_000}, 6)
    assert results.excluded.run.tolist() == ["short"]


def test_arms_separate_runs_with_different_schedules(tmp_path):
    write_arm(tmp_path / "scratch", RAMP)
    write_run(tmp_path / "longer", np.tile(RAMP, 2), seed=3)
    write_run(tmp_path / "initialized", np.tile(RAMP, 3), init="0123456789")
    assert load_baselines_by_arm(tmp_path) == {
        "scratch": "",
        "scratch (agent.decay_steps=100000)": "",
        "init from 01234567": "",
    }


def test_arms_pool_runs_with_constant_schedules_at_any_budget(tmp_path):
    write_arm(tmp_path / "short", RAMP, preset="dqn")
    write_run(tmp_path / "long", np.tile(RAMP, 2), seed=3, preset="dqn")
    assert jt.compare(jt.load_runs(tmp_path)).table().seeds.tolist() == [4]


def test_arms_pool_grafts_with_equal_options(tmp_path):
    write_arm(tmp_path / "scratch", RAMP)
    for keep in (0.25, 0.5):
        write_arm(tmp_path / f"{keep}", RAMP, init=f"{keep}{{seed}}")
        for run in (tmp_path / f"{keep}").iterdir():
            write_model_metadata(run, 50_000, keep=keep)
    write_run(tmp_path / "continued", RAMP, init="trained")
    write_model_metadata(tmp_path / "continued", 100_000, keep=0.5)
    assert load_baselines_by_arm(tmp_path) == {
        "select from Gopher@abcdef (graft.keep=0.25)": "scratch",
        "select from Gopher@abcdef (graft.keep=0.5)": "scratch",
        "init from trained": "scratch",
        "scratch": "",
    }


def test_arms_separate_transfers_with_different_initial_models(tmp_path):
    write_transfer(tmp_path / "a", RAMP, RAMP)
    write_transfer(tmp_path / "b", RAMP, RAMP, init="b")
    assert {"finetune from zoo:Gopher in a", "finetune from zoo:Gopher in b"} < set(
        load_baselines_by_arm(tmp_path)
    )


def test_arm_names_contain_varying_presets(tmp_path):
    for preset in ("fast", "dqn"):
        write_arm(tmp_path / preset, RAMP, preset=preset)
    assert load_baselines_by_arm(tmp_path) == {"dqn": "", "fast": ""}


def test_arm_name_shows_short_form_of_user_function(tmp_path):
    losses = ("squared", "my_project.losses:compute_loss@3fa2c1d07b9e")
    for index, loss in enumerate(losses):
        write_run(tmp_path / str(index), RAMP, preset="dqn", changes={"agent.loss": loss})
    table = jt.compare(jt.load_runs(tmp_path)).table()
    assert table.arm.tolist() == ["agent.loss=compute_loss@3fa2c1", "agent.loss=squared"]
    assert table.label.tolist() == ["loss=compute_loss@3fa2c1", "loss=squared"]
