"""The parts of a recipe that run on every replay: filling its slots, and calling a marked function."""

cimport cython

from cuda_graphkit.cache.state._arrays cimport ArrayReader

from contextlib import ExitStack


class Mismatch(Exception):
    """What a marked function has done that the rest of the call was not captured for."""


@cython.final
cdef class ResultBuilder:
    """Follows a recipe. It holds none of the captured call's objects but its constants."""
    cdef list template, operands, outputs, steps
    cdef Py_ssize_t result

    def __cinit__(self, list template, list operands, list outputs, list steps, Py_ssize_t result):
        self.template, self.operands, self.outputs = template, operands, outputs
        self.steps, self.result = steps, result

    def __call__(self, operands, outputs):
        return self.fill(operands, outputs)[self.result]

    cpdef list fill(self, operands, outputs):
        cdef list slots = self.template[:]
        cdef Py_ssize_t index
        for slot, position in self.operands:
            slots[slot] = operands[position]
        for index in range(len(self.outputs)):
            slots[self.outputs[index]] = outputs[index]
        for step in self.steps:
            step(slots)
        return slots


def call_marked(stop, list slots, list outputs):
    """Adds what crosses from the function to `outputs`."""
    function = slots[stop.function].__wrapped__ if stop.is_marked else slots[stop.function]
    args = [slots[slot] for slot in <list?>stop.args]
    if stop.modes or stop.kwargs:
        with ExitStack() as stack:
            for mode in stop.modes:
                stack.enter_context(mode())
            result = function(*args, **{name: slots[slot] for name, slot in stop.kwargs.items()})
    else:
        result = function(*args)
    for slot, reader, layout in <list?>stop.layouts:
        if (<ArrayReader?>reader).layout_of(slots[slot]) != layout:
            raise Mismatch("but changed the shape of an array that it was given")
    stop.returned.collect(result, [slots[slot] for slot in <list?>stop.passed], outputs)
