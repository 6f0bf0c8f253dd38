"""The strategy `auto`: probes the sources on random play, and resolves to `finetune` or scratch."""

import dataclasses
import statistics
from collections.abc import Sequence

import jax
import numpy as np

from jaxtransfer.config import Config
from jaxtransfer.initialization.architecture import with_network
from jaxtransfer.initialization.state_sampling import record_random_play
from jaxtransfer.models.model import Model
from jaxtransfer.runtime.phase_progress import PhaseProgress
from jaxtransfer.selection.decision import AutoDecision, ProbeResult
from jaxtransfer.selection.linear_probe import compute_discounted_returns, compute_probe_r2

SHRINK_AND_PERTURB_OPTIONS = {
    "graft.redraw_dormant": True,
    "graft.shrink": 0.5,
    "graft.perturb": 0.5,
}
"""For a source that has not trained on the target. An exact copy has no gain over scratch."""

LOW_RATE_TUNING = {"tuning.moved_rate": 0.2, "tuning.explore": 0.02}
"""For a source that has trained on the target for longer than the budget. The full learning rate
and exploration would lose more performance than the budget could recover."""

_RANDOM_NETWORK_COUNT = 3


def probe_sources(config: Config, sources: Sequence[Model]) -> AutoDecision:
    """Measures the R² of a linear probe for returns, on each source and on random weights."""
    states, timesteps = record_random_play(config, config.probe.steps)
    rewards = timesteps.reward.clip(-1, 1) if config.agent.clip_rewards else timesteps.reward
    returns = compute_discounted_returns(rewards, ends=timesteps.last | timesteps.life_lost)

    def compute_r2(model: Model) -> float:
        features = model.features(states.reshape(-1, *states.shape[2:]), config.probe.layer)
        return compute_probe_r2(features.reshape(*returns.shape, -1), returns)

    def compute_random_r2(model: Model) -> float:
        values = []
        for seed in range(config.seed, config.seed + _RANDOM_NETWORK_COUNT):
            params = jax.device_get(model.network.init(seed))
            values.append(compute_r2(dataclasses.replace(model, params=params)))
        return statistics.fmean(values)

    random_r2 = {}
    results = []
    progress = PhaseProgress(f"Probing sources on {config.game}", len(sources), "sources")
    for index, source in enumerate(sources):
        progress.update(index)
        metadata = source.card
        if metadata.network not in random_r2:
            random_r2[metadata.network] = compute_random_r2(source)
        r2_values = compute_r2(source), random_r2[metadata.network]
        results.append(ProbeResult(source.name, source.game, *r2_values, metadata.is_trained))
    return AutoDecision(config.game, tuple(results), int(np.count_nonzero(rewards)), returns.size)


def resolve_auto_config(config: Config, source: Model) -> Config:
    """Returns `config` as `finetune`, with the options for `source` that are not explicit.

    A source that has trained on the target is copied exactly, with its outputs if compatible.
    """
    config = config.derive({"graft.strategy": "finetune"})
    if not (source.game == config.game and source.card.is_trained):
        return config.with_defaults(SHRINK_AND_PERTURB_OPTIONS)
    network = source.card.network
    has_equal_head = (
        with_network(config, network).network.forward_signature == network.forward_signature
    )
    config = config.with_defaults({"graft.outputs": has_equal_head})
    if config.graft.outputs and source.card.steps >= config.steps:
        return config.with_defaults(LOW_RATE_TUNING)
    return config
