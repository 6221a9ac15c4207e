"""The checks that warm-ups and captures share, of whether a replay could reproduce a traced run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.arrays import NewArrays
from cuda_graphkit.cache.replay.results import ResultPlan
from cuda_graphkit.cache.replay.steps import Operands
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.trace.effects import Effects, refusal_for_change, refusals_for
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop.base import Uncacheable


def refusals_for_inputs(tracer: Tracer) -> Iterator[Refusal]:
    arrays = [record for record in tracer.snapshot.arrays if record.words]
    devices = {record.array.device: record for record in arrays if record.array and record.array.device >= 0}
    current = int(calls.call("cuCtxGetDevice")) if devices else 0
    for device, record in devices.items():
        if device != current:
            detail = f"`{record.path}` is on device {device}, and the current one is {current}"
            yield Refusal(Kind.INPUT, detail, remedy="Make its device current")
    yield from _refusals_for_host_views(tracer)
    for record in arrays:
        if (library := record.rule.library) is None:
            continue
        if library is tracer.trace.taped:
            if library.has_history(record.value) and library.version(record.value) != record.version:
                detail = f"it changes `{record.path}`, which needs gradients, in place"
                yield Refusal(Kind.INPUT, detail, remedy="Work on a clone, or pass inplace=False")
        elif reason := library.refusal_for_input(record.value):
            yield Refusal(Kind.INPUT, f"`{record.path}` {reason.detail}", remedy=reason.remedy)


def _refusals_for_host_views(tracer: Tracer) -> Iterator[Refusal]:
    """Refuse a host view if the code could read the rest of its storage, which no guard compares."""
    for record in tracer.snapshot.arrays:
        if record.words or (library := record.rule.library) is None:
            continue
        names = sorted(tracer.trace.users_names.intersection(library.widening_names))
        if names and library.storage_of(record.value) != record.span():
            detail = f"`{names[0]}` could read beyond `{record.path}`, which is a view of a host array"
            yield Refusal(Kind.INPUT, detail, tracer.place_of(names[0]), "Pass the whole array, or a copy")


def all_refusals(tracer: Tracer, effects: Effects) -> list[Refusal]:
    """Return the trace's refusals, and then the effects'. `refusals_for_inputs` has those of the inputs."""
    tracer.conclude()
    return [*tracer.refusals, *refusals_for(tracer, effects)]


def plan_result(
    tracer: Tracer,
    effects: Effects,
    result: Any,
    operands: Operands,
    arrays: NewArrays,
    features: Sequence[Feature],
    borrows: bool = False,
) -> ResultPlan:
    """Plan how a replay rebuilds the result and the stored values. Raises Refused if it cannot."""
    result_plan = ResultPlan(tracer.snapshot, tracer.ignored_state, operands, arrays)
    for change in effects.changes:
        try:
            result_plan.stores(change)
        except Uncacheable as reason:
            detail = f"it sets `{change.path()}` to {reason.detail}"
            raise Refused(refusal_for_change(tracer, change, Kind.UNSTORABLE, detail)) from None
    # Later calls read the stored arrays, so only those of the result can be borrowed.
    arrays.borrows, arrays.stored = borrows, len(arrays.described)
    try:
        result_plan.returns(result)
        for feature in features:
            feature.on_result_plan(result_plan)
        result_plan.finish()
    except Uncacheable as reason:
        detail = f"it returns {reason.detail}"
        raise Refused(Refusal(Kind.UNSTORABLE, detail, remedy=reason.remedy)) from None
    return result_plan


def displaced_records(tracer: Tracer, effects: Effects) -> list[Record]:
    """Return the objects that the call has moved or dropped from its state."""
    if not effects.changes:
        return []
    call = tracer.call
    unchanged = effects.unchanged_records([call.function, *call.values()])
    return [record for record in tracer.snapshot.records.values() if id(record.value) not in unchanged]
