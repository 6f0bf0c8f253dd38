"""Repeating an experiment, after its budget, its sources or the release have changed."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.config import presets, tables
from jaxtransfer.experiments.stored_spec import with_experiment_defaults
from jaxtransfer.initialization import auto
from jaxtransfer.models.model import init_model
from jaxtransfer.storage import files
from tests import studies
from tests.support import make_random_model, make_tiny_config
from tests.training.invariants import read_all_files

SETTINGS = studies.SMALL | {"steps": 200, "eval.episodes": 2, "probe.steps": 200}
SOURCE = "source.safetensors"


@pytest.fixture(autouse=True)
def change_to_directory_with_source(tmp_path, monkeypatch, workers):
    monkeypatch.chdir(tmp_path)
    save_source(SOURCE, seed=7)


def save_source(path, seed):
    make_random_model(make_tiny_config("fast"), seed).with_card(steps=300).save(path)


def run_transfer(out="out", sources=SOURCE, seeds=1, **changes):
    config = jt.preset("fast", SETTINGS | changes, game="CartPole")
    return jt.transfer(config, sources, out, seeds=seeds, progress=False)


def run_sweep(out="out", sources=SOURCE, seeds=1, **changes):
    table = {"targets": "CartPole", "sources": sources, "strategies": "auto", "seeds": range(seeds)}
    return jt.sweep(table | SETTINGS | changes, out, progress=False)


def get_results(directory):
    """The weights of every run, and every number of the report."""
    hashes = [jt.load_model(job.path).hash for job in jt.status(directory).jobs]
    return hashes, jt.compare(jt.load_runs(directory)).table().to_json()


both_commands = pytest.mark.parametrize("run", [run_transfer, run_sweep])


def test_transfer_and_sweep_give_equal_weights_and_numbers():
    result = run_transfer("transfer", seeds=2, seed=5)
    table = {"targets": "CartPole", "sources": SOURCE, "strategies": "auto", "seeds": [5, 6]}
    jt.sweep(table | SETTINGS, "study", executor="in-process", progress=False)
    assert get_results("transfer") == get_results("study")
    row = jt.report("study").results.table().iloc[1]
    area = result.summary()["area"]
    assert (row.gain, row.low, row.curve) == (area["difference"], area["low"], "evaluation")


@both_commands
def test_result_does_not_depend_on_the_path_to_its_budget(run, workers, caplog):
    """At 400 steps the learning rate decays more slowly, and `auto` no longer lowers it."""
    run()
    short = get_results("out")
    run(steps=400)
    assert "agent.decay_steps=200 (stored), agent.decay_steps=400 (requested)" in caplog.text
    run("direct", steps=400)
    assert get_results("out") == get_results("direct")
    run_count = len(workers.jobs)
    run()
    assert (get_results("out"), len(workers.jobs)) == (short, run_count)


@both_commands
def test_arm_with_constant_schedules_is_extended(run):
    """Scratch does not depend on the budget here. The tuning of `auto` does."""
    run(**{"agent.decay_to": 1})
    first_steps = jt.status("out").jobs[0].steps_done
    run(steps=400, **{"agent.decay_to": 1})
    scratch, treatment = (jt.load_run(job.path) for job in jt.status("out").jobs)
    assert (scratch.status.resumed_from, scratch.status.rescheduled_at) == (first_steps, ())
    assert (treatment.status.resumed_from, treatment.config.tuning.moved_rate) == (0, 1)


@both_commands
@pytest.mark.slow
def test_smaller_budget_gives_the_direct_result_with_constant_schedules(run, workers, caplog):
    constant = {"agent.decay_to": 1, "graft.strategy": "finetune"}
    if run is run_sweep:
        constant["strategies"] = constant.pop("graft.strategy")
    run(steps=300, **constant)
    long = get_results("out")
    run(steps=150, **constant)
    assert "steps=300 (stored), steps=150 (requested)" in caplog.text
    run("direct", steps=150, **constant)
    assert get_results("out") == get_results("direct")
    run(steps=300, **constant)
    assert (get_results("out"), len(workers.jobs)) == (long, 6)


def test_terminal_json_and_page_show_one_computation():
    result = run_transfer()
    stored = json.loads(Path("out/transfer.json").read_text())
    page = jt.report("out").results.measures().set_index("measure")
    for measure in ("area", "evaluation"):
        assert stored[measure] == result.summary()[measure]
        assert stored[measure]["transfer"] == pytest.approx(page.transfer[measure])


def test_transfer_accepts_its_first_command_after_an_extension():
    finetune = {"graft.strategy": "finetune"}
    run_transfer(**finetune)
    expected = get_results("out")
    run_transfer(steps=400, **finetune, **{"agent.decay_steps": 200})
    run_transfer(**finetune)
    assert get_results("out") == expected


def test_editing_a_studys_sources_keeps_its_finished_runs(workers):
    [scratch] = run_sweep(sources=[], strategies="scratch").jobs
    for sources in ([SOURCE], [SOURCE, str(scratch.path)], [SOURCE]):
        run_sweep(sources=sources, strategies="finetune", every_source=True)
    run_sweep(sources=[], strategies="scratch")
    streams = [jt.load_run(path).config.init_stream for path in Path("out/runs").iterdir()]
    assert [job["strategy"] for job in workers.jobs] == ["scratch", "finetune", "finetune"]
    assert sorted(streams) == [1, 1, 2]


@pytest.mark.parametrize(
    "first",
    [
        {"preset": "dqn"},
        {"eval.every_steps": 100, "eval.phase_steps": 20},
        {"eval.episodes": 0, "steps": 150},
    ],
)
def test_new_arms_of_an_edited_study_have_evaluation_curves(first, workers):
    for changes in (first, {}):
        [job] = run_sweep(sources=[], strategies="scratch", **changes).jobs
    config = jt.load_run(job.path).config
    assert (config.eval.initial, config.eval.curve_steps, config.init_stream) == (True, 100, 1)
    run_sweep(sources=[], strategies="scratch", **first)
    assert len(workers.jobs) == 2


def test_finished_transfer_does_not_need_its_recording(workers):
    np.save("states.npy", np.ones((16, 1, 4), np.float32))
    settings = {"probe.target": "states.npy", "graft.strategy": "finetune"}
    run_transfer(**settings)
    Path("states.npy").unlink()
    run_transfer(**settings)
    assert len(workers.jobs) == 2
    with pytest.raises(jt.InputError, match=r"probe\.target=states\.npy"):
        run_transfer(seeds=2, **settings)


@pytest.mark.slow
def test_planner_builds_the_graft_of_a_source_from_a_registered_environment(workers):
    """A worker process would not know the source's environment, which `distil` plays."""
    gymnasium.register(
        "MyPole-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=50
    )
    make_random_model(make_tiny_config("fast", "gym:MyPole-v0")).save("registered.safetensors")
    workers.before = lambda job: gymnasium.registry.pop("MyPole-v0", None) and None
    options = {"strategy": "distil", "distil_updates": 10, "teacher_states": 50, "states": 50}
    result = run_transfer(sources="registered.safetensors", graft=options)
    assert result.graft.layers[0].how == "distilled"


def test_edited_curve_setting_in_a_copied_config_is_explicit():
    [scratch] = run_transfer().runs["scratch"]
    text = (scratch.path / "config.toml").read_text()
    Path("copy.toml").write_text(text.replace("curve_steps = 100", "curve_steps = 7"))
    assert with_experiment_defaults(jt.load_config("copy.toml")).eval.curve_steps == 7


def test_transfer_refuses_another_source_for_other_seeds():
    run_transfer()
    save_source("other.safetensors", seed=8)
    before = read_all_files(Path("out"))
    with pytest.raises(jt.InputError, match=r"source=source\S+ \(stored\), source=other\S+ \(req"):
        run_transfer(sources="other.safetensors", seed=3)
    assert read_all_files(Path("out")) == before
    run_transfer(seed=3)
    table = jt.report("out").results.table()
    assert dict(zip(table.arm, table.seeds, strict=True)) == {
        "scratch": 2,
        f"auto from {SOURCE}": 2,
    }


@both_commands
@pytest.mark.parametrize("change", ["trained further", "deleted"])
def test_changed_source_is_named_and_its_stored_weights_are_used(run, change, workers, caplog):
    original_hash = jt.load_model(SOURCE).hash
    run()
    if change == "deleted":
        Path(SOURCE).unlink()
    else:
        save_source(SOURCE, seed=8)
    workers.before = lambda job: SOURCE not in caplog.text and pytest.fail("No notice came first.")
    run(seeds=2)
    assert [job["seed"] for job in workers.jobs] == [0, 0, 1, 1]
    parents = {jt.load_model(path).card.parents for path in Path("out/starts").iterdir()}
    assert parents == {(original_hash,)}


@both_commands
def test_later_release_does_not_change_stored_work(run, workers, monkeypatch, caplog):
    run()
    get_table = presets.load_preset
    changes = {"agent.discount": 0.5}
    monkeypatch.setattr(
        presets,
        "load_preset",
        lambda *args, **kwargs: tables.apply_overrides(get_table(*args, **kwargs), changes),
    )
    monkeypatch.setitem(auto.LOW_RATE_TUNING, "tuning.moved_rate", 0.7)
    run(seeds=2)
    assert "agent.discount=0.98 (stored), agent.discount=0.5 (preset)" in caplog.text
    assert [job["seed"] for job in workers.jobs] == [0, 0, 1, 1]
    configs = [jt.load_run(job.path).config for job in jt.status("out").jobs]
    values = [(config.agent.discount, config.tuning.moved_rate) for config in configs]
    assert values == [(0.98, 1), (0.98, 0.2)] * 2


def test_precision_is_part_of_a_runs_identity():
    run_sweep(sources=[], strategies="scratch")
    [first] = jt.status("out").jobs
    [second] = run_sweep(
        sources=[], strategies="scratch", **{"hardware.precision": "bfloat16"}
    ).jobs
    provenance = jt.load_run(second.path).status.provenance
    assert second.path != first.path
    assert provenance[0]["hardware"]["precision"] == "bfloat16"


def test_random_weights_are_independent_of_a_source_with_the_same_seed():
    """The source has barely moved from the weights of seed 0."""
    source = jt.train(make_tiny_config("fast", changes={"steps": 120}), "source", progress=False)
    for generation in ("first", "second"):
        result = run_transfer(generation, source, **{"graft.strategy": "finetune", "steps": 120})
        [treatment] = result.runs["transfer"]
        kernels = [
            model.params["head"]["hidden"]["kernel"].ravel()
            for model in (source.model, init_model(treatment.config))
        ]
        assert abs(np.corrcoef(kernels)[0, 1]) < 0.1
        source = treatment


def test_graft_from_the_zoo_has_independent_random_weights():
    states = np.zeros((2, 4, 84, 84), np.uint8)
    graft, _ = jt.graft("Pong", "zoo:Breakout", layers="conv_0", target_states=states)
    models = (graft, jt.load_model("zoo:Breakout"), init_model(jt.preset(game="Pong")))
    correlations = np.corrcoef([m.params["column_0"]["dense_2"]["kernel"].ravel() for m in models])
    assert abs(correlations[0, 1]) < 0.02
    assert correlations[2, 1] > 0.1  # The zoo was trained from these weights.


def test_directory_of_sources_yields_no_initial_weights():
    run_transfer("models/transfer")
    jt.graft(make_tiny_config("fast"), SOURCE)[0].save("models/graft.safetensors")
    distances = jt.measure("CartPole", "models", states=8)
    names = [source.name for source in distances.sources]
    assert names == ["models/transfer/scratch/seed-0", "models/transfer/transfer/seed-0"]
    assert len(jt.measure("CartPole", "models/graft.safetensors", states=8).sources) == 1


def test_truncated_files_of_a_finished_run_are_rebuilt_or_named():
    run_sweep()
    expected = get_results("out")
    scratch, treatment = (job.path for job in jt.status("out").jobs)
    (scratch / "model.safetensors").write_bytes(b"")
    config_text = (treatment / "config.toml").read_text()
    (treatment / "config.toml").unlink()
    assert jt.status("out").counts == {"failed": 2}
    run_sweep()
    assert get_results("out") == expected
    assert (treatment / "config.toml").read_text() == config_text
    (treatment / "config.toml").write_text(config_text.replace("discount = 0.98", "discount = 0.5"))
    with pytest.raises(jt.InputError, match=r"config\.toml was edited: agent\.discount"):
        run_sweep()
    (treatment / "config.toml").write_text(config_text)
    log = treatment / "metrics.jsonl"
    log.write_text(log.read_text().partition("\n")[2])
    with pytest.raises(jt.InputError, match=r"metrics\.jsonl is damaged"):
        run_sweep()
    with pytest.raises(jt.InputError, match=r"metrics\.jsonl is damaged"):
        jt.report("out")


@pytest.mark.slow
def test_crash_while_superseded_runs_are_moved_loses_none(monkeypatch, workers):
    run_transfer()
    expected = get_results("out")
    move_path = files.move_path
    for allowed_count in range(3):
        moves = iter(range(allowed_count))
        with monkeypatch.context() as patch:
            patch.setattr(
                files, "move_path", lambda *paths, moves=moves: (next(moves), move_path(*paths))
            )
            with pytest.raises(StopIteration):
                run_transfer(steps=400)
        run_transfer()
        assert (get_results("out"), len(workers.jobs)) == (expected, 2)


@pytest.mark.slow
def test_superseded_runs_are_kept_in_a_bucket(bucket, workers):
    out = f"{bucket}/transfer"
    run_transfer(out)
    expected = get_results(out)
    run_transfer(out, steps=220)
    run_transfer(out)
    assert (get_results(out), len(workers.jobs)) == (expected, 4)


def test_grid_runs_have_distinct_labels(capsys):
    table = studies.make_study(steps=20, grid={"agent.discount": [0.5, 0.9]})
    jt.sweep(table, "out")
    messages = capsys.readouterr().err
    assert "scratch (agent.discount=0.5), seed 0: done" in messages
    assert "scratch (agent.discount=0.9), seed 0: done" in messages
