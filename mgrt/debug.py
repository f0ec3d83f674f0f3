"""Looking inside compiled functions while they run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mgrt._core.printing import channel
from mgrt._core.tensor import Tensor
from mgrt.transforms.host import call_host, callback, is_array

__all__ = ["callback", "flush", "print"]


@dataclass(frozen=True)
class _Line:
    text: str
    # Each argument's keyword or None, whether it is an array, and if not its value.
    fields: tuple[tuple[str | None, bool, Any], ...]

    def __call__(self, *tensors: Tensor) -> None:
        channel.send(self._render, tensors)

    def _render(self, *arrays: Any) -> str:
        elements = (array[()] for array in arrays)
        given = [(name, next(elements) if live else value) for name, live, value in self.fields]
        keywords = {name: value for name, value in given if name is not None}
        return self.text.format(*(value for name, value in given if name is None), **keywords)


def print(text: str, /, *arguments: Any, **keywords: Any) -> None:
    """Prints `text.format(*arguments, **keywords)` with the arrays' elements at this point.

    It does not wait for the device: a host thread writes the line, to `env.print_file` or stdout.
    """
    if not isinstance(text, str):
        raise TypeError(f"print takes a format string first, got {type(text).__name__}")
    given = [*((None, value) for value in arguments), *keywords.items()]
    fields = tuple((name, is_array(x), None if is_array(x) else x) for name, x in given)
    call_host(_Line(text, fields), [x for _, x in given if is_array(x)])


def flush() -> None:
    """Waits until every line so far has been written, and raises the first error in doing so."""
    channel.drain()
