# cython: boundscheck=False, wraparound=False
"""A flat list of guards, and the loop that checks them.

Each guard reads the object in one register, compares the constants in that object, and loads its other
values into registers for later guards. So guards follow structure and not identity, and keep none of the
user's data alive. Registers are borrowed pointers, which is safe by three rules:

1. A holder's guard comes before the guards of what it holds.
2. A dict whose version is unchanged holds what it did, so its registers are still good and are not reloaded.
3. Guards that can run Python code come after all the others, whose objects that code could free. Their own
   objects are kept alive until the check ends.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.exc cimport PyErr_Clear, PyErr_ExceptionMatches
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject, PyTypeObject
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int32_t, uint64_t, uintptr_t
from libc.string cimport memcmp

from cuda_graphkit._driver.api cimport CUstream
from cuda_graphkit.cache.state._ambient cimport current_context, current_stream
from cuda_graphkit.cache.state._arrays cimport MOST_WORDS, ArrayReader
from cuda_graphkit.cache.state._call cimport Arguments, Call, PyTuple_GET_ITEM, PyTuple_GET_SIZE, is_ours
from cuda_graphkit.cache.guards._kinds cimport Edge, Flag, Guard, GuardKind
from cuda_graphkit.cache.guards._shortcuts cimport (
    Shortcuts,
    count_words,
    next_to_run,
    forget_guard,
    forget_register,
    note_words,
    words_of,
)
from cuda_graphkit.graph._stream cimport read_stream

import time

from cuda_graphkit.cache.state.constants import are_equal
from cuda_graphkit.cache.state.accessors import ABSENT as PYTHON_ABSENT
from cuda_graphkit.cache.guards.listing import CONSTANT


cdef extern from "cache/guards/objects.h":
    bint GK_HAS_VERSIONS
    uint64_t GK_VERSION(PyObject*)
    PyObject* gk_next_member(PyObject*, Py_ssize_t*)
    PyObject* gk_read_field(PyObject*, PyObject*)
    PyObject* gk_read_setting(PyObject*) except NULL
    int gk_compare(PyObject*, PyObject*)
    int reraise "gk_reraise" () except -1

    # On bare pointers, which Cython does not count references for.
    PyTypeObject* Py_TYPE(PyObject*)
    PyObject** _PyObject_GetDictPtr(PyObject*)
    Py_ssize_t PyDict_GET_SIZE(PyObject*)
    bint PyDict_Next(PyObject*, Py_ssize_t*, PyObject**, PyObject**)
    PyObject* PyDict_GetItem(PyObject*, PyObject*)
    Py_ssize_t PySequence_Fast_GET_SIZE(PyObject*)
    PyObject** PySequence_Fast_ITEMS(PyObject*)
    Py_ssize_t PySet_GET_SIZE(PyObject*)
    int PySet_Contains(PyObject*, PyObject*) except -1


cdef extern from "_weak.h":
    PyObject* gk_referent(PyObject*)

cdef enum:
    MOST_SEEN_KEYS = 128

cdef object absent = PYTHON_ABSENT
cdef PyObject* ABSENT = <PyObject*>absent


cdef void compile_guard(Guard* compiled, guard):
    """Fill a zeroed struct. Its pointers are borrowed from the listing, which outlives it."""
    cls, getter, reader, words = guard.cls, guard.getter, guard.reader, guard.words
    reference, known_keys, key_order = guard.reference, guard.known_keys, guard.key_order
    compiled.kind, compiled.flags, compiled.register = guard.kind, guard.flags, guard.register
    compiled.first_edge, compiled.edge_count = guard.edges.start, len(guard.edges)
    compiled.target, compiled.size = guard.target, -1
    if cls is not None:
        compiled.cls = <PyTypeObject*>cls
    compiled.getter, compiled.reader = <PyObject*>getter, <PyObject*>reader
    compiled.words, compiled.reference = <PyObject*>words, <PyObject*>reference
    compiled.known_keys, compiled.key_order = <PyObject*>known_keys, <PyObject*>key_order


@cython.final
cdef class Guards:
    """The compiled form of a Listing.

    `roots` are the registers' initial contents. The registers in each group of `must_not_alias` held distinct
    objects in the capture, and still have to. `names` are the names that the call's code mentions.
    """

    def __cinit__(
        self, listing, list roots, Py_ssize_t argument_count, tuple keywords,
        Py_ssize_t operand_count, tuple must_not_alias, frozenset names, mode_switches,
    ):
        cdef list guards = listing.guards, edges = listing.edges
        self.listing = listing
        cdef Py_ssize_t index
        self.guard_count, self.edge_count, self.register_count = len(guards), len(edges), len(roots)
        self.guards = <Guard*>PyMem_Calloc(self.guard_count, sizeof(Guard))
        self.edges = <Edge*>PyMem_Calloc(self.edge_count, sizeof(Edge))
        self.registers = <PyObject**>PyMem_Calloc(self.register_count + 1, sizeof(PyObject*))
        self.group_of = <int32_t*>PyMem_Calloc(self.register_count + 1, sizeof(int32_t))
        if NULL in (<void*>self.guards, <void*>self.edges, <void*>self.registers, <void*>self.group_of):
            raise MemoryError
        self.argument_count, self.keywords, self.operand_count = argument_count, keywords, operand_count
        self.must_not_alias, self.names, self.mode_switches = must_not_alias, names, mode_switches
        self.roots, self.held, self.deferred, self.reloaded_groups = list(roots), [], [], set()
        self.seen_keys = {}

        for index, guard in enumerate(guards):
            compile_guard(self.guards + index, guard)
        for index, (key, constant, register) in enumerate(edges):
            self.edges[index].key, self.edges[index].register = <PyObject*>key, register
            if register == CONSTANT:
                self.edges[index].constant = <PyObject*>constant
        for index in range(self.register_count):
            self.registers[index] = NULL if roots[index] is None else <PyObject*>roots[index]
        for index, group in enumerate(must_not_alias):
            for register in group:
                self.group_of[register] = index + 1
        sizes = []
        for index in range(self.guard_count):
            size = count_words(self.guards + index, self.edges)
            self.guards[index].has_shortcut = size > 0
            sizes.append((self.guards[index].register, max(size, 1)))
        self.shortcuts = Shortcuts(sizes, self.register_count)

    def __dealloc__(self):
        PyMem_Free(self.guards)
        PyMem_Free(self.edges)
        PyMem_Free(self.registers)
        PyMem_Free(self.group_of)

    def operands_for(self, Call call):
        cdef Arguments arguments
        call.unpack(&arguments)
        return self.check(call.function, &arguments, None)

    def hold_for(self, Call call):
        return self.operands_for(call) is not None

    def lead_to(self, Call call, tuple operands):
        """Return whether the guards still hold in the middle of a replay, and find the same `operands`."""
        cdef Py_ssize_t index
        cdef tuple found
        while self.is_busy:
            time.sleep(0)
        found = self.operands_for(call)
        for index in range(0 if found is None else len(found)):
            if found[index] is not operands[index]:
                return False
        return found is not None

    def objects_for(self, Call call):
        """Return the object in each register, or None if the guards do not hold."""
        while self.is_busy:
            time.sleep(0)
        objects = self.objects = []
        try:
            return objects if self.hold_for(call) else None
        finally:
            self.objects = None

    def diagnose(self, Call call):
        """Return None if the guards hold, or else the fault, its guard and edge, and the value found."""
        self.is_diagnosing = True
        try:
            if self.hold_for(call):
                return None
            return self.fault, self.failed_guard, self.failed_edge, self.found
        finally:
            self.is_diagnosing, self.found = False, None

    cdef tuple check(self, object function, Arguments* arguments, list everything):
        """Return the operands if all guards hold, or else None. Checked objects are added to `everything`."""
        cdef bint holds = False
        cdef PyObject* value
        if self.is_busy:
            self.fault = BUSY
            return None
        operands = self.operands = PyTuple_New(self.operand_count)
        self.is_busy, self.everything, self.fault = True, everything, NONE
        try:
            holds = (
                check_arguments(self, function, arguments)
                and (run(self) if self.mode_switches is None else run_without_modes(self))
                and (not (self.deferred or self.reloaded_groups) or check_deferred(self))
                and (not self.checks_place or self.is_in_place(arguments))
            )
            if holds and self.objects is not None:  # Some are alive only until `held` is emptied.
                for value in self.registers[:self.register_count]:
                    self.objects.append(None if value == NULL else <object>value)
        except Exception as error:  # A library's getter failed, so its object has changed.
            fail(self, UNREADABLE, self.failed_guard, -1, <PyObject*>error)
        finally:
            self.operands = self.everything = None
            if self.deferred:
                del self.deferred[:]
            if self.held:
                del self.held[:]
            self.is_busy = False
        return operands if holds else None

    cdef bint is_in_place(self, Arguments* arguments) except -1:
        cdef CUstream stream
        if arguments.stream != <PyObject*>None:
            read_stream(<object>arguments.stream, &stream)
        else:
            current_stream(self.libraries, self.device, &stream)
        cdef bint is_other_thread = self.thread and self.thread != <uint64_t>PyThread_get_thread_ident()
        if <uintptr_t>stream != self.stream or is_other_thread:
            found = <object><uintptr_t>stream
            return fail(self, STREAM, -1, -1, <PyObject*>found)
        return current_context() == self.context or fail(self, CONTEXT, -1, -1, ABSENT)


cdef bint fail(Guards self, Fault fault, Py_ssize_t guard, Py_ssize_t edge, PyObject* found) noexcept:
    self.fault, self.failed_guard, self.failed_edge = fault, guard, edge
    if self.is_diagnosing:
        self.found = <object>found
    return False


cdef inline bint check_edge(Guards self, Edge* edge, PyObject* value) except -1:
    if edge.constant != NULL:
        return edge.constant == value or compare_constant(self, edge, value)
    if edge.register >= 0 and self.registers[edge.register] != value:
        self.registers[edge.register] = value
        forget_register(self.shortcuts, edge.register)
        if self.group_of[edge.register]:
            self.reloaded_groups.add(self.group_of[edge.register] - 1)
    return True


cdef bint compare_constant(Guards self, Edge* edge, PyObject* value) except -1:
    cdef int verdict = gk_compare(edge.constant, value) if Py_TYPE(edge.constant) == Py_TYPE(value) else 0
    if verdict < 0:
        self.deferred.append((edge - self.edges, <object>value))
    return verdict != 0 or fail(self, VALUE, -1, edge - self.edges, value)


cdef inline bint check_new_reference(Guards self, Edge* edge, PyObject* value) except -1:
    """Like `check_edge`, but steals the reference to `value`."""
    if value == edge.constant:
        Py_XDECREF(value)
        return True
    try:
        if edge.constant == NULL:
            self.held.append(<object>value)
        return check_edge(self, edge, value)
    finally:
        Py_XDECREF(value)


cdef inline bint check_arguments(Guards self, object function, Arguments* arguments) except -1:
    cdef Py_ssize_t index, position = 0
    cdef Edge* edge = self.edges + 1 + self.argument_count
    if arguments.count != self.argument_count:
        return fail(self, SIGNATURE, -1, -1, ABSENT)
    for index in range(arguments.count):
        if not check_edge(self, self.edges + 1 + index, arguments.values[index]):
            return False
    for index in range(arguments.keyword_count):
        if not is_ours(arguments, index):
            keyword = <object>PyTuple_GET_ITEM(arguments.keywords, index)
            if position == len(self.keywords) or keyword != self.keywords[position]:
                return fail(self, SIGNATURE, -1, -1, ABSENT)
            if not check_edge(self, edge + position, arguments.values[arguments.count + index]):
                return False
            position += 1
    if position != len(self.keywords):
        return fail(self, SIGNATURE, -1, -1, ABSENT)
    return check_edge(self, self.edges, <PyObject*>function)


cdef bint run_without_modes(Guards self) except -1:
    cdef list disabled = []
    # The first guard checks the settings. Modes are among them, so they are disabled only afterwards.
    if not run(self, 0, 1):
        return False
    try:
        for disable, restore in self.mode_switches:
            disabled.append((restore, disable()))
        return run(self, 1)
    finally:
        for restore, token in reversed(disabled):
            restore(token)


cdef bint run(Guards self, Py_ssize_t start=0, Py_ssize_t stop=-1) except -1:
    cdef Py_ssize_t index = start, end = self.guard_count if stop < 0 else stop
    cdef bint keeps_everything = self.everything is not None
    cdef Guard* guard
    cdef PyObject* value
    while True:
        if not keeps_everything:
            index = next_to_run(self.shortcuts, index)
        if index >= end:
            return True
        guard = self.guards + index
        value = self.registers[guard.register]
        if guard.has_shortcut:  # A guard that fails may already have loaded some registers.
            forget_guard(self.shortcuts, index)
        if guard.cls != NULL:
            if Py_TYPE(value) != guard.cls:
                return fail(self, CLASS, index, -1, value)
            if keeps_everything:
                self.everything.append(<object>value)
        if guard.kind != GuardKind.TYPE_MATCH and not check_guard(self, guard, value):
            return False
        if guard.has_shortcut:
            if not note_words(guard, self.edges, self.registers, value, words_of(self.shortcuts, index)):
                forget_guard(self.shortcuts, index)
        index += 1


cdef inline bint check_guard(Guards self, Guard* guard, PyObject* value) except -1:
    cdef PyObject** table
    cdef Py_ssize_t index
    if guard.kind == GuardKind.DICT_ITEMS:
        return guard.version and GK_VERSION(value) == guard.version or check_entries(self, guard, value)
    if guard.kind == GuardKind.ATTRIBUTES:
        table = _PyObject_GetDictPtr(value)
        if table == NULL or table[0] == NULL:
            return guard.edge_count == 0 or fail(self, VALUE, -1, guard.first_edge, ABSENT)
        return guard.version and GK_VERSION(table[0]) == guard.version or check_names(self, guard, table[0])
    if guard.kind == GuardKind.ARRAY_MATCH:
        return check_array(self, guard, value)
    if guard.kind == GuardKind.FIELDS:
        return check_fields(self, guard, value)
    if guard.kind == GuardKind.GLOBALS:
        return guard.version and GK_VERSION(value) == guard.version or check_names(self, guard, value)
    if guard.kind == GuardKind.SEQUENCE_ITEMS:
        return check_items(self, guard, value)
    if guard.kind == GuardKind.SET_MEMBERS:
        return check_members(self, guard, value)
    if guard.kind == GuardKind.OPERAND:
        Py_INCREF(<object>value)
        PyTuple_SET_ITEM(self.operands, guard.target, <object>value)
        return True
    if guard.kind == GuardKind.ALIAS_MATCH:
        return value == self.registers[guard.target] or fail(self, ALIAS, guard - self.guards, -1, ABSENT)
    if guard.kind == GuardKind.ID_MATCH:
        is_itself = gk_referent(guard.reference) == value
        return is_itself or fail(self, OBJECT, guard - self.guards, -1, value)
    if guard.kind == GuardKind.HOLD:
        self.held.append(<object>value)
        return True
    self.failed_guard = guard - self.guards
    if guard.kind == GuardKind.SETTINGS:
        for index in range(guard.first_edge, guard.first_edge + guard.edge_count):
            if not check_new_reference(self, self.edges + index, gk_read_setting(self.edges[index].key)):
                return False
        return True
    listed = list((<object>guard.getter)(<object>value))
    self.held.append(listed)
    return check_items(self, guard, <PyObject*>listed)


cdef bint check_items(Guards self, Guard* guard, PyObject* sequence) except -1:
    cdef Py_ssize_t index
    cdef PyObject** items = PySequence_Fast_ITEMS(sequence)
    if PySequence_Fast_GET_SIZE(sequence) != guard.edge_count:
        return fail(self, SIZE, guard - self.guards, -1, sequence)
    for index in range(guard.edge_count):
        if not check_edge(self, self.edges + guard.first_edge + index, items[index]):
            return False
    return True


cdef bint check_members(Guards self, Guard* guard, PyObject* members) except -1:
    cdef Py_ssize_t index, position = 0
    if PySet_GET_SIZE(members) != guard.edge_count:
        return fail(self, SIZE, guard - self.guards, -1, members)
    for index in range(guard.first_edge, guard.first_edge + guard.edge_count):
        if not check_edge(self, self.edges + index, gk_next_member(members, &position)):
            return False
    return True


cdef bint check_entries(Guards self, Guard* guard, PyObject* table) except -1:
    cdef Py_ssize_t position = 0, deferred = len(self.deferred)
    cdef Edge* edge = self.edges + guard.first_edge
    cdef PyObject* key
    cdef PyObject* value
    guard.version = 0
    if 2 * PyDict_GET_SIZE(table) != guard.edge_count:
        return fail(self, SIZE, guard - self.guards, -1, table)
    while guard.edge_count and PyDict_Next(table, &position, &key, &value):
        if not (check_edge(self, edge, key) and check_edge(self, edge + 1, value)):
            return False
        edge += 2
    if len(self.deferred) == deferred:
        guard.version = GK_VERSION(table)
    return True


cdef bint check_names(Guards self, Guard* guard, PyObject* table) except -1:
    cdef Py_ssize_t index, position = 0, present = 0, deferred = len(self.deferred)
    cdef PyObject* key
    cdef PyObject* value
    cdef PyObject* values[MOST_SEEN_KEYS]
    cdef bint has_same_keys = guard.seen_keys != NULL and read_values(table, guard.seen_keys, values)
    guard.version = 0
    for index in range(guard.first_edge, guard.first_edge + guard.edge_count):
        if has_same_keys:
            value = NULL if self.edges[index].offset < 0 else values[self.edges[index].offset]
        else:
            value = PyDict_GetItem(table, self.edges[index].key)
        present += value != NULL
        if value == NULL and self.edges[index].constant == NULL:
            return fail(self, VALUE, -1, index, ABSENT)
        if not check_edge(self, self.edges + index, ABSENT if value == NULL else value):
            return False
    if has_same_keys:
        return True
    cdef Py_ssize_t size = PyDict_GET_SIZE(table)
    cdef bint has_known_keys = size == present or (guard.flags & Flag.TRUSTED and size == guard.size)
    if guard.known_keys != <PyObject*>None and not has_known_keys:
        while PyDict_Next(table, &position, &key, &value):
            counts = guard.flags & Flag.ANY_NAME or PySet_Contains(<PyObject*>self.names, key)
            if counts and not PySet_Contains(guard.known_keys, key):
                found = <object>key, <object>value
                return fail(self, NEW_NAME, guard - self.guards, -1, <PyObject*>found)
        guard.size = size
    if guard.key_order != <PyObject*>None and not has_in_order(table, <tuple>guard.key_order):
        return fail(self, ORDER, guard - self.guards, -1, ABSENT)
    if len(self.deferred) == deferred:
        guard.version = GK_VERSION(table)
    if not GK_HAS_VERSIONS and guard.known_keys != <PyObject*>None and not guard.flags & Flag.TRUSTED:
        remember_keys(self, guard, table)
    return True


cdef int remember_keys(Guards self, Guard* guard, PyObject* table) except -1:
    """Keep the keys of a namespace that has passed, so that its next check needs no hash lookups.

    Without dict versions, every namespace is read before every replay, and lookups would be most of the cost.
    """
    cdef Py_ssize_t index
    guard.seen_keys = NULL
    if PyDict_GET_SIZE(table) > MOST_SEEN_KEYS:
        return 0
    keys = tuple(dict.keys(<dict>table))
    for key in keys:
        if type(key) is not str:  # Any other key could be the user's data, which guards must not keep alive.
            return 0
    positions = {key: index for index, key in enumerate(keys)}
    for index in range(guard.first_edge, guard.first_edge + guard.edge_count):
        self.edges[index].offset = positions.get(<object>self.edges[index].key, -1)
    self.seen_keys[guard - self.guards] = keys
    guard.seen_keys = <PyObject*>keys
    return 0


cdef inline bint read_values(PyObject* table, PyObject* keys, PyObject** values) noexcept:
    """Read a dict's values in order. Return False unless its keys are the very objects in `keys`."""
    cdef Py_ssize_t index, position = 0
    cdef PyObject* key
    if PyDict_GET_SIZE(table) != PyTuple_GET_SIZE(keys):
        return False
    for index in range(PyTuple_GET_SIZE(keys)):
        if not PyDict_Next(table, &position, &key, values + index) or key != PyTuple_GET_ITEM(keys, index):
            return False
    return True


cdef bint has_in_order(PyObject* table, tuple names) except -1:
    cdef Py_ssize_t position = 0, found = 0
    cdef PyObject* key
    while found < len(names) and PyDict_Next(table, &position, &key, NULL):
        found += type(<object>key) is str and <str>key == <str>names[found]
    return found == len(names)


cdef inline bint check_fields(Guards self, Guard* guard, PyObject* holder) except -1:
    cdef Edge* edge = self.edges + guard.first_edge
    cdef PyObject* value
    for _ in range(guard.edge_count):
        value = gk_read_field(edge.key, holder)
        if value == NULL:  # an empty slot or cell, or a getter that failed
            if not PyErr_ExceptionMatches(Exception):
                return reraise()
            PyErr_Clear()
            if not check_edge(self, edge, ABSENT):
                return False
        elif not check_new_reference(self, edge, value):
            return False
        edge += 1
    return True


cdef inline bint check_array(Guards self, Guard* guard, PyObject* array) except -1:
    cdef uint64_t words[MOST_WORDS]
    cdef Py_ssize_t count, skipped = sizeof(uint64_t) if guard.flags & Flag.ANY_ADDRESS else 0
    self.failed_guard = guard - self.guards
    if guard.flags & Flag.QUICK:
        count = (<ArrayReader>guard.reader).read_quickly(<object>array, words)
    else:
        count = (<ArrayReader>guard.reader).read(<object>array, words)
    cdef Py_ssize_t size = count * sizeof(uint64_t)
    cdef char* expected = PyBytes_AS_STRING(<object>guard.words)
    if size == PyBytes_GET_SIZE(<object>guard.words):
        if memcmp(<char*>words + skipped, expected + skipped, size - skipped) == 0:
            return True
    return fail(self, OBJECT, guard - self.guards, -1, array)


cdef bint check_deferred(Guards self) except -1:
    """Make the comparisons that were deferred: constants that only Python can compare, and aliasing."""
    for index, value in self.deferred:
        if not are_equal(<object>self.edges[<Py_ssize_t>index].constant, value):
            return fail(self, VALUE, -1, index, <PyObject*>value)
    # Distinct objects must stay distinct, or `a is b` and a write to one would have other results.
    for index in list(self.reloaded_groups):
        group = self.must_not_alias[index]
        if len({<uintptr_t>self.registers[<Py_ssize_t>register] for register in group}) != len(group):
            return fail(self, ALIAS, -1, -1, ABSENT)
        self.reloaded_groups.discard(index)
    return True
