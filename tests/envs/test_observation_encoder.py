import re

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from jaxtransfer import InputError, envs
from jaxtransfer.config import ProtocolConfig
from jaxtransfer.envs.observation_encoder import ObservationEncoder
from tests.envs.factories import ReplayingEnv, register_game

DTYPES = (bool, np.uint8, np.int8, np.uint16, np.int64, np.float16, np.float32, np.float64)
ARRAY_TYPES = (np.asarray, np.asfortranarray, np.ndarray.tolist, jnp.asarray)
REWARD_TYPES = (int, float, np.float16, np.int64, np.array, jnp.asarray, lambda x: np.array([x]))
PIXELS = spaces.Box(0, 255, (2, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (2,))


def sample_space(rng, depth=0):
    shape = tuple(rng.integers(1, 5, rng.integers(5)).tolist())
    match rng.integers(7 if depth < 2 else 5):
        case 0 | 1:
            dtype = DTYPES[rng.integers(len(DTYPES))]
            return spaces.Box(0, 1 if dtype is bool else 100, shape, dtype)
        case 2:
            return spaces.Discrete(rng.integers(1, 6), start=rng.integers(-3, 4))
        case 3:
            return spaces.MultiDiscrete(rng.integers(1, 5, shape or 1))
        case 4:
            return spaces.MultiBinary(shape or 1)
    subspaces = [sample_space(rng, depth + 1) for _ in range(rng.integers(1, 4))]
    if rng.integers(2):
        return spaces.Tuple(subspaces)
    return spaces.Dict(list(zip("cab", subspaces, strict=False)))


def vary_types(rng, value):
    """Returns an equal observation with other container and array types."""
    if isinstance(value, dict):
        return {key: vary_types(rng, value[key]) for key in reversed(value)}
    if isinstance(value, tuple):
        return (list, tuple)[rng.integers(2)](vary_types(rng, item) for item in value)
    return ARRAY_TYPES[rng.integers(len(ARRAY_TYPES))](np.asarray(value))


@pytest.mark.parametrize("seed", range(4))
def test_frames_equal_gymnasium_flatten_for_random_spaces_and_return_types(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        space = sample_space(rng)
        space.seed(seed)
        samples = [space.sample() for _ in range(3)]
        observations = [vary_types(rng, sample) for sample in samples]
        reward = REWARD_TYPES[rng.integers(len(REWARD_TYPES))](3)
        game = register_game(
            ReplayingEnv, kwargs={"space": space, "observations": observations, "reward": reward}
        )
        with envs.make_envs(game, ProtocolConfig(), [0]) as env:
            states, timesteps = envs.record_trajectory(env, envs.make_random_policy(2, 0), 3, 2)
        expected = [np.float32(spaces.flatten(space, sample)) for sample in samples]
        np.testing.assert_array_equal(states[-1, 0].reshape(3, -1), expected, err_msg=str(space))
        assert (states.shape[3:], states.dtype) == (env.spec.frame_shape, env.spec.frame_dtype)
        assert timesteps.reward.tolist() == [[3], [3]]


@pytest.mark.parametrize(
    ("shape", "axes", "frame_shape"),
    [
        ((4, 84, 84), (1, 2, 0), (84, 84, 4)),
        ((3, 30, 40), (1, 2, 0), (30, 40, 3)),
        ((4, 30, 40, 3), (1, 2, 0, 3), (30, 40, 12)),
        ((2, 3, 30, 40), (2, 3, 0, 1), (30, 40, 6)),
        ((30, 40, 3), (0, 1, 2), (30, 40, 3)),
        ((30, 40), (0, 1), (30, 40)),
        ((4, 10, 10), (0, 1, 2), (4, 10, 10)),
    ],
)
def test_image_axes_precede_channels_unless_disabled(shape, axes, frame_shape):
    space = spaces.Box(0, 255, shape, np.uint8, seed=0)
    image = space.sample()
    actual = ObservationEncoder(space, transpose_images=True).encode_observation(image)
    np.testing.assert_array_equal(actual, image.transpose(axes).reshape(frame_shape))
    actual = ObservationEncoder(space, transpose_images=False).encode_observation(image)
    np.testing.assert_array_equal(actual, image)


def test_frame_is_a_copy_of_the_observation():
    observation = np.zeros(2, np.float32)
    frame = ObservationEncoder(VECTOR, True).encode_observation(observation)
    assert not np.shares_memory(frame, observation)


def test_text_is_encoded_as_character_indices():
    encoder = ObservationEncoder(spaces.Text(3, charset="a"), True)
    assert encoder.encode_observation("aa").tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(a=VECTOR, b=spaces.Tuple([spaces.Space()])), "space['b'][0] is a Space"),
        (spaces.Sequence(VECTOR), "observation_space is a Sequence"),
        (spaces.Graph(VECTOR, None), "observation_space is a Graph"),
        (spaces.Dict(), "has 0 values"),
        (spaces.Discrete(10**12), "has 1,000,000,000,000 values"),
    ],
)
def test_encoder_rejects_space_without_usable_size(space, message):
    with pytest.raises(InputError, match=re.escape(message)):
        ObservationEncoder(space, True)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (PIXELS, np.full((2, 3), 0.5), "value 0.5, which is not a finite uint8"),
        (PIXELS, np.full((2, 3), 256), "value 256"),
        (PIXELS, np.zeros((3, 2), np.uint8), "has shape (3, 2), expected (2, 3)"),
        (VECTOR, [0, np.nan], "value nan"),
        (VECTOR, [0, 1e300], "value 1e+300"),
        (VECTOR, None, "must be numeric"),
        (spaces.Discrete(3), -1, "observation=-1 is not in Discrete(3)"),
        (spaces.Discrete(3), 1.5, "value 1.5"),
        (spaces.MultiDiscrete([2, 2]), [2, 0], "is not in MultiDiscrete"),
        (spaces.Dict(a=VECTOR), {"a": [0, 0], "b": 1}, "keys ['a', 'b'], expected ['a']"),
        (spaces.Tuple([VECTOR]), ([0, 0], 1), "keys [0, 1], expected [0]"),
    ],
)
def test_encoder_rejects_observation_that_would_lose_data(space, observation, message):
    with pytest.raises(InputError, match=re.escape(message)):
        ObservationEncoder(space, True).encode_observation(observation)
