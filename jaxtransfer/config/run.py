"""The config of a run. The defaults are those of the `dqn` preset; other presets override them."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from jaxtransfer.config import games, presets, tables, user_code
from jaxtransfer.config.base import (
    BaseConfig,
    Count,
    Duration,
    Fraction,
    NonNegativeFloat,
    PositiveCount,
    PositiveFloat,
    check_condition,
    count_steps,
)
from jaxtransfer.config.constraints import check_sections
from jaxtransfer.config.env import EnvConfig, get_legacy_protocol
from jaxtransfer.config.network import NetworkConfig
from jaxtransfer.config.transfer import CodeReference, GraftConfig, ProbeConfig, TuningConfig

DURATIONS = (
    "agent.decay_steps",
    "exploration.decay_steps",
    "replay.importance_steps",
    "tuning.thaw_steps",
    "tuning.teacher_steps",
)
OPERATIONAL_KEYS = (
    "devices",
    "checkpoint",
    "hardware.groups",
    "hardware.cuda_graphs",
    "hardware.runs_per_process",
    "hardware.stack_size",
    "eval.episodes",
    "env.threads",
    "log.diagnostics",
    "log.tensorboard",
    "log.wandb",
)
"""The settings, besides `steps`, that may change when a run resumes."""

TRANSFER_SECTIONS = ("probe.", "graft.", "tuning.")
"""The prefixes of the settings on which a run from scratch does not depend."""

# `probe` and `graft` determine the initial model, whose hash is part of a run's identity.
_NON_IDENTITY_KEYS = ("preset", "explicit_keys", "steps", "probe.", "graft.", *OPERATIONAL_KEYS)

LossName = Annotated[str, user_code.make_reference_validator("squared", "huber")]
OptimizerName = Annotated[
    str, user_code.make_reference_validator("adam", "radam", "rmsprop", "centered_rmsprop")
]


class MunchausenConfig(BaseConfig):
    scale: Fraction = 0.9
    """Weight of the log-policy bonus in Munchausen targets."""
    temperature: PositiveFloat = 0.03
    """Temperature of the softmax policy in Munchausen targets."""
    floor: Annotated[float, Field(le=0)] = -1.0
    """Lower bound on the log-policy bonus before it is weighted."""
    online_bonus: bool = False
    """Compute the bonus with the online network instead of the target network."""


class AgentConfig(BaseConfig):
    discount: Fraction = 0.99
    """Discount factor per agent step."""
    clip_rewards: bool = True
    """Learn from rewards clipped to [-1, 1]. Scores are always raw."""
    life_loss_terminal: bool = False
    """Treat a life loss as terminal for learning. Scores are always of full episodes."""
    loss: LossName = "squared"
    """Loss on a scalar head's TD error: squared or huber. Or your own loss for any head, as
    module:function."""
    batch_size: Annotated[PositiveCount, Field(le=65_536)] | None = None
    """With replay: samples per update, over all devices."""
    target_period_steps: PositiveCount | None = None
    """With replay: agent steps between target network updates."""
    double_q: bool = False
    """With replay: select the next action with the online network (Double DQN)."""
    munchausen: MunchausenConfig | None = None
    entropy_weight: NonNegativeFloat = 0.0
    """With a policy head: weight of the entropy bonus."""
    value_weight: NonNegativeFloat = 0.5
    """With a baseline: weight of the value loss."""
    optimizer: OptimizerName = "adam"
    """adam, radam, rmsprop (decay 0.99), centered_rmsprop (decay 0.95), or module:function such as
    optax.contrib:muon."""
    optimizer_eps: PositiveFloat = 1.5e-4
    """The optimizer's epsilon."""
    learning_rate: PositiveFloat = 6.25e-5
    """The optimizer's learning rate."""
    decay_to: Fraction = 1.0
    """Final learning rate after a linear decay, as a fraction of learning_rate."""
    decay_steps: Duration = "100%"
    """Agent steps of learning rate decay, or a fraction of the budget."""
    max_grad_norm: NonNegativeFloat = 0.0
    """Clip gradients to this global norm; 0 for no clipping."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay on kernels, as a multiple of the learning rate."""


class ExplorationConfig(BaseConfig):
    epsilon_start: Fraction = 1.0
    """Probability of a random action when learning starts. During warm-up it is 1."""
    epsilon_end: Fraction = 0.01
    """Probability of a random action after the decay."""
    decay_steps: Duration = 250_000
    """Agent steps of linear decay after warm-up, or a fraction of the budget such as "10%"."""
    decay: Literal["linear", "exponential"] = "linear"
    """linear, or exponential from step 0 with decay_steps as its time constant."""
    max_repeat_steps: PositiveCount = 1
    """Temporally extended epsilon-greedy: a random action repeats for n steps with probability
    about 1/n^2, up to this maximum."""


class ReplayConfig(BaseConfig):
    capacity: PositiveCount = 1_000_000
    """Agent steps in the replay buffer, over all environments. An Atari step takes 7 kB."""
    warmup_steps: Count = 20_000
    """Agent steps of random play before learning starts."""
    ratio: Annotated[float, Field(gt=0, le=65_536)] = 8.0
    """Replay ratio: training samples per agent step."""
    n_step: Annotated[PositiveCount, Field(le=1000)] = 1
    """Length of the n-step return."""
    priority_exponent: Fraction = 0.0
    """A transition is sampled in proportion to its last error to this power; 0 is uniform."""
    importance_start: Fraction = 0.4
    """Exponent of the importance sampling weights when learning starts."""
    importance_end: Fraction = 1.0
    """Exponent of the importance sampling weights after annealing."""
    importance_steps: Duration = "100%"
    """Agent steps over which that exponent anneals, or a fraction of the budget."""

    @property
    def anneals_importance(self) -> bool:
        return self.importance_start != self.importance_end


class RolloutConfig(BaseConfig):
    length: Annotated[PositiveCount, Field(le=100_000)] = 32
    """Steps of each environment per rollout."""
    epochs: PositiveCount = 1
    """Epochs over each rollout, and so training samples per agent step."""
    minibatches: PositiveCount = 1
    """Updates per epoch. It must divide length."""
    trace_decay: Fraction = 1.0
    """Lambda of the lambda-returns; 0 for one-step returns."""
    bootstrap: bool = True
    """If false, learn only from the Monte Carlo returns of completed episodes, as in REINFORCE."""

    @model_validator(mode="after")
    def _validate_rollout(self) -> Self:
        check_condition(
            self.length % self.minibatches == 0,
            f"minibatches={self.minibatches} must divide length={self.length}",
        )
        check_condition(
            self.bootstrap or self.trace_decay == 1,
            f"trace_decay={self.trace_decay} requires bootstrap=true; otherwise it must be 1",
        )
        return self


class EvaluationConfig(BaseConfig):
    episodes: Annotated[Count, Field(le=100_000)] = 16
    """Evaluation episodes when training ends; 0 disables all evaluation."""
    epsilon: Fraction = 0.001
    """Probability of a random action in evaluation."""
    every_steps: Count = 0
    """Agent steps of training between evaluation phases; 0 for none."""
    phase_steps: PositiveCount = 125_000
    """Agent steps per evaluation phase. Episodes in progress run to completion."""
    initial: bool = False
    """Also evaluate the initial weights, at step 0. Transfers and studies enable it."""
    curve_steps: Count = 0
    """Run short evaluations at 1, 4, 9, ... times this many agent steps after the warm-up; 0 for
    none. Transfers and studies default to 1,000 on images and to 100 otherwise."""


class LogConfig(BaseConfig):
    every_steps: PositiveCount = 5_000
    """Agent steps between rows of metrics.jsonl."""
    diagnostics: bool = True
    """Every every_steps, also log the Q-values, TD error, gradient norm and dormant fraction of
    one batch."""
    tensorboard: bool = False
    """Also write TensorBoard events to the run directory. Requires the extra tensorboard."""
    wandb: bool = False
    """Also send the log to Weights & Biases. Requires the extra wandb."""


class CheckpointConfig(BaseConfig):
    every_steps: Count = 250_000
    """Agent steps between checkpoints; 0 saves only at the end or on interruption."""
    keep_models: bool = False
    """Also keep the model of every checkpoint, as models/STEPS.safetensors."""


class HardwareConfig(BaseConfig):
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype of the hidden layers during training: float32, bfloat16, or auto for
    bfloat16 on a TPU or an NVIDIA GPU that supports it. Weights, values and losses stay float32."""
    groups: Annotated[Count, Field(le=2)] = 0
    """Environment groups. With 2, one group steps while the device selects the other's actions;
    0 for 2 on an accelerator with 32 or more environments, and otherwise 1."""
    cuda_graphs: bool = True
    """On an NVIDIA GPU, also capture convolutions and loops in CUDA graphs."""
    runs_per_process: Annotated[Count, Field(le=1024)] = 0
    """Runs of a transfer or a study that one worker trains at once; 0 chooses from the cores and
    the memory."""
    stack_size: Annotated[Count, Field(le=1024)] = 0
    """The maximum number of those runs in one vmap; 1 only interleaves them. 0 is 1 for images on
    a CPU, and otherwise unlimited."""


class Config(BaseConfig):
    """The complete config of a run."""

    game: str
    """The game to train on."""
    preset: str = presets.DEFAULT_PRESET
    """The preset that this config overrides."""
    steps: PositiveCount = 50_000_000
    """The budget, in agent steps over all environments."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seeds the weights, exploration, replay and the emulators."""
    devices: Count = 0
    """Devices to shard over; 0 for the largest count of local devices that divides the number of
    environments and the batch size."""
    init_stream: Annotated[Count, Field(le=1_000_000)] = 0
    """With seed, it determines the randomly initialized weights. Grafts, transfers and studies
    choose one above those of their sources, so that their random weights are independent."""
    explicit_keys: tuple[str, ...] = ()
    """The keys that the user has set. No model, strategy or stored run overrides them."""
    torso: CodeReference | None = None
    """Your own Flax module in place of the layers before the head, as module:name."""
    env: EnvConfig = EnvConfig()
    network: NetworkConfig
    agent: AgentConfig = AgentConfig()
    exploration: ExplorationConfig = ExplorationConfig()
    replay: ReplayConfig | None = None
    rollout: RolloutConfig | None = None
    eval: EvaluationConfig = EvaluationConfig()
    log: LogConfig = LogConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    hardware: HardwareConfig = HardwareConfig()
    probe: ProbeConfig = ProbeConfig()
    graft: GraftConfig = GraftConfig()
    tuning: TuningConfig = TuningConfig()

    def replace(self, changes: Mapping[str, Any] | None = None, /, **top_level: Any) -> Self:
        """Returns a validated copy with other values, whose keys become explicit.

        Args:
            changes: Values by dotted key, such as `{"env.num_envs": 8}`, or nested.
            **top_level: Values of top-level keys, such as `seed=1`.

        Raises:
            InputError: If a key is unknown, or the resulting config is invalid.
        """
        return self.from_overrides(self.to_dict(), {**(changes or {}), **top_level})

    def derive(self, changes: Mapping[str, Any]) -> Self:
        """Returns a copy with `changes`, which unlike those of `replace` do not become explicit."""
        return self.parse(tables.apply_overrides(self.to_dict(), changes)) if changes else self

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Returns a copy with those of the dotted `defaults` that the user has not set."""
        return self.derive({key: defaults[key] for key in defaults if not self.is_explicit(key)})

    def is_explicit(self, key: str) -> bool:
        """Returns whether the user has set `key`, a section above it, or a key below it."""
        return any(
            f"{key}.".startswith(f"{explicit}.") or explicit.startswith(f"{key}.")
            for explicit in self.explicit_keys
        )

    def without_explicit_keys(self, keys: Collection[str]) -> Self:
        """Returns a copy with the same values, in which `keys` are not explicit."""
        remaining = tuple(key for key in self.explicit_keys if key not in keys)
        return self.model_copy(update={"explicit_keys": remaining})

    @classmethod
    def from_overrides(cls, table: tables.Table, changes: Mapping[str, Any]) -> Self:
        """Validates `table` with `changes`, and records their keys as explicit."""
        changes = user_code.replace_objects(changes)
        # A list is one setting, so `network.columns.0.1.units` counts as `network.columns`.
        keys = {re.sub(r"\.\d.*", "", key) for key in tables.flatten_table(changes)}
        explicit_keys = sorted({*table.get("explicit_keys", ()), *keys})
        return cls.parse(tables.apply_overrides(table, changes) | {"explicit_keys": explicit_keys})

    def get_budget_fractions(self) -> dict[str, str]:
        """Returns the durations that are given as a fraction of the budget, such as "10%"."""
        values = tables.flatten_table(self.to_dict())
        return {key: values[key] for key in DURATIONS if isinstance(values.get(key), str)}

    def resolve_durations(self, budget_steps: int) -> Self:
        """Returns a copy in which each fraction of the budget is a number of steps."""
        fractions = self.get_budget_fractions()
        return self.derive({key: count_steps(fractions[key], budget_steps) for key in fractions})

    def count_frames(self, steps: int) -> int:
        """Returns the emulator frames in `steps` agent steps."""
        return steps * (self.env.frame_skip if games.is_atari(self.game) else 1)

    def get_identity(self) -> dict[str, Any]:
        """Returns the settings that determine a run's results, by dotted key.

        The duration of a constant schedule is omitted, so that it does not depend on the budget.
        """
        values = tables.flatten_table(self.to_dict())
        if self.agent.decay_to == 1:
            del values["agent.decay_steps"]
        if self.exploration.epsilon_start == self.exploration.epsilon_end:
            del values["exploration.decay_steps"]
        replay = self.replay
        if replay and not (replay.priority_exponent and replay.anneals_importance):
            del values["replay.importance_steps"]
        for key in ("torso", "tuning.freeze_indices"):  # Run ids predate these keys.
            if not values[key]:
                del values[key]
        return {key: values[key] for key in values if not key.startswith(_NON_IDENTITY_KEYS)}

    @model_validator(mode="before")
    @classmethod
    def _migrate_pinned_keys(cls, table: Any) -> Any:
        """Format 1 stored `pinned`: `graft.strategy`, and network keys without their section."""
        if not (isinstance(table, Mapping) and isinstance(table.get("pinned"), list)):
            return table
        migrated = dict(table)
        migrated["env"] = get_legacy_protocol(str(table.get("game"))) | dict(table.get("env", {}))
        migrated["explicit_keys"] = [
            key if key == "graft.strategy" else f"network.{key}" for key in migrated.pop("pinned")
        ]
        return migrated

    @field_validator("game")
    @classmethod
    def _resolve_game(cls, game: str) -> str:
        return games.resolve_game(game)

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        check_sections(self)
        return self
