"""Sequential statements. Variables live in registers, so a block hands on those it assigns."""

from __future__ import annotations

from collections.abc import Sequence

from mgrt.backends.cpu.ir import Value
from mgrt.backends.cpu.values import Tile, Values
from mgrt.kernel import scalar
from mgrt.kernel.scalar import Scalar

Variables = dict[Scalar, Value]


def write_statements(
    values: Values, tile: Tile, statements: Sequence[Scalar], given: Variables
) -> Variables:
    """Returns the variables as the statements leave them."""
    function, variables, (point,) = values.function, dict(given), tile.points

    def evaluate(root: Scalar, current: Variables) -> Value:
        if root.op == "call":
            return root.attribute.call(function, *(evaluate(arg, current) for arg in root.args))
        if root.op in ("source", "target"):
            offset = evaluate(root.args[0], current)
            return values.addressing.pointer(root.attribute.buffer, 0, offset)
        with function.scope():
            function.known.update((tile.key(v, point), value) for v, value in current.items())
            values.compute(scalar.walk([root], into_reductions=False), tile, [point])
            return values.get(root, tile, point)

    def write_block(statement: Scalar) -> None:
        condition, *body = statement.args
        assigned = {node.args[0] for node in scalar.walk(body) if node.op == "let"}
        changed = [variable for variable in variables if variable in assigned]

        def run(current: Sequence[Value]) -> tuple[list[Value], Variables]:
            after = write_statements(
                values, tile, body, variables | dict(zip(changed, current, strict=True))
            )
            return [after[variable] for variable in changed], after

        def trip(current: list[Value]) -> tuple[Value, list[Value]]:
            results, after = run(current)
            return evaluate(condition, after), results

        before = [variables[variable] for variable in changed]
        results = function.when(
            evaluate(condition, variables),
            lambda: run(before)[0] if statement.op == "when" else function.repeat(trip, before),
            before,
        )
        variables.update(zip(changed, results, strict=True))

    for statement in statements:
        if statement.op == "let":
            variables[statement.args[0]] = evaluate(statement.args[1], variables)
        elif statement.op == "write":
            offset, value = (evaluate(operand, variables) for operand in statement.args)
            values.addressing.store_at(statement.attribute.buffer, offset, value)
        else:
            write_block(statement)
    return variables
