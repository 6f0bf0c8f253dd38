"""Executors, which run commands in worker processes or in this process."""
