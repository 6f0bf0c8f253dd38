"""From source models and a target game to the weights that a run starts from."""
