"""The replay decision. Everything that is not a hit goes to the Python methods of GraphCache."""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject, PyTypeObject
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._driver.api cimport CUstream
from cuda_graphkit.cache._ambient cimport current_stream
from cuda_graphkit.cache._call cimport Arguments, Call, make_call, parse, read_call, read_staged
from cuda_graphkit.cache._entry cimport NOT_LAUNCHED, Entry, Slot, launch_plainly
from cuda_graphkit.cache._words cimport Signature
from cuda_graphkit.graph._stream cimport read_stream

from types import MethodType

from cuda_graphkit.cache._entry import LaunchFailed
from cuda_graphkit.cache._holdings import graveyard
from cuda_graphkit.interop.base import Uncacheable


cdef extern from "Python.h":
    """
    static void enable_vectorcall(PyTypeObject *type, Py_ssize_t offset) {
        type->tp_vectorcall_offset = offset;
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
        type->tp_call = PyVectorcall_Call;
    }
    static int add_method(PyTypeObject *type, PyMethodDef *definition) {
        PyObject *method = PyDescr_NewMethod(type, definition);
        int status = method ? PyDict_SetItemString(type->tp_dict, definition->ml_name, method) : -1;
        Py_XDECREF(method);
        PyType_Modified(type);
        return status;
    }
    """
    ctypedef struct PyMethodDef:
        const char* ml_name
        void* ml_meth
        int ml_flags
        const char* ml_doc

    enum:
        METH_FASTCALL
        METH_KEYWORDS

    Py_ssize_t Py_REFCNT(PyObject*)
    Py_ssize_t PyVectorcall_NARGS(size_t)
    void enable_vectorcall(PyTypeObject*, Py_ssize_t)
    int add_method(PyTypeObject*, PyMethodDef*) except -1

cdef enum:
    HITS_BETWEEN_SWEEPS = 1024
    LONGEST_DRY_SPELL = 256

cdef unsigned long capturing_thread = 0
cdef Signature spare = None


def set_capturing_thread(bint capturing):
    """While a thread captures for any cache, its cached calls run inline and become part of that graph."""
    global capturing_thread
    capturing_thread = PyThread_get_thread_ident() if capturing else 0


cdef inline bint is_capturing_thread() noexcept:
    return capturing_thread != 0 and capturing_thread == <unsigned long>PyThread_get_thread_ident()


cdef class Dispatcher:
    cdef readonly dict _slots
    cdef public bint _enabled
    cdef public uint64_t _clock, _audit_period, _checked_replays, _bypassed_replays, _fruitless
    cdef uint64_t _dice

    def __cinit__(self):
        self._slots = {}

    def _replay(self, Call call, Slot slot, Entry entry, Signature signature):
        result = checked_replay(self, slot, entry, signature, call.generation, call)
        return self._run_eagerly(call, signature) if result is NOT_LAUNCHED else result


cdef inline object dispatch(Dispatcher cache, object key, object function, Arguments* arguments):
    if not cache._enabled or is_capturing_thread():
        return cache._run_inline(make_call(key, function, arguments))
    cdef PyObject* found = PyDict_GetItemWithError(cache._slots, key)
    if found == NULL:
        return decide(cache, None, None, key, function, arguments)

    cdef uint64_t generation = arguments.generation
    cdef Slot slot = <Slot>found
    cdef Entry bound = None
    # Zero means "no promise": two unrelated graphs both carry it, so it never matches.
    if generation != 0 and generation == slot.generation:
        bound = slot.bound
        # Reading the stream may let another thread bind another generation.
        if not is_on_stream(bound, arguments) or bound is not slot.bound:
            bound = None
        elif cache._audit_period == 0 and launch_plainly(bound):
            cache._bypassed_replays += 1
            return count_hit(cache, bound, bound.constant_result)
    return decide(cache, slot, bound, key, function, arguments)


cdef object decide(Dispatcher cache, Slot slot, Entry entry, key, function, Arguments* arguments):
    """`entry` is the one that the call's generation is bound to, if any."""
    global spare
    if slot is None and not lets_a_miss_pass(cache):
        return cache._first_call(make_call(key, function, arguments))
    cdef uint64_t generation = arguments.generation
    cdef Signature signature = Signature() if spare is None else spare
    spare = None
    try:
        if entry is not None and fits_staging(entry, signature, arguments, slot):
            if is_due_for_audit(cache, entry):
                return cache._audit(make_call(key, function, arguments), slot, entry, True)
            result = entry.launch(signature, slot.bound_values)
            if result is not NOT_LAUNCHED:
                cache._bypassed_replays += 1
                return count_hit(cache, entry, result)

        signature.reset()
        read_call(signature, function, arguments, slot)
        entry = None if slot is None else matching_entry(slot, signature)
        if entry is None:
            if slot is None or lets_a_miss_pass(cache):
                return cache._run_eagerly(make_call(key, function, arguments), signature)
            return cache._miss(make_call(key, function, arguments), slot, signature)
        if is_due_for_audit(cache, entry):
            return cache._audit(make_call(key, function, arguments), slot, entry, False)
        call = make_call(key, function, arguments) if generation else None
        result = checked_replay(cache, slot, entry, signature, generation, call)
        if result is not NOT_LAUNCHED:
            return result
        failure = None
    except (Uncacheable, LaunchFailed) as error:
        failure = error
    finally:
        if Py_REFCNT(<PyObject*>signature) == 1:  # a traceback can still refer to it
            signature.reset()
            spare = signature
    # Outside the handler, so that the function's own exception does not get ours as its context.
    if slot is None:
        return cache._first_call(make_call(key, function, arguments))
    return cache._not_replayed(make_call(key, function, arguments), slot, entry, failure)


cdef inline bint is_on_stream(Entry entry, Arguments* arguments) except -1:
    """A generation vouches for the work, but not for where this call wants it."""
    cdef CUstream stream
    if arguments.stream != <PyObject*>None:
        read_stream(<object>arguments.stream, &stream)
    else:
        try:
            current_stream(entry.libraries, entry.device, &stream)
        except Uncacheable:
            return False
    return <uintptr_t>stream == entry.lane.stream


cdef inline bint fits_staging(Entry entry, Signature signature, Arguments* arguments, Slot slot) except -1:
    if entry.staged is not None:
        read_staged(signature, arguments, slot)
        if not signature.equals(entry.staged_key):
            return False
    return entry is slot.bound


cdef inline bint lets_a_miss_pass(Dispatcher cache) noexcept:
    """While nothing repeats, half the misses are not remembered. By chance, so that no pattern can hide."""
    cache._dice = cache._dice * 6364136223846793005ULL + 1
    return cache._fruitless > LONGEST_DRY_SPELL and cache._dice >> 63


cdef inline Entry matching_entry(Slot slot, Signature signature):
    if slot.recent is None or not signature.equals(slot.recent.key):
        entry = slot.entries.get(signature.key())
        if entry is None:
            return None
        slot.recent = entry
    return slot.recent


cdef inline object checked_replay(
    Dispatcher cache, Slot slot, Entry entry, Signature signature, uint64_t generation, Call call
):
    result = entry.launch(signature, None)
    if result is NOT_LAUNCHED:
        return result
    if generation != 0:
        slot.bind(generation, entry, signature, call)
    cache._checked_replays += 1
    return count_hit(cache, entry, result)


cdef inline bint is_due_for_audit(Dispatcher cache, Entry entry) noexcept:
    return cache._audit_period != 0 and (entry.replays + 1) % cache._audit_period == 0


cdef inline object count_hit(Dispatcher cache, Entry entry, object result):
    cache._clock += 1
    entry.last_used = cache._clock
    entry.replays += 1
    cache._fruitless = 0
    if cache._clock % HITS_BETWEEN_SWEEPS == 0:
        graveyard.sweep()
    return result


# Cython's own argument handling builds a tuple and a dict per call, a tenth of the cost of a launch.
cdef object run(Dispatcher cache, PyObject** values, Py_ssize_t count, PyObject* keywords):
    cdef Arguments arguments
    if count < 2:
        raise TypeError("run() takes a key and a function, then the function's arguments.")
    parse(&arguments, values + 2, count - 2, keywords)
    return dispatch(cache, <object>values[0], <object>values[1], &arguments)


cdef PyMethodDef RUN = PyMethodDef(
    "run", <void*>run, METH_FASTCALL | METH_KEYWORDS,
    """run($self, key, function, /, *args, generation=0, stream=None, **kwargs)
--

Return function(*args, **kwargs), replayed from a graph under `key` where that is safe.

A nonzero `generation` promises that nothing has changed since the last call that carried it.
With `stream`, the function enqueues on that stream, and gets it if it has a parameter of that name.
""",
)
add_method(<PyTypeObject*>Dispatcher, &RUN)


@cython.final
cdef class Graphed:
    """A function behind its own GraphCache. Calls also take ``generation=`` and ``stream=``."""
    cdef void* vectorcall
    cdef readonly Dispatcher cache
    cdef object function, key, stream
    cdef dict __dict__
    cdef object __weakref__

    def __cinit__(self, Dispatcher cache not None, key, function, stream):
        self.vectorcall = <void*>call_graphed
        self.cache, self.key, self.function, self.stream = cache, key, function, stream

    def __call__(self, *args, **kwargs):
        return self.cache.run(self.key, self.function, *args, **{"stream": self.stream, **kwargs})

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)

    def __repr__(self):
        return f"<graphed {self.key}>"

    @property
    def stats(self):
        return self.cache.stats

    def explain(self):
        """Say why the last call that was not a replay was not."""
        return self.cache.explain(self.key)

    def documents(self):
        return self.cache.documents(self.key)

    def clear(self):
        self.cache.clear()


cdef object call_graphed(Graphed graphed, PyObject** values, size_t count, PyObject* keywords):
    cdef Arguments arguments
    parse(&arguments, values, PyVectorcall_NARGS(count), keywords)
    if arguments.stream == <PyObject*>None:
        arguments.stream = <PyObject*>graphed.stream
    return dispatch(graphed.cache, graphed.key, graphed.function, &arguments)


cdef Graphed sample = Graphed(Dispatcher(), None, None, None)
enable_vectorcall(<PyTypeObject*>Graphed, <char*>&sample.vectorcall - <char*><PyObject*>sample)
