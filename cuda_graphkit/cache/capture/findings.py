"""Judges a watched run: could a replay stand in for it?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.checks.effects import Effects, refusal_for_change, refusals_for
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.arrays import NewArrays
from cuda_graphkit.cache.replay.recipes import Recipe
from cuda_graphkit.cache.replay.steps import Operands
from cuda_graphkit.interop.base import Uncacheable


def objections_to_inputs(watch: Watch) -> Iterator[Refusal]:
    arrays = [record for record in watch.snapshot.arrays if record.words]
    devices = {record.array.device: record for record in arrays if record.array and record.array.device >= 0}
    current = int(calls.call("cuCtxGetDevice")) if devices else 0
    for device, record in devices.items():
        if device != current:
            detail = f"`{record.path}` is on device {device}, and the current one is {current}"
            yield Refusal(Kind.INPUT, detail, remedy="Make its device current")
    yield from _objections_to_host_views(watch)
    for record in arrays:
        if (library := record.rule.library) is None:
            continue
        if library is watch.walk.reach.taped:
            if library.has_history(record.value) and library.version(record.value) != record.version:
                detail = f"it changes `{record.path}`, which needs gradients, in place"
                yield Refusal(Kind.INPUT, detail, remedy="Work on a clone, or pass inplace=False")
        elif objection := library.objection_to_input(record.value):
            yield Refusal(Kind.INPUT, f"`{record.path}` {objection.detail}", remedy=objection.remedy)


def _objections_to_host_views(watch: Watch) -> Iterator[Refusal]:
    """Only a view's own bytes are compared, and code can get at the rest of its storage."""
    for record in watch.snapshot.arrays:
        if record.words or (library := record.rule.library) is None:
            continue
        names = sorted(watch.walk.reach.users_names.intersection(library.widening_names))
        if names and library.storage_of(record.value) != record.span():
            detail = f"`{names[0]}` could read beyond `{record.path}`, which is a view of a host array"
            yield Refusal(Kind.INPUT, detail, watch.place_of(names[0]), "Pass the whole array, or a copy")


def all_refusals(watch: Watch, effects: Effects) -> list[Refusal]:
    """In the order of their causes. The inputs' own are left to `objections_to_inputs`."""
    watch.conclude()
    return [*watch.refusals, *refusals_for(watch, effects)]


def write_recipe(
    watch: Watch,
    effects: Effects,
    result: Any,
    operands: Operands,
    arrays: NewArrays,
    features: Sequence[Feature],
    borrows: bool = False,
) -> Recipe:
    """Raises Refused for a result or a stored value that cannot be made again."""
    recipe = Recipe(watch.snapshot, watch.vouched, operands, arrays)
    for change in effects.changes:
        try:
            recipe.stores(change)
        except Uncacheable as objection:
            detail = f"it sets `{change.path()}` to {objection.detail}"
            raise Refused(refusal_for_change(watch, change, Kind.UNSTORABLE, detail)) from None
    # What is stored is read by later calls, so only the result can be lent.
    arrays.borrows, arrays.stored = borrows, len(arrays.described)
    try:
        recipe.returns(result)
        for feature in features:
            feature.on_recipe(recipe)
        recipe.finish()
    except Uncacheable as objection:
        detail = f"it returns {objection.detail}"
        raise Refused(Refusal(Kind.UNSTORABLE, detail, remedy=objection.remedy)) from None
    return recipe


def displaced_records(watch: Watch, effects: Effects) -> list[Record]:
    """The objects that the call has moved or dropped."""
    if not effects.changes:
        return []
    call = watch.call
    unchanged = effects.unchanged_records([call.function, *call.values()])
    return [record for record in watch.snapshot.records.values() if id(record.value) not in unchanged]
