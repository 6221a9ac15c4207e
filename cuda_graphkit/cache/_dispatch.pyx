"""The replay decision. Everything that is not a hit goes to the Python methods of GraphCache."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._driver.api cimport CUstream
from cuda_graphkit.cache._ambient cimport current_stream
from cuda_graphkit.cache._call cimport Arguments, Call, make_call, parse, read_call, read_staged
from cuda_graphkit.cache._entry cimport NOT_LAUNCHED, Entry, Slot, launch_plainly, note_writes
from cuda_graphkit.cache._words cimport Signature, equals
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
    DRY_SPELL = 256
    LONG_DRY_SPELL = 1024

cdef unsigned long capturing_thread = 0
cdef Signature spare = None
cdef object NO_KEY = object()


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
    cdef object recent_key
    cdef Slot recent_slot

    def __cinit__(self):
        self._slots, self.recent_key = {}, NO_KEY

    def _remove_slot(self, key):
        released = self._slots.pop(key, None)
        self.remember(NO_KEY, None)
        del released

    @cython.final
    cdef inline void remember(self, object key, Slot slot) noexcept:
        # Releasing either can run any code, which must find the pair whole.
        old_key, old_slot = self.recent_key, self.recent_slot
        self.recent_key, self.recent_slot = key, slot
        del old_key, old_slot

    def _replay(self, Call call, Slot slot, Entry entry, Signature signature):
        result = checked_replay(self, slot, entry, signature, call.generation, call)
        return self._run_eagerly(call, signature) if result is NOT_LAUNCHED else result


cdef inline object dispatch(Dispatcher cache, object key, object function, Arguments* arguments):
    if not cache._enabled or is_capturing_thread():
        return cache._run_inline(make_call(key, function, arguments))
    cdef Slot slot = cache.recent_slot if key is cache.recent_key else find_slot(cache, key)
    cdef uint64_t generation = arguments.generation
    cdef Entry bound = None
    # Zero means "no promise": two unrelated graphs both carry it, so it never matches.
    if slot is not None and generation != 0 and generation == slot.generation:
        bound = slot.bound
        # Reading the stream may let another thread bind another generation.
        if not is_on_stream(bound, arguments) or bound is not slot.bound:
            bound = None
        elif cache._audit_period == 0 and bypass_plainly(slot, bound):
            cache._bypassed_replays += 1
            count_hit(cache, bound)
            return bound.constant_result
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
                count_hit(cache, entry)
                return result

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


cdef Slot find_slot(Dispatcher cache, object key):
    cdef Slot slot = cache._slots.get(key)
    if slot is not None:
        cache.remember(key, slot)
    return slot


cdef inline bint bypass_plainly(Slot slot, Entry entry) except -1:
    if entry.written is None:
        return launch_plainly(entry)
    values = slot.bound_values
    if not launch_plainly(entry):
        return False
    note_writes(entry, None, values)
    return True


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
        if not equals(signature, entry.staged_key):
            return False
    return entry is slot.bound


cdef inline bint lets_a_miss_pass(Dispatcher cache) noexcept:
    """While nothing repeats, remember one miss in 2, then in 8. By chance, so that no pattern can hide."""
    cache._dice = cache._dice * 6364136223846793005ULL + 1
    return cache._fruitless > DRY_SPELL and cache._dice >> (61 if cache._fruitless > LONG_DRY_SPELL else 63)


cdef inline Entry matching_entry(Slot slot, Signature signature):
    if slot.recent is None or not equals(signature, slot.recent.key):
        entry = slot.entries.get(signature.key())
        if entry is None:
            return None
        slot.recent = entry
    return slot.recent


cdef inline object checked_replay(
    Dispatcher cache, Slot slot, Entry entry, Signature signature, uint64_t generation, Call call
):
    if launch_plainly(entry):
        result = entry.constant_result
        if entry.written is not None:
            note_writes(entry, signature, None)
    else:
        result = entry.launch(signature, None)
        if result is NOT_LAUNCHED:
            return result
    if generation != 0:
        slot.bind(generation, entry, signature, call)
    cache._checked_replays += 1
    count_hit(cache, entry)
    return result


cdef inline bint is_due_for_audit(Dispatcher cache, Entry entry) noexcept:
    return cache._audit_period != 0 and (entry.replays + 1) % cache._audit_period == 0


cdef inline int count_hit(Dispatcher cache, Entry entry) except -1:
    cache._clock += 1
    entry.last_used = cache._clock
    entry.replays += 1
    cache._fruitless = 0
    if cache._clock % HITS_BETWEEN_SWEEPS == 0:
        graveyard.sweep()
    return 0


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
