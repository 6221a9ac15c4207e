"""The parts of a ResultPlan that run on every replay: filling its slots, and calling a marked function."""

cimport cython

from cuda_graphkit.cache.state._arrays cimport ArrayReader

from contextlib import ExitStack


class Mismatch(Exception):
    """A marked function has done something that the rest of the call was not captured for."""


@cython.final
cdef class ResultBuilder:
    """Runs a ResultPlan's steps. Of the captured call's objects, it holds only the constants."""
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


def call_marked(step, list slots, list outputs):
    """Call the marked function of an eager step, and add the values that it returns to `outputs`."""
    function = slots[step.function].__wrapped__ if step.is_marked else slots[step.function]
    args = [slots[slot] for slot in <list?>step.args]
    if step.modes or step.kwargs:
        with ExitStack() as stack:
            for mode in step.modes:
                stack.enter_context(mode())
            result = function(*args, **{name: slots[slot] for name, slot in step.kwargs.items()})
    else:
        result = function(*args)
    for slot, reader, layout in <list?>step.layouts:
        if (<ArrayReader?>reader).layout_of(slots[slot]) != layout:
            raise Mismatch("but changed the shape of an array that it was given")
    step.returned.collect(result, [slots[slot] for slot in <list?>step.passed], outputs)
