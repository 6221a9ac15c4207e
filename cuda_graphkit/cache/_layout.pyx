"""How each type is compared and what each code object names, worked out once and found by address."""

cimport cython
from cpython.object cimport Py_TYPE, PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._attribute cimport descriptor_of

import itertools
import weakref

from cuda_graphkit import interop

cdef enum:
    TABLE_SIZE = 512
    MOST_REMEMBERED = 4096

# Direct-mapped tables in front of the dicts. They hold what they point to, so no address is reused.
cdef list type_table = [None] * TABLE_SIZE
cdef list code_table = [None] * TABLE_SIZE
cdef list code_keys = [None] * TABLE_SIZE
cdef dict by_type = {}
cdef dict by_code = {}
cdef object serials = itertools.count(1)

by_serial = weakref.WeakValueDictionary()


@cython.final
cdef class Layout:
    """A recipe for reading a value. Signatures refer to it by a serial number that is never reused."""

    def __init__(self, Kind kind, str name, tuple labels=None, getter=None):
        self.kind, self.name, self.labels, self.getter = kind, name, labels, getter
        self.serial = next(serials)
        by_serial[self.serial] = self

    def for_array(self, cls, rule, library):
        self.library, self.extra = library, rule.extra
        self.flag = rule.flag and descriptor_of(cls, rule.flag)
        if rule.data_pointer is not None:
            self.readers = (
                *[descriptor_of(cls, name) for name in ("data", "dtype", "shape", "strides")],
                *[descriptor_of(rule.data_pointer, name) for name in ("ptr", "device_id")],
            )
        if library is not None:
            self.library_bit = 1 << interop.libraries().index(library)
        self.exchange = exchange_table(rule.exchange_api)
        return self

    def for_code(self, tuple global_names, tuple attribute_names, self_cell, installed, takes_self):
        self.global_names, self.attribute_names = global_names, attribute_names
        self.self_cell, self.installed, self.takes_self = self_cell, installed, takes_self
        return self


cdef const ExchangeApi* exchange_table(object capsule) noexcept:
    if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef ExchangeApi* table = <ExchangeApi*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    return table if table.major == 1 and table.read_tensor != NULL else NULL


cdef inline Py_ssize_t table_index(void* address) noexcept:
    return ((<uint64_t><uintptr_t>address * 0x9E3779B97F4A7C15ULL) >> 40) & (TABLE_SIZE - 1)


@cython.boundscheck(False)
@cython.wraparound(False)
cpdef Layout layout_of(object value):
    cdef Py_ssize_t index = table_index(Py_TYPE(value))
    cdef Layout layout = <Layout>type_table[index]
    if layout is not None and <PyObject*>layout.subject == <PyObject*>Py_TYPE(value):
        return layout
    layout = by_type.get(id(type(value)))
    if layout is None:
        from cuda_graphkit.cache._classify import classify
        layout = remember(by_type, id(type(value)), classify(value))
        layout.subject = type(value)
    type_table[index] = layout
    return layout


@cython.boundscheck(False)
@cython.wraparound(False)
cdef Layout plan_of(object code):
    cdef Py_ssize_t index = table_index(<void*>code)
    if code_keys[index] is code:
        return <Layout>code_table[index]
    key = code, code.co_filename
    cdef Layout plan = by_code.get(key)
    if plan is None:
        from cuda_graphkit.cache._classify import plan_code
        plan = remember(by_code, key, plan_code(code))
    code_table[index] = plan
    code_keys[index] = code
    return plan


cdef Layout remember(dict known, key, Layout layout):
    if len(known) >= MOST_REMEMBERED:  # a program that makes classes or code without end
        known.clear()
    return known.setdefault(key, layout)
