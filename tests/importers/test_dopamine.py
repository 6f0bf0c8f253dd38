import collections
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax.core import FrozenDict

import jaxtransfer as jt
from jaxtransfer.storage.damage import TRUNCATED
from tests.importers.reference import (
    HIDDEN_UNITS,
    apply_dense,
    apply_flax_network,
    apply_flax_torso,
    apply_relu,
    assert_outputs_close,
    compute_categorical_q_values,
    make_dense_params,
    make_flax_params,
)
from tests.importers.serializers import serialize_dopamine


def convert_to_pre_linen(params):
    """Omits the level "params", and numbers all layers with one counter."""
    return {f"{name[:-1]}{index}": layer for index, (name, layer) in enumerate(params.items())}


VARIABLE_CONVERTERS = {
    "numpy": lambda params: {"params": params},
    "jax": lambda params: {"params": jax.device_put(params)},
    "fortran_order": lambda params: {"params": jax.tree.map(np.asfortranarray, params)},
    "big_endian": lambda params: {"params": jax.tree.map(lambda x: x.astype(">f8"), params)},
    "frozen_dict": lambda params: FrozenDict(params=params),
    "pre_linen": convert_to_pre_linen,
}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("layout", VARIABLE_CONVERTERS)
def test_dqn_import_supports_pickle_variants(import_bytes, pong_states, layout, protocol):
    params = make_flax_params()
    content = serialize_dopamine(
        params,
        protocol,
        online_params=VARIABLE_CONVERTERS[layout](params),
        optimizer_state=optax.EmptyState(),
        queue=collections.deque([1]),
    )
    model = import_bytes(content)
    assert_outputs_close(model.q_values(pong_states), apply_flax_network(params, pong_states))
    assert (model.card.steps, model.card.protocol.sticky_actions) == (250, 0.25)


@pytest.mark.parametrize(
    ("atom_count", "overrides", "compute_q_values"),
    [
        (51, {}, compute_categorical_q_values),
        (51, {"network.head.v_max": 4}, lambda x: compute_categorical_q_values(x, -4, 4)),
        (200, {}, lambda x: x.reshape(len(x), 6, -1).mean(axis=-1)),
        (3, {"network.head.kind": "categorical"}, compute_categorical_q_values),
    ],
)
def test_distributional_import_matches_reference(
    import_bytes, pong_states, atom_count, overrides, compute_q_values
):
    params = make_flax_params(6 * atom_count)
    model = import_bytes(serialize_dopamine(params), overrides=overrides)
    expected = compute_q_values(apply_flax_network(params, pong_states))
    assert_outputs_close(model.q_values(pong_states), expected)


def test_full_rainbow_import_uses_noisy_layer_means(import_bytes, pong_states):
    params = make_flax_params(6 * 51)
    value_layer = make_dense_params(np.random.default_rng(1), HIDDEN_UNITS, 51)
    stored_params = {name: layer for name, layer in params.items() if "Conv" in name}
    for index, layer in enumerate([params["Dense_0"], params["Dense_1"], value_layer]):
        means = {f"{name}_mu": array for name, array in layer.items()}
        sigmas = {f"{name}_sigma": array + 1 for name, array in layer.items()}
        stored_params[f"NoisyNetwork_{index}"] = means | sigmas
    advantages = apply_flax_network(params, pong_states).reshape(-1, 6, 51)
    values = apply_flax_network(params | {"Dense_1": value_layer}, pong_states)[:, None]
    logits = values + advantages - advantages.mean(axis=1, keepdims=True)
    model = import_bytes(serialize_dopamine(stored_params))
    assert_outputs_close(model.q_values(pong_states), compute_categorical_q_values(logits))


def test_iqn_import_averages_uniform_fraction_grid(import_bytes, pong_states):
    params = make_flax_params()
    hidden_layer = params["Dense_0"]
    output_layer = params["Dense_1"]
    embedding_layer = make_dense_params(np.random.default_rng(1), 8, len(hidden_layer["kernel"]))
    head_params = {"Dense_0": embedding_layer, "Dense_1": hidden_layer, "Dense_2": output_layer}
    cosines = np.cos(np.pi * np.outer((np.arange(32) + 0.5) / 32, np.arange(1, 9)))
    embeddings = apply_relu(apply_dense(cosines, embedding_layer))
    features = apply_flax_torso(params, pong_states)[:, None] * embeddings
    quantiles = apply_dense(apply_relu(apply_dense(features, hidden_layer)), output_layer)
    model = import_bytes(serialize_dopamine(params | head_params))
    assert_outputs_close(model.q_values(pong_states), quantiles.mean(axis=1))


@pytest.mark.parametrize("param_names", [("weights", "biases"), ("kernel", "bias")])
def test_tensorflow_import_accepts_any_checkpoint_file(tmp_path, pong_states, param_names):
    tensorflow = pytest.importorskip("tensorflow")
    params = make_flax_params()
    tensors = {"beta1_power": np.float32(0.9)}
    layer_names = ("Conv", "Conv_1", "Conv_2", "fully_connected", "fully_connected_1")
    for layer_name, layer in zip(layer_names, params.values(), strict=True):
        for param_name, array in zip(param_names, layer.values(), strict=True):
            path = f"{layer_name}/{param_name}"
            tensors[f"Online/{path}"] = array
            tensors[f"Online/{path}/RMSProp"] = array + 1
            tensors[f"Target/{path}"] = array + 1
    tensorflow.raw_ops.SaveV2(
        prefix=str(tmp_path / "new" / "tf_ckpt-199"),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )
    directory = (tmp_path / "new").rename(tmp_path / "run [1]")
    for suffix in ("", ".index", ".meta", ".data-00000-of-00001"):
        model = jt.import_model(directory / f"tf_ckpt-199{suffix}", "Pong")
        assert_outputs_close(model.q_values(pong_states), apply_flax_network(params, pong_states))

    data_path = directory / "tf_ckpt-199.data-00000-of-00001"
    data_path.write_bytes(data_path.read_bytes()[:1000])
    with pytest.raises(jt.InputError, match=re.escape(TRUNCATED)):
        jt.import_model(data_path, "Pong")


def test_rlax_imports_after_tensorflow():
    pytest.importorskip("tensorflow")
    assert subprocess.run([sys.executable, "-c", "import tensorflow, rlax"]).returncode == 0
