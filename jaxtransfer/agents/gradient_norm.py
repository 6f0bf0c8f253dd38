"""The global norm of a gradient, in few kernel launches."""

import jax
import jax.numpy as jnp
import optax

from jaxtransfer.runtime import accelerators

_MAX_CONCATENATED_SIZE = 1 << 18  # Above this, copying a leaf moves over 1 MB.


def compute_global_norm(grads: optax.Updates) -> jax.Array:
    """Computes the Euclidean norm over all leaves.

    On an accelerator, reducing each leaf to a scalar takes one or two kernels per leaf. So small
    leaves are concatenated, with the row sums of large ones, and reduced together.

    Args:
        grads: A tree of float32 arrays.

    Returns:
        A scalar.
    """
    if accelerators.get_traced_platform() == accelerators.CPU:
        return jnp.asarray(optax.tree.norm(grads))
    terms = []
    for leaf in jax.tree.leaves(grads):
        squares = jnp.square(leaf)
        if leaf.size > _MAX_CONCATENATED_SIZE:
            squares = squares.sum(axis=-1)
        terms.append(squares.ravel())
    # Without the barrier, XLA rewrites the sum of a concatenation as a sum for each operand.
    concatenated = jax.lax.optimization_barrier(jnp.concatenate(terms))
    return jnp.sqrt(concatenated.sum())
