"""The public entry points of the command line and the Python API."""
