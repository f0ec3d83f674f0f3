"""Balancing a pole on a cart. `python -m cartpole` learns to."""
