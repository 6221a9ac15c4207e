# cython: boundscheck=False, wraparound=False
"""Walks values and callables, writing what a check compares into a signature."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.dict cimport PyDict_CheckExact, PyDict_GetItemWithError, PyDict_Next, PyDict_Size
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.function cimport PyFunction_Check
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.method cimport PyMethod_GET_FUNCTION, PyMethod_GET_SELF
from cpython.object cimport Py_TYPE, PyObject, PyObject_GenericGetAttr, PyTypeObject
from cpython.sequence cimport PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._attribute cimport _PyType_Lookup
from cuda_graphkit._driver.api cimport CUstream
from cuda_graphkit.cache cimport _layout as kinds
from cuda_graphkit.cache cimport _words as tags
from cuda_graphkit.cache._arrays cimport put_array, put_buffer
from cuda_graphkit.cache._layout cimport Layout, quick_layout_of, quick_plan_of
from cuda_graphkit.cache._words cimport Signature, extend, head, refer
from cuda_graphkit.graph._stream cimport read_stream

from types import MemberDescriptorType

from cuda_graphkit.interop.base import Uncacheable


cdef extern from "Python.h":
    PyObject* PyFunction_GET_CODE(object)
    PyObject* PyFunction_GET_GLOBALS(object)
    PyObject* PyFunction_GET_DEFAULTS(object)
    PyObject* PyFunction_GET_KW_DEFAULTS(object)
    PyObject* PyFunction_GET_CLOSURE(object)
    PyObject* PyCell_GET(object)
    bint PyDict_Check(object)

cdef enum:
    LONGEST_TEXT = 1024

cdef object MISSING = object()


cdef int put_value(Signature signature, object value) except -1:
    cdef uint64_t* item
    cdef CUstream stream
    cdef int overflow
    cdef long long integer
    if value is None:
        extend(signature, 1)[0] = tags.NONE
        return 0
    cdef Layout layout = quick_layout_of(value)
    if layout.kind == kinds.ARRAY:
        if put_array(signature, value, layout):
            put_unstaged(signature, layout.extra(value))
    elif layout.kind == kinds.INTEGER:
        integer = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return put_text(signature, hex(value), layout)
        item = extend(signature, 2)
        item[0], item[1] = head(tags.WORD, 0, layout.serial), integer
    elif layout.kind == kinds.FLOAT:
        item = extend(signature, 2)
        item[0] = head(tags.DOUBLE, 0, layout.serial)
        (<double*>item)[1] = PyFloat_AS_DOUBLE(value)
    elif layout.kind == kinds.TEXT:
        put_text(signature, value, layout)
    elif layout.kind == kinds.IDENTITY:
        put_identity(signature, value, layout)
    elif layout.kind == kinds.STREAM:
        read_stream(value, &stream)
        refer(signature, value, tags.NAMED_STREAM)
        item = extend(signature, 2)
        item[0], item[1] = head(tags.WORD, 0, layout.serial), <uintptr_t>stream
    elif layout.kind == kinds.BUFFER:
        put_buffer(signature, value, layout)
    elif layout.kind == kinds.FUNCTION:
        put_function(signature, value, None, True)
    else:
        put_compound(signature, value, layout)
    return 0


def read_value(value):
    """The signature of one value, for listing the arrays in it."""
    cdef Signature signature = Signature()
    put_value(signature, value)
    return signature


cdef int put_unstaged(Signature signature, object value) except -1:
    """Only arrays in plain containers can be swapped for their staged copies."""
    staging, signature.staging = signature.staging, False
    put_value(signature, value)
    signature.staging = staging
    return 0


cdef inline int put_optional(Signature signature, PyObject* value) except -1:
    if value == NULL or value == <PyObject*>MISSING:
        extend(signature, 1)[0] = tags.ABSENT
        return 0
    return put_value(signature, <object>value)


cdef inline int put_identity(Signature signature, object value, Layout layout) except -1:
    refer(signature, value, tags.OPAQUE)
    cdef uint64_t* item = extend(signature, 2)
    item[0], item[1] = head(tags.OBJECT, 0, layout.serial), <uintptr_t><void*>value
    return 0


cdef int put_text(Signature signature, object text, Layout layout) except -1:
    cdef Py_ssize_t length
    cdef const char* data
    if isinstance(text, str):
        data = PyUnicode_AsUTF8AndSize(text, &length)
    else:
        data, length = PyBytes_AS_STRING(text), PyBytes_GET_SIZE(text)
    if length > LONGEST_TEXT:  # kernel source, say: immutable, so the same object means the same text
        return put_identity(signature, text, layout)
    return signature.put_bytes(tags.UTF8, layout, data, length)


cdef inline int descend(Signature signature, object value) except -1:
    if signature.depth == tags.DEEPEST:
        raise Uncacheable(f"its arguments nest over {<int>tags.DEEPEST} deep. Flatten them")
    signature.ancestors[signature.depth] = <PyObject*>value
    signature.depth += 1
    return 0


cdef int put_compound(Signature signature, object value, Layout layout) except -1:
    cdef Py_ssize_t start = signature.size, count = 0
    cdef int level
    extend(signature, 1)
    for level in range(signature.depth):
        if signature.ancestors[level] == <PyObject*>value:
            signature.words[start] = head(tags.REVISIT, level, layout.serial)
            return 0
    descend(signature, value)

    if layout.kind == kinds.SEQUENCE:
        while count < PySequence_Fast_GET_SIZE(value):
            put_value(signature, <object>PySequence_Fast_GET_ITEM(value, count))
            count += 1
    elif layout.kind == kinds.MAPPING:
        count = put_pairs(signature, value, False)
    elif layout.kind == kinds.FIELDS:
        for name in layout.labels:
            field = read_field(value, name)
            put_optional(signature, <PyObject*>field)
        count = len(layout.labels)
    else:
        staging, signature.staging = signature.staging, False
        count = put_object(signature, value, layout)
        signature.staging = staging

    signature.depth -= 1
    signature.words[start] = head(
        tags.PAIRS if layout.kind == kinds.MAPPING else tags.GROUP, count, layout.serial
    )
    return 0


cdef object read_field(object value, str name):
    """Around any ``__getattribute__`` in Python, which costs ten times the read."""
    try:
        return PyObject_GenericGetAttr(value, name)
    except AttributeError:
        return getattr(value, name, MISSING)


cdef Py_ssize_t put_object(Signature signature, object value, Layout layout) except -1:
    cdef Py_ssize_t start, count
    if layout.kind == kinds.VALUE:
        inner = layout.getter(value)
        put_callable(signature, inner, None) if layout.is_wrapper else put_value(signature, inner)
        return 1
    if layout.kind == kinds.METHOD:
        return put_method(signature, <object>PyMethod_GET_FUNCTION(value), <object>PyMethod_GET_SELF(value))

    put_identity(signature, value, layout)
    start = signature.size
    extend(signature, 1)
    count = put_pairs(signature, value.__dict__, True)
    signature.words[start] = head(tags.PAIRS, count, layout.serial)
    for name in layout.labels:
        put_named(signature, _PyType_Lookup(Py_TYPE(value), name))
    return 2 + len(layout.labels)


cdef Py_ssize_t put_pairs(Signature signature, object mapping, bint skip_empty) except -1:
    cdef Py_ssize_t position = 0, count = 0
    cdef PyObject* key
    cdef PyObject* item
    while PyDict_Next(mapping, &position, &key, &item):
        value = <object>item
        # A neural-network module has a dozen empty tables of hooks.
        if skip_empty and PyDict_Check(value) and PyDict_Size(value) == 0:
            continue
        put_unstaged(signature, <object>key)
        put_value(signature, value)
        count += 1
    return count


cdef int put_callable(Signature signature, object function, object first) except -1:
    """Like put_value, but an object is also read through its ``__call__``, and a method through `first`."""
    if PyFunction_Check(function):
        if not quick_plan_of(PyFunction_GET_CODE(function)).takes_self:
            first = None
        elif quick_layout_of(first).kind not in (kinds.IDENTITY, kinds.STATE, kinds.FIELDS):
            first = None
        return put_function(signature, function, first, True)
    cdef Layout layout = quick_layout_of(function)
    if layout.method is None:
        return put_value(signature, function)
    extend(signature, 1)[0] = head(tags.GROUP, 2, 0)
    put_method(signature, layout.method, function)
    return 0


cdef Py_ssize_t put_method(Signature signature, object function, object bound) except -1:
    put_value(signature, bound)
    cdef Layout layout = quick_layout_of(function)
    if layout.is_wrapper:
        function = layout.getter(function)
    if PyFunction_Check(function):
        put_function(signature, function, bound, True)
    else:
        put_value(signature, function)
    return 2


cdef inline int put_named(Signature signature, PyObject* value) except -1:
    """A function reached by name is followed into its own globals only if it is the user's code."""
    if value != NULL and PyFunction_Check(<object>value):
        return put_function(signature, <object>value, None, False)
    return put_optional(signature, value)


cdef int put_function(Signature signature, object function, object bound, bint is_given) except -1:
    cdef Layout plan = quick_plan_of(PyFunction_GET_CODE(function))
    cdef Py_ssize_t start = signature.size, index, count = 2
    extend(signature, 1)
    for index in range(signature.function_count):
        if (signature.functions[2 * index] == <PyObject*>function
                and signature.functions[2 * index + 1] == <PyObject*>bound):
            signature.words[start] = head(tags.REVISIT, index, plan.serial)
            return 0
    if signature.function_count == tags.MOST_FUNCTIONS:
        raise Uncacheable(f"it reaches over {<int>tags.MOST_FUNCTIONS} functions. Cache a smaller part")
    signature.functions[2 * signature.function_count] = <PyObject*>function
    signature.functions[2 * signature.function_count + 1] = <PyObject*>bound
    signature.function_count += 1
    descend(signature, function)
    staging, signature.staging = signature.staging, False

    put_optional(signature, PyFunction_GET_DEFAULTS(function))
    put_optional(signature, PyFunction_GET_KW_DEFAULTS(function))
    if PyFunction_GET_CLOSURE(function) != NULL:
        cells = <tuple>PyFunction_GET_CLOSURE(function)
        count += len(cells)
        for cell in cells:
            put_cell(signature, PyCell_GET(cell), bound)
        if bound is None and plan.self_cell >= 0 and PyCell_GET(cells[plan.self_cell]) != NULL:
            bound = <object>PyCell_GET(cells[plan.self_cell])

    cdef bint follow = is_given or not plan.installed
    namespace = <object>PyFunction_GET_GLOBALS(function)
    for name in plan.global_names:
        put_named(signature, PyDict_GetItemWithError(namespace, name) if follow else NULL)
    count += len(plan.global_names)
    if bound is not None:
        count += put_attributes(signature, bound, plan.attribute_names)

    signature.staging = staging
    signature.depth -= 1
    signature.words[start] = head(tags.GROUP, count, plan.serial)
    return 0


cdef inline int put_cell(Signature signature, PyObject* value, object bound) except -1:
    # A decorated method is its decorator's wrapper, with the method that names the attributes in a cell.
    if bound is not None and value != NULL and PyFunction_Check(<object>value):
        return put_function(signature, <object>value, bound, True)
    return put_optional(signature, value)


cdef Py_ssize_t put_attributes(Signature signature, object bound, tuple names) except -1:
    """Read attributes without running any of the object's code, following its methods and properties."""
    cdef bint is_class = isinstance(bound, type)
    cdef PyTypeObject* cls = <PyTypeObject*>bound if is_class else Py_TYPE(bound)
    cdef bint already_read = quick_layout_of(bound).kind == kinds.STATE
    cdef PyObject* found
    own = None if is_class else getattr(bound, "__dict__", None)
    for name in names:
        found = PyDict_GetItemWithError(own, name) if PyDict_CheckExact(own) else NULL
        if found != NULL:
            put_optional(signature, NULL if already_read else found)
            continue
        found = _PyType_Lookup(cls, name)
        member = MISSING if found == NULL else <object>found
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, classmethod):
            member = member.__func__
        elif type(member) is MemberDescriptorType and not is_class:
            member = getattr(bound, name, MISSING)
        elif found != NULL and quick_layout_of(member).is_wrapper:
            member = quick_layout_of(member).getter(member)
        if PyFunction_Check(member):
            put_function(signature, member, None if already_read else bound, False)
        else:
            put_optional(signature, <PyObject*>member)
    return len(names)
