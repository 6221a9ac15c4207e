/* Reads Python's objects in place, without running their code. */
#include <Python.h>
#include <stddef.h>
#include <structmember.h>

/* From 3.13 on, a store to an instance's attribute can leave its dict's version as it was. */
#define GK_HAS_VERSIONS (PY_VERSION_HEX < 0x030D0000)
#if GK_HAS_VERSIONS
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#define GK_VERSION(dict) (((PyDictObject *)(dict))->ma_version_tag)
#define GK_VERSION_AT(dict) ((void *)&GK_VERSION(dict))
#else
#define GK_VERSION(dict) 0
#define GK_VERSION_AT(dict) ((void *)&((PyDictObject *)(dict))->ma_used) /* enough for an empty dict */
#endif

#define GK_TYPE_AT(object) ((void *)&(object)->ob_type)
#define GK_SIZE_AT(sequence) ((void *)&((PyVarObject *)(sequence))->ob_size)
#define GK_ITEMS_AT(sequence) \
    (PyList_Check(sequence) ? (void *)&((PyListObject *)(sequence))->ob_item : GK_SIZE_AT(sequence))

/* Returns the offset of a getter's value in its holder, or 0 if the value is computed. */
static int gk_field_offset(PyObject *getter) {
    if (Py_TYPE(getter) == &PyMemberDescr_Type) {
        PyMemberDef *member = ((PyMemberDescrObject *)getter)->d_member;
        return member->type == T_OBJECT || member->type == T_OBJECT_EX ? member->offset : 0;
    }
    if (Py_TYPE(getter) != &PyGetSetDescr_Type) return 0;
    if (PyDescr_TYPE(getter) == &PyCell_Type) return offsetof(PyCellObject, ob_ref);
    const char *name = ((PyGetSetDescrObject *)getter)->d_getset->name;
    if (PyDescr_TYPE(getter) != &PyFunction_Type) return 0;
    if (!strcmp(name, "__name__")) return offsetof(PyFunctionObject, func_name);
    if (!strcmp(name, "__qualname__")) return offsetof(PyFunctionObject, func_qualname);
    if (!strcmp(name, "__code__")) return offsetof(PyFunctionObject, func_code);
    if (!strcmp(name, "__defaults__")) return offsetof(PyFunctionObject, func_defaults);
    return strcmp(name, "__kwdefaults__") ? 0 : offsetof(PyFunctionObject, func_kwdefaults);
}

/* Returns a set's next member without touching its memory. The caller must know that there is one. */
static inline PyObject *gk_next_member(PyObject *set, Py_ssize_t *position) {
    setentry *table = ((PySetObject *)set)->table;
    while (table[*position].key == NULL || table[*position].hash == -1) ++*position;
    return table[(*position)++].key;
}

static inline PyObject *gk_read_field(PyObject *getter, PyObject *holder) {
    if (Py_TYPE(getter) == &PyGetSetDescr_Type || Py_TYPE(getter) == &PyMemberDescr_Type)
        return Py_TYPE(getter)->tp_descr_get(getter, holder, (PyObject *)Py_TYPE(holder));
    return PyObject_CallOneArg(getter, holder);
}

static inline PyObject *gk_read_setting(PyObject *getter) {
    if (PyCFunction_CheckExact(getter) && PyCFunction_GET_FLAGS(getter) == METH_NOARGS)
        return PyCFunction_GET_FUNCTION(getter)(PyCFunction_GET_SELF(getter), NULL);
    return PyObject_CallNoArgs(getter);
}

static inline int gk_reraise(void) { return -1; }

/* Compares two values of one type. Returns 1 if equal, 0 if not, and -1 if that needs Python code. */
static inline int gk_compare(PyObject *a, PyObject *b) {
    if (PyFloat_CheckExact(a))
        return !memcmp(&((PyFloatObject *)a)->ob_fval, &((PyFloatObject *)b)->ob_fval, sizeof(double));
    if (PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a))
        return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
    if (!PyTuple_CheckExact(a)) return PyBool_Check(a) ? 0 : -1;
    int result = PyTuple_GET_SIZE(a) == PyTuple_GET_SIZE(b);
    for (Py_ssize_t i = 0; result == 1 && i < PyTuple_GET_SIZE(a); i++) {
        PyObject *x = PyTuple_GET_ITEM(a, i), *y = PyTuple_GET_ITEM(b, i);
        result = x == y ? 1 : Py_TYPE(x) != Py_TYPE(y) ? 0 : PyTuple_CheckExact(x) ? -1 : gk_compare(x, y);
    }
    return result;
}
