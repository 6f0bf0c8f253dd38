import itertools
import shutil

import jax
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.agents import ShardedAgent
from jaxtransfer.storage.checkpoints import CheckpointStore
from jaxtransfer.training.checkpointer import Checkpointer, flatten_learner_state
from jaxtransfer.training.loop import run_training_loop
from tests.support import (
    ScriptedEnv,
    assert_trees_equal,
    make_agent_and_network,
    make_tiny_config,
    sample_scripts,
)

CONFIG = make_tiny_config("per", changes={"replay.capacity": 160, "env.frame_stack": 2})
KERNEL_KEY = "params.head.output.kernel"


def open_run(directory, config=CONFIG, device_count=1):
    """Returns the compiled agent of `config`, its initial state, and its checkpointer."""
    agent, network = make_agent_and_network(config)
    sharded_agent = ShardedAgent(agent, jax.devices()[:device_count])
    state = sharded_agent.init(network.init(0), jax.random.PRNGKey(0))
    return sharded_agent, state, Checkpointer(sharded_agent, CheckpointStore(directory))


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """A run of 100 rows in a ring buffer of 42, saved three times in chunks of 7 rows."""
    directory = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("jaxtransfer.training.checkpointer.CHUNK_BYTES", 7 * 4 * 12)
        sharded_agent, state, checkpointer = open_run(directory)
    envs = ScriptedEnv(sample_scripts(np.random.default_rng(0), 4))
    loop = run_training_loop(sharded_agent, state, envs)
    for row, [loop_step] in enumerate(itertools.islice(loop, 100)):
        if row in (20, 85, 99):
            checkpointer.save(loop_step.state)
    return directory, jax.device_get(loop_step.state)


@pytest.fixture
def saved_state(saved_run, tmp_path):
    """The final state of `saved_run`, whose files are copied to `tmp_path`."""
    directory, state = saved_run
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    return state


@pytest.mark.parametrize("device_count", [1, 4])
def test_restore_returns_saved_state_on_any_device_count(saved_state, tmp_path, device_count):
    sharded_agent, state, checkpointer = open_run(tmp_path, device_count=device_count)
    state = checkpointer.restore(state)
    assert saved_state.learner.updates > 0
    assert len(np.unique(saved_state.priorities.tree.levels[0])) > 20
    assert_trees_equal(state.learner, saved_state.learner)
    assert_trees_equal(state.ring, saved_state.ring)
    assert_trees_equal(state.priorities.tree.levels[0], saved_state.priorities.tree.levels[0])
    assert state.priorities.max_priority == saved_state.priorities.max_priority
    assert sharded_agent.learn(state).learner.updates == saved_state.learner.updates + 1


@pytest.mark.parametrize(("capacity", "row_count"), [(400, 42), (40, 12)])
def test_restore_preserves_row_numbers_at_other_capacity(
    saved_state, tmp_path, capacity, row_count
):
    config = CONFIG.replace({"replay.capacity": capacity})
    _, state, checkpointer = open_run(tmp_path, config)
    state = checkpointer.restore(state)
    checkpointer.save(state._replace(learner=state.learner._replace(steps=state.learner.steps + 1)))
    _, state, checkpointer = open_run(tmp_path, config)
    state = checkpointer.restore(state)

    ring = state.ring
    rows = np.arange(100 - row_count, 100)
    expected_frames = saved_state.ring.entries.frame[rows % 42]
    np.testing.assert_array_equal(ring.entries.frame[rows % ring.capacity], expected_frames)
    priorities = state.priorities.tree.get_priorities(ring.capacity)
    expected_priorities = saved_state.priorities.tree.get_priorities(42)[rows[1:] % 42]
    np.testing.assert_array_equal(priorities[rows[1:] % ring.capacity], expected_priorities)
    assert np.count_nonzero(priorities) == np.count_nonzero(expected_priorities)


def test_save_keeps_only_latest_checkpoint_and_its_rows(saved_state, tmp_path):
    checkpoint_names = [path.name for path in (tmp_path / "checkpoints").iterdir()]
    assert checkpoint_names == [str(saved_state.learner.steps)]
    start_rows = sorted(int(path.name[:12]) for path in (tmp_path / "replay").iterdir())
    assert start_rows == [58, 65, 72, 79, 86, 93]


def test_replay_chunks_use_released_keys(saved_state, tmp_path):
    _, fields = next(CheckpointStore(tmp_path).read_rows(58, 100, range(4)))
    assert fields.keys() == {"frame", "reward", "age", "last", "terminal", "action", "value"}


@pytest.mark.parametrize("regularization", [0, 0.5])
@pytest.mark.parametrize(
    ("optimizer", "optimizer_keys"),
    [
        ("adam", ["count", "mu.kernel", "nu.kernel"]),
        ("radam", ["count", "mu.kernel", "nu.kernel"]),
        ("rmsprop", ["nu.kernel"]),
        ("centered_rmsprop", ["mu.kernel", "nu.kernel"]),
    ],
)
def test_learner_state_uses_released_keys(optimizer, optimizer_keys, regularization):
    overrides = {
        "agent.optimizer": optimizer,
        "agent.max_grad_norm": regularization,
        "agent.weight_decay": regularization,
    }
    agent, _ = make_agent_and_network(CONFIG.replace(overrides))
    params = {"kernel": np.zeros(2, np.float32)}
    state = agent.learner.init(params, jax.random.PRNGKey(0))._replace(teacher_params=params)
    assert list(flatten_learner_state(state)) == [
        "params.kernel",
        "target_params.kernel",
        *(f"optimizer_state.1.{key}" for key in optimizer_keys),
        "key",
        "steps",
        "updates",
        "loss",
        "teacher_params.kernel",
    ]


@pytest.mark.parametrize(
    ("edit_arrays", "message"),
    [
        (
            lambda arrays: arrays | {"params.extra": np.zeros(2)},
            r"params.extra: expected nothing, found \(2,\)",
        ),
        (
            lambda arrays: {key: leaf for key, leaf in arrays.items() if key != KERNEL_KEY},
            r"expected \(16, 2\), found nothing",
        ),
        (
            lambda arrays: {key.replace(KERNEL_KEY, "renamed"): x for key, x in arrays.items()},
            f"{KERNEL_KEY}.*renamed",
        ),
        (
            lambda arrays: arrays | {KERNEL_KEY: arrays[KERNEL_KEY].T},
            rf"{KERNEL_KEY}: expected \(16, 2\), found \(2, 16\)",
        ),
    ],
)
def test_restore_rejects_mismatched_leaves(saved_state, tmp_path, edit_arrays, message):
    store = CheckpointStore(tmp_path)
    store.save(store.get_latest_steps() + 1, edit_arrays(store.load()))
    _, state, checkpointer = open_run(tmp_path)
    with pytest.raises(jt.InputError, match=message):
        checkpointer.restore(state)


def test_read_rows_rejects_damaged_or_missing_chunk(saved_state, tmp_path):
    chunk_path = sorted((tmp_path / "replay").iterdir())[2]
    chunk_path.write_bytes(chunk_path.read_bytes()[:-9])
    with pytest.raises(jt.InputError, match="is damaged"):
        list(CheckpointStore(tmp_path).read_rows(58, 100, range(4)))
    chunk_path.unlink()
    with pytest.raises(jt.InputError, match="lacks the chunk with row 72"):
        list(CheckpointStore(tmp_path).read_rows(58, 100, range(4)))
