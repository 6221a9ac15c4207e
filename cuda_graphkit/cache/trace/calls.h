/* Finds the call that a frame is about to make, on the Python releases that lack sys.monitoring.

   No hook reports it there, so it is read from the frame's stack, through CPython's own headers, during an
   opcode event. Those two releases no longer change. */
#include <Python.h>
#include <frameobject.h>

#define GK_HAS_MONITORING (PY_VERSION_HEX >= 0x030C0000)

#if GK_HAS_MONITORING
#define gk_report_opcodes(frame, is_on) 0
#define gk_next_call(frame, first) NULL
#else
#include <opcode.h>
#if PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#endif

#define gk_report_opcodes(frame, is_on) ((frame)->f_trace_opcodes = (is_on))

/* Returns the callable and sets its first argument, both borrowed. NULL if the instruction is no call. */
static PyObject *gk_next_call(PyFrameObject *frame, PyObject **first) {
#if PY_VERSION_HEX >= 0x030B0000
    PyObject **top = frame->f_frame->localsplus + frame->f_frame->stacktop;
    PyObject *bytecode = PyCode_GetCode(frame->f_frame->f_code);
    if (bytecode == NULL) return PyErr_Clear(), NULL;
    const unsigned char *next = (unsigned char *)PyBytes_AS_STRING(bytecode) + PyFrame_GetLasti(frame);
    int operation = next[0], count = next[1], is_method_call = operation == CALL;
    Py_DECREF(bytecode);
#else
    PyObject **top = frame->f_valuestack + frame->f_stackdepth;
    const unsigned char *next = (unsigned char *)PyBytes_AS_STRING(frame->f_code->co_code) + 2 * frame->f_lasti;
    int operation = next[0], count = next[1], is_method_call = operation == CALL_METHOD;
    if (operation == CALL_FUNCTION || operation == CALL_FUNCTION_KW) {
        top -= count + (operation == CALL_FUNCTION_KW);
        *first = count ? top[0] : NULL;
        return top[-1];
    }
#endif
    if (is_method_call) { /* Below the arguments lie a method and its object, or NULL and the callable. */
        top -= count + 2;
        if (top[0] == NULL) top++, count--;
        *first = count >= 0 ? top[1] : NULL;
        return top[0];
    }
    if (operation != CALL_FUNCTION_EX) return NULL;
    top -= 2 + (count & 1);
    *first = PyTuple_Check(top[1]) && PyTuple_GET_SIZE(top[1]) ? PyTuple_GET_ITEM(top[1], 0) : NULL;
    return top[0];
}
#endif
