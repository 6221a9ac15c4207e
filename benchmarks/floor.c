/* The least that a launch can cost, from C and from Python. */
#include <Python.h>
#include <time.h>

typedef struct {
    void *(*function)(void *, void *, void *);
    void *arguments[3];
    size_t returns_object;
} Step;

typedef struct {
    int (*launch)(void *, void *);
    void *executable, *stream;
    size_t step_count;
    Step steps[];
} Work;

double per_launch(const Work *work, int count, int drop_gil) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < count; i++) {
        PyThreadState *state = drop_gil ? PyEval_SaveThread() : NULL;
        work->launch(work->executable, work->stream);
        if (drop_gil) PyEval_RestoreThread(state);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / count;
}

static PyObject *step_and_launch(PyObject *packed, PyObject *const *ignored, Py_ssize_t count, PyObject *names) {
    const Work *work = (const Work *)PyBytes_AS_STRING(packed);
    for (const Step *step = work->steps; step < work->steps + work->step_count; step++) {
        void *result = step->function(step->arguments[0], step->arguments[1], step->arguments[2]);
        if (step->returns_object) {
            if (!result) return NULL;
            Py_DECREF(result);
        }
    }
    Py_BEGIN_ALLOW_THREADS
    work->launch(work->executable, work->stream);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

PyObject *as_function(PyObject *packed) {
    static PyMethodDef definition = {"launch", (PyCFunction)step_and_launch, METH_FASTCALL | METH_KEYWORDS};
    return PyCFunction_New(&definition, packed);
}
