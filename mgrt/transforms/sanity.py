"""The first-run sanity check: no kernel may write outside its outputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mgrt._core.errors import DeviceError
from mgrt._core.program import Program
from mgrt._core.provenance import attach_origin
from mgrt._core.sequencer import Script
from mgrt.ops.runtime import checksum


def check_first_run(program: Program) -> None:
    """Until a run succeeds, compare checksums of what each kernel must not change."""
    steps, passed = program.steps, set[int]()

    @contextmanager
    def watch(position: int, walker: Any) -> Iterator[None]:
        regions = [] if position in passed else walker.untouchable(position)
        before = [checksum(region) for region in regions]
        yield
        if before != [checksum(region) for region in regions]:
            step = steps[position]
            error = DeviceError(f"step {position} ({step.name}) wrote outside its outputs")
            raise attach_origin(error, step.operators[0]) if step.operators else error
        passed.add(position)  # so that a loop's body is checked once

    program.first_script = Script(program, watch)
