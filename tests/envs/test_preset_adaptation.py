import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import jaxtransfer as jt
from jaxtransfer import envs
from jaxtransfer.config import NetworkConfig, ProtocolConfig, presets
from jaxtransfer.networks import Network
from tests.envs.factories import ReplayingEnv, register_game, register_space


def register_image(*shape):
    return register_space(spaces.Box(0, 255, shape, np.uint8))


def load_network(name, game):
    return NetworkConfig.parse(envs.load_adapted_preset(name, game)["network"])


def list_visible_indices(column, size):
    """Returns the input rows on which the last feature map depends, by enumerating windows."""
    fields = [{index} for index in range(size)]
    for layer in column:
        if layer.kind not in ("conv", "pool", "residual"):
            break
        if layer.kind == "residual":
            continue
        if getattr(layer, "padding", "same") == "same":
            [(low, high)] = jax.lax.padtype_to_pads(
                [len(fields)], [layer.kernel], [layer.stride], "SAME"
            )
            fields = [set()] * low + fields + [set()] * high
        starts = range(0, len(fields) - layer.kernel + 1, layer.stride)
        fields = [set().union(*fields[start : start + layer.kernel]) for start in starts]
    return sorted(set().union(*fields))


def test_every_preset_sees_every_row_and_column():
    rng = np.random.default_rng(0)
    for shape in [(7, 7), (21, 21), (84, 84), (210, 160), *rng.integers(1, 130, (8, 2)).tolist()]:
        game = register_image(*shape, 3)
        for name in presets.list_presets():
            [column] = load_network(name, game).columns
            for size in shape:
                assert list_visible_indices(column, size) == list(range(size)), (name, shape)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fast", "dqn", "der"])
def test_gradient_reaches_every_pixel(name):
    config = load_network(name, register_image(23, 38, 3))
    config = config.model_copy(update={"centre": False})
    network = Network(config, jax.ShapeDtypeStruct((1, 23, 38, 3), "float32"), 2)
    params = network.init(0)
    states = jax.random.uniform(jax.random.key(0), (64, 1, 23, 38, 3))
    gradient = jax.grad(lambda x: network.apply(params, x).value.sum())(states)
    assert jnp.abs(gradient).sum(axis=0).min() > 0


def test_preset_keeps_its_network_on_atari_and_on_frames_that_it_covers():
    for name, game in [("der", "Pong"), ("dqn", register_image(84, 84))]:
        assert load_network(name, game) == NetworkConfig.parse(presets.load_preset(name)["network"])


@pytest.mark.parametrize(
    ("space", "first_layer"),
    [
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), "dense"),
        (spaces.Box(0, 1, (10, 10, 4), bool), "dense"),
        (spaces.Box(-5, 5, (30, 30)), "dense"),
        (spaces.Box(0, 1, (4, 84, 84)), "conv"),
    ],
)
def test_only_large_pixel_arrays_use_convolutions(space, first_layer):
    assert load_network("fast", register_space(space)).columns[0][0].kind == first_layer


def test_stacked_frames_are_channels_and_are_not_stacked_again():
    space = spaces.Box(0, 255, (84, 84), np.uint8)
    game = register_game(
        lambda: wrappers.FrameStackObservation(ReplayingEnv(space, [space.sample()]), 4)
    )
    assert envs.get_env_spec(game, ProtocolConfig()).frame_shape == (84, 84, 4)
    assert envs.load_adapted_preset("fast", game)["env"]["frame_stack"] == 1


def test_user_network_that_ignores_pixels_is_reported(caplog):
    network = jt.preset("fast", game="Pong").network
    envs.warn_about_cropping(register_image(24, 24), ProtocolConfig(), network)
    assert not caplog.text
    envs.warn_about_cropping(register_image(24, 27), ProtocolConfig(), network)
    assert "network.columns.0.0 has padding=valid" in caplog.text
