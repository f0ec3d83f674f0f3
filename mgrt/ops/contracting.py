"""Contractions over labelled axes, each of which becomes a `matmul`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from mgrt._core.errors import GraphError
from mgrt._core.guards import Size, as_dim
from mgrt._core.sizes import substitute
from mgrt.ops import statistics
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    as_axes,
    copied,
    fused,
    is_sequence,
    promoted,
    same_size,
)
from mgrt.ops.manipulation import (
    broadcast_shapes,
    broadcast_to,
    permute_dims,
    reshape,
    squeeze,
)
from mgrt.ops.matrices import diagonal
from mgrt.ops.products import matmul

_UNKNOWN_SIZE = 64  # stands for a run-time size in the choice of an order of contractions


@fused
def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: Any = 2) -> Array:
    """The sum of products over pairs of axes: two lists, or so many of x1's last and x2's first."""
    a, b = promoted(x1, x2)
    if not is_sequence(axes):
        if axes < 0:
            raise GraphError(f"the number of axes to contract cannot be negative, got {axes}")
        axes = (range(-axes, 0), range(axes))
    if len(axes) != 2:
        raise GraphError(f"axes is a count, or the axes of each of the two arrays; got {axes}")
    left, right = (as_axes(side, x.ndim) for side, x in zip(axes, (a, b), strict=True))
    if len(left) != len(right) or not all(
        same_size(a.shape[i], b.shape[j]) for i, j in zip(left, right, strict=True)
    ):
        raise GraphError(f"cannot contract the axes {left} of {a.shape} with {right} of {b.shape}")
    partners = dict(zip(right, left, strict=True))
    first = _Term(a, tuple(range(a.ndim)))
    second = _Term(b, tuple(partners.get(j, a.ndim + j) for j in range(b.ndim)))
    return _contracted(first, second, {*first.labels, *second.labels} - set(left)).array


def einsum(subscripts: str, /, *operands: ArrayLike) -> Array:
    """NumPy's Einstein summation, from a string of subscripts. The result is never a view."""
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes a string of subscripts first, got {type(subscripts)}")
    # One cached program cannot hold the best order of contractions for every size.
    return (_einsum_in_one_program if len(operands) < 3 else _einsum)(subscripts, *operands)


class _Term(NamedTuple):
    """An array with a label on each axis: a letter, or a number for one under an ellipsis."""

    array: Array
    labels: tuple[Any, ...]

    def sizes(self, labels: Sequence[Any]) -> list[Length]:
        return [self.array.shape[self.labels.index(label)] for label in labels]

    def grouped(self, *groups: Sequence[Any]) -> Array:
        """The array with an axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        lengths = [math.prod(self.sizes(group)) for group in groups]
        return reshape(permute_dims(self.array, order), lengths)


def _einsum(subscripts: str, *operands: ArrayLike) -> Array:
    if not operands:
        raise GraphError("einsum needs an operand")
    arrays = promoted(*operands)
    inputs, output = _parse(subscripts, [x.ndim for x in arrays])
    terms = _without_broadcasts(
        [_diagonal(_Term(x, each)) for x, each in zip(arrays, inputs, strict=True)]
    )

    def needed(*places: int) -> set[Any]:
        others = (term.labels for place, term in enumerate(terms) if place not in places)
        return set(output).union(*others)

    def cost(pair: tuple[int, int]) -> int:
        sizes = {
            k: n for i in pair for k, n in zip(terms[i].labels, terms[i].array.shape, strict=True)
        }
        return math.prod(_estimate(size) for label, size in sizes.items() if label in needed(*pair))

    terms = [_summed(term, needed(place)) for place, term in enumerate(terms)]
    while len(terms) > 1:
        i, j = min(combinations(range(len(terms)), 2), key=cost)
        terms[i] = _contracted(terms[i], terms[j], needed(i, j))
        del terms[j]
    result = terms[0].grouped(*([label] for label in output))
    return copied(result) if len(arrays) == 1 else result


_einsum_in_one_program = fused(_einsum)


def _estimate(size: Length) -> int:
    """What a size probably is. It takes no guard, as it only steers the speed."""
    value = substitute(size.dim, size.context.hints) if isinstance(size, Size) else size
    return value if isinstance(value, int) else _UNKNOWN_SIZE


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[tuple[Any, ...]], tuple[Any, ...]]:
    """The labels of each operand and of the result. Those of an ellipsis count up to -1."""

    def refuse(reason: str) -> GraphError:
        return GraphError(f"the subscripts {subscripts!r} {reason}")

    def labels(text: str, hidden: int) -> tuple[Any, ...]:
        head, dots, tail = text.partition("...")
        if not all(letter.isalpha() for letter in head + tail):
            raise refuse("may have only letters, and one ellipsis for each array")
        return (*head, *range(-hidden if dots else 0, 0), *tail)

    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise refuse(f"are for {len(texts)} operands, got {len(ranks)}")
    hidden = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks, strict=True)]
    inputs = list(map(labels, texts, hidden))
    if list(map(len, inputs)) != ranks:
        raise refuse(f"do not suit operands with {ranks} axes")
    counts = Counter(label for each in inputs for label in each)
    if not arrow:
        right = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and type(k) is str))
    output = labels(right, max(hidden))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise refuse("repeat a letter in the result, or use one there that no operand has")
    if max(hidden) > 0 and "..." not in right:
        raise refuse("need an ellipsis in the result")
    return inputs, output


def _diagonal(term: _Term) -> _Term:
    """The term with one axis for each label."""
    while len(set(term.labels)) < len(term.labels):
        x, labels = term
        second = next(axis for axis, label in enumerate(labels) if labels.index(label) < axis)
        first = labels.index(label := labels[second])
        if not same_size(rows := x.shape[first], columns := x.shape[second]):
            raise GraphError(f"the axes {label!r} have the sizes {rows} and {columns}")
        kept = [k for axis, k in enumerate(labels) if axis not in (first, second)]
        term = _Term(diagonal(x, 0, first, second), (*kept, label))
    return term


def _without_broadcasts(terms: list[_Term]) -> list[_Term]:
    """The terms with one size for each label. An axis of size 1 goes where others are longer."""
    sizes: dict[Any, Length] = {}
    for x, labels in terms:
        for label, size, dim in zip(labels, x.shape, x.dims, strict=True):
            if dim != 1:
                sizes[label] = _common_size(label, sizes.get(label, size), size)
    squeezed = []
    for x, labels in terms:
        ones = [axis for axis, label in enumerate(labels) if x.dims[axis] == 1 and label in sizes]
        kept = tuple(label for axis, label in enumerate(labels) if axis not in ones)
        # A size that depends on the data may yet turn out to be 1.
        x, shape = squeeze(x, ones), [sizes.get(label, 1) for label in kept]
        fits = x.dims == tuple(map(as_dim, shape))
        squeezed.append(_Term(x if fits else broadcast_to(x, shape), kept))
    return squeezed


def _common_size(label: Any, first: Length, second: Length) -> Length:
    try:
        return broadcast_shapes((first,), (second,))[0]
    except GraphError:
        raise GraphError(f"the axes {label!r} have the sizes {first} and {second}") from None


def _summed(term: _Term, needed: set[Any]) -> _Term:
    x, labels = term
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    total = statistics.sum(x, axis=axes, dtype=x.dtype) if axes else x
    return _Term(total, tuple(label for label in labels if label in needed))


def _contracted(a: _Term, b: _Term, needed: set[Any]) -> _Term:
    """The product of two terms, summed over the labels that they share and that are not needed."""
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    stacked = [[label] for label in batch]
    left, right = a.grouped(*stacked, rows, inner), b.grouped(*stacked, inner, columns)
    product = matmul(left, right) if inner else left * right
    shape = a.sizes(batch + rows) + b.sizes(columns)
    return _Term(reshape(product, shape), (*batch, *rows, *columns))
