/* The least that a launch can cost. */
#include <Python.h>
#include <time.h>

double per_launch(int (*launch)(void *, void *), void *executable, void *stream, int count, int drop_gil) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < count; i++) {
        PyThreadState *state = drop_gil ? PyEval_SaveThread() : NULL;
        launch(executable, stream);
        if (drop_gil) PyEval_RestoreThread(state);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / count;
}
