"""The interface through which optional features take part in a warm-up or a capture."""

from __future__ import annotations

from contextlib import ExitStack

from cuda_graphkit.cache.replay.results import ResultPlan
from cuda_graphkit.cache.table._table import Entry


class Feature:
    """One feature's part in one run. It is made just before that run, from its WarmUp or its Capture.

    The methods are called in this order, and any may raise Refused.
    A warm-up calls only `during` and `on_result_plan`.
    """

    # True if the captured run's own result is unusable, so that the graph can only be launched as an entry.
    needs_replay = False

    def during(self, stack: ExitStack) -> None:
        """Set up before the function runs. `stack` closes when the function has ended."""

    def during_break(self, stack: ExitStack) -> None:
        """Stop observing the libraries while one segment ends and the next begins."""

    def after(self) -> None:
        """Inspect the graphs, once the function has returned."""

    def on_result_plan(self, result_plan: ResultPlan) -> None:
        """Add to the plan, which by now has the call's effects and its result."""

    def on_entry(self, entry: Entry) -> None:
        """Adjust the new entry, before its first launch."""
