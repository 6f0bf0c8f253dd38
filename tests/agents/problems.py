"""A small convolutional learning problem, and its loss in float64 NumPy as a reference."""

import jax
import numpy as np

from jaxtransfer.agents import LearnerState
from jaxtransfer.envs import EnvSpec
from jaxtransfer.replay import RolloutBatch, Transitions
from tests.support import make_agent_and_network, make_tiny_config, perturb_params

BATCH_SIZE = 8
IMAGE_SPEC = EnvSpec((12, 12), "uint8", ("A", "B", "C"), 100)
TORSO = [
    {"kind": "conv", "units": 3, "kernel": 4, "stride": 4},
    {"kind": "conv", "units": 4, "kernel": 2, "norm": True},
]


def make_problem(preset, overrides=None, **components):
    """Returns an agent, a learner state without `opt_state`, and a random batch."""
    settings = {"network.columns": [TORSO], "network.head.hidden": 5, "network.centre": False}
    config = make_tiny_config(preset, "Pong", settings | (overrides or {}))
    agent, network = make_agent_and_network(config, IMAGE_SPEC, **components)
    params = network.init(0)
    state = LearnerState(
        params=perturb_params(params, 1),
        target_params=perturb_params(params, 2),
        opt_state=None,
        key=jax.random.PRNGKey(0),
        steps=0,
        updates=0,
        loss=0.0,
    )
    rng = np.random.default_rng(0)
    s_tm1, s_t = rng.integers(256, size=(2, BATCH_SIZE, 4, 12, 12), dtype=np.uint8)
    a_tm1 = rng.integers(3, size=BATCH_SIZE)
    r_t, discount_t, weight = rng.random((3, BATCH_SIZE), np.float32)
    if config.rollout:
        return agent, state, RolloutBatch(s_tm1, a_tm1, r_t, weight)
    return agent, state, Transitions(s_tm1, a_tm1, 3 * r_t, discount_t, s_t, weight)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def apply_reference_network(params, states, head):
    """Returns the atoms and the value stream's output of the network of `make_problem`."""

    def apply_bias_and_norm(y, layer):
        y = y + layer["bias"]
        if "norm_scale" in layer:
            y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-6)
            y = y * layer["norm_scale"] + layer["norm_bias"]
        return y

    x = states.transpose(0, 2, 3, 1) / 255
    for layer, stride in zip(params["column_0"].values(), (4, 1), strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(x, layer["kernel"].shape[:2], (1, 2))
        y = np.einsum("byxcij,ijcu->byxu", windows[:, ::stride, ::stride], layer["kernel"])
        x = np.maximum(apply_bias_and_norm(y, layer), 0)

    def apply_stream(prefix):
        hidden = params["head"][f"{prefix}hidden"]
        output = params["head"][f"{prefix}output"]
        y = np.maximum(apply_bias_and_norm(x.reshape(BATCH_SIZE, -1) @ hidden["kernel"], hidden), 0)
        return apply_bias_and_norm(y @ output["kernel"], output).reshape(BATCH_SIZE, -1, head.atoms)

    atoms = apply_stream("")
    value = apply_stream("value_") if head.dueling or head.baseline else None
    if head.dueling:
        atoms = value + atoms - atoms.mean(1, keepdims=True)
    return atoms, value


def compute_reference_losses(config, params, state, batch):
    """Follows the published formulas. Terms that take no gradient are computed from `state`."""
    head = config.network.head
    samples = np.arange(BATCH_SIZE)
    atoms, value = apply_reference_network(params, batch.state, head)
    if head.kind == "policy":
        baseline = apply_reference_network(state.params, batch.state, head)[1][:, 0, 0]
        log_pi = log_softmax(atoms[..., 0])
        loss = -log_pi[samples, batch.action] * (batch.returns - baseline)
        loss += config.agent.entropy_weight * (np.exp(log_pi) * log_pi).sum(-1)
        return loss + config.agent.value_weight * (batch.returns - value[:, 0, 0]) ** 2
    atoms_tm1 = atoms[samples, batch.action]
    if config.rollout:
        return (batch.returns - atoms_tm1[:, 0]) ** 2

    support = np.linspace(head.v_min, head.v_max, head.atoms)
    target_t, _ = apply_reference_network(state.target_params, batch.next_state, head)
    selector_params = state.params if config.agent.double_q else state.target_params
    selector_t, _ = apply_reference_network(selector_params, batch.next_state, head)
    if head.kind == "categorical":
        q_t = np.exp(log_softmax(selector_t)) @ support
    else:
        q_t = selector_t.mean(-1)
    atoms_t = target_t[samples, q_t.argmax(-1)]
    r_t = batch.reward[:, None]
    discount_t = batch.discount[:, None]
    if head.kind == "categorical":
        target_support = np.clip(r_t + discount_t * support, head.v_min, head.v_max)
        distances = abs(target_support[..., None] - support) / (support[1] - support[0])
        target = np.einsum("bj,bji->bi", np.exp(log_softmax(atoms_t)), np.maximum(1 - distances, 0))
        return -(target * log_softmax(atoms_tm1)).sum(-1)
    errors = (r_t + discount_t * atoms_t)[:, None] - atoms_tm1[..., None]
    huber = np.where(abs(errors) < 1, errors**2 / 2, abs(errors) - 0.5)
    if head.kind == "scalar":
        return (huber if config.agent.loss == "huber" else errors**2)[:, 0, 0]
    fractions = (np.arange(head.atoms)[:, None] + 0.5) / head.atoms
    return (abs(fractions - (errors < 0)) * huber).mean(-1).sum(-1)
