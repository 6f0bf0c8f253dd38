"""Runs Dopamine's updates for parity.py, in an environment that does not have jaxtransfer."""

import sys

import numpy as np
from dopamine.jax import networks
from dopamine.jax.agents.dqn import dqn_agent
from dopamine.jax.agents.rainbow import rainbow_agent
from flax import traverse_util

NUM_ATOMS = 51


def main(preset: str, input_path: str, output_path: str) -> None:
    inputs = dict(np.load(input_path))
    trees = traverse_util.unflatten_dict(inputs, sep="/")
    params = {"params": trees["online"]}
    target_params = {"params": trees["target"]}
    output_count = len(trees["online"]["Dense_1"]["bias"])
    optimizer = dqn_agent.create_optimizer()  # Its defaults are the published settings.
    opt_state = optimizer.init(params)

    losses = []
    for index, weight in enumerate(inputs["weight"]):
        arguments = (
            params,
            target_params,
            optimizer,
            opt_state,
            np.moveaxis(inputs["state"][index], 1, -1),
            inputs["action"][index],
            np.moveaxis(inputs["next_state"][index], 1, -1),
            inputs["reward"][index],
            inputs["terminal"][index],
        )
        if preset == "dopamine-dqn":
            network = networks.NatureDQNNetwork(output_count)
            opt_state, params, loss = dqn_agent.train(network, *arguments, 0.99, "mse")
        else:
            network = networks.RainbowNetwork(output_count // NUM_ATOMS, NUM_ATOMS)
            support = np.linspace(-10, 10, NUM_ATOMS)
            opt_state, params, _, loss = rainbow_agent.train(
                network, *arguments, weight, support, 0.99**3
            )
        losses.append(loss)
    arrays = traverse_util.flatten_dict({"online": params["params"]}, sep="/")
    np.savez(output_path, losses=losses, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
