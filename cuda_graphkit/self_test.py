"""`cuda-graphkit doctor --self-test`: holds cached calls against eager ones, on this machine's libraries."""

from __future__ import annotations

import runpy
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache import graphed
from cuda_graphkit.doctor import installed_libraries
from cuda_graphkit.errors import EagerFallbackWarning

PASSED = "replays, and equals eager"


def verdict_on(program: Callable[..., Iterator[object]]) -> str:
    made = []

    def wrap(function: Any, **options: Any) -> Any:
        made.append(graphed(function, **options))
        return made[-1]

    try:
        wanted = list(program(lambda function, **options: function))
    except Exception as error:
        return f"does not run without the cache either: {error!r}"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EagerFallbackWarning)
            if list(program(wrap)) != wanted:
                return "DIFFERS FROM EAGER. Set CUDA_GRAPHKIT_DISABLE=1, and report this"
    except Exception as error:
        return f"fails: {error!r}"
    return (
        PASSED if made[0].stats.checked_replays else f"equals eager, but does not replay: {made[0].explain()}"
    )


def self_test() -> Iterator[tuple[str, str]]:
    """Each program's name and verdict."""
    path = Path(interop.__file__).with_name("samples.py")
    samples = runpy.run_path(str(path), run_name="graphkit_samples")["SAMPLES"]
    for module in installed_libraries():
        for program in samples.get(module, ()):
            yield program.__name__.replace("_", " "), verdict_on(program)
