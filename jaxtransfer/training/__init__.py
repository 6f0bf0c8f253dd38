"""The training loop, and the trackers that log, checkpoint and evaluate a run."""
