"""Supervised learning from other networks: their features, their policies, or both."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtransfer.agents.losses import imitation_loss
from jaxtransfer.errors import RunError
from jaxtransfer.networks import Network
from jaxtransfer.networks.precision import multiply_matrices
from jaxtransfer.pytrees import Params
from jaxtransfer.runtime.phase_progress import PhaseProgress
from jaxtransfer.runtime.process_setup import configure_process

BATCH_SIZE = 32
LEARNING_RATE = 1e-3


class TeacherDataset(NamedTuple):
    """One teacher's outputs on some states. Each array has a row for each state."""

    states: np.ndarray
    features: np.ndarray | None = None
    """To be predicted from the student's last hidden layer by a linear readout."""
    logits: np.ndarray | None = None
    """Of the teacher's policy, over the student's actions: -inf for those that it lacks."""


def distill_network(
    student: Network,
    params: Params,
    datasets: Sequence[TeacherDataset],
    *,
    update_count: int,
    seed: int,
    temperature: float = 1.0,
    trainable_mask: Params | None = None,
) -> tuple[Params, float]:
    """Minimizes the unexplained variance of the teachers' features, plus the KL of their policies.

    Args:
        student: The network to train.
        params: Its initial parameters.
        datasets: One for each teacher. Every update takes a batch from each.
        update_count: Steps of Adam, with a cosine decay.
        seed: Seeds the batches.
        temperature: Divides the student's outputs to give logits.
        trainable_mask: Marks the parameters that may change; all by default.

    Returns:
        The new parameters, and the mean loss over the last tenth of the updates.
    """
    configure_process()
    datasets = [data._replace(features=_standardize_features(data.features)) for data in datasets]
    unit_count = jax.eval_shape(student.apply, params, datasets[0].states[:1]).features.shape[1]
    readouts = [
        None if features is None else np.zeros((unit_count + 1, features.shape[1]), np.float32)
        for _, features, _ in datasets
    ]
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, update_count))

    def compute_loss(weights: Any, batches: list[TeacherDataset]) -> jax.Array:
        student_params, readout_params = weights
        total = jnp.float32(0)
        for (states, features, logits), readout in zip(batches, readout_params, strict=True):
            output = student.apply(student_params, jnp.asarray(states))
            if features is not None:
                predictions = multiply_matrices(output.features, readout[1:]) + readout[:1]
                total += jnp.mean((predictions - features) ** 2)
            if logits is not None:
                total += imitation_loss(
                    output.action_values / temperature, jnp.asarray(logits)
                ).mean()
        return total / len(batches)

    def update_weights(weights: Any, opt_state: Any, batches: list[TeacherDataset]) -> Any:
        loss, (student_grads, readout_grads) = jax.value_and_grad(compute_loss)(weights, batches)
        if trainable_mask is not None:
            student_grads = jax.tree.map(jnp.multiply, student_grads, trainable_mask)
        updates, opt_state = optimizer.update((student_grads, readout_grads), opt_state)
        return optax.apply_updates(weights, updates), opt_state, loss

    compiled_update = jax.jit(update_weights, donate_argnums=(0, 1))
    rng = np.random.default_rng(seed)
    weights = jax.tree.map(jnp.array, (params, readouts))
    opt_state = optimizer.init(weights)
    losses = []
    progress = PhaseProgress("Distilling", update_count, "updates")
    for index in range(update_count):
        progress.update(index)
        batches = [_sample_batch(dataset, rng) for dataset in datasets]
        weights, opt_state, loss = compiled_update(weights, opt_state, batches)
        losses.append(float(loss))
    final_loss = float(np.mean(losses[-update_count // 10 :]))
    if not np.isfinite(final_loss):
        raise RunError(
            f"Distillation diverged with loss={final_loss}. Check the teachers' outputs."
        )
    return jax.device_get(weights[0]), final_loss


def _standardize_features(features: np.ndarray | None) -> np.ndarray | None:
    if features is None:
        return None
    centered = features - features.mean(axis=0)
    return centered / (centered.std() or 1)


def _sample_batch(dataset: TeacherDataset, rng: np.random.Generator) -> TeacherDataset:
    indices = rng.integers(len(dataset.states), size=BATCH_SIZE)
    return TeacherDataset(*(None if column is None else column[indices] for column in dataset))
