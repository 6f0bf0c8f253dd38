"""The formats of model files, runs and experiments, on a disk or in a bucket."""
