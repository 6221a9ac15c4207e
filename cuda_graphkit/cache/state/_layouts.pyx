"""Facts about objects' C layouts that Python does not show."""

from cpython.buffer cimport PyObject_CheckBuffer
from cpython.object cimport Py_TYPE, PyObject, PyTypeObject

from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    GetSetDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)


cdef extern from "Python.h":
    """
    /* A compiled metaclass may replace the slots of a class statement's type, as PyTorch 2.8 does for
       tensors. Such a type still takes its C name from its `__name__`, where any other has a copy. */
    static int is_named_by_python(PyTypeObject *type) {
        return PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) && PyType_IS_GC(type)
            && type->tp_name == PyUnicode_AsUTF8(((PyHeapTypeObject *)type)->ht_name);
    }

    static int is_laid_out_by_python(PyTypeObject *type, PyTypeObject *sample) {
        if (type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE) return 0;
        if (type->tp_dealloc != sample->tp_dealloc)
            return !PyType_CheckExact(type) && is_named_by_python(type);
        return type->tp_traverse == sample->tp_traverse || type->tp_basicsize == type->tp_base->tp_basicsize;
    }

    static int keep_first(PyObject *referent, void *found) { *(PyObject **)found = referent; return 1; }
    static PyObject *first_referent(PyObject *holder) {
        PyObject *found = Py_None;
        Py_TYPE(holder)->tp_traverse(holder, keep_first, &found);
        return Py_NewRef(found);
    }
    """
    object first_referent(object)
    PyObject** _PyObject_GetDictPtr(object)
    bint is_laid_out_by_python(PyTypeObject*, PyTypeObject*)
    object PyObject_GenericGetDict(object, void*)

cdef tuple DESCRIPTORS = (
    ClassMethodDescriptorType, GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType
)


class Sample:
    """An example of the type slots that any class statement produces."""


def native_base(cls):
    """Return the nearest base that compiled code defines. Its subclasses add only dicts and slots."""
    while is_laid_out_by_python(<PyTypeObject*>cls, <PyTypeObject*>Sample):
        cls = cls.__base__
    return cls


def is_compiled_class(cls):
    """Return whether compiled code defines `cls`.

    A type that is made from a spec and adds no fields is laid out like a Python class, so its methods are
    checked too.
    """
    if not is_laid_out_by_python(<PyTypeObject*>cls, <PyTypeObject*>Sample):
        return True
    for name, member in (<dict>own_dict(cls)).items():
        if type(member) is BuiltinFunctionType:
            if member.__self__ is cls:
                return True
        elif type(member) in DESCRIPTORS and member.__objclass__ is cls:
            if name not in ("__dict__", "__weakref__"):
                return True
    return False


def own_dict(value):
    """Return the real dict of an instance, a module or a class, whatever its ``__dict__`` gives."""
    return PyObject_GenericGetDict(value, NULL)


def has_own_dict(value):
    cdef PyObject** slot = _PyObject_GetDictPtr(value)
    return slot != NULL and slot[0] != NULL


def viewed(view):
    """Return the mapping behind a mappingproxy, or behind a dict's keys, values or items."""
    return first_referent(view)


def has_buffer(value):
    return PyObject_CheckBuffer(value) != 0


def struct_bytes(value):
    """Return the C fields of a compiled object, which hold an iterator's position or a counter."""
    base = native_base(<object>Py_TYPE(value))
    cdef bytearray fields = bytearray((<char*><void*>value)[:base.__basicsize__])
    for offset in (base.__weakrefoffset__, base.__dictoffset__):
        if offset > 0:
            fields[offset:offset + sizeof(void*)] = bytes(sizeof(void*))
    return bytes(fields[object.__basicsize__:])
