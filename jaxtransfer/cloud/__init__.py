"""Provisions Cloud TPUs through gcloud, and supervises a job on them.

No module here imports JAX at import time.
"""
