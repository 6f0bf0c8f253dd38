"""The agent: an actor and a learner as pure per-device functions, and their compilation."""

from jaxtransfer.agents.actor import Actor
from jaxtransfer.agents.agent import Agent, AgentState
from jaxtransfer.agents.factory import make_agent
from jaxtransfer.agents.learner import Learner, LearnerState
from jaxtransfer.agents.objectives import Objective
from jaxtransfer.agents.prng import DEVICE_AXIS
from jaxtransfer.agents.schedules import Schedules
from jaxtransfer.agents.sharding import ShardedAgent, select_devices
from jaxtransfer.agents.stacking import StackedAgent

__all__ = [
    "DEVICE_AXIS",
    "Actor",
    "Agent",
    "AgentState",
    "Learner",
    "LearnerState",
    "Objective",
    "Schedules",
    "ShardedAgent",
    "StackedAgent",
    "make_agent",
    "select_devices",
]
