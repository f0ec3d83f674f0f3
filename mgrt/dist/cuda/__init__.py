"""Collectives on GPU nodes. Like all that needs CUDA, this is built on Linux only."""
