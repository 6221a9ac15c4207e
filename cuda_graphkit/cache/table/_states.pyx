"""What the hit path reads: the keys of a cache, and the variants of each."""

cimport cython
from libc.stdint cimport uint64_t

from cuda_graphkit.cache.checks._guards cimport Guards
from cuda_graphkit.cache.replay._program cimport Program

cdef object NO_KEY = object()


@cython.final
cdef class Variant:
    """A memoised call. With no `guards`, only a generation can lead to it.

    `bypass_guards` find the arrays of ``copy_inputs``, and `origin` is what another capture of it would need.
    With an `itinerary`, the program is only the first segment's.
    While it `is_on_trial`, an overlapped graph is being tried against it.
    """

    def __cinit__(self, Program program not None, Guards guards, Guards bypass_guards, origin):
        self.program, self.guards, self.bypass_guards, self.origin = program, guards, bypass_guards, origin

    @property
    def resources(self):
        return self.program.holder.resources

    def launch(self, tuple operands, call, Guards guards):
        """Replay on these operands, or raise NotLaunched. `guards` are checked again after each eager step."""
        if self.itinerary is None:
            return self.program.launch(operands)
        return self.itinerary.run(self.program, operands, call, guards)

    def live_owners(self):
        """The objects whose collection evicts this entry."""
        return [each for each in [watcher() for watcher in self.watchers] if each is not None]


@cython.final
cdef class KeyState:
    """One key: its variants by the hash of their structure, and the generation that is bound to one.

    While `rest` counts down, a call that no variant matches runs eagerly and is not looked at.
    `unnamed_positions` has a bit for each positional argument that ``copy_inputs`` is known not to name.
    `submodules` runs its eager calls, if it is a model's.
    """

    def __cinit__(self, history):
        self.groups, self.history = {}, history

    cpdef void bind(self, uint64_t generation, Variant variant, tuple operands, object objects) noexcept:
        # A bypass looks at nothing, so all that the graph uses must outlive the promise.
        released = self.bound_operands, self.bound_objects
        if not variant.program.is_retired:
            self.generation, self.bound = generation, variant
            self.bound_operands, self.bound_objects = operands, objects
        del released  # last, since it can run any code

    cpdef void unbind(self) noexcept:
        released = self.bound, self.bound_operands, self.bound_objects
        self.generation = 0
        self.bound = self.bound_operands = self.bound_objects = None
        del released

    def variants(self):
        """Oldest first."""
        return sorted([each for group in list(self.groups.values()) for each in group], key=_birth)

    def add(self, Variant variant not None):
        # Groups are replaced and never changed, since another thread may be going through one.
        self.groups[variant.structure] = (variant, *self.groups.get(variant.structure, ()))
        self.recent = variant

    def remove(self, Variant variant not None):
        variant.program.retire()
        others = tuple([each for each in self.groups.pop(variant.structure) if each is not variant])
        if others:
            self.groups[variant.structure] = others
        if self.recent is variant:
            self.recent = None
        if self.bound is variant:
            self.unbind()


def _birth(Variant variant):
    return variant.origin.serial


@cython.final
cdef class Table:
    """One cache's keys and counters. `clock` counts calls, and `fruitless` the misses since the last hit."""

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
