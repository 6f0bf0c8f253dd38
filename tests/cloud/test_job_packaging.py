"""The arguments and input files that reach the workers."""

import json
import os
import shutil
import sys
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.cloud.job_packaging import package_job
from jaxtransfer.config import tables
from jaxtransfer.config.launch import LaunchConfig
from jaxtransfer.storage import hub
from tests import studies
from tests.cloud.harness import REPOSITORY_ROOT


def make_launch_config(harness, **overrides):
    harness.write_launch_file(**overrides)
    return LaunchConfig.from_file(harness.launch_path)


def test_run_bundles_config_and_initial_model(harness):
    config_path = harness.directory / "custom.toml"
    config_path.write_text('preset = "pqn"\n[network.head]\nhidden = 64')
    model = jt.load_model("zoo:Gopher")
    model.save(harness.directory / "my model.safetensors")
    train = {"game": "pong", "config": "custom.toml", "init": "my model.safetensors", "seed": 3}
    harness.write_launch_file(train=train)
    harness.run_launch()
    upload_directory = harness.directory / "uploads/pong0"
    assert "--init=init.safetensors" in harness.read_job_arguments()[0]
    assert jt.load_model(upload_directory / "init.safetensors").hash == model.hash
    expected = jt.load_config(config_path, {"seed": 3}, game="Pong")
    assert jt.load_config(upload_directory / "settings.toml", game="Pong") == expected


def test_study_bundles_sources_and_assigns_parts(harness):
    models = [jt.load_model(f"zoo:{game}") for game in ("Breakout", "Gopher")]
    models[0].save(harness.directory / "a/model.safetensors")
    models[1].save(harness.directory / "studies/many/b/model.safetensors")
    study = 'targets = ["Boxing"]\nsources = ["zoo:Pong", "../a/model.safetensors", "many"]'
    (harness.directory / "studies/custom.toml").write_text(study)
    harness.write_launch_file(accelerator="v4-16", study="studies/custom.toml")
    harness.run_launch()
    command = ["sweep", "study.toml", "--out=gs://my-bucket/pong"]
    assert harness.read_job_arguments() == [[*command, "--part=0/2"], [*command, "--part=1/2"]]
    for worker_name in ("pong0", "pong1"):
        upload_directory = harness.directory / "uploads" / worker_name
        zoo_source, *bundle_paths = tables.read_toml(upload_directory / "study.toml")["sources"]
        assert zoo_source == "zoo:Pong"
        hashes = [jt.load_model(upload_directory / path).hash for path in bundle_paths]
        assert hashes == [model.hash for model in models]


def test_bundled_study_plans_without_local_files(harness, monkeypatch, capsys):
    directory = harness.directory
    for seed, name in enumerate("ab"):
        studies.save_source(directory / f"models/{name}.safetensors", seed)
    np.save(directory / "states.npy", np.random.default_rng(0).normal(size=(20, 4)))
    table = studies.make_study("models", strategies=["mix"], **{"probe.target": "states.npy"})
    table["graft.shares"] = [["models/a.safetensors", 3], ["models/b.safetensors", 1]]
    (directory / "custom.toml").write_text(tables.dump_toml(table))
    harness.write_launch_file(accelerator="v4-16", study="custom.toml", allow_idle_chips=True)
    harness.run_launch()
    shutil.rmtree(directory / "models")
    (directory / "states.npy").unlink()
    studies.FakeWorkers(monkeypatch)
    parts = []
    for index, arguments in enumerate(harness.read_job_arguments()):
        monkeypatch.chdir(directory / f"uploads/pong{index}")
        assert cli.run([*arguments, "--out=results", "--dry-run", "--json"]) == 0
        jobs = json.loads(capsys.readouterr().out)["jobs"]
        parts.append([(job["strategy"], len(job["sources"])) for job in jobs])
    assert parts == [[("scratch", 0)], [("mix", 2)]]


def read_uploaded_text(harness, name):
    return (harness.directory / "uploads/pong0" / name).read_text().strip()


def test_graft_units_name_bundled_sources(harness):
    studies.save_source(harness.directory / "models/a.safetensors", 0)
    settings = {"graft.units": {"hidden": {"models/a.safetensors": [0, 1]}}}
    table = studies.make_study("models", strategies=["mix"], **settings)
    (harness.directory / "custom.toml").write_text(tables.dump_toml(table))
    job, _ = package_job(make_launch_config(harness, study="custom.toml"), harness.directory)
    bundled = tomllib.loads(job.inputs["study.toml"].decode())
    assert bundled["graft.units"] == {"hidden": {bundled["sources"][0]: [0, 1]}}

    train = {"game": "CartPole", "init": "models/a.safetensors", "graft.strategy": "mix"}
    job, _ = package_job(make_launch_config(harness, train=train | settings), harness.directory)
    bundled = tomllib.loads(job.inputs["settings.toml"].decode())
    assert bundled["graft"]["units"] == [["hidden", "init.safetensors", [0, 1]]]


def test_hub_source_is_bundled(harness, monkeypatch):
    path = harness.directory / "cache/a.safetensors"
    studies.save_source(path, 0)
    monkeypatch.setattr(hub, "download_file", lambda _: path)
    table = studies.make_study("hf://org/repo/a.safetensors")
    (harness.directory / "custom.toml").write_text(tables.dump_toml(table))
    job, _ = package_job(make_launch_config(harness, study="custom.toml"), harness.directory)
    [source] = tomllib.loads(job.inputs["study.toml"].decode())["sources"]
    assert job.inputs[source] == jt.load_model(path).to_bytes()


@pytest.mark.parametrize("is_study", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_user_code_reaches_workers(harness, monkeypatch, is_study):
    module_name = f"launched_optimizers_{int(is_study)}"
    module_path = harness.directory / f"{module_name}.py"
    module_path.write_text("def make_sgd(_):\n    import optax\n    return optax.sgd(0.125)\n")
    settings = {"agent.optimizer": f"{module_name}:make_sgd", "log.tensorboard": True}
    if is_study:
        table = {"targets": ["CartPole"], "seeds": [0], **settings}
        (harness.directory / "custom.toml").write_text(tables.dump_toml(table))
        harness.write_launch_file(accelerator="v5e-1", study="custom.toml")
    else:
        harness.write_launch_file(accelerator="v5e-1", train={"game": "CartPole", **settings})
    harness.run_launch()
    assert read_uploaded_text(harness, "setup_arguments") == "tpu,tensorboard optax"
    python_path = read_uploaded_text(harness, "python_path")
    assert read_uploaded_text(harness, f"{python_path}/{module_name}.py").endswith("sgd(0.125)")

    # The worker's command finds the copy.
    module_path.unlink()
    monkeypatch.delitem(sys.modules, module_name)
    monkeypatch.chdir(harness.directory / "uploads/pong0")
    monkeypatch.syspath_prepend(Path(python_path).resolve())
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([python_path, str(REPOSITORY_ROOT)]))
    [arguments] = harness.read_job_arguments()
    assert cli.run([*arguments, "--out=results", "--dry-run"]) == 0


def test_environment_of_this_process_is_rejected(harness, monkeypatch):
    monkeypatch.setattr(gymnasium.envs.registration, "registry", dict(gymnasium.registry))
    monkeypatch.setattr(gymnasium, "registry", gymnasium.envs.registration.registry)
    gymnasium.register("Launched-v0", lambda: gymnasium.make("CartPole-v1").unwrapped)
    harness.write_launch_file(train={"game": "gym:Launched-v0"})
    assert "only this process has registered" in harness.run_failing_launch(expected_status=2)
    assert harness.cloud.calls == []


def test_invalid_study_is_rejected_before_provisioning(harness):
    study = 'targets = ["Boxing"]\nsources = ["zoo"]\ntuning.freeze_layers = "cnv*"'
    (harness.directory / "custom.toml").write_text(study)
    harness.write_launch_file(study="custom.toml")
    assert "tuning.freeze_layers" in harness.run_failing_launch(expected_status=2)
    assert harness.cloud.count_calls("create") == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"out": "gs://no-bucket/pong"}, "404"),
        ({"train": {"game": "Pnog"}}, "Did you mean 'Pong'"),
        ({"train": {"game": 5}}, "train.game=5"),
        ({"train": {"preset": "dqn"}}, "train.game is required"),
        ({"train": {"game": "Pong", "agent.lr": 1}}, "Unknown key 'agent.lr'"),
        ({"train": {"game": "Pong", "init": "missing"}}, "missing does not exist"),
        ({"train": {"game": "Pong", "log.wandb": True}}, "copies no credentials"),
        ({"train": {"game": "Pong", "agent.loss": "absent:loss"}}, "absent:loss cannot be import"),
        ({"train": {"config": "missing.toml"}}, "missing.toml"),
        ({"train": {"config": "a", "preset": "b"}}, "not both"),
        ({"study": "missing.toml"}, "missing.toml"),
    ],
)
def test_invalid_job_is_rejected_before_provisioning(harness, overrides, message):
    harness.write_launch_file(**overrides)
    assert message in harness.run_failing_launch(expected_status=2)
    assert harness.cloud.count_calls("create") == 0
    assert not (harness.directory / "state").exists()
