"""The part of a ResultPlan that runs on every replay."""

cimport cython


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
