/* Stands in for the functions behind an extension type's operators, and tells of their operands.
 *
 * As in taps.h, each function gets a tap of its own, which stays valid for good.
 */
#include <Python.h>
#include <stddef.h>

enum {
    GK_UNARY, GK_BINARY, GK_TERNARY, GK_COMPARISON, GK_TRUTH, GK_SIZE, GK_MEMBERSHIP, GK_STORE,
    GK_INDEXED, GK_INDEXED_STORE, GK_BUFFER, GK_SIGNATURES
};

/* One slot of a type. Offsets count as in a heap type, which holds its tables, and as a slot's wrapper does. */
typedef struct {
    const char *method;
    int signature;
    Py_ssize_t offset;
    Py_ssize_t table_offset, table_pointer_offset; /* 0 for a slot of the type itself */
} gk_operator;

#define GK_IN_TYPE(method, signature, slot) {"__" #method "__", signature, offsetof(PyTypeObject, slot), 0, 0}
#define GK_IN_TABLE(table, method, signature, slot)                              \
    {"__" #method "__", signature, offsetof(PyHeapTypeObject, as_##table.slot), \
     offsetof(PyHeapTypeObject, as_##table), offsetof(PyTypeObject, tp_as_##table)}
#define GK_ARITHMETIC(method, signature, slot) \
    GK_IN_TABLE(number, method, signature, nb_##slot), GK_IN_TABLE(number, i##method, signature, nb_inplace_##slot)

static const gk_operator gk_operators[] = {
    GK_ARITHMETIC(add, GK_BINARY, add),
    GK_ARITHMETIC(sub, GK_BINARY, subtract),
    GK_ARITHMETIC(mul, GK_BINARY, multiply),
    GK_ARITHMETIC(matmul, GK_BINARY, matrix_multiply),
    GK_ARITHMETIC(truediv, GK_BINARY, true_divide),
    GK_ARITHMETIC(floordiv, GK_BINARY, floor_divide),
    GK_ARITHMETIC(mod, GK_BINARY, remainder),
    GK_ARITHMETIC(pow, GK_TERNARY, power),
    GK_ARITHMETIC(lshift, GK_BINARY, lshift),
    GK_ARITHMETIC(rshift, GK_BINARY, rshift),
    GK_ARITHMETIC(and, GK_BINARY, and),
    GK_ARITHMETIC(or, GK_BINARY, or),
    GK_ARITHMETIC(xor, GK_BINARY, xor),
    GK_IN_TABLE(number, divmod, GK_BINARY, nb_divmod),
    GK_IN_TABLE(number, neg, GK_UNARY, nb_negative),
    GK_IN_TABLE(number, pos, GK_UNARY, nb_positive),
    GK_IN_TABLE(number, abs, GK_UNARY, nb_absolute),
    GK_IN_TABLE(number, invert, GK_UNARY, nb_invert),
    GK_IN_TABLE(number, int, GK_UNARY, nb_int),
    GK_IN_TABLE(number, float, GK_UNARY, nb_float),
    GK_IN_TABLE(number, index, GK_UNARY, nb_index),
    GK_IN_TABLE(number, bool, GK_TRUTH, nb_bool),
    GK_IN_TABLE(mapping, len, GK_SIZE, mp_length),
    GK_IN_TABLE(mapping, getitem, GK_BINARY, mp_subscript),
    GK_IN_TABLE(mapping, setitem, GK_STORE, mp_ass_subscript),
    GK_IN_TABLE(sequence, len, GK_SIZE, sq_length),
    GK_IN_TABLE(sequence, getitem, GK_INDEXED, sq_item),
    GK_IN_TABLE(sequence, setitem, GK_INDEXED_STORE, sq_ass_item),
    GK_IN_TABLE(sequence, contains, GK_MEMBERSHIP, sq_contains),
    GK_IN_TABLE(sequence, add, GK_BINARY, sq_concat),
    GK_IN_TABLE(sequence, iadd, GK_BINARY, sq_inplace_concat),
    GK_IN_TABLE(sequence, mul, GK_INDEXED, sq_repeat),
    GK_IN_TABLE(sequence, imul, GK_INDEXED, sq_inplace_repeat),
    GK_IN_TABLE(async, await, GK_UNARY, am_await),
    GK_IN_TABLE(async, aiter, GK_UNARY, am_aiter),
    GK_IN_TABLE(async, anext, GK_UNARY, am_anext),
    GK_IN_TABLE(buffer, buffer, GK_BUFFER, bf_getbuffer),
    GK_IN_TYPE(eq, GK_COMPARISON, tp_richcompare),
    GK_IN_TYPE(hash, GK_SIZE, tp_hash),
    GK_IN_TYPE(repr, GK_UNARY, tp_repr),
    GK_IN_TYPE(str, GK_UNARY, tp_str),
    GK_IN_TYPE(iter, GK_UNARY, tp_iter),
    GK_IN_TYPE(next, GK_UNARY, tp_iternext),
    GK_IN_TYPE(setattr, GK_STORE, tp_setattro),
    GK_IN_TYPE(get, GK_TERNARY, tp_descr_get),
    GK_IN_TYPE(set, GK_STORE, tp_descr_set),
};
#define GK_OPERATOR_COUNT ((int)(sizeof gk_operators / sizeof *gk_operators))

/* NULL if the type lacks the table. */
static void **gk_operator_slot(PyObject *type, const gk_operator *op) {
    char *table = op->table_offset ? *(char **)((char *)type + op->table_pointer_offset) : (char *)type;
    return table == NULL ? NULL : (void **)(table + op->offset - op->table_offset);
}

#define GK_MOST_OPERATOR_TAPS 300
#define GK_TEN(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7) X(n##8) X(n##9)
#define GK_FIFTY(X, n, a, b, c, d, e) GK_TEN(X, n##a) GK_TEN(X, n##b) GK_TEN(X, n##c) GK_TEN(X, n##d) GK_TEN(X, n##e)
#define GK_HUNDRED(X, n) GK_FIFTY(X, n, 0, 1, 2, 3, 4) GK_FIFTY(X, n, 5, 6, 7, 8, 9)
#define GK_EACH_OPERATOR_TAP(X) GK_HUNDRED(X, 1) GK_HUNDRED(X, 2) GK_HUNDRED(X, 3) /* from 100: 0.. is octal */

/* What one tap stands in for. */
typedef struct {
    void *tap, *function;
    const gk_operator *op;
} gk_operator_tap;

static gk_operator_tap gk_operator_taps[GK_MOST_OPERATOR_TAPS][GK_SIGNATURES];
static int (*gk_on_operands)(PyObject *first, PyObject *second, PyObject *third);

/* Arithmetic tells left from right by finding its own function in an operand's slot. So its tap is lifted while
 * it runs, though not for the Python code that it calls. */
typedef struct {
    const gk_operator_tap *taken;
    void **slots[2];
    int frames_inside;
} gk_lift;

static _Thread_local gk_lift gk_innermost;

static void gk_fill_slots(const gk_lift *lift, int is_lifted) {
    void *tap = lift->taken->tap, *function = lift->taken->function;
    for (int side = 0; side < 2; side++)
        if (lift->slots[side] != NULL && *lift->slots[side] == (is_lifted ? tap : function))
            *lift->slots[side] = is_lifted ? function : tap;
}

static void gk_count_frame(int change) {
    if (gk_innermost.taken != NULL) gk_fill_slots(&gk_innermost, (gk_innermost.frames_inside += change) == 0);
}

static PyObject *gk_call_tapped(const gk_operator_tap *taken, PyObject *a, PyObject *b, PyObject *c) {
    if (taken->op->signature == GK_BINARY) return ((binaryfunc)taken->function)(a, b);
    return ((ternaryfunc)taken->function)(a, b, c);
}

static PyObject *gk_apply(const gk_operator_tap *taken, PyObject *a, PyObject *b, PyObject *c) {
    if (gk_on_operands(a, b, c) < 0) return NULL;
    if (taken->op->table_offset != offsetof(PyHeapTypeObject, as_number)) return gk_call_tapped(taken, a, b, c);
    PyObject *types[2] = {Py_NewRef(Py_TYPE(a)), Py_NewRef(Py_TYPE(b))};
    gk_lift lift = {taken, {NULL, NULL}, 0}, outer = gk_innermost;
    for (int side = 0; side < 2; side++) {
        void **slot = gk_operator_slot(types[side], taken->op);
        if (slot != NULL && *slot == taken->tap) lift.slots[side] = slot;
    }
    gk_innermost = lift;
    gk_fill_slots(&lift, 1);
    PyObject *result = gk_call_tapped(taken, a, b, c);
    gk_fill_slots(&lift, 0);
    gk_innermost = outer;
    Py_DECREF(types[0]);
    Py_DECREF(types[1]);
    return result;
}

#define GK_TAKEN(n, signature) (&gk_operator_taps[n - 100][signature])
#define GK_TELL(n, signature, type, failure, b, c, ...) \
    return gk_on_operands(a, b, c) < 0 ? failure : ((type)GK_TAKEN(n, signature)->function)(__VA_ARGS__)

#define GK_DEFINE_OPERATOR_TAPS(n)                                                                          \
    static PyObject *gk_unary_##n(PyObject *a) { GK_TELL(n, GK_UNARY, unaryfunc, NULL, NULL, NULL, a); }    \
    static PyObject *gk_binary_##n(PyObject *a, PyObject *b) {                                              \
        return gk_apply(GK_TAKEN(n, GK_BINARY), a, b, NULL);                                                \
    }                                                                                                       \
    static PyObject *gk_ternary_##n(PyObject *a, PyObject *b, PyObject *c) {                                \
        return gk_apply(GK_TAKEN(n, GK_TERNARY), a, b, c);                                                  \
    }                                                                                                       \
    static PyObject *gk_comparison_##n(PyObject *a, PyObject *b, int how) {                                 \
        GK_TELL(n, GK_COMPARISON, richcmpfunc, NULL, b, NULL, a, b, how);                                   \
    }                                                                                                       \
    static int gk_truth_##n(PyObject *a) { GK_TELL(n, GK_TRUTH, inquiry, -1, NULL, NULL, a); }              \
    static Py_ssize_t gk_size_##n(PyObject *a) { GK_TELL(n, GK_SIZE, lenfunc, -1, NULL, NULL, a); }         \
    static int gk_membership_##n(PyObject *a, PyObject *b) {                                                \
        GK_TELL(n, GK_MEMBERSHIP, objobjproc, -1, b, NULL, a, b);                                           \
    }                                                                                                       \
    static int gk_store_##n(PyObject *a, PyObject *b, PyObject *c) {                                        \
        GK_TELL(n, GK_STORE, objobjargproc, -1, b, c, a, b, c);                                             \
    }                                                                                                       \
    static PyObject *gk_indexed_##n(PyObject *a, Py_ssize_t index) {                                        \
        GK_TELL(n, GK_INDEXED, ssizeargfunc, NULL, NULL, NULL, a, index);                                   \
    }                                                                                                       \
    static int gk_indexed_store_##n(PyObject *a, Py_ssize_t index, PyObject *b) {                           \
        GK_TELL(n, GK_INDEXED_STORE, ssizeobjargproc, -1, b, NULL, a, index, b);                            \
    }                                                                                                       \
    static int gk_buffer_##n(PyObject *a, Py_buffer *view, int flags) {                                     \
        GK_TELL(n, GK_BUFFER, getbufferproc, -1, NULL, NULL, a, view, flags);                               \
    }
GK_EACH_OPERATOR_TAP(GK_DEFINE_OPERATOR_TAPS)

#define GK_LIST_OPERATOR_TAPS(n)                                                                         \
    {{gk_unary_##n}, {gk_binary_##n}, {gk_ternary_##n}, {gk_comparison_##n}, {gk_truth_##n}, {gk_size_##n}, \
     {gk_membership_##n}, {gk_store_##n}, {gk_indexed_##n}, {gk_indexed_store_##n}, {gk_buffer_##n}},
static gk_operator_tap gk_operator_taps[GK_MOST_OPERATOR_TAPS][GK_SIGNATURES] = {
    GK_EACH_OPERATOR_TAP(GK_LIST_OPERATOR_TAPS)};

/* `function` may be the tap already. NULL if none is left. */
static gk_operator_tap *gk_take_tap(const gk_operator *op, void *function) {
    for (int n = 0; n < GK_MOST_OPERATOR_TAPS; n++) {
        gk_operator_tap *each = &gk_operator_taps[n][op->signature];
        if (each->function == NULL) each->function = function, each->op = op;
        if (each->op == op && (each->function == function || each->tap == function)) return each;
    }
    return NULL;
}
