from cpython.object cimport Py_TYPE, PyObject, PyTypeObject


cdef extern from "Python.h":
    ctypedef struct Property "PyGetSetDef":
        object (*get)(PyObject* instance, void* closure)
        void* closure

    ctypedef struct PyGetSetDescrObject:
        Property* d_getset

    PyTypeObject PyGetSetDescr_Type
    PyTypeObject* PyDescr_TYPE(PyObject*)
    bint PyType_IsSubtype(PyTypeObject*, PyTypeObject*)
    PyObject* _PyType_Lookup(PyTypeObject*, object)


cdef inline Property* property_of(object cls, object name) noexcept:
    """An extension type's own getter, or NULL. Finding it costs more than most reads, so find it once."""
    cdef PyObject* found = NULL if name is None else _PyType_Lookup(<PyTypeObject*>cls, name)
    if found == NULL or Py_TYPE(<object>found) != &PyGetSetDescr_Type:
        return NULL
    if not PyType_IsSubtype(<PyTypeObject*>cls, PyDescr_TYPE(found)):
        return NULL
    cdef Property* found_property = (<PyGetSetDescrObject*>found).d_getset
    return found_property if found_property.get != NULL else NULL


cdef inline object read_property(Property* getter, object instance):
    """`instance` must be of the type that `getter` was found on."""
    return getter.get(<PyObject*>instance, getter.closure)
