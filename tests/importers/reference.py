"""Small random networks in each library's weight layout, and their forward passes in NumPy."""

import numpy as np

ACTION_COUNT = 6  # As in Pong.
KERNEL_SIZES = (8, 4, 3)
STRIDES = (4, 2, 1)
CHANNEL_COUNTS = (4, 3, 5, 2)
HIDDEN_UNITS = 7


def sample_he_normal(rng, shape, fan_in):
    return rng.normal(0, (2 / fan_in) ** 0.5, shape).astype(np.float32)


def make_dense_params(rng, input_size, units):
    kernel = sample_he_normal(rng, (input_size, units), input_size)
    return {"kernel": kernel, "bias": np.abs(sample_he_normal(rng, units, 50))}


def make_flax_params(output_count=ACTION_COUNT, padding="same", seed=0):
    """Returns the parameters of a narrow Nature network."""
    rng = np.random.default_rng(seed)
    params = {}
    for index, size in enumerate(KERNEL_SIZES):
        input_channels, units = CHANNEL_COUNTS[index : index + 2]
        layer = make_dense_params(rng, size * size * input_channels, units)
        layer["kernel"] = layer["kernel"].reshape(size, size, input_channels, units)
        params[f"Conv_{index}"] = layer
    feature_map_size = {"same": 11, "valid": 7}[padding]
    feature_count = feature_map_size**2 * CHANNEL_COUNTS[-1]
    params["Dense_0"] = make_dense_params(rng, feature_count, HIDDEN_UNITS)
    params["Dense_1"] = make_dense_params(rng, HIDDEN_UNITS, output_count)
    return params


def make_state_dict(layer_names, output_count=ACTION_COUNT, seed=0):
    """Returns a narrow Nature network in PyTorch's layout, with five `layer_names`."""
    layers = make_flax_params(output_count, "valid", seed).values()
    state_dict = {}
    for name, layer in zip(layer_names, layers, strict=True):
        state_dict[f"{name}.weight"] = layer["kernel"].T.copy()
        state_dict[f"{name}.bias"] = layer["bias"]
    return state_dict


def apply_relu(x):
    return np.maximum(x, 0)


def apply_conv(x, weight, bias, stride, padding):
    """Convolves NCHW images `x` with an OIHW `weight`."""
    size = weight.shape[-1]
    if padding == "same":
        output_size = -(-x.shape[-1] // stride)
        pad_total = (output_size - 1) * stride + size - x.shape[-1]
        pad_widths = (pad_total // 2, pad_total - pad_total // 2)
        x = np.pad(x, [(0, 0), (0, 0), pad_widths, pad_widths])
    windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), axis=(2, 3))
    y = np.einsum("bcyxij,ocij->boyx", windows[:, :, ::stride, ::stride], weight)
    return y + bias[:, None, None]


def apply_dense(x, layer):
    return x @ layer["kernel"] + layer["bias"]


def apply_flax_torso(params, states, padding="same"):
    """Returns the last feature map, flattened in HWC order."""
    x = states / 255
    for index, stride in enumerate(STRIDES):
        layer = params[f"Conv_{index}"]
        weight = layer["kernel"].transpose(3, 2, 0, 1)
        x = apply_relu(apply_conv(x, weight, layer["bias"], stride, padding))
    return x.transpose(0, 2, 3, 1).reshape(len(x), -1)


def apply_flax_network(params, states, padding="same"):
    features = apply_flax_torso(params, states, padding)
    hidden = apply_relu(apply_dense(features, params["Dense_0"]))
    return apply_dense(hidden, params["Dense_1"])


def apply_torch_network(state_dict, states):
    """Applies `state_dict`, which lists each layer's weight and then its bias, in order."""
    arrays = list(state_dict.values())
    strides = iter(STRIDES)
    x = states / 255 if states.dtype == np.uint8 else states
    for weight, bias in zip(arrays[::2], arrays[1::2], strict=True):
        if weight.ndim == 4:
            y = apply_conv(x, weight, bias, next(strides), "valid")
        else:
            y = x.reshape(len(x), -1) @ weight.T + bias
        x = apply_relu(y)
    return y


def compute_categorical_q_values(logits, v_min=-10, v_max=10):
    """Returns the mean return of each action, from `logits` `[batch, actions * atoms]`."""
    weights = np.exp(logits.reshape(len(logits), ACTION_COUNT, -1))
    return weights @ np.linspace(v_min, v_max, weights.shape[-1]) / weights.sum(axis=-1)


def assert_outputs_close(actual, expected):
    assert np.ptp(expected, axis=0).max() > 1e-3, "The expected outputs must vary across states."
    np.testing.assert_allclose(actual, expected, atol=2e-5)
