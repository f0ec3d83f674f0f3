"""Setting mgrt beside its peers: first the answers, then the times."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mgrt._core.errors import Error
from mgrt._core.tensor import Tensor
from mgrt.cli.timing import Contestant, Schedule, race

OURS = "mgrt"
TOLERANCE = 1e-3


class WrongAnswerError(Error):
    """A contestant's answer is not the expected one."""


class Comparison(NamedTuple):
    """One piece of work: each contestant's seconds a call, and the error in mgrt's answer."""

    name: str
    seconds: dict[str, float]
    error: float

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        peers = [seconds for name, seconds in self.seconds.items() if name != OURS]
        return min(peers) / self.seconds[OURS] if peers else None


def compare(
    name: str, contestants: Mapping[str, Contestant], expected: Any, schedule: Schedule
) -> Comparison:
    """Races contestants, which must all give the expected answer."""
    errors = {
        label: checked_error(f"{name}: the answer of {label}", each.answer(), expected)
        for label, each in contestants.items()
    }
    return Comparison(name, race(contestants, schedule), errors[OURS])


def checked_error(label: str, answer: Any, expected: Any, tolerance: float = TOLERANCE) -> float:
    """`relative_error`, which has to be under the tolerance."""
    error = relative_error(answer, expected)
    if not error < tolerance:
        raise WrongAnswerError(f"{label} has a relative error of {error:.2g}")
    return error


def relative_error(results: Any, expected: Any) -> float:
    """The worst relative L2 error among several arrays; infinite if shapes or NaNs differ."""
    worst = 0.0
    for result, reference in zip(_arrays(results), _arrays(expected), strict=True):
        if result.shape != reference.shape:
            return math.inf
        alike = ~np.isfinite(reference) & np.isclose(result, reference, equal_nan=True)
        result, reference = np.where(alike, 0, result), np.where(alike, 0, reference)
        scale = max(float(np.linalg.norm(reference)), math.ulp(0.0))
        error = float(np.linalg.norm(result - reference)) / scale
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def _arrays(results: Any) -> list[np.ndarray]:
    flat = results if isinstance(results, tuple | list) else [results]
    return [np.asarray(_hosted(each)).astype(np.float64) for each in flat]


def _hosted(array: Any) -> Any:
    if isinstance(array, Tensor):
        return array.numpy()
    # A tensor of PyTorch's, and an array of CuPy's.
    return next((getattr(array, way)() for way in ("cpu", "get") if hasattr(array, way)), array)
