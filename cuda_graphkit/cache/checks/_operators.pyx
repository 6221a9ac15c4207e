"""Taps the operators of extension types, in the widest sense: the slots that syntax or a builtin reaches."""

from libc.stdint cimport uintptr_t
from libc.string cimport strcmp

from types import WrapperDescriptorType


cdef extern from "cache/checks/operators.h":
    """
    #define GK_WRAPPED(wrapper) (&((PyWrapperDescrObject *)(wrapper))->d_wrapped)
    #define GK_WRAPPED_OFFSET(wrapper) (((PyWrapperDescrObject *)(wrapper))->d_base->offset)
    """
    ctypedef struct gk_operator:
        const char* method
        int signature
        Py_ssize_t offset

    ctypedef struct gk_operator_tap:
        void* tap
        void* function
        const gk_operator* op

    const gk_operator* gk_operators
    int GK_OPERATOR_COUNT
    OperandHearer gk_on_operands
    void** gk_operator_slot(object, const gk_operator*)
    gk_operator_tap* gk_take_tap(const gk_operator*, void*)
    void gk_count_frame(int)
    void** GK_WRAPPED(object)
    Py_ssize_t GK_WRAPPED_OFFSET(object)

cdef list METHODS = [gk_operators[index].method.decode() for index in range(GK_OPERATOR_COUNT)]
# Their slots hold the interpreter's own functions, which call a method or say that there is none.
cdef tuple SAMPLES = (
    type("Calling", (), dict.fromkeys(METHODS, print)),
    type("Lacking", (), {"__hash__": None}),
)

cdef list tapped = []


cdef bint tap_operators(object cls, OperandHearer hearer) except -1:
    """Those that it defines itself, also where they are inherited. False if the taps have run out."""
    global gk_on_operands
    cdef gk_operator_tap* taken
    gk_on_operands = hearer
    for index in range(GK_OPERATOR_COUNT):
        if defines(cls, index):
            taken = gk_take_tap(&gk_operators[index], function_in(cls, &gk_operators[index]))
            if taken == NULL:
                return False
            tapped.append((cls, <uintptr_t>taken))
            replace(cls, taken.op, taken.function, taken.tap)
    return True


cdef int untap_operators() except -1:
    cdef gk_operator_tap* taken
    while tapped:
        cls, address = tapped.pop()
        taken = <gk_operator_tap*><uintptr_t>address
        replace(cls, taken.op, taken.tap, taken.function)
    return 0


cdef bint finds_own_attributes(object cls) except -1:
    """Many types name their base's function for this, which does not count."""
    wrappers = [vars(each).get("__getattribute__") for each in cls.__mro__]
    functions = [<uintptr_t>GK_WRAPPED(each)[0] for each in wrappers if type(each) is WrapperDescriptorType]
    return type(wrappers[0]) is WrapperDescriptorType and functions[0] not in functions[1:]


cdef void count_frame(int change) noexcept:
    """A Python frame starts on this thread (1), or ends (-1)."""
    gk_count_frame(change)


cdef bint defines(object cls, int index) except -1:
    cdef void* function = function_in(cls, &gk_operators[index])
    if function == NULL:
        return False
    method = METHODS[index]
    if method == "__get__" and "__call__" in vars(cls):  # a kind of function, which this only binds
        return False
    if method not in vars(cls) and any([method in vars(each) for each in cls.__mro__]):
        return False
    return all([function_in(each, &gk_operators[index]) != function for each in (*cls.__mro__[1:], *SAMPLES)])


cdef void* function_in(object cls, const gk_operator* op) noexcept:
    cdef void** slot = gk_operator_slot(cls, op)
    return NULL if slot == NULL else slot[0]


cdef int replace(object cls, const gk_operator* op, void* old, void* new) except -1:
    """A subclass may have the function in the method's other slot, as with the two for `__len__`."""
    for index in range(GK_OPERATOR_COUNT):
        other = &gk_operators[index]
        if other.signature == op.signature and strcmp(other.method, op.method) == 0:
            replace_in_family(cls, other, old, new)
    return 0


cdef int replace_in_family(object cls, const gk_operator* op, void* old, void* new) except -1:
    """In the slot's wrappers too: new subclasses copy from those, and `__setattr__` insists on a match."""
    if function_in(cls, op) == old:
        gk_operator_slot(cls, op)[0] = new
    for each in vars(cls).values():
        if type(each) is WrapperDescriptorType and GK_WRAPPED_OFFSET(each) == op.offset:
            if GK_WRAPPED(each)[0] == old:
                GK_WRAPPED(each)[0] = new
    for each in type.__subclasses__(cls):
        replace_in_family(each, op, old, new)
    return 0
