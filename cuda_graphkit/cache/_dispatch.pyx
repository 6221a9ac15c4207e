"""The hit path: finds the entry for a call and replays it. A miss goes to the cache's MissHandler."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_SET_ITEM
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._driver.api cimport CUstream
from cuda_graphkit.cache.state._ambient cimport current_stream
from cuda_graphkit.cache.state._call cimport Arguments, Call, PyTuple_GET_ITEM, invoke, make_call, parse
from cuda_graphkit.cache.guards._guards cimport BUSY
from cuda_graphkit.cache.table._keys cimport Key, key_of
from cuda_graphkit.cache.trace._hooks cimport is_tracing
from cuda_graphkit.cache.replay._program cimport MISPLACED, NOT_LAUNCHED, run_program
from cuda_graphkit.cache.replay._stream_lock cimport run_eagerly
from cuda_graphkit.cache.table._table cimport KeyState, Table, Entry
from cuda_graphkit.graph._stream cimport read_stream

import copy
from numbers import Complex
from types import GenericAlias, MethodType

from cuda_graphkit.cache.memory.resources import release_queue
from cuda_graphkit.cache.features.breaks.fork import Fork
from cuda_graphkit.cache.features.passes.trial import NOT_RUN
from cuda_graphkit.cache.replay._program import NotLaunched
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.interop import versions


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

    Py_ssize_t PyVectorcall_NARGS(size_t)
    void enable_vectorcall(PyTypeObject*, Py_ssize_t)
    int add_method(PyTypeObject*, PyMethodDef*) except -1

cdef enum:
    HITS_BETWEEN_SWEEPS = 1024
    MANY_MISSES = 256
    VERY_MANY_MISSES = 1024
    SHORTEST_GAP = 32

cdef object NO_MATCH = object(), FORK = Fork
cdef frozenset CACHE_KEYWORDS = versions.CACHE_KEYWORDS


cdef class Dispatcher:
    """The compiled half of a GraphCache: its table, and `run`."""
    cdef readonly Table _table
    cdef public object _misses, _forks, _trial, _preparer, _decoding
    cdef public frozenset _named
    cdef public bint _pads
    cdef public bint _enabled
    cdef public uint64_t _audit_period
    cdef uint64_t random_bits, until_next_sample

    def __cinit__(self):
        self._table = Table()


cdef inline object enter(Dispatcher cache, object key, object function, Arguments* arguments):
    if cache._decoding is not None and has_key_value_cache(arguments) and not is_tracing():
        result = cache._decoding.run(make_call(key, function, arguments))
        if result is not NOT_RUN:
            return result
    if cache._preparer is not None and (cache._pads or may_name_a_number(cache, key, arguments)):
        return cache._preparer.run(make_call(key, function, arguments))
    return dispatch(cache, key, function, arguments)


cdef inline bint has_key_value_cache(Arguments* arguments) except -1:
    cdef Py_ssize_t index
    for index in range(arguments.keyword_count):
        if <object>PyTuple_GET_ITEM(arguments.keywords, index) in CACHE_KEYWORDS:
            if hasattr(type(<object>arguments.values[arguments.count + index]), versions.CACHE_METHOD):
                return True
    return False


cdef inline bint is_number(object value) except -1:
    return isinstance(value, Complex)


cdef bint may_name_a_number(Dispatcher cache, object key, Arguments* arguments) except -1:
    cdef Py_ssize_t index
    cdef KeyState state = cache._table.find(key)
    cdef uint64_t unnamed = 0 if state is None else state.unnamed_positions
    for index in range(min(arguments.count, 64)):
        if not unnamed >> index & 1 and is_number(<object>arguments.values[index]):
            return True
    for index in range(arguments.keyword_count):
        if <object>PyTuple_GET_ITEM(arguments.keywords, index) in cache._named:
            if is_number(<object>arguments.values[arguments.count + index]):
                return True
    return False


def dispatch_prepared(Dispatcher cache not None, Call call not None):
    """Dispatch a call whose arguments the ArgumentPreparer has put in their final form."""
    cdef Arguments arguments
    call.unpack(&arguments)
    return dispatch(cache, call.key, call.function, &arguments)


cdef inline object dispatch(Dispatcher cache, object key, object function, Arguments* arguments):
    result = begin_call(cache, key, function, arguments)
    if type(result) is FORK:
        return cache._forks.finish(make_call(key, function, arguments), result)
    return result


cdef inline object begin_call(Dispatcher cache, object key, object function, Arguments* arguments):
    cdef Table table = cache._table
    # Inside another cached call's warm-up or capture, this one is part of that call.
    if not cache._enabled or is_tracing():
        table.eager += 1
        return invoke(function, arguments)
    cdef KeyState state = table.recent_state if key is table.recent_key else table.find(key)
    cdef uint64_t generation = arguments.generation
    if state is not None:
        result = NO_MATCH
        # Zero means "no promise": two unrelated graphs both carry it, so it never matches.
        if generation != 0 and generation == state.generation:
            result = bypass(cache, state, key, function, arguments)
        if result is NO_MATCH:
            result = check_entries(cache, state, key, function, arguments)
        if result is not NO_MATCH:
            return result
    return miss(cache, state, key, function, arguments)


cdef inline object bypass(Dispatcher cache, KeyState state, key, function, Arguments* arguments):
    cdef Entry entry = state.bound
    cdef tuple operands = state.bound_operands
    _outlives_the_launch = state.bound_objects
    if not is_on_stream(entry, arguments):
        return NO_MATCH
    if entry.bypass_guards is not None:
        operands = with_bound_operands(entry.bypass_guards.check(function, arguments, None), operands)
        if operands is None:
            return NO_MATCH
    return replay(cache, state, entry, operands, True, key, function, arguments)


cdef inline bint is_on_stream(Entry entry, Arguments* arguments) except -1:
    """Return whether the call is on the entry's stream, which a generation does not promise."""
    cdef CUstream stream
    if arguments.stream != <PyObject*>None:
        read_stream(<object>arguments.stream, &stream)
    else:
        try:
            current_stream(entry.libraries, entry.device, &stream)
        except Exception:  # the miss handler will report it
            return False
    return <uintptr_t>stream == entry.program.lock.stream


cdef tuple with_bound_operands(tuple found, tuple bound):
    """Fill the empty places in `found`, which has only the arrays of ``copy_inputs``, from `bound`."""
    cdef Py_ssize_t index
    for index in range(0 if found is None else len(bound)):
        if PyTuple_GET_ITEM(<PyObject*>found, index) == NULL:
            Py_INCREF(bound[index])
            PyTuple_SET_ITEM(found, index, bound[index])
    return found


cdef inline object check_entries(Dispatcher cache, KeyState state, key, function, Arguments* arguments):
    cdef Entry entry, recent = state.recent
    cdef Key hashes
    if recent is not None:
        result = check_and_replay(cache, state, recent, key, function, arguments)
        if result is not NO_MATCH:
            return result
    if not state.groups:
        return NO_MATCH
    hashes = key_of(function, arguments)
    cdef tuple group = state.groups.get(hashes.structure, ())
    for is_likely in (True, False):
        for entry in group:
            if entry is not recent and (entry.location == hashes.location) == is_likely:
                result = check_and_replay(cache, state, entry, key, function, arguments)
                if result is not NO_MATCH:
                    return result
    return NO_MATCH


cdef inline object check_and_replay(
    Dispatcher cache, KeyState state, Entry entry, key, function, Arguments* arguments
):
    if entry.guards is None:
        return NO_MATCH
    cdef list objects = [] if arguments.generation and entry.is_bindable else None
    cdef tuple operands = entry.guards.check(function, arguments, objects)
    if operands is None:
        return eager(cache._table, function, arguments) if entry.guards.fault == BUSY else NO_MATCH
    state.recent = entry
    if objects is not None:
        state.bind(arguments.generation, entry, operands, (objects, make_call(key, function, arguments)))
    elif arguments.generation:
        state.unbind()
    return replay(cache, state, entry, operands, False, key, function, arguments)


cdef inline object replay(
    Dispatcher cache, KeyState state, Entry entry, tuple operands, bint is_bypass,
    key, function, Arguments* arguments,
):
    cdef Table table = cache._table
    if cache._audit_period != 0 and (entry.replays + 1) % cache._audit_period == 0:
        if not entry.program.fits(operands):
            return misplaced(state, arguments)
        return cache._misses.audit(make_call(key, function, arguments), state, entry, is_bypass)
    refusal, result = None, NO_MATCH
    if entry.is_on_trial and entry.program.fits(operands):
        call = make_call(key, function, arguments)
        result = cache._trial.run_call(call, state, entry, operands, is_bypass)
        result = NO_MATCH if result is NOT_RUN else result
    try:
        if result is not NO_MATCH:
            pass  # the trial has run it
        elif entry.segmented is None:
            result = run_program(entry.program, operands)
        elif entry.program.fits(operands):
            guards = None if is_bypass else entry.guards
            result = entry.segmented.run(operands, make_call(key, function, arguments), guards)
        else:
            result = MISPLACED
    except NotLaunched as failure:
        result, refusal = NOT_LAUNCHED, failure.refusal
    if result is MISPLACED:
        return misplaced(state, arguments)
    # Outside the handler, so that the function's own exception does not get ours as its context.
    if result is NOT_LAUNCHED:
        return cache._misses.not_launched(make_call(key, function, arguments), state, entry, refusal)
    if type(result) is FORK:
        return result
    table.bypassed_replays += is_bypass
    table.checked_replays += not is_bypass
    table.clock += 1
    table.misses_since_progress = 0
    entry.last_used = table.clock
    entry.replays += 1
    if table.clock % HITS_BETWEEN_SWEEPS == 0:
        release_queue.sweep()
    return result


cdef object misplaced(KeyState state, Arguments* arguments):
    if arguments.generation:
        state.unbind()
    return NO_MATCH


cdef object miss(Dispatcher cache, KeyState state, key, function, Arguments* arguments):
    if state is not None and arguments.generation and arguments.generation != state.generation:
        state.unbind()
    if state is not None and state.skips_left:
        state.skips_left -= 1
        result = skip(cache._table, state, function, arguments)
        if state.skips_until_success:
            state.skips_left = 0
        return result
    if should_skip_miss(cache):
        return skip(cache._table, state, function, arguments)
    return cache._misses.handle(make_call(key, function, arguments), state)


cdef inline object skip(Table table, KeyState state, function, Arguments* arguments):
    if state is None or state.submodules is None:
        return eager(table, function, arguments)
    table.eager += 1
    return eagerly(make_call(None, function, arguments), state.submodules)


cdef inline object eager(Table table, function, Arguments* arguments):
    table.eager += 1
    return run_eagerly(function, arguments)


cdef inline bint should_skip_miss(Dispatcher cache) noexcept:
    """While no call repeats, send only a sample of the misses to the handler, to keep their cost low.

    The sample is one in 2, and later two in a row of about 40. It is random, so that it misses no cycle.
    """
    cdef uint64_t misses_since_progress = cache._table.misses_since_progress
    cache.random_bits = cache.random_bits * 6364136223846793005ULL + 1
    if misses_since_progress <= VERY_MANY_MISSES:
        return misses_since_progress > MANY_MISSES and cache.random_bits >> 63
    if cache.until_next_sample == 0:
        cache.until_next_sample = SHORTEST_GAP + (cache.random_bits >> 60)
    cache.until_next_sample -= 1
    return cache.until_next_sample >= 2


# Cython's own argument handling builds a tuple and a dict per call, a tenth of the cost of a launch.
cdef object run(Dispatcher cache, PyObject** values, Py_ssize_t count, PyObject* keywords):
    cdef Arguments arguments
    if count < 2:
        raise TypeError("run() takes a key and a function, then the function's arguments.")
    parse(&arguments, values + 2, count - 2, keywords)
    return enter(cache, <object>values[0], <object>values[1], &arguments)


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
    """A function behind its own GraphCache. Calls also take ``generation=`` and ``stream=``.

    A copy, or one that was pickled, has the same options and starts with no graphs.
    """
    cdef void* vectorcall
    cdef readonly Dispatcher cache
    cdef readonly object _key, _function, _stream
    cdef dict __dict__
    cdef object __weakref__

    def __cinit__(self, Dispatcher cache not None, key, function, stream):
        self.vectorcall = <void*>call_graphed
        self.cache, self._key, self._function, self._stream = cache, key, function, stream

    @classmethod
    def __class_getitem__(cls, result):
        return GenericAlias(cls, result)

    def __call__(self, *args, **kwargs):
        return self.cache.run(self._key, self._function, *args, **{"stream": self._stream, **kwargs})

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)

    def __repr__(self):
        return f"<graphed {self._key}>"

    def __reduce__(self):
        return self.cache._reduce(self)

    def __copy__(self):
        return self.cache._wrap_alike(copy.copy(self._function), self._stream, None)

    def __deepcopy__(self, memo):
        function = copy.deepcopy(self._function, memo)
        # If the function refers to this wrapper, copying it has already copied the wrapper.
        return memo[id(self)] if id(self) in memo else self.cache._wrap_alike(function, self._stream, memo)

    @property
    def __graphed__(self):
        """This object. A graphed module has it too, for when the module's attributes hide ours."""
        return self

    @property
    def stats(self):
        """The CacheStats of this function's cache, as they stand now."""
        return self.cache.stats

    def explain(self):
        """Return why the latest call that missed the cache was not replayed."""
        return self.cache.explain(self._key)

    def capture_buckets(self, /, *args, **kwargs):
        """Capture every bucket now, from one example call. The function runs several times for each."""
        self.cache.capture_buckets(self._key, self._function, *args, **{"stream": self._stream, **kwargs})

    def graphs(self):
        """Return the Graph and the GraphExec of each of its segments, oldest first. They are borrowed."""
        return self.cache.graphs(self._key)

    def guards(self):
        """List what is checked before a replay, for each of its entries."""
        return self.cache.guards(self._key)

    def documents(self):
        """Export each of its graphs, oldest first, as a GraphDocument."""
        return self.cache.documents(self._key)

    def clear(self):
        """Drop its graphs, and give their memory back. Later calls capture again."""
        self.cache.clear()


cdef object call_graphed(Graphed graphed, PyObject** values, size_t count, PyObject* keywords):
    cdef Arguments arguments
    parse(&arguments, values, PyVectorcall_NARGS(count), keywords)
    if arguments.stream == <PyObject*>None:
        arguments.stream = <PyObject*>graphed._stream
    return enter(graphed.cache, graphed._key, graphed._function, &arguments)


cdef Graphed sample = Graphed(Dispatcher(), None, None, None)
enable_vectorcall(<PyTypeObject*>Graphed, <char*>&sample.vectorcall - <char*><PyObject*>sample)
