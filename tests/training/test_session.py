"""Runs in a stack, against the same runs alone."""

import threading

import jax
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.storage.checkpoints import CheckpointStore
from jaxtransfer.training import builder, session
from jaxtransfer.training.run_evaluator import RunEvaluator
from jaxtransfer.training.session import TrainingSession, train_runs
from jaxtransfer.workflows.training import build_trainer
from tests.processes import WAIT_SECONDS
from tests.support import make_random_model, make_tiny_config

SMALL = {"steps": 240, "agent.target_period_steps": 30, "log.every_steps": 20}
COUNTERS = ("steps", "updates", "episodes", "score", "epsilon")


@pytest.fixture
def stack_sizes(monkeypatch):
    sizes = []

    def compile_stack(blueprints):
        sizes.append(len(blueprints))
        return builder.compile_stack(blueprints)

    monkeypatch.setattr(session, "compile_stack", compile_stack)
    return sizes


def train_together(configs, directory, inits=None):
    errors = {}
    trainers = [
        build_trainer(config, directory / str(index), inits and inits[index])
        for index, config in enumerate(configs)
    ]
    train_runs(trainers, lambda *_: None, errors.__setitem__)
    return [trainer.run for trainer in trainers], list(errors.values())


def assert_runs_match(actual, expected):
    """The checkpoint includes the target network, so it also shows when that was copied."""
    for key in COUNTERS:
        assert [row[key] for row in actual.read_rows()] == [
            row[key] for row in expected.read_rows()
        ]
    arrays = [CheckpointStore(run.path).load() for run in (actual, expected)]
    assert arrays[0]["updates"] > 0
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-4, rtol=1e-3), *arrays)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("per", SMALL),
        pytest.param(
            "dqn",
            SMALL | {"devices": 4, "env.num_envs": 8, "hardware.groups": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "pqn",
            {"steps": 240, "rollout.length": 8, "log.every_steps": 20},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_stacked_runs_match_single_runs_across_a_resume(preset, changes, tmp_path, stack_sizes):
    base = make_tiny_config(preset, changes=changes | {"agent.decay_steps": 300})
    configs = [
        base,
        base.replace(seed=1),
        base.replace({"agent.learning_rate": 3e-4, "tuning.explore": 0.5, "seed": 2}),
    ]
    train_together(configs, tmp_path / "stack")
    assert stack_sizes == [3]
    # The third run has no part in the second stack, and the others change their index.
    longer = [config.replace(steps=300) for config in configs]
    trainers = [build_trainer(longer[index], tmp_path / f"stack/{index}") for index in (1, 0)]
    train_runs(trainers, lambda *_: None)
    for index, config in enumerate(configs):
        alone = jt.train(config, tmp_path / f"alone/{index}", progress=False)
        if index < 2:
            jt.train(longer[index], alone.path, progress=False)
        assert_runs_match(jt.load_run(tmp_path / f"stack/{index}"), alone)


@pytest.mark.slow
def test_stack_takes_different_games_and_freeze_masks(tmp_path, stack_sizes):
    changes = {"steps": 140, "log.every_steps": 20}
    configs = [make_tiny_config("dqn", game, changes) for game in ("Pong", "Bowling", "Pong")]
    source = make_random_model(make_tiny_config("dqn", "Freeway"))
    states = np.random.default_rng(0).integers(256, size=(8, 4, 84, 84), dtype=np.uint8)
    options = {"strategy": "refresh", "freeze_units": "*", "target_states": states}
    inits = [None, None, jt.graft(configs[2], source, moved_rate=0.5, **options)[0]]
    stacked = [config.replace({"hardware.stack_size": 3}) for config in configs]
    runs, errors = train_together(stacked, tmp_path, inits)
    assert (errors, stack_sizes) == ([], [3])
    for index, config in enumerate(configs):
        alone = jt.train(config, tmp_path / f"alone-{index}", init=inits[index], progress=False)
        assert_runs_match(runs[index], alone)
    before, after = (
        model.params["head"]["hidden"]["kernel"] for model in (inits[2], runs[2].model)
    )
    is_constant = (before == after).all(axis=0)
    assert is_constant[:8].all()
    assert not is_constant[8:].all()


def test_diverged_and_failed_runs_do_not_disturb_their_stack(tmp_path):
    base = make_tiny_config("per", changes=SMALL | {"eval.episodes": 2})
    configs = [base.replace({"agent.learning_rate": 1e30}), base, base.replace(seed=1)]
    trainers = [
        build_trainer(config, tmp_path / str(index)) for index, config in enumerate(configs)
    ]
    errors = {}

    def fail_last_run(trainer, rows):
        if trainer is trainers[2] and len(rows) == 3:
            raise ConnectionError

    train_runs(trainers, fail_last_run, errors.__setitem__)
    assert [trainer.run.status.state for trainer in trainers] == ["diverged", "done", "failed"]
    assert [type(errors.get(trainer)) for trainer in trainers[::2]] == [
        jt.RunError,
        ConnectionError,
    ]
    assert not any(trainer.run.is_live for trainer in trainers)
    assert_runs_match(trainers[1].run, jt.train(base, tmp_path / "alone", progress=False))


def test_stop_request_saves_every_run_of_every_stack(tmp_path, stack_sizes):
    base = make_tiny_config("per", changes=SMALL)
    configs = [base, base.replace(seed=1), make_tiny_config("dqn", changes=SMALL)]
    trainers = [
        build_trainer(config, tmp_path / str(index)) for index, config in enumerate(configs)
    ]
    errors = {}
    step_count = 0
    with TrainingSession(
        trainers, on_error=errors.__setitem__, should_stop=lambda: step_count > 2
    ) as open_session:
        while open_session.step():
            step_count += 1
    assert stack_sizes == [2, 1]
    assert [type(errors[trainer]) for trainer in trainers] == [jt.Interrupted] * 3
    assert [trainer.checkpoints.get_latest_steps() for trainer in trainers] == [12] * 3


def test_final_evaluation_does_not_stall_other_runs(tmp_path, monkeypatch):
    base = make_tiny_config("dqn", changes=SMALL)
    short = build_trainer(base.replace(steps=8), tmp_path / "short")
    long = build_trainer(base, tmp_path / "long")
    long_run_has_trained = threading.Event()
    evaluate = RunEvaluator.evaluate_final_model

    def evaluate_after_long_run(evaluator):
        assert long_run_has_trained.wait(WAIT_SECONDS)
        evaluate(evaluator)

    def set_event_at_budget(trainer, rows):
        if rows[-1]["steps"] >= base.steps:
            long_run_has_trained.set()

    monkeypatch.setattr(RunEvaluator, "evaluate_final_model", evaluate_after_long_run)
    train_runs([short, long], set_event_at_budget)
    assert (short.run.status.state, long.run.status.state) == ("done", "done")


def test_equal_runs_share_their_compiled_programs():
    config = make_tiny_config("dqn", "Pong")
    other_configs = (config.replace(seed=3), make_tiny_config("dqn", "Bowling"))
    first = builder.compile_agent(config, make_random_model(config))
    for other in other_configs:
        compiled = builder.compile_agent(other, make_random_model(other))
        assert compiled.learn is first.learn
        assert (compiled.agent.config.game, compiled.agent.config.seed) == (other.game, other.seed)
    for changes in ({"agent.learning_rate": 0.1}, {"agent.discount": 0.5}, {"tuning.explore": 0}):
        compiled = builder.compile_agent(config.replace(changes), make_random_model(config))
        assert compiled.learn is not first.learn
