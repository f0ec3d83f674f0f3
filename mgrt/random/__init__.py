"""Random numbers that are the same on every node, eagerly and compiled.

A generator is a key and a counter in a Tensor. Element `i` of a draw is a hash of the key and of
`counter + i`, and the draw then adds its size to the counter. That is an ordinary write, so a
compiled function that captures the generator advances it at every run and every loop step.
"""

from typing import NoReturn

from mgrt.random.generator import Generator, default_rng

__all__ = ["Generator", "default_rng"]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"module 'mgrt.random' has no attribute {name!r}; draw from mgrt.random.default_rng(seed)"
    )
