"""How each type is compared and what each code object names, worked out once and found by address."""

cimport cython
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid

from cuda_graphkit._attribute cimport property_of

import itertools
import weakref

from cuda_graphkit import interop

cdef enum:
    MOST_REMEMBERED = 4096

cdef list held_by_table = [None] * (1 << TABLE_BITS)  # so that no address in it is reused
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
        self.flag = property_of(cls, rule.flag)
        if rule.data_pointer is not None and find_properties(&self.properties, cls, rule):
            self.data_type = rule.data_pointer
        if library is not None:
            self.library_bit = 1 << interop.libraries().index(library)
        self.exchange = exchange_table(rule.exchange_api)
        return self

    def for_code(self, tuple global_names, tuple attribute_names, self_cell, installed, takes_self):
        self.global_names, self.attribute_names = global_names, attribute_names
        self.self_cell, self.installed, self.takes_self = self_cell, installed, takes_self
        return self


cdef bint find_properties(ArrayProperties* found, cls, rule) except -1:
    """False if a subclass overrides one of them."""
    found.data, found.dtype = property_of(cls, "data"), property_of(cls, "dtype")
    found.shape, found.strides = property_of(cls, "shape"), property_of(cls, "strides")
    found.ndim, found.size = property_of(cls, "ndim"), property_of(cls, "size")
    if found.ndim != NULL and found.size != NULL:
        found.is_row_major = property_of(cls, rule.row_major_flag)
    found.address = property_of(rule.data_pointer, "ptr")
    found.device = property_of(rule.data_pointer, "device_id")
    return NULL not in (found.data, found.dtype, found.shape, found.strides, found.address, found.device)


cdef const ExchangeApi* exchange_table(object capsule) noexcept:
    if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef ExchangeApi* table = <ExchangeApi*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    return table if table.major == 1 and table.read_tensor != NULL else NULL


def layout_of(value):
    return quick_layout_of(value)


cdef Layout find_layout(object value):
    cls = type(value)
    cdef Layout layout = by_type.get(id(cls))
    if layout is None:
        from cuda_graphkit.cache._classify import classify
        layout = remember(by_type, id(cls), classify(value))
        layout.subject = cls
    return put_in_table(cls, layout)


cdef Layout find_plan(PyObject* code):
    subject = <object>code
    key = subject, subject.co_filename
    cdef Layout plan = by_code.get(key)
    if plan is None:
        from cuda_graphkit.cache._classify import plan_code
        plan = remember(by_code, key, plan_code(subject))
    return put_in_table(subject, plan)


cdef Layout put_in_table(object subject, Layout layout):
    cdef Py_ssize_t index = table_index(<void*>subject)
    held = subject, layout
    table[index] = Known(<PyObject*>subject, <PyObject*>layout)
    held_by_table[index] = held
    return layout


cdef Layout remember(dict known, key, Layout layout):
    if len(known) >= MOST_REMEMBERED:  # a program that makes classes or code without end
        known.clear()
    return known.setdefault(key, layout)
