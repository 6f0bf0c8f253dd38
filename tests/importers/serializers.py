"""Serializes weights in each library's checkpoint format."""

import io
import json
import pickle
import zipfile

from flax import serialization

from tests.importers.reference import ACTION_COUNT, make_flax_params


def list_sb3_layer_names(prefix, output_name):
    torso_names = ("cnn.0", "cnn.2", "cnn.4", "linear.0")
    return [*(f"{prefix}features_extractor.{name}" for name in torso_names), output_name]


SB3_DQN_LAYERS = list_sb3_layer_names("q_net.", "q_net.q_net.0")
CLEANRL_LAYERS = [f"network.{index}" for index in (0, 2, 4, 7, 9)]


def serialize_zip(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def serialize_sb3(policy_content, version="2.9.0", **metadata):
    action_space = {":serialized:": "", "n": str(ACTION_COUNT)}
    metadata = {"action_space": action_space, "num_timesteps": 1234} | metadata
    members = {
        "data": json.dumps(metadata),
        "policy.pth": policy_content,
        "_stable_baselines3_version": version,
    }
    return serialize_zip(members)


def serialize_cleanrl_jax(params, **args):
    variables = {"params": params}
    return serialization.to_bytes({"model_weights": variables, "args": args} if args else variables)


def serialize_dopamine(params, protocol=4, **entries):
    bundle = {
        "online_params": {"params": params},
        "training_steps": 250,
        "target_params": {"params": make_flax_params(seed=9)},
    }
    return pickle.dumps(bundle | entries, protocol)


class CreateFileOnUnpickle:
    """Creates the file at `path` when a standard unpickler loads it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")
