/* An extension whose operators, properties and look-ups all add up a dict that they take through the C API. */
#include <Python.h>

static long stored;

static long sum_of(PyObject *holder) {
    PyObject *table = holder ? PyObject_GenericGetDict(holder, NULL) : NULL, *value;
    long sum = 0;
    PyErr_Clear();
    for (Py_ssize_t position = 0; table && PyDict_Next(table, &position, NULL, &value);) sum += PyLong_AsLong(value);
    Py_XDECREF(table);
    return sum;
}

static PyObject *unary(PyObject *a) { return PyLong_FromLong(sum_of(a)); }
static PyObject *binary(PyObject *a, PyObject *b) { return PyLong_FromLong(sum_of(a) + sum_of(b)); }
static PyObject *power(PyObject *a, PyObject *b, PyObject *c) { return binary(b, c); }
static PyObject *compare(PyObject *a, PyObject *b, int how) { return binary(a, b); }
static PyObject *indexed(PyObject *a, Py_ssize_t index) { return unary(a); }
static PyObject *text(PyObject *a) { return PyUnicode_FromFormat("%ld", sum_of(a)); }
static PyObject *get(PyObject *a, PyObject *holder, PyObject *type) { return unary(holder); }
static PyObject *get_total(PyObject *a, void *closure) { return unary(a); }
static PyObject *last(PyObject *module, PyObject *unused) { return PyLong_FromLong(stored); }
static Py_ssize_t size(PyObject *a) { return sum_of(a); }
static int truth(PyObject *a) { return sum_of(a) > 1; }
static int contains(PyObject *a, PyObject *b) { return truth(b); }
static int store(PyObject *a, PyObject *b, PyObject *c) { return stored = sum_of(b) + sum_of(c), 0; }
static int store_indexed(PyObject *a, Py_ssize_t index, PyObject *b) { return store(a, b, NULL); }
static int set_total(PyObject *a, PyObject *b, void *closure) { return store(a, b, NULL); }

static int buffer(PyObject *a, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, a, "12345678", sum_of(a), 1, flags);
}

static PyObject *find(PyObject *a, PyObject *name) {
    return PyUnicode_CompareWithASCIIString(name, "total") ? PyObject_GenericGetAttr(a, name) : unary(a);
}

/* It tells left from right by its slot, and calls an operand that can be called. */
static PyObject *subtract(PyObject *a, PyObject *b) {
    int is_left = Py_TYPE(a)->tp_as_number && Py_TYPE(a)->tp_as_number->nb_subtract == subtract;
    PyObject *other = is_left ? b : a;
    if (PyCallable_Check(other)) return PyObject_CallNoArgs(other);
    return PyLong_FromLong(is_left ? sum_of(other) : -sum_of(other));
}

#define TYPE(name, ...)                                                                             \
    static PyTypeObject name = {PyVarObject_HEAD_INIT(NULL, 0) "operating." #name, sizeof(PyObject), \
                                .tp_flags = Py_TPFLAGS_BASETYPE, .tp_new = PyType_GenericNew, __VA_ARGS__}

TYPE(Number, .tp_richcompare = compare, .tp_hash = size, .tp_repr = text, .tp_iternext = unary,
     .tp_as_number = &(PyNumberMethods){.nb_add = binary, .nb_inplace_multiply = binary, .nb_subtract = subtract,
                                        .nb_power = power, .nb_negative = unary, .nb_int = unary, .nb_bool = truth},
     .tp_as_mapping = &(PyMappingMethods){size, binary, store},
     .tp_getset = (PyGetSetDef[]){{"total", get_total, set_total}, {NULL}});
TYPE(Sequence, .tp_as_buffer = &(PyBufferProcs){buffer},
     .tp_as_sequence = &(PySequenceMethods){.sq_concat = binary, .sq_item = indexed, .sq_ass_item = store_indexed,
                                            .sq_contains = contains});
TYPE(Proxy, .tp_getattro = find, .tp_setattro = store);
TYPE(Descriptor, .tp_descr_get = get, .tp_descr_set = store);
TYPE(Hidden, .tp_as_mapping = &(PyMappingMethods){.mp_subscript = binary});

/* With no fields and no destructor, it is laid out like a Python class. */
static PyMethodDef methods[] = {{"total", binary, METH_O}, {NULL}};
static PyType_Slot slots[] = {{Py_mp_subscript, binary}, {Py_tp_methods, methods}, {0}};
static PyType_Spec stateless = {"operating.Stateless", 0, 0, Py_TPFLAGS_BASETYPE, slots};

static PyObject *hidden(PyObject *module, PyObject *unused) { return PyType_GenericAlloc(&Hidden, 0); }

PyMODINIT_FUNC PyInit_operating(void) {
    static PyMethodDef functions[] = {{"last", last, METH_NOARGS}, {"hidden", hidden, METH_NOARGS}, {NULL}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "operating", NULL, -1, functions};
    PyObject *module = PyType_Ready(&Hidden) < 0 ? NULL : PyModule_Create(&definition);
    for (PyTypeObject **each = (PyTypeObject *[]){&Number, &Sequence, &Proxy, &Descriptor, NULL}; *each; each++)
        if (module == NULL || PyModule_AddType(module, *each) < 0) return NULL;
    return PyModule_AddObject(module, "Stateless", PyType_FromSpec(&stateless)) < 0 ? NULL : module;
}
