import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtransfer.replay import RingBuffer
from tests.platforms import run_as_platform
from tests.support import assert_trees_equal


def init_ring(platform, frame_shape):
    frame_spec = jax.ShapeDtypeStruct(frame_shape, "uint8")
    return run_as_platform(platform, lambda: RingBuffer.init(3, 2, frame_spec))


@pytest.mark.parametrize(
    ("platform", "frame_shape", "expected_shape"),
    [
        ("tpu", (84, 84), (56, 128)),
        ("tpu", (64, 64, 3), (96, 128)),
        ("tpu", (4,), (4,)),
        ("gpu", (84, 84), (84, 84)),
        ("cpu", (84, 84), (84, 84)),
    ],
)
def test_only_large_frames_on_tpu_are_tiled(platform, frame_shape, expected_shape):
    [frames] = jax.tree.leaves(init_ring(platform, frame_shape).entries.frame)
    assert frames.shape == (3, 2, *expected_shape)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_states_and_stored_rows_do_not_depend_on_layout(platform):
    frames = np.random.default_rng(0).integers(256, size=(4, 2, 84, 84), dtype=np.uint8)

    @jax.jit
    def write_and_read(empty_ring):
        ring = empty_ring
        for row, frame in enumerate(frames):
            for env in range(2):
                ring = ring.append(env, frame=frame[env, None], elapsed_steps=jnp.int32([row]))
        states = ring.get_states(jnp.array([3, 2]), jnp.array([1, 0]), frame_stack=2)
        indices = jnp.array([1, 2, 0, 3])  # The last is out of bounds.
        rows = ring.entries.gather_rows(indices % 3)
        padded_rows = rows._replace(frame=rows.frame.at[3].set(0))
        return states, rows, ring.entries, empty_ring.entries.scatter_rows(indices, padded_rows)

    states, rows, entries, restored_entries = write_and_read(init_ring(platform, (84, 84)))
    np.testing.assert_array_equal(states, [frames[2:4, 1], frames[1:3, 0]])
    np.testing.assert_array_equal(rows.frame[:3], frames[1:])
    assert_trees_equal(restored_entries, entries)
