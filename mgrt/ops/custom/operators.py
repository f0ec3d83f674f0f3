"""Defining operators, and the list of all that there are."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.graph import primitives
from mgrt._core.intake import as_tensor
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.primitive import Composite, Kind
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, as_var, graph_of
from mgrt.ops.custom.signatures import Signature
from mgrt.ops.manipulation import broadcast_to
from mgrt.ops.primitives.control import host_call

Function = Callable[..., Any]

defined: dict[str, CustomOperator] = {}


class CustomOperator:
    """An operator of a user's. Like any other, it runs at once on arrays and is traced on Vars."""

    def __init__(
        self, name: str, arity: int, body: Function, vjp: Function | None, onnx_name: str | None
    ) -> None:
        check_names([name], [onnx_name])
        if not (vjp is None or callable(vjp)):
            raise TypeError(f"the vjp of {name} must be a function, got {type(vjp).__name__}")
        self.name = self.__name__ = name
        self.arity, self.onnx_name = arity, onnx_name
        # A composite's operands are counted by the parameters of its decomposition.
        decompose: Any = partial(body)
        decompose.__signature__ = inspect.Signature(
            [inspect.Parameter(f"x{at}", inspect.Parameter.POSITIONAL_ONLY) for at in range(arity)]
        )
        self._primitive = Composite(name, decompose, vjp=vjp)
        defined[name] = self

    def __call__(self, *operands: Any) -> Any:
        if len(operands) != self.arity:
            raise TypeError(f"{self.name}() takes {self.arity} arguments, got {len(operands)}")
        return self._primitive.apply(self._prepared(operands))

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def _prepared(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        return operands


def _named(name: str) -> CustomOperator:
    if name not in defined:
        raise GraphError(f"this process has no operator named {name!r}; define or load it first")
    return defined[name]


class KernelOperator(CustomOperator):
    """One that `kernel(output, *inputs)` computes, on the Tensors of a running program."""

    def __init__(
        self,
        name: str,
        signature: Signature,
        kernel: Function,
        vjp: Function | None,
        onnx_name: str | None,
    ) -> None:
        vjp = self._refuse_gradient if vjp is None else vjp
        super().__init__(name, len(signature.inputs), self._insert_call, vjp, onnx_name)
        self.signature, self.kernel = signature, kernel

    def _prepared(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(_typed, operands, (each.dtype for each in self.signature.inputs)))

    def _refuse_gradient(self, *values: Var) -> None:
        raise GraphError(f"{self.name} has no gradient; give it a vjp, or use stop_gradient")

    def _insert_call(self, *operands: Var) -> Var:
        graph = graph_of(operands)
        inputs = tuple(
            (operand.astype(wanted.dtype) if operand.weak else operand).value
            for operand, wanted in zip(operands, self.signature.inputs, strict=True)
        )
        types = (self.signature.infer(graph.sizes, inputs),)
        return Var(graph.insert(host_call, inputs, (KernelCall(self.name), types))[0])


@dataclass(frozen=True)
class KernelCall:
    """The function of a host call. It holds only a name, so that a file can."""

    name: str

    @property
    def kernel(self) -> Function:
        operator = defined[self.name]
        assert isinstance(operator, KernelOperator)
        return operator.kernel

    def __call__(self, *tensors: Tensor) -> None:
        self.kernel(*tensors)


def define_elementwise(
    body: Function,
    *,
    name: str | None = None,
    vjp: Function | None = None,
    onnx_name: str | None = None,
) -> CustomOperator:
    """An operator that applies `body` to each element, and fuses like the built-in ones.

    `body` is written with arithmetic and mgrt's elementwise functions. Without a
    `vjp(grad, *inputs, output)`, the gradient is that of the body.
    """
    parameters = inspect.signature(body).parameters.values()
    if not parameters or any(each.kind > each.POSITIONAL_OR_KEYWORD for each in parameters):
        raise TypeError("the body must take a fixed number of positional arguments, at least one")
    name = body.__name__ if name is None else name
    return CustomOperator(name, len(parameters), partial(_apply_body, body), vjp, onnx_name)


def _apply_body(body: Function, *operands: Var) -> Any:
    graph = graph_of(operands)
    dims = graph.sizes.broadcast(*(operand.dims for operand in operands))
    result = as_var(body(*operands), graph)
    for op in graph.block.operators:
        if op.primitive.kind not in (Kind.LEAF, Kind.ELEMENTWISE, Kind.COMPOSITE):
            raise GraphError(f"its body uses {op.primitive.name}, which is not elementwise")
    return broadcast_to(result, tuple(map(graph.sizes.wrap, dims)))


def define_host_op(
    function: Function,
    signature: str,
    *,
    name: str | None = None,
    vjp: Function | None = None,
    onnx_name: str | None = None,
) -> CustomOperator:
    """An operator that calls `function` with NumPy copies of its inputs, whenever it is run."""
    if not callable(function):
        raise TypeError(f"define_host_op takes a function, got {type(function).__name__}")
    name = function.__name__ if name is None else name
    kernel = partial(_call_python, name, function)
    return KernelOperator(name, Signature(signature), kernel, vjp, onnx_name)


def _call_python(name: str, function: Function, output: Tensor, *inputs: Tensor) -> None:
    result = function(*(np.array(tensor.numpy()) for tensor in inputs))
    check_unmasked(result)
    result = np.asarray(result)
    if result.shape != output.shape or not np.can_cast(result.dtype, output.dtype, "same_kind"):
        raise GraphError(
            f"{name} returned {result.dtype} {result.shape}, "
            f"where its signature gives {output.dtype} {output.shape}"
        )
    store(output, result)


def store(output: Tensor, elements: np.ndarray) -> None:
    """Fills a Tensor on any node from the host."""
    output._assign(as_tensor(elements.astype(output.dtype, copy=False)).to_device(output.device))


def _typed(operand: Any, dtype: np.dtype) -> Any:
    """A Python number as an array of the dtype, if that is of its kind or a wider one."""
    fits = type(operand) in (bool, int, float) and np.result_type(operand, dtype) == dtype
    return np.asarray(operand, dtype) if fits else operand


def check_names(names: Sequence[str], onnx_names: Iterable[str | None]) -> None:
    """Raises unless operators with all these names can be defined."""
    taken = set(_all_primitives())
    for name in names:
        if not isinstance(name, str) or not all(map(str.isidentifier, name.split("."))):
            raise ValueError(f"an operator's name is one or more dotted identifiers, not {name!r}")
        if name in taken:
            raise ValueError(f"there is already an operator named {name!r}")
        taken.add(name)
    taken = {each.onnx_name for each in defined.values() if each.onnx_name}
    for name in filter(None, onnx_names):
        domain, _, kind = name.partition("::")
        if not kind or domain in ("", "ai.onnx"):
            raise ValueError(f"an ONNX name is 'domain::OpType' in your own domain, not {name!r}")
        if name in taken:
            raise ValueError(f"there is already an operator with the ONNX name {name!r}")
        taken.add(name)


def _all_primitives() -> dict[str, Any]:
    for module in ("mgrt.debug", "mgrt.dist", "mgrt.nn", "mgrt.random"):  # which load lazily
        import_module(module)
    return primitives


def registered_ops() -> dict[str, int]:
    """Every operator's name, with an id: the first 8 bytes of its SHA-256, little-endian."""
    from hashlib import sha256  # slow to import, and seldom needed

    return {
        name: int.from_bytes(sha256(name.encode()).digest()[:8], "little")
        for name, primitive in sorted(_all_primitives().items())
        if primitive.kind is not Kind.LEAF
    }
