"""The user's own optimizer, loss, torso, distances and score, through the public API."""

import functools
import json
import subprocess
import sys
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.agents import optimizers
from jaxtransfer.agents.user_optimizer import make_user_optimizer
from jaxtransfer.config import tables, user_code
from jaxtransfer.executors.serialization import serialize_by_value
from jaxtransfer.training import builder, session
from jaxtransfer.training.configuration import merge_stored_config
from jaxtransfer.workflows.training import build_trainer
from tests import isolated_ray, studies
from tests.support import assert_trees_equal, make_random_model, make_tiny_config

CONFIG = make_tiny_config("dqn", changes={"steps": 160, "agent.decay_steps": 200})
STUDY = studies.make_study(preset="dqn", steps=160) | {"replay.n_step": 1}
SOURCES = [make_random_model(CONFIG, seed, name) for seed, name in enumerate("ab")]
MODULE = """
import flax.linen as nn

SCALE = 2.0

def compute_loss(inputs):
    return SCALE * inputs.builtin.loss

def score_units(activations, kernel):
    return activations.var(axis=0)

class Torso(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(8)(x))
"""

train = functools.partial(jt.train, progress=False)


class Torso(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(8)(x))


def compute_squared_error(inputs):
    batch = inputs.batch
    target = batch.reward + batch.discount * inputs.target_t.action_values.max(axis=1)
    q_tm1 = inputs.online_tm1.action_values[jnp.arange(len(target)), batch.action]
    return (target - q_tm1) ** 2, target - q_tm1


@pytest.fixture
def module_path(tmp_path, monkeypatch):
    """The module `own_code` in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_code.py").write_text(MODULE)
    yield tmp_path / "own_code.py"
    sys.modules.pop("own_code", None)


def forget_module(monkeypatch):
    """Leaves this process as a new one would be."""
    sys.modules.pop("own_code")
    monkeypatch.setattr(user_code, "_objects", {})


def test_optax_adam_and_a_squared_error_give_the_builtin_weights(tmp_path):
    config = CONFIG.replace({"agent.double_q": False})
    expected = train(config, tmp_path / "builtin").model
    actual = train(config, tmp_path / "own", optimizer=optax.adam, loss_fn=compute_squared_error)
    assert expected.hash != jt.init_model(config).hash
    assert_trees_equal(actual.model.params, expected.params)


def run_updates(optimizer):
    rng = np.random.default_rng(0)
    params = {"layer": {"kernel": jnp.ones((3, 2)), "bias": jnp.ones(2)}}
    state = optimizer.init(params)
    optimizer = optax.with_extra_args_support(optimizer)
    for steps in range(3):
        grads = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), params)
        state = jax.tree.map(np.array, state)  # As in a checkpoint.
        updates, state = optimizer.update(grads, state, params, steps=jnp.int32(steps))
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize("is_function", [True, False])
def test_only_an_optimizer_function_follows_the_settings(is_function):
    settings = {"max_grad_norm": 0.5, "weight_decay": 0.1, "optimizer_eps": 0.01}
    config = CONFIG.replace(agent=settings)
    schedule = optax.linear_schedule(0.1, 0, 5)
    expected = optimizers.make_optimizer(config.agent, schedule)
    if not is_function:
        expected = optax.adam(0.2)
    config = config.replace({"agent.optimizer": optax.adam if is_function else expected})
    actual = run_updates(make_user_optimizer(config.agent, schedule))
    jax.tree.map(
        np.testing.assert_allclose,
        actual,
        run_updates(expected),
        {"layer": {"kernel": 1e-6, "bias": 1e-6}},
    )


def test_optimizer_state_may_hold_a_prng_key():
    config = CONFIG.replace({"agent.optimizer": optax.noisy_sgd(0.1, key=0)})
    params = run_updates(make_user_optimizer(config.agent, None))
    assert np.isfinite(params["layer"]["kernel"]).all()


def test_ignored_learning_rate_is_reported(tmp_path, caplog):
    config = CONFIG.replace({"agent.optimizer": optax.sgd(0.1), "agent.learning_rate": 0.5})
    build_trainer(config, tmp_path)
    assert "ignores agent.learning_rate" in caplog.text


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"loss_fn": "absent:f"}, "agent.loss=absent:f cannot be imported .* No module named"),
        ({"loss_fn": "math:pi"}, "agent.loss=math:pi must be a function"),
        ({"loss_fn": "hubr"}, "agent.loss='hubr' must be squared, huber or module:function"),
        (
            {"loss_fn": lambda x: x.builtin.loss.mean()},
            r"<lambda> must return .*\[8\].*float32\[\]",
        ),
        ({"loss_fn": lambda x: x.absent}, "agent.loss=.*<lambda> raised AttributeError"),
        ({"optimizer": lambda rate: rate}, "<lambda> must return an optax optimizer"),
        ({"optimizer": optax.lbfgs}, "agent.optimizer=optax:lbfgs raised TypeError"),
        ({"optimizer": optax.stateless(lambda *_: 0.0)}, "must return updates with the structure"),
        ({"torso": "builtins:dict"}, "torso=builtins:dict must be or return a flax.linen.Module"),
        ({"torso": nn.Sequential([jnp.ravel])}, r"torso=.*Sequential.* must return .*batch"),
        ({"torso": nn.Sequential([jnp.dot])}, r"torso=.*Sequential.* raised TypeError"),
        ({"torso": Torso(), "init": SOURCES[0]}, "requires a source that was trained with it"),
        ({"callback": "print"}, "callback='print' must be a function"),
    ],
)
def test_train_names_invalid_code_before_it_writes(code, message, tmp_path):
    with pytest.raises(jt.InputError, match=message):
        train(CONFIG, tmp_path / "run", **code)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"loss_fn": lambda x: None}, "agent.loss=.*<lambda> must return"),
        ({"score": lambda x, kernel: kernel}, "graft.score=.*<lambda> must return one number"),
        ({"feature_distance": np.subtract}, "feature_distance=numpy:subtract must return one"),
        ({"action_distance": lambda *_: None}, "action_distance=.*<lambda> must return a finite"),
        ({"optimiser": optax.adam}, "Did you mean 'optimizer'"),
    ],
)
def test_sweep_names_invalid_code_before_it_trains_its_sources(code, message, workers, tmp_path):
    study = STUDY | {"train_sources": {"games": ["Acrobot"], "steps": 100}, "sources": SOURCES}
    with pytest.raises(jt.InputError, match=message):
        jt.sweep(study, tmp_path / "study", progress=False, **code)
    assert not list(tmp_path.iterdir())


def test_distance_from_the_user_selects_the_source():
    def get_distance(source, target):
        is_first = np.allclose(target, SOURCES[0].features(states))
        return 0.75 if is_first else 0.25

    states = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    config = CONFIG.replace({"probe.states": 8})
    options = {"feature_distance": get_distance, "target_states": states}
    distances = jt.measure(config, SOURCES, action_distance=lambda *_: 0.5, **options)
    assert distances.rank(0.5).distances == [0.375, 0.625]
    assert [model.name for model in jt.plan_graft(config, SOURCES, alpha=1, **options).sources] == [
        "b"
    ]


def test_run_resumes_only_under_its_code_and_opens_without_it(module_path, monkeypatch):
    config = CONFIG.replace({"agent.loss": "own_code:compute_loss", "torso": "own_code:Torso"})
    run = train(config, "run")
    forget_module(monkeypatch)
    state = json.loads((run.path / "state.json").read_text())
    state["config"]["explicit_keys"] = []  # So that the stored values could be inherited.
    (run.path / "state.json").write_text(json.dumps(state))

    assert jt.inspect("run")["config"]["agent"]["loss"].startswith("own_code:compute_loss@")
    assert (jt.status("run").counts, len(set(jt.load_runs("run").arm))) == ({"done": 1}, 1)
    with pytest.raises(jt.InputError, match="custom torso"):
        jt.load_model("run")
    with pytest.raises(jt.InputError, match=r"agent.loss=own_code:compute_loss@\w+ \(stored\)"):
        train(CONFIG.replace(steps=200), "run")
    assert "own_code" not in sys.modules

    assert jt.load_model("run", torso="own_code:Torso").card.steps == run.status.steps
    stored_config = jt.load_config("run/config.toml")
    assert train(stored_config, "run").status.resumed_from == run.status.steps
    forget_module(monkeypatch)
    module_path.write_text(MODULE.replace("2.0", "3.0"))
    for requested in (config, stored_config):
        with pytest.raises(jt.InputError, match=r"Code mismatch in run: agent\.loss=own_code"):
            train(requested.replace(steps=200), "run")


def test_torso_that_release_0_3_did_not_record_is_accepted_on_every_resume():
    stored = CONFIG.derive({"network.columns": [[{"kind": "custom"}]]})
    for _ in range(2):  # An experiment stores the merged config.
        stored, notices = merge_stored_config(CONFIG.replace(torso=Torso()), stored)
        assert (stored.torso, stored.network.is_custom, notices) == (None, True, [])


def test_sweep_stacks_runs_with_user_code_and_calls_back(workers, monkeypatch, tmp_path):
    stack_sizes = []

    def compile_stack(blueprints):
        stack_sizes.append(len(blueprints))
        return builder.compile_stack(blueprints)

    monkeypatch.setattr(session, "compile_stack", compile_stack)
    study = STUDY | {"hardware.runs_per_process": 2, "grid": {"agent.learning_rate": [1e-30, 0.1]}}
    rows = []
    code = {"optimizer": optax.contrib.muon, "torso": Torso(), "callback": rows.append}
    sweep = functools.partial(jt.sweep, study, tmp_path, workers=1, progress=False, **code)

    def make_loss(scale):
        return lambda inputs: scale * inputs.builtin.loss

    jobs = sweep(loss_fn=make_loss(1)).jobs
    assert stack_sizes == [2]
    kernels = [
        model.params["head"]["hidden"]["kernel"]
        for model in (
            jt.init_model(jobs[0].spec.config),
            *(jt.load_model(job.path, Torso()) for job in jobs),
        )
    ]
    assert [np.allclose(kernel, kernels[0]) for kernel in kernels[1:]] == [True, False]
    for job in jobs:
        keys = {"run": job.spec.id, "game": "CartPole", "strategy": "scratch", "seed": 0}
        expected = [keys | row for row in jt.load_run(job.path).read_rows()]
        assert [row for row in rows if row["run"] == job.spec.id] == expected != []
    sweep(loss_fn=make_loss(1))
    assert len(workers.jobs) == 2
    with pytest.raises(jt.InputError, match=r"Code mismatch .* agent\.loss=.*<lambda>@"):
        sweep(loss_fn=make_loss(2))


def test_error_in_a_callback_stops_an_in_process_sweep(tmp_path):
    study = STUDY | {"seeds": [0, 1]}
    with pytest.raises(KeyError, match="absent"):
        jt.sweep(study, tmp_path, executor="in-process", callback=lambda row: row["absent"])
    assert [job.state for job in jt.status(tmp_path).jobs] == ["failed", "pending"]


def test_sweep_names_code_that_cannot_be_pickled(tmp_path):
    lock = threading.Lock()
    with pytest.raises(jt.InputError, match=r"<lambda> cannot be sent to a worker .*in-process"):
        jt.sweep(STUDY, tmp_path, loss_fn=lambda inputs: lock and inputs.builtin.loss)


def test_pickle_needs_no_file_of_the_user(module_path):
    content = serialize_by_value(user_code.import_object("torso", "own_code:Torso"))
    del sys.modules["own_code"]
    module_path.unlink()
    assert user_code.import_object("", "pickle:loads")(content).__name__ == "Torso"


NOTEBOOK = f"""
import sys
import jax, optax
import jaxtransfer as jt
from tests import support
{MODULE}
config = support.make_tiny_config("dqn", changes={{"steps": 160, "probe.states": 16}})
source = jt.train(config, "source", torso=Torso())
rows = []
code = dict(optimizer=optax.adamw(1e-3), loss_fn=compute_loss, score=score_units)
code["callback"] = rows.append
result = jt.transfer(config, source, "transfer", seeds=1, **code)
hashes = [[result.runs[arm][0].model.hash for arm in ("scratch", "transfer")]]
for executor in ("local", "in-process"):
    status = jt.sweep({STUDY} | {{"sources": [source.model]}}, executor, executor=executor, **code)
    hashes.append([jt.load_model(job.path, Torso()).hash for job in status.jobs])
assert hashes[0] == hashes[1] == hashes[2], hashes
assert len(rows) == (0 if source.status.resumed_from else 12), rows
"""


@pytest.mark.slow
def test_code_from_a_notebook_gives_equal_weights_on_each_executor(tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    for _ in range(2):  # The second process must recognize the code, and so train nothing.
        completed = subprocess.run(
            [sys.executable, "-c", NOTEBOOK], cwd=tmp_path, capture_output=True, text=True
        )
        assert completed.returncode == 0, completed.stderr


@pytest.mark.slow
def test_code_beside_a_study_file_reaches_local_and_ray_workers(tmp_path):
    (tmp_path / "own_code.py").write_text(MODULE)
    settings = {"torso": "own_code:Torso", "agent.loss": "own_code:compute_loss"}
    settings |= {"agent.optimizer": "optax.contrib:muon"}
    path = tmp_path / "study.toml"
    path.write_text(tables.dump_toml(STUDY | settings))
    assert cli.run(["sweep", str(path), "--out", str(tmp_path / "local")]) == 0
    assert "own_code" not in sys.modules
    pytest.importorskip("ray")
    if not isolated_ray.can_isolate_network():
        pytest.skip("Ray is started only in a network namespace, and none can be made here.")
    completed = isolated_ray.run_isolated_command(
        tmp_path, "sweep", path, "--out", tmp_path / "ray", "--executor=ray"
    )
    assert completed.returncode == 0, completed.stderr
    local, ray = (next(tmp_path.glob(f"{name}/runs/*")) for name in ("local", "ray"))
    assert local.name == ray.name
    assert jt.load_model(local, Torso()).hash == jt.load_model(ray, Torso()).hash
