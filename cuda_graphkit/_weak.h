/* What a weak reference leads to, borrowed, or None. Python 3.15 has dropped its own macro for this. */
#pragma once
#include <Python.h>

static inline PyObject *gk_referent(PyObject *reference) {
    PyObject *referent = ((PyWeakReference *)reference)->wr_object;
    return Py_REFCNT(referent) > 0 ? referent : Py_None;
}
