"""A model: a network's parameters with their metadata, and inference on them."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtransfer import envs, formatting
from jaxtransfer.config import Config
from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.models.metadata import ModelMetadata
from jaxtransfer.networks import Network, Torso, build_wiring
from jaxtransfer.pytrees import (
    Params,
    find_shape_mismatches,
    flatten_params,
    get_subtree,
    unflatten_params,
)
from jaxtransfer.storage import files, model_file
from jaxtransfer.surgery import Plan
from jaxtransfer.wiring import Wiring

_EDITED_SUFFIX = " (edited)"
_CHUNK_SIZE = 256  # States per forward pass, which bounds the memory of a large batch.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A network's parameters, with the metadata that is needed to run them.

    Attributes:
        card: The game, the network and the provenance of the parameters.
        params: A tree of arrays. An edit takes effect at once.
        name: The name or path by which the model was loaded.
        torso: The Flax module of a network with a custom torso.
        teacher: The model that kickstarts a run from this one.
    """

    card: ModelMetadata
    params: Params
    name: str = "model"
    torso: Torso | None = None
    teacher: "Model | None" = None

    @property
    def game(self) -> str:
        return self.card.game

    @property
    def action_names(self) -> tuple[str, ...]:
        return self.card.action_names

    @property
    def num_parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    @functools.cached_property
    def network(self) -> Network:
        return self.card.build_network(self.torso)

    @functools.cached_property
    def wiring(self) -> Wiring:
        return build_wiring(self.network, self.action_names)

    @property
    def hidden_layers(self) -> tuple[str, ...]:
        """The paths of the hidden layers, except those inside a custom torso."""
        layers = self.wiring.layers
        return tuple(path for path in self.wiring.list_hidden_groups(layers) if layers[path].inputs)

    @property
    def transferred_masks(self) -> dict[str, np.ndarray]:
        """For each layer, a mask of the outputs that are not randomly initialized."""
        wiring = self.wiring
        if self.card.plan and not self.card.steps:
            return Plan.from_json(self.card.plan).get_masks(wiring)
        is_transferred = bool(self.card.steps or self.card.parents)
        return {
            path: np.full(len(wiring.list_outputs(path)), is_transferred) for path in wiring.layers
        }

    @property
    def hash(self) -> str:
        """A hash of the game, the network and the current weights."""
        digest = hashlib.sha256(self.game.encode())
        # Defaults are omitted, so that a key which a later release adds changes no hash.
        digest.update(self.card.network.model_dump_json(exclude_defaults=True).encode())
        for path, leaf in sorted(flatten_params(self.params).items()):
            digest.update(path.encode() + np.asarray(leaf).tobytes())
        if self.teacher:
            digest.update(self.teacher.hash.encode())
        return digest.hexdigest()[:16]

    def q_values(self, states: np.ndarray) -> np.ndarray:
        """Computes the Q-values, or a policy's logits. Noisy layers use their means.

        Like `values` and `features`, it works under `jax.jit`, `jax.grad` and `jax.export`.

        Args:
            states: `[batch, stack, ...]`, oldest frame first. Under a transformation, images may
                also be floats from 0 to 255.

        Returns:
            `[batch, actions]`.
        """
        return self._predict_field(states, "action_values")

    def values(self, states: np.ndarray) -> np.ndarray:
        """Returns `[batch]`: the highest Q-value, or a policy's baseline, or else zero."""
        return self._predict_field(states, "value")

    def features(self, states: np.ndarray, layer: str | None = None) -> np.ndarray:
        """Computes the activations of a hidden layer.

        Args:
            states: As in `q_values`.
            layer: A name such as `conv_0`; the last hidden layer by default.

        Returns:
            `[batch, units]`. A convolution's unit gives the mean of its feature map.
        """
        if layer is None:
            return self._predict_field(states, "features")
        path = self.find_hidden_layer(layer)
        if self._is_traced(states):
            trace = self._apply_traced(self.network.trace_layers, states, (path,), ("activations",))
            return _average_positions(trace[path][0])
        chunks = self.trace_chunks(states, (path,), "activations")
        return np.concatenate([_average_positions(chunk[path][0]) for chunk in chunks])

    def find_hidden_layer(self, name: str) -> str:
        """Returns the path of the one hidden layer that `name` matches, such as `conv_0`."""
        paths = [path for path in self.hidden_layers if f"/{path}".endswith(f"/{name}")]
        if len(paths) != 1:
            raise InputError(
                f"layer={name!r} must be one of the layers {', '.join(self.hidden_layers)}."
            )
        return paths[0]

    def trace_layer(self, states: np.ndarray, path: str, *fields: str) -> list[np.ndarray]:
        """Returns these fields of the layer's `LayerTrace`, each with one row per state."""
        chunks = [chunk[path] for chunk in self.trace_chunks(states, (path,), *fields)]
        return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]

    def trace_chunks(
        self, states: np.ndarray, paths: tuple[str, ...], *fields: str
    ) -> Iterator[dict[str, list[np.ndarray]]]:
        """Yields `trace_layer` for several layers, for one chunk of `states` at a time."""
        return self._map_chunks(
            lambda *args: self.network.trace_layers(*args, paths, fields), states
        )

    def get_trace_shapes(self, path: str, *fields: str) -> list[tuple[int, ...] | None]:
        """Returns the shapes of `trace_layer` for one state, or None for a field that is absent."""
        spec = self.card.state_spec
        states = np.zeros((1, *spec.shape), spec.dtype)
        outputs = self.network.trace_layers.eval_shape(self.params, states, (path,), fields)[path]
        return [None if output is None else output.shape for output in outputs]

    def make_policy(
        self, epsilon: float, seed: int, action_names: Sequence[str] | None = None
    ) -> envs.Policy:
        """Returns an epsilon-greedy policy on the current weights. A policy head is sampled.

        Args:
            epsilon: The probability of a uniformly random action.
            seed: Seeds the random actions.
            action_names: The environment's actions, which the policy's results index; the model's
                by default. They are matched by name, and one that the model lacks is never greedy.
        """
        rng = np.random.default_rng(seed)
        on_device = dataclasses.replace(self, params=jax.tree.map(jnp.array, self.params))
        indices = np.arange(len(self.action_names))
        if action_names is not None and tuple(action_names) != self.action_names:
            index_by_name = {name: index for index, name in enumerate(self.action_names)}
            indices = np.array([index_by_name.get(name, -1) for name in action_names])

        def select_actions(states: np.ndarray) -> np.ndarray:
            action_values = np.where(indices >= 0, on_device.q_values(states)[:, indices], -np.inf)
            if self.card.network.head.kind == "policy":
                action_values = action_values + rng.gumbel(size=action_values.shape)
            random_actions = rng.integers(len(indices), size=len(states))
            is_random = rng.random(len(states)) < epsilon
            return np.where(is_random, random_actions, action_values.argmax(axis=-1))

        return select_actions

    def replace_params(self, params: Params) -> "Model":
        """Returns a model with a copy of `params`, and so with a new hash.

        Args:
            params: A tree with the paths and shapes of `self.params`.

        Returns:
            The edited model. It has this model as its parent, and no graft's plan.

        Raises:
            InputError: If a leaf is missing, unknown, of another shape, or not finite.
        """
        if not isinstance(params, Mapping):
            raise InputError(f"params must be a dictionary, but is a {type(params).__name__}.")
        leaves = {path: _copy_leaf(path, leaf) for path, leaf in flatten_params(params).items()}
        if mismatches := find_shape_mismatches(flatten_params(self.network.param_shapes), leaves):
            raise InputError(f"params do not match {self.name}. {join_phrases(mismatches)}.")
        parent = self if self.card.weights_hash else self.with_card()
        return dataclasses.replace(parent, params=unflatten_params(leaves)).record_edits()

    def with_name(self, name: str) -> "Model":
        return dataclasses.replace(self, name=name)

    def with_card(self, **changes: Any) -> "Model":
        """Returns a copy whose card has `changes`, and describes the current weights."""
        card = self.card.model_copy(update=changes)
        model = dataclasses.replace(self, card=card)
        return dataclasses.replace(self, card=card.model_copy(update={"weights_hash": model.hash}))

    def record_edits(self) -> "Model":
        """Returns the model itself, or a copy marked as edited if `params` differ from its card."""
        described_hash = self.card.weights_hash
        if described_hash is None or described_hash == self.hash:
            return self
        edited = self.with_card(edited=True, parents=(described_hash,), plan=None, graft=None)
        return edited.with_name(self.name.removesuffix(_EDITED_SUFFIX) + _EDITED_SUFFIX)

    def summary(self) -> dict[str, Any]:
        card = self.record_edits().card
        leaves = sorted(flatten_params(self.params).items())
        return {
            "name": self.name,
            "hash": self.hash,
            "parameters": self.num_parameters,
            **card.to_dict(),
            "graft": card.graft and card.graft.summary(),
            "format_version": model_file.FORMAT_VERSION,
            "shapes": {path: list(leaf.shape) for path, leaf in leaves},
        }

    def save(self, path: files.PathLike) -> None:
        """Writes the model as one .safetensors file, atomically."""
        files.write_atomically(files.as_path(path), self.to_bytes())

    def to_bytes(self) -> bytes:
        params = self.params
        metadata = self.record_edits().card.to_dict()
        if self.teacher:
            params = params | {model_file.TEACHER_KEY: self.teacher.params}
            metadata[model_file.TEACHER_KEY] = self.teacher.card.to_dict()
        return model_file.serialize_model(metadata, flatten_params(params))

    def __reduce__(self) -> tuple[Any, ...]:
        """Omits the cached network, whose compiled functions cannot be pickled."""
        return Model, (self.card, self.params, self.name, self.torso, self.teacher)

    def __repr__(self) -> str:
        size = f"{self.num_parameters:,} parameters, {self.card.steps:,} steps"
        return f"Model({self.name!r}: {self.game}, {size})"

    def _repr_html_(self) -> str:
        fields = {
            "game": self.game,
            "steps": self.card.steps,
            "parameters": self.num_parameters,
            "head": self.card.network.head.kind,
            "hash": self.hash,
            "actions": " ".join(self.action_names),
        }
        rows = []
        for path in self.wiring.layers:
            leaves = flatten_params(get_subtree(self.params, path))
            kernel = " x ".join(map(str, leaves["kernel"].shape)) if "kernel" in leaves else None
            rows.append((path, kernel, sum(leaf.size for leaf in leaves.values())))
        return formatting.render_block(
            self.name,
            formatting.render_fields(fields),
            formatting.render_table(("layer", "kernel", "parameters"), rows),
        )

    def _is_traced(self, states: Any) -> bool:
        arrays = [states, *jax.tree.leaves(self.params)]
        return any(isinstance(array, jax.core.Tracer) for array in arrays)

    def _apply_traced(self, function: Callable[..., Any], states: Any, *arguments: Any) -> Any:
        """Calls `function` on the whole batch, with no transfer to the host."""
        states = jnp.asarray(states)
        if self.card.frame_dtype == "uint8" and jnp.issubdtype(states.dtype, jnp.floating):
            # Only floats have gradients, and the network divides only bytes by 255.
            return function(self.params, self._validate_shape(states) / 255, *arguments)
        return function(self.params, self._validate_states(states), *arguments)

    def _predict_field(self, states: np.ndarray, field: str) -> np.ndarray:
        def predict_chunk(params: Params, chunk: np.ndarray) -> jax.Array:
            return getattr(self.network.predict(params, chunk), field)

        if self._is_traced(states):
            return self._apply_traced(predict_chunk, states)
        return np.concatenate(list(self._map_chunks(predict_chunk, states)))

    def _map_chunks(self, function: Callable[..., Any], states: np.ndarray) -> Iterator[Any]:
        states = self._validate_states(np.asarray(states))
        # Padding to a power of two limits recompilation as episodes end one by one.
        padded_size = min(1 << (len(states) - 1).bit_length(), _CHUNK_SIZE)
        for start in range(0, max(len(states), 1), _CHUNK_SIZE):
            chunk = states[start : start + _CHUNK_SIZE]
            padded = np.zeros((padded_size, *chunk.shape[1:]), chunk.dtype)
            padded[: len(chunk)] = chunk
            outputs = function(self.params, padded)
            yield jax.tree.map(lambda x, size=len(chunk): np.asarray(x)[:size], outputs)  # noqa: B008

    def _validate_states(self, states: Any) -> Any:
        """Returns `states` in the network's shape and dtype. Images must already be uint8."""
        dtype = self.card.frame_dtype
        if dtype == "uint8" and states.dtype != np.uint8:
            raise self._make_states_error(states)
        return self._validate_shape(states).astype(dtype, copy=False)

    def _validate_shape(self, states: Any) -> Any:
        """Returns `states`, with the axis of the stack added if it has size 1 and is missing."""
        stack_size = self.card.protocol.frame_stack
        frame_shape = self.card.frame_shape
        if stack_size == 1 and states.shape[1:] == frame_shape:
            return states[:, None]
        if states.shape[1:] != (stack_size, *frame_shape):
            raise self._make_states_error(states)
        return states

    def _make_states_error(self, states: Any) -> InputError:
        return InputError(
            f"states must be a batch of {self.card.state_description}, but has "
            f"dtype={states.dtype}, shape={list(states.shape)}."
        )


def init_model(config: Config, torso: Torso | None = None) -> Model:
    """Returns the randomly initialized model with which a run from scratch starts."""
    card = ModelMetadata.from_config(config)
    params = card.build_network(torso).init(config.seed, config.init_stream)
    return Model(card, jax.tree.map(np.array, params), "scratch", torso).with_card()


def _copy_leaf(path: str, leaf: Any) -> np.ndarray:
    try:
        array = np.array(leaf, np.float32, order="C")
    except (TypeError, ValueError):
        raise InputError(f"params: {path} must be an array of numbers.") from None
    if not np.isfinite(array).all():
        raise InputError(f"params: {path} must contain only finite values.")
    return array


def _average_positions(activations: Any) -> Any:
    """Returns `[batch, units]` for `[batch, ..., units]`."""
    return activations.mean(axis=tuple(range(1, activations.ndim - 1)))
