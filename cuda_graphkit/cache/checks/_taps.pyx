"""Hears of the uses of objects that no bytecode shows and no profile event reports.

Such are attributes under computed names, and whatever compiled code does: `vars`, `attrgetter`, pickling, the
repr of a SimpleNamespace, a builtin that `map` calls. Taps are in place only while some call is watched.
"""

from cpython.exc cimport PyErr_Occurred
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uintptr_t

from cuda_graphkit.cache.checks._operators cimport finds_own_attributes, tap_operators, untap_operators

import builtins
import threading
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodWrapperType,
    SimpleNamespace,
    WrapperDescriptorType,
)

from cuda_graphkit.cache.checks._layouts import native_base


cdef extern from "cache/checks/taps.h":
    enum:
        GK_GETATTRO
        GK_REPR
        GK_NEXT
        GK_COMPARE
        GK_CALL
        GK_VECTORCALL
        GK_KEYWORDS
        GK_OPERANDS

    int (*gk_on_use)(int, PyObject*, PyObject* const*, Py_ssize_t) except -1
    void** gk_slot(object, int)
    bint gk_tap(object, int)
    void gk_untap(object, int)
    bint gk_swap_setattro(object, object, object)


cdef extern from "Python.h":
    """
    #define GK_HOOK_DEPTH (PyThreadState_Get()->tracing)
    """
    ctypedef object (*vectorcallfunc)(object, PyObject* const*, size_t, PyObject*)

    int GK_HOOK_DEPTH
    vectorcallfunc PyVectorcall_Function(object)
    Py_ssize_t PyVectorcall_NARGS(size_t)
    bint PyCFunction_Check(object)
    bint PyType_IsSubtype(PyTypeObject*, PyTypeObject*)
    Py_ssize_t Py_REFCNT(PyObject*)
    PyObject* _PyType_Lookup(PyTypeObject*, object)

# Whoever has one of these can read all attributes.
OPENING_NAMES = frozenset("__dict__ __reduce_ex__ __reduce__ __getstate__ __dir__ __replace__".split())
cdef dict ACCESS_BY_NAME = {
    **dict.fromkeys(("getattr", "hasattr", "__getattribute__"), Access.REQUEST),
    **dict.fromkeys(("setattr", "__setattr__"), Access.STORE),
    **dict.fromkeys(("delattr", "__delattr__"), Access.DELETION),
}
cdef dict ACCESS_BY_DESCRIPTOR = {
    "__get__": Access.REQUEST, "__set__": Access.STORE, "__delete__": Access.DELETION
}
cdef list BUILTINS = [vars(builtins)[name] for name in "getattr hasattr setattr delattr id hash".split()]
cdef list OPENING_METHODS = [
    each
    for cls in (object, SimpleNamespace)
    for each in vars(cls).values()
    if type(each) is MethodDescriptorType and each.__name__ in OPENING_NAMES
]
# Their text shows an address, or state that no code names.
cdef list TELLING_REPRS = [
    each.__repr__
    for each in (object, FunctionType, SimpleNamespace, type(threading.Lock()), type(threading.RLock()))
]
cdef object WITH_SETATTR = type("WithSetattr", (), {"__setattr__": None})  # its slot calls that method

cdef tuple WRAPPER_TYPES = (MethodDescriptorType, WrapperDescriptorType, MethodWrapperType)

cdef Readiness is_ready = NULL
cdef Hearer hear = NULL
cdef list tapped = [], rerouted = []  # in `tapped`, each owner has its kind of slot, or None if it is foreign
cdef dict foreign = {}  # by a callable's or a class's identity, the function that its own slot had
cdef list finders = []  # the foreign classes whose own code looks up their instances' attributes
cdef Py_ssize_t open_count = 0


cdef int open_taps(Readiness readiness, Hearer hearer) except -1:
    """`hearer` is told of the uses on the threads where `readiness` holds."""
    global is_ready, hear, open_count, gk_on_use
    is_ready, hear, gk_on_use = readiness, hearer, on_use
    open_count += 1
    for owner in (*BUILTINS, super):
        tap(owner, False)
    for method in OPENING_METHODS:
        tap_slot(method, GK_VECTORCALL)
    for owner in (WrapperDescriptorType, MethodWrapperType, BuiltinFunctionType):
        tap_slot(owner, GK_CALL)
    return 0


cdef bint tap(object owner, bint hides_state) except -1:
    """A builtin function, or a class for its instances. False if the taps have run out."""
    if not issubclass(type(owner), type):
        return not PyCFunction_Check(owner) or tap_slot(owner, GK_VECTORCALL)
    slots = [(owner, GK_GETATTRO)]
    if any([class_attribute(owner, "__repr__") is each for each in TELLING_REPRS]):
        slots.append((owner, GK_REPR))
    if issubclass(owner, SimpleNamespace):
        slots.append((owner, GK_COMPARE))
    reroute_stores(owner)
    if hides_state:
        methods = [each for cls in owner.__mro__[:-1] for each in vars(cls).values()]
        slots += [(each, GK_VECTORCALL) for each in methods if type(each) is MethodDescriptorType]
        slots += [(owner, GK_NEXT)] if class_attribute(owner, "__next__") is not None else []
    return all([tap_slot(each, kind) for each, kind in slots])


cdef bint tap_foreign(object owner) except -1:
    """A compiled function, or a class with its methods and instances. False if the taps have run out."""
    if id(owner) in foreign:
        return True
    foreign[id(owner)] = <uintptr_t>PyVectorcall_Function(owner)
    tapped.append((owner, None))
    if PyVectorcall_Function(owner) != NULL:
        gk_slot(owner, GK_VECTORCALL)[0] = <void*>call_foreign
    if not issubclass(type(owner), type):
        return tap_slot(type(owner), GK_CALL)
    members = [
        each.__func__ if type(each).__name__ in ("instancemethod", "staticmethod", "classmethod") else each
        for each in vars(owner).values()
    ]
    methods = [each for each in filter(callable, members) if not issubclass(type(each), (type, FunctionType))]
    calls = [tap_slot(type(owner), GK_CALL), tap_slot(owner, GK_CALL), *map(tap_foreign, methods)]
    return all([*calls, tap_syntax(owner)])


cdef bint tap_syntax(object cls) except -1:
    """The ways into a foreign class's code that are no calls: operators, properties and look-ups."""
    results = [tap_operators(cls, on_operands)]
    if any([is_foreign_property(each) for each in vars(cls).values()]):
        results.append(tap_operators(GetSetDescriptorType, on_operands))
    if finds_own_attributes(cls):
        finders.append(cls)
        results.append(tap_slot(cls, GK_GETATTRO))
    return all(results)


cdef bint is_foreign_property(object value) except -1:
    if type(value) is not GetSetDescriptorType or id(value.__objclass__) not in foreign:
        return False
    return value.__name__ not in ("__dict__", "__weakref__")


cdef object call_foreign(object function, PyObject* const* arguments, size_t size, PyObject* names):
    """Each extension has its own functions for this slot, which would use up the taps of taps.h."""
    cdef vectorcallfunc call = <vectorcallfunc><uintptr_t>foreign[id(function)]
    cdef Py_ssize_t keyword_count = 0 if names == NULL else len(<tuple>names)
    on_use(GK_VECTORCALL, <PyObject*>function, arguments, PyVectorcall_NARGS(size) + keyword_count)
    return call(function, arguments, size, names)


cdef int reroute_stores(object cls) except -1:
    """`object.__setattr__` refuses a type with a tap in this slot. So stores go by way of that wrapper."""
    is_open = cls is SimpleNamespace or native_base(cls) is not cls  # a compiled subclass may call the slot
    if is_open and has_plain_setattr(cls) and gk_swap_setattro(cls, object, WITH_SETATTR):
        rerouted.append(cls)
    return 0


cdef bint has_plain_setattr(object cls) except -1:
    is_wrapper = type(class_attribute(cls, "__setattr__")) is WrapperDescriptorType
    return is_wrapper and type(class_attribute(cls, "__delattr__")) is WrapperDescriptorType


cdef object class_attribute(object cls, str name):
    cdef PyObject* found = _PyType_Lookup(<PyTypeObject*>cls, name)
    return None if found == NULL else <object>found


cdef int close_taps() except -1:
    global open_count
    open_count -= 1
    while tapped and not open_count:
        owner, kind = tapped.pop()
        if kind is not None:
            gk_untap(owner, kind)
        elif (call := foreign.pop(id(owner))) and PyVectorcall_Function(owner) == call_foreign:
            gk_slot(owner, GK_VECTORCALL)[0] = <void*><uintptr_t>call
    if not open_count:
        finders.clear()
        untap_operators()
    while rerouted and not open_count:
        if has_plain_setattr(cls := rerouted.pop()):
            gk_swap_setattro(cls, WITH_SETATTR, object)
    return 0


cdef bint tap_slot(object owner, int kind) except -1:
    tapped.append((owner, kind))
    return gk_tap(owner, kind)


cdef int on_use(int kind, PyObject* subject, PyObject* const* arguments, Py_ssize_t count) except -1:
    global GK_HOOK_DEPTH
    if not is_ready() or GK_HOOK_DEPTH or PyErr_Occurred():
        return 0
    GK_HOOK_DEPTH += 1  # as for a profile event, so that what follows is not taken for the call's doing
    try:
        return tell(kind, subject, arguments, count)
    finally:
        GK_HOOK_DEPTH -= 1


cdef int on_operands(PyObject* first, PyObject* second, PyObject* third) except -1:
    cdef PyObject* operands[3]
    operands[:] = [first, second, third]
    return on_use(GK_OPERANDS, first, operands, 3)


cdef int hear_operands(PyObject* const* operands, Py_ssize_t count) except -1:
    for index in range(count):
        if operands[index] != NULL and Py_REFCNT(operands[index]):  # else it is being freed
            operand = <object>operands[index]
            if index == 0 and type(operand) is GetSetDescriptorType and not is_foreign_property(operand):
                break
            hear(Access.HANDOVER, operand, "")
    return 0


cdef int tell(int kind, PyObject* subject, PyObject* const* arguments, Py_ssize_t count) except -1:
    if kind == GK_OPERANDS:
        return hear_operands(arguments, count)
    if kind == GK_GETATTRO:
        if finders and any([PyType_IsSubtype(subject.ob_type, <PyTypeObject*>each) for each in finders]):
            hear(Access.HANDOVER, <object>subject, "")
        return hear_name(Access.LOOKUP, <object>subject, <object>arguments[0])
    if kind == GK_REPR or kind == GK_NEXT:
        return hear(Access.LOOKUP, <object>subject, "__repr__" if kind == GK_REPR else "__next__")
    if kind == GK_COMPARE:
        return hear_comparison(<object>subject, <object>arguments[0])
    function = <object>subject
    if id(function) in foreign or id(type(function)) in foreign:
        for index in range(count):
            hear(Access.HANDOVER, <object>arguments[index], "")
    if kind == GK_KEYWORDS or not (PyCFunction_Check(function) or type(function) in WRAPPER_TYPES):
        return 0
    if PyCFunction_Check(function) and function not in BUILTINS:
        return hear(Access.CALL, function, "")
    given = [function.__self__] if type(function) is MethodWrapperType else []
    given += [<object>arguments[index] for index in range(min(count, 2))]
    if given and type(function) is MethodDescriptorType:
        return hear(Access.LOOKUP, given[0], function.__name__)
    return hear_call(function.__name__, given) if given else 0


cdef int hear_name(Access access, object holder, object name) except -1:
    if not issubclass(type(name), str):
        return 0
    return hear(access, holder, name if type(name) is str else str.__str__(name))


cdef int hear_comparison(object one, object other) except -1:
    if issubclass(type(one), SimpleNamespace) and issubclass(type(other), SimpleNamespace):
        hear(Access.LOOKUP, one, "__dict__")
        hear(Access.LOOKUP, other, "__dict__")
    return 0


cdef int hear_call(str function, list given) except -1:
    """Of a builtin, or of a slot's own function by way of its wrapper, as in ``super().__repr__()``."""
    if function in ("id", "hash", "__hash__"):
        return hear(Access.IDENTITY, given[0], function)
    if function in ("__repr__", "__next__"):
        return hear(Access.LOOKUP, given[0], function)
    if len(given) == 1:
        return 0
    if function in ("__eq__", "__ne__"):
        return hear_comparison(given[0], given[1])
    if function in ACCESS_BY_NAME:
        return hear_name(ACCESS_BY_NAME[function], given[0], given[1])
    if function in ACCESS_BY_DESCRIPTOR and type(given[0]) in (GetSetDescriptorType, MemberDescriptorType):
        return hear(ACCESS_BY_DESCRIPTOR[function], given[1], given[0].__name__)
    return 0
