"""The host and the process: cores, memory, accelerators and signals.

No module here imports JAX at import time.
"""
