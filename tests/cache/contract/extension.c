/* An extension that no adapter knows. It is given the driver's cuMemsetD32Async, so it needs no CUDA headers. */
#include <Python.h>

static int (*fill_async)(unsigned long long address, unsigned value, size_t count, void *stream);
static long draws;

static PyObject *use_driver(PyObject *self, PyObject *function) {
    fill_async = PyLong_AsVoidPtr(function), draws = 0;
    Py_RETURN_NONE;
}

static PyObject *fill(PyObject *self, PyObject *args) {
    unsigned long long address, stream;
    union { float number; unsigned bits; } value;
    if (!PyArg_ParseTuple(args, "KfK", &address, &value.number, &stream)) return NULL;
    return PyLong_FromLong(fill_async(address, value.bits, 1, (void *)stream));
}

/* Fills with the sum of an object's attributes, which it takes straight from the dict. */
static PyObject *fill_with_total(PyObject *self, PyObject *args) {
    PyObject *address, *holder, *stream, *value;
    if (!PyArg_ParseTuple(args, "OOO", &address, &holder, &stream)) return NULL;
    PyObject *table = PyObject_GenericGetDict(holder, NULL);
    if (table == NULL) return NULL;
    long sum = 0;
    for (Py_ssize_t position = 0; PyDict_Next(table, &position, NULL, &value);) sum += PyLong_AsLong(value);
    Py_DECREF(table);
    PyObject *filling = Py_BuildValue("OlO", address, sum, stream), *status = fill(self, filling);
    Py_DECREF(filling);
    return status;
}

static PyObject *draw(PyObject *self, PyObject *unused) { return PyLong_FromLong(++draws); }
static PyObject *call_reader(PyObject *self, PyObject *args, PyObject *names) { return draw(self, NULL); }

static PyMethodDef functions[] = {
    {"use_driver", use_driver, METH_O},
    {"fill", fill, METH_VARARGS},
    {"fill_with_total", fill_with_total, METH_VARARGS},
    {"draw", draw, METH_NOARGS},
    {NULL},
};

static PyTypeObject reader = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "extension.Reader",
    .tp_basicsize = sizeof(PyObject),
    .tp_new = PyType_GenericNew,
    .tp_call = call_reader,
    .tp_methods = functions,
};

long draw_for_ctypes(void) { return ++draws; }

PyMODINIT_FUNC PyInit_extension(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "extension", NULL, -1, functions};
    static PyMethodDef unowned = {"draw", draw, METH_NOARGS}; /* OpenCV makes its functions like this. */
    PyObject *module = PyModule_Create(&definition);
    if (module == NULL || PyModule_AddType(module, &reader) < 0) return NULL;
    return PyModule_AddObject(module, "unowned_draw", PyCFunction_New(&unowned, NULL)) < 0 ? NULL : module;
}
