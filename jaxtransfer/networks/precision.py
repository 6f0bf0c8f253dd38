"""Mixed precision. A layer multiplies in its kernel's dtype, and its bias promotes to float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxtransfer.pytrees import Params
from jaxtransfer.runtime import accelerators


def get_precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Returns the precision at which a product keeps all the bits of its operands.

    By default, float32 operands are rounded to bfloat16 on a TPU, and to TensorFloat-32 on a GPU.

    Args:
        dtype: The dtype of the operands.

    Returns:
        The `precision` argument of a matrix product or a convolution.
    """
    # A CPU does not round. There the argument would only select another order of summation.
    if dtype == jnp.bfloat16 or accelerators.get_traced_platform() == accelerators.CPU:
        return None
    return jax.lax.Precision.HIGHEST


def multiply_matrices(left: jax.Array, right: jax.Array) -> jax.Array:
    """Computes `left @ right` at the full precision of their dtype, on every platform.

    Args:
        left: `[..., inputs]`.
        right: `[inputs, outputs]` or `[inputs]`.

    Returns:
        The product.
    """
    return jnp.matmul(left, right, precision=get_precision(jnp.result_type(left, right)))


def cast_to_bfloat16(params: Params) -> Params:
    """Casts the kernels of hidden layers to bfloat16.

    Args:
        params: A float32 parameter tree.

    Returns:
        A tree of the same structure. Output layers, biases and LayerNorm parameters stay float32.
    """

    def cast_leaf(path: Any, leaf: jax.Array) -> jax.Array:
        names = [entry.key for entry in path]
        is_output = names[0] == "head" and names[1].endswith("output")
        return leaf.astype(jnp.bfloat16) if "kernel" in names[-1] and not is_output else leaf

    mixed_params: Params = jax.tree.map_with_path(cast_leaf, params)
    return mixed_params
