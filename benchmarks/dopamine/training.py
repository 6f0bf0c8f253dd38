"""Trains Dopamine's JAX DQN or full Rainbow in its own runner, for peers/speed.py.

It uses the benchmark's config, one environment and no EnvPool, and writes no summaries. Variants:

default        Dopamine's defaults, with jaxtransfer's network
tuned          `default` with uncompressed replay
tuned-own-net  `tuned` with Dopamine's Rainbow network, whose streams share one hidden layer
"""

import functools
import tempfile

import flax.linen as nn
import gin
import jax
from dopamine.discrete_domains import atari_lib, run_experiment
from dopamine.jax import networks

from benchmarks.peers import timing


class TwoStreamRainbowNetwork(networks.FullRainbowNetwork):
    """The network of Hessel et al. and of jaxtransfer, with a hidden layer in each stream."""

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        support: jax.Array,
        eval_mode: bool = False,
        key: jax.Array | None = None,
    ) -> atari_lib.RainbowNetworkType:
        x = x if self.inputs_preprocessed else networks.preprocess_atari_inputs(x)
        for units, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = nn.relu(nn.Conv(units, (kernel, kernel), stride)(x))
        key = jax.random.PRNGKey(0) if key is None else key
        noisy_dense = networks.feature_layer(key, True, eval_mode)

        def apply_stream(output_count: int) -> jax.Array:
            hidden = nn.relu(noisy_dense(x.ravel(), 512))
            return noisy_dense(hidden, output_count * self.num_atoms).reshape(output_count, -1)

        advantages = apply_stream(self.num_actions)
        value = apply_stream(1)
        logits = value + advantages - advantages.mean(axis=0)
        return atari_lib.RainbowNetworkType(
            nn.softmax(logits) @ support, logits, nn.softmax(logits)
        )


class TimedRunner(run_experiment.TrainRunner):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        parameter_count = sum(leaf.size for leaf in jax.tree.leaves(self._agent.online_params))
        self._timer = timing.ThroughputTimer(parameter_count, self.count_updates)

    def count_updates(self) -> int:
        adam_state, *_ = jax.block_until_ready(self._agent.optimizer_state)
        return int(adam_state.count)

    def _run_one_step(self, action: int) -> tuple:
        if self._agent.training_steps % self._agent.update_period == 0:
            self._timer.record_step(self._agent.training_steps)
        return super()._run_one_step(action)


def main(variant: str, config: dict) -> None:
    agent = config["agent"]
    replay = config["replay"]
    bindings = {
        "JaxDQNAgent.gamma": agent["discount"],
        "JaxDQNAgent.update_horizon": replay["n_step"],
        "JaxDQNAgent.min_replay_history": replay["warmup_steps"],
        "JaxDQNAgent.update_period": round(agent["batch_size"] / replay["ratio"]),
        "JaxDQNAgent.target_update_period": agent["target_period_steps"],
        "JaxDQNAgent.epsilon_train": config["exploration"]["epsilon_end"],
        "JaxDQNAgent.epsilon_decay_period": 1,
        "ReplayBuffer.batch_size": agent["batch_size"],
        "ReplayBuffer.max_capacity": replay["capacity"],
        "ReplayBuffer.compress": variant == "default",
        "PrioritizedSamplingDistribution.max_capacity": replay["capacity"],
    }
    if variant != "tuned-own-net":
        bindings["JaxFullRainbowAgent.network"] = TwoStreamRainbowNetwork
    for key, value in bindings.items():
        gin.bind_parameter(key, value)
    name = "full_rainbow" if config["network"]["head"]["dueling"] else "jax_dqn"
    with tempfile.TemporaryDirectory() as directory:
        runner = TimedRunner(
            directory,
            functools.partial(run_experiment.create_agent, agent_name=name),
            functools.partial(atari_lib.create_atari_environment, config["game"]),
        )
    while True:
        runner._run_one_episode()


if __name__ == "__main__":
    job = timing.read_job()
    main(job["variant"], job["config"])
