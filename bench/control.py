"""Time loops and branches on the CPU beside JAX."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
from rich.console import Console

import mgrt
from bench.options import add_thorough
from bench.peers import jax_on_cpu
from mgrt.cli.comparison import OURS, compare
from mgrt.cli.tables import comparison_table
from mgrt.cli.timing import QUICK, THOROUGH, Contestant

STEPS = 1000
# Takes an array namespace and the module with its control flow, and gives a function of one array.
Program = Callable[[ModuleType, ModuleType], Callable[[Any], Any]]


def _floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(0, shape[0] ** -0.5, shape).astype(np.float32)


def elman(width: int) -> Program:
    w, u = _floats(width, 2 * width)[:, :width].copy(), _floats(width, width)

    def program(xp: ModuleType, flow: ModuleType) -> Callable[[Any], Any]:
        def cell(h: Any, x: Any) -> tuple[Any, Any]:
            h = xp.tanh(x @ w + h @ u)
            return h, h

        return lambda xs: flow.scan(cell, xp.zeros_like(xs[0]), xs)

    return program


def gated(width: int) -> Program:
    w, u = _floats(width, 3 * width), _floats(width, 4 * width)[:, width:].copy()
    reset, update, new = (slice(n * width, (n + 1) * width) for n in range(3))

    def program(xp: ModuleType, flow: ModuleType) -> Callable[[Any], Any]:
        def cell(h: Any, x: Any) -> tuple[Any, Any]:
            a, b = x @ w, h @ u
            r, z = (1 / (1 + xp.exp(-a[gate] - b[gate])) for gate in (reset, update))
            h = (1 - z) * xp.tanh(a[new] + r * b[new]) + z * h
            return h, h

        return lambda xs: flow.scan(cell, xp.zeros_like(xs[0]), xs)

    return program


def branching(xp: ModuleType, flow: ModuleType) -> Callable[[Any], Any]:
    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        count, x = state
        branches = [xp.tanh, lambda x: x * 0.5 + 0.1, xp.sin]
        return count + 1, flow.switch(count % 3, branches, x)

    return lambda x: flow.while_loop(lambda state: state[0] < STEPS, step, (0, x))[1]


def _jax(program: Program, argument: np.ndarray) -> dict[str, Contestant]:
    if not find_spec("jax"):
        return {}
    jax = jax_on_cpu()
    function = jax.jit(program(jax.numpy, jax.lax))
    arguments = (jax.numpy.asarray(argument),)
    return {"JAX": Contestant(lambda x: jax.block_until_ready(function(x)), arguments)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.control", description=__doc__)
    add_thorough(parser)
    schedule = THOROUGH if parser.parse_args().thorough else QUICK
    races = [
        ("scan, tanh cell of 16", elman(16), _floats(STEPS, 16)),
        ("scan, tanh cell of 64", elman(64), _floats(STEPS, 64)),
        ("scan, GRU cell of 32", gated(32), _floats(STEPS, 32)),
        ("while_loop over a switch", branching, _floats(16)),
    ]
    results = []
    for name, program, argument in races:
        function = program(mgrt, mgrt)
        contestants = {OURS: Contestant(mgrt.compile(function), (argument,))}
        expected = function(mgrt.asarray(argument))  # eagerly, as a Python loop
        results.append(compare(name, contestants | _jax(program, argument), expected, schedule))
    Console().print(comparison_table(f"{STEPS:,} steps", results))


if __name__ == "__main__":
    main()
