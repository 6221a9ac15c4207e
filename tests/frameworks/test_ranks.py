"""No rank captures or repeats a collective on its own decision."""

import pathlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

pytest.importorskip("torch")


def test_two_ranks_that_see_different_shapes_stay_in_step(tmp_path):
    program = pathlib.Path(__file__).with_name("ranks_program.py")
    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(lambda rank: run_python(program, rank, tmp_path / "store"), range(2)))
    errors = "\n".join(each.stderr[-3000:] for each in ranks)  # one rank's failure breaks the other
    assert all(each.stdout.endswith("in step\n") for each in ranks), errors
