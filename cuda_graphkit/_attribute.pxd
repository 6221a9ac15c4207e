from cpython.object cimport Py_TYPE, PyObject, PyTypeObject


cdef extern from "Python.h":
    PyObject* _PyType_Lookup(PyTypeObject*, object)


cdef inline object descriptor_of(object cls, str name):
    """Look up, once, how an extension type's attribute is read. The look-up costs more than most reads."""
    cdef PyObject* found = _PyType_Lookup(<PyTypeObject*>cls, name)
    if found == NULL or Py_TYPE(<object>found).tp_descr_get == NULL:
        raise AttributeError(f"{cls.__name__} has no property {name}")
    return <object>found


cdef inline object read_through(object descriptor, object instance):
    return Py_TYPE(descriptor).tp_descr_get(descriptor, instance, <object>Py_TYPE(instance))
