"""Trains a student on the policies of source models, for `distil` and `mimic`."""

from collections.abc import Sequence

import numpy as np

from jaxtransfer.agents.kickstarting import get_policy_temperature
from jaxtransfer.config import Config
from jaxtransfer.initialization.distillation import TeacherDataset, distill_network
from jaxtransfer.initialization.state_sampling import sample_on_policy_states
from jaxtransfer.models.model import Model
from jaxtransfer.runtime.phase_progress import PhaseProgress


def train_student(
    teachers: Sequence[Model], template: Model, config: Config, distills_features: bool
) -> tuple[Model, float]:
    """Trains a network like `template` on each teacher's policy, on that teacher's own game.

    This is policy distillation (Rusu et al. 2016). With `distills_features` it is Actor-Mimic
    (Parisotto et al. 2016).

    Returns:
        The student, with one output for each action of `template` or of a teacher, and its loss.
    """
    models = (template, *teachers)
    action_names = tuple(dict.fromkeys(name for model in models for name in model.action_names))
    datasets = []
    progress = PhaseProgress("Sampling the teachers' states", len(teachers), "teachers")
    for index, teacher in enumerate(teachers):
        progress.update(index)
        states = sample_on_policy_states(teacher, config.graft.teacher_states, config.seed)
        logits = np.full((len(states), len(action_names)), -np.inf, np.float32)
        columns = [action_names.index(name) for name in teacher.action_names]
        logits[:, columns] = teacher.q_values(states) / get_policy_temperature(
            teacher.network, config.tuning
        )
        features = teacher.features(states) if distills_features else None
        datasets.append(TeacherDataset(states, features, logits))
    metadata = template.card.model_copy(update={"action_names": action_names})
    network = metadata.build_network(template.torso)
    params, loss = distill_network(
        network,
        network.init(config.seed, config.init_stream),
        datasets,
        update_count=config.graft.distil_updates,
        seed=config.seed,
        temperature=get_policy_temperature(network, config.tuning),
    )
    return Model(metadata, params, "student", template.torso), loss
