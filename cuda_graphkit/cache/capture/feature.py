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

    # Whether the captured run's own result is no use, so that the graph can only be launched as an entry.
    needs_replay = False

    def during(self, stack: ExitStack) -> None:
        """The function is about to run, and `stack` closes when it has ended."""

    def after(self) -> None:
        """The function has returned, and its graphs can be inspected."""

    def on_result_plan(self, result_plan: ResultPlan) -> None:
        """The recipe has the call's effects and its result, and can still be added to."""

    def on_entry(self, entry: Entry) -> None:
        """The entry has been built, and not yet launched."""
