"""No rank captures or repeats a collective on its own decision."""

import pathlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

pytest.importorskip("torch")


def test_two_ranks_that_see_different_shapes_stay_in_step(tmp_path):
    program = pathlib.Path(__file__).with_name("ranks_program.py")
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(lambda rank: run_python(program, rank, tmp_path / "store"), range(2)):
            assert done.stdout.endswith("in step\n"), done.stderr[-3000:]  # Gloo may print first
