"""Estimates the memory and disk space of an experiment's arms, and checks the user's code."""

from typing import Any

from jaxtransfer.agents.sharding import count_devices
from jaxtransfer.config import user_code
from jaxtransfer.experiments.request import ExperimentRequest
from jaxtransfer.initialization import graft_config
from jaxtransfer.models.torsos import get_torso
from jaxtransfer.storage.specs import ArmSpec, Resources
from jaxtransfer.training.builder import check_user_code, compile_agent
from jaxtransfer.training.resources import estimate_resources


class ResourceEstimator:
    """Tracing a network takes a moment, so arms with equal shapes share the estimate."""

    def __init__(self, request: ExperimentRequest) -> None:
        self._torso = request.torso
        self._estimates: dict[Any, Resources] = {}

    def estimate_arm(self, arm: ArmSpec) -> Resources:
        assert arm.config
        config = graft_config.get_scratch_config(arm.config)
        device_count = config.devices
        if device_count > 1:  # The planning process may have fewer devices than a worker.
            count_devices(config, host_count=1, devices_per_host=device_count)
            config = config.derive({"devices": 1})
        capacity = config.replay and config.replay.capacity
        shapes = (config.game, config.env, config.network, config.rollout, capacity, config.steps)
        key = (shapes, *user_code.get_references(config).values())
        if key not in self._estimates:
            model = graft_config.make_zero_model(config, get_torso(config.torso) or self._torso)
            sharded_agent = compile_agent(config, model)
            check_user_code(sharded_agent, model)
            self._estimates[key] = estimate_resources(sharded_agent, model)
        resources = self._estimates[key]
        return resources._replace(devices=device_count or resources.devices)
