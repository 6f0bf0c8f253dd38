"""Models: parameters with their metadata, inference on them, and loading them."""
