/* Stands in for the function in a slot, tells of each use, and then calls that function.
 *
 * Each function gets a tap of its own, because a compiled subclass may call its base's slot. A type that is
 * made meanwhile can inherit a tap, so one stays valid for good.
 */
#include <Python.h>

enum { GK_GETATTRO, GK_REPR, GK_NEXT, GK_COMPARE, GK_CALL, GK_VECTORCALL, GK_SLOT_KINDS };
enum { GK_KEYWORDS = GK_SLOT_KINDS, GK_OPERANDS }; /* the dict of a GK_CALL, and what operators.h tells of */
#define GK_MOST_TAPS 40
#define GK_FIVE_TAPS(X, tens, a, b, c, d, e) X(tens##a) X(tens##b) X(tens##c) X(tens##d) X(tens##e)
#define GK_TEN_TAPS(X, tens) GK_FIVE_TAPS(X, tens, 0, 1, 2, 3, 4) GK_FIVE_TAPS(X, tens, 5, 6, 7, 8, 9)
#define GK_EACH_TAP(X) GK_TEN_TAPS(X, ) GK_TEN_TAPS(X, 1) GK_TEN_TAPS(X, 2) GK_TEN_TAPS(X, 3)

static int (*gk_on_use)(int kind, PyObject *subject, PyObject *const *arguments, Py_ssize_t count);
static void *gk_tapped[GK_SLOT_KINDS][GK_MOST_TAPS];

#define GK_PASS_ON(kind, n, type, arguments, count, ...) \
    return gk_on_use(kind, self, arguments, count) < 0 ? NULL : ((type)gk_tapped[kind][n])(__VA_ARGS__)

#define GK_DEFINE_TAPS(n)                                                                                 \
    static PyObject *gk_getattro_##n(PyObject *self, PyObject *name) {                                    \
        GK_PASS_ON(GK_GETATTRO, n, getattrofunc, &name, 1, self, name);                                   \
    }                                                                                                     \
    static PyObject *gk_repr_##n(PyObject *self) { GK_PASS_ON(GK_REPR, n, reprfunc, NULL, 0, self); }     \
    static PyObject *gk_next_##n(PyObject *self) { GK_PASS_ON(GK_NEXT, n, iternextfunc, NULL, 0, self); } \
    static PyObject *gk_compare_##n(PyObject *self, PyObject *other, int operation) {                     \
        GK_PASS_ON(GK_COMPARE, n, richcmpfunc, &other, 1, self, other, operation);                        \
    }                                                                                                     \
    static PyObject *gk_call_##n(PyObject *self, PyObject *args, PyObject *names) {                       \
        PyObject **items = PySequence_Fast_ITEMS(args);                                                   \
        if (names != NULL && gk_on_use(GK_KEYWORDS, self, &names, 1) < 0) return NULL;                    \
        GK_PASS_ON(GK_CALL, n, ternaryfunc, items, PyTuple_GET_SIZE(args), self, args, names);            \
    }                                                                                                     \
    static PyObject *gk_vector_##n(PyObject *self, PyObject *const *args, size_t size, PyObject *names) { \
        Py_ssize_t count = PyVectorcall_NARGS(size);                                                      \
        GK_PASS_ON(GK_VECTORCALL, n, vectorcallfunc, args, count, self, args, size, names);               \
    }
GK_EACH_TAP(GK_DEFINE_TAPS)

#define GK_LIST_TAPS(n) \
    {gk_getattro_##n, gk_repr_##n, gk_next_##n, gk_compare_##n, gk_call_##n, gk_vector_##n},
static void *const gk_taps[GK_MOST_TAPS][GK_SLOT_KINDS] = {GK_EACH_TAP(GK_LIST_TAPS)};

/* `owner` is a type, or for GK_VECTORCALL a compiled callable. */
static void **gk_slot(PyObject *owner, int kind) {
    PyTypeObject *type = (PyTypeObject *)owner;
    switch (kind) {
        case GK_GETATTRO: return (void **)&type->tp_getattro;
        case GK_REPR: return (void **)&type->tp_repr;
        case GK_NEXT: return (void **)&type->tp_iternext;
        case GK_COMPARE: return (void **)&type->tp_richcompare;
        case GK_CALL: return (void **)&type->tp_call;
        default: return (void **)((char *)owner + Py_TYPE(owner)->tp_vectorcall_offset);
    }
}

/* 0 if no tap is left for the slot's function. */
static int gk_tap(PyObject *owner, int kind) {
    void **slot = gk_slot(owner, kind);
    if (*slot == NULL) return 1;
    for (int n = 0; n < GK_MOST_TAPS; n++) {
        if (*slot == gk_taps[n][kind]) return 1;
        if (gk_tapped[kind][n] == NULL || gk_tapped[kind][n] == *slot) {
            gk_tapped[kind][n] = *slot;
            *slot = gk_taps[n][kind];
            return 1;
        }
    }
    return 0;
}

/* Python may have put another function there since, which then stays. */
static void gk_untap(PyObject *owner, int kind) {
    void **slot = gk_slot(owner, kind);
    for (int n = 0; n < GK_MOST_TAPS; n++)
        if (*slot == gk_taps[n][kind]) *slot = gk_tapped[kind][n];
}

/* If `type` stores attributes as `from` does, have it do so as `to` does. */
static int gk_swap_setattro(PyObject *type, PyObject *from, PyObject *to) {
    setattrofunc *slot = &((PyTypeObject *)type)->tp_setattro;
    if (*slot != ((PyTypeObject *)from)->tp_setattro) return 0;
    *slot = ((PyTypeObject *)to)->tp_setattro;
    return 1;
}
