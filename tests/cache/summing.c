/* An extension that adds up an object's attributes straight from its dict, in each way of being called. */
#include <Python.h>

static PyObject *total(PyObject *self, PyObject *holder) {
    PyObject *table = PyObject_GenericGetDict(holder, NULL), *value;
    if (table == NULL) return NULL;
    long sum = 0;
    for (Py_ssize_t position = 0; PyDict_Next(table, &position, NULL, &value);) sum += PyLong_AsLong(value);
    Py_DECREF(table);
    return PyLong_FromLong(sum);
}

static PyObject *total_of_arguments(PyObject *self, PyObject *args, PyObject *names) {
    return total(self, names ? PyDict_GetItemString(names, "of") : PyTuple_GetItem(args, 0));
}

static PyObject *total_of_vector(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    return total(self, args[0]);
}

static PyObject *total_of_result(PyObject *self, PyObject *function) {
    PyObject *holder = PyObject_CallNoArgs(function), *sum = holder ? total(self, holder) : NULL;
    Py_XDECREF(holder);
    return sum;
}

static PyObject *make(PyTypeObject *type, PyObject *args, PyObject *names) {
    return PyTuple_GET_SIZE(args) ? total_of_arguments(NULL, args, names) : PyType_GenericAlloc(type, 0);
}

static PyMethodDef functions[] = {
    {"total", total, METH_O},
    {"of_arguments", (PyCFunction)total_of_arguments, METH_VARARGS | METH_KEYWORDS},
    {"of_vector", (PyCFunction)total_of_vector, METH_FASTCALL | METH_KEYWORDS},
    {"of_result", total_of_result, METH_O},
    {NULL},
};

static PyTypeObject adder = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "summing.Adder",
    .tp_basicsize = sizeof(PyObject),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = make,
    .tp_call = total_of_arguments,
    .tp_methods = functions,
    .tp_as_mapping = &(PyMappingMethods){.mp_subscript = total},
};

PyMODINIT_FUNC PyInit_summing(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "summing", NULL, -1, functions};
    PyObject *module = PyModule_Create(&definition);
    return module == NULL || PyModule_AddType(module, &adder) < 0 ? NULL : module;
}
