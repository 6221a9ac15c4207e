"""The data that the hit path reads: the keys of a cache, and the entries of each."""

cimport cython
from libc.stdint cimport uint64_t

from cuda_graphkit.cache.guards._guards cimport Guards
from cuda_graphkit.cache.replay._program cimport Program

cdef object NO_KEY = object()


@cython.final
cdef class Entry:
    """One cached call. Without `guards`, only a generation can select it.

    `bypass_guards` find the arrays of ``copy_inputs``, and `info` is what another capture would need. If
    `segmented` is set, it runs the whole call, and `program` is only the first segment's. While `is_on_trial`
    is set, an overlapped graph is being timed against this one.
    """

    def __cinit__(self, Program program not None, Guards guards, Guards bypass_guards, info):
        self.program, self.guards, self.bypass_guards, self.info = program, guards, bypass_guards, info

    @property
    def resources(self):
        return self.program.holder.resources

    def launch(self, tuple operands, call, Guards guards):
        """Replay on `operands`, or raise NotLaunched. The result can be a Fork, for the dispatcher to finish.

        Any `guards` are checked again after each marked function.
        """
        if self.segmented is None:
            return self.program.launch(operands)
        return self.segmented.run(operands, call, guards)

    def live_owners(self):
        """Return the objects whose collection evicts this entry."""
        owners = [reference() for reference in self.weak_references or ()]
        return [each for each in owners if each is not None]


@cython.final
cdef class KeyState:
    """One key's entries, grouped by the hash of their structure, and the generation that is bound to one.

    While `skips_left` counts down, a call that no entry matches runs eagerly, without a warm-up.
    `unnamed_positions` has a bit for each positional argument that ``copy_inputs`` is known not to name. For
    a model that was refused, `submodules` runs the eager calls.
    """

    def __cinit__(self, history):
        self.groups, self.history = {}, history

    cpdef void bind(self, uint64_t generation, Entry entry, tuple operands, object objects) noexcept:
        # A bypass checks nothing, so the binding has to keep alive all that the graph uses.
        released = self.bound_operands, self.bound_objects
        if not entry.program.is_retired:
            self.generation, self.bound = generation, entry
            self.bound_operands, self.bound_objects = operands, objects
        del released  # last, since it can run any code

    cpdef void unbind(self) noexcept:
        released = self.bound, self.bound_operands, self.bound_objects
        self.generation = 0
        self.bound = self.bound_operands = self.bound_objects = None
        del released

    def entries(self):
        """Return the entries, oldest first."""
        return sorted([each for group in list(self.groups.values()) for each in group], key=_serial)

    def add(self, Entry entry not None):
        # Groups are replaced and never changed, since another thread may be going through one.
        self.groups[entry.structure] = (entry, *self.groups.get(entry.structure, ()))
        self.recent = entry

    def remove(self, Entry entry not None):
        entry.program.retire()
        others = tuple([each for each in self.groups.pop(entry.structure) if each is not entry])
        if others:
            self.groups[entry.structure] = others
        if self.recent is entry:
            self.recent = None
        if self.bound is entry:
            self.unbind()


def _serial(Entry entry):
    return entry.info.serial


@cython.final
cdef class Table:
    """One cache's keys and counters.

    `clock` counts calls, and `misses_since_progress` the misses since the last hit or admitted call.
    """

    def __cinit__(self):
        self.states, self.recent_key = {}, NO_KEY

    def remove(self, key):
        released = self.states.pop(key, None)
        self.remember(NO_KEY, None)
        del released

    cdef KeyState find(self, object key):
        cdef KeyState state = self.states.get(key)
        if state is not None:
            self.remember(key, state)
        return state

    cdef void remember(self, object key, KeyState state) noexcept:
        # Releasing either can run any code, which must find the pair whole.
        old_key, old_state = self.recent_key, self.recent_state
        self.recent_key, self.recent_state = key, state
        del old_key, old_state
