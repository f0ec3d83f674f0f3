"""The programs in examples/."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.full
def test_digits_are_learnt_as_well_as_by_pytorch():
    pytest.importorskip("sklearn")
    pytest.importorskip("torch")
    example = runpy.run_path(str(EXAMPLES / "digits.py"))
    sets = example["load"]()
    ours, theirs = example["accuracy_of_mgrt"](*sets), example["accuracy_of_pytorch"](*sets)
    assert ours > 0.96 and ours >= theirs - 0.01
