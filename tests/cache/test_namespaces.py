"""Changes to a dict that guards must find from its keys, on Python releases without dict versions."""

from functools import partial

import pytest
from changes import Cases, Plain, assert_replays_on_both_sides

CASES = Cases()


@CASES
def one_attribute_replaces_another(patch):
    holder = Plain()
    holder.unrelated = 5

    def change():
        del holder.unrelated
        holder.gain = 5

    return lambda: holder.gain, change


@CASES
def attributes_swap_places_and_values(patch):
    holder = Plain()
    holder.gain, holder.unrelated = 2, 5

    def change():
        del holder.gain, holder.unrelated
        holder.unrelated, holder.gain = 2, 5

    return lambda: holder.gain, change


@CASES
def one_of_very_many_attributes_changes(patch):
    holder = Plain()
    vars(holder).update({f"unrelated{index}": index for index in range(300)}, gain=2)
    return lambda: holder.gain, partial(setattr, holder, "gain", 5)


@CASES
def an_empty_dict_gains_a_key(patch):
    table = {}
    return lambda: table.get("gain", 2), partial(table.update, gain=5)


@pytest.mark.parametrize("case", CASES)
def test_a_changed_namespace_gets_another_entry(stream, case):
    assert_replays_on_both_sides(CASES[case], stream)
