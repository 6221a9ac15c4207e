"""Lifetime and uniqueness of the wrappers around driver handles."""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._driver.api cimport CU_STREAM_CAPTURE_MODE_RELAXED, CUstreamCaptureMode, cu, load
from cuda_graphkit.graph._ids cimport EXECUTABLE, GRAPH, HandleKind, ids_are_loaded, read_id

import atexit
import os
import time
from contextlib import suppress

from cuda_graphkit import interop
from cuda_graphkit._driver.calls import bindings
from cuda_graphkit.errors import ClosedError, GraphKitError

cdef tuple HANDLE_TYPES = ("CUgraph", "CUgraphExec", "CUgraphNode")
cdef tuple wrappers = ({}, {}, {})  # by kind: address -> weak reference
cdef bint driver_is_usable = True


def _leave_handles_to_the_os():
    global driver_is_usable
    driver_is_usable = False


# Late in exit the context may be gone, and a forked child never had one.
atexit.register(_leave_handles_to_the_os)
os.register_at_fork(after_in_child=_leave_handles_to_the_os)


cdef void destroy(HandleKind kind, void* pointer) noexcept:
    # In any other mode, destroying an executable invalidates a capture that is open.
    cdef CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED
    if not driver_is_usable:
        return
    with nogil:
        cu.cuThreadExchangeStreamCaptureMode(&mode)
        if kind == GRAPH:
            cu.cuGraphDestroy(pointer)
        else:
            cu.cuGraphExecDestroy(pointer)
        cu.cuThreadExchangeStreamCaptureMode(&mode)


cdef Resource registered(HandleKind kind, uintptr_t address):
    reference = (<dict>wrappers[<int>kind]).get(address)
    return None if reference is None else reference()


@cython.no_gc_clear
cdef class Resource:
    """A driver handle with its owner. It is the base of Graph, GraphExec and GraphNode."""

    def __init__(self, *args, **kwargs):
        raise TypeError(f"Get a {type(self).__name__} from capture(), wrap() or from_handle().")

    def __dealloc__(self):
        if self.pointer == NULL:
            return
        if registered(self.kind, self.address) is None:
            (<dict>wrappers[<int>self.kind]).pop(self.address, None)
        if self.owned:
            destroy(self.kind, self.pointer)

    def __reduce__(self):
        raise TypeError(f"A {type(self).__name__} belongs to one process and cannot be pickled or copied.")

    def __repr__(self):
        details = ["closed"]
        with suppress(GraphKitError):  # closed, or in a forked child
            self.live()
            # The driver may already have dropped the graph of an invalidated capture.
            details = ["being captured"] if self.capturing else self._details(ids_are_loaded())
        return f"<{' '.join([type(self).__name__, *details])}>"

    @property
    def handle(self):
        """The cuda.bindings handle. It is valid only while this object is open."""
        return getattr(bindings(), HANDLE_TYPES[<int>self.kind])(<uintptr_t>self.live())

    @property
    def closed(self):
        """Whether this object, its graph or its owner has been closed."""
        return not self.is_live()

    @property
    def _is_owned(self):
        return self.owned

    cdef bint is_live(self) except -1:
        if self.pointer == NULL:
            return False
        if (self.parent is not None and not self.parent.is_live()) or (
            self.still_held is not None and not (self.still_held() and has_its_id(self))
        ):
            self.forget()
        return self.pointer != NULL

    cdef void* live(self) except NULL:
        if not self.is_live():
            raise ClosedError(
                f"This {type(self).__name__} was closed, by close() or by its owner. "
                "Keep the owner open, or clone() the graph first."
            )
        return self.pointer

    cdef object identifier(self):
        self.live()
        if not self.stamped:
            read_id(self.kind, self.pointer, &self.stamp)
            self.stamped = True
        elif not self.owned and not has_its_id(self):
            self.forget()
            self.live()
        return self.stamp

    cdef int forget(self) except -1:
        if self.pointer != NULL and registered(self.kind, self.address) is self:
            del (<dict>wrappers[<int>self.kind])[self.address]
        self.pointer = NULL
        self.parent = self.owners = self.still_held = None
        return 0

    cdef int release(self) except -1:
        while self.calls_in_progress:
            time.sleep(0)
        cdef void* pointer = self.pointer
        owners = self.owners
        self.forget()
        if self.owned and pointer != NULL:
            destroy(self.kind, pointer)
        del owners  # only now: they may hold the modules that the graph runs
        return 0


cdef bint has_its_id(Resource resource) except -1:
    """Whether the handle still names the same object. Addresses come back at once; IDs never do."""
    cdef uint64_t current
    if not ids_are_loaded():
        return True
    read_id(resource.kind, resource.pointer, &current)
    if not resource.stamped:
        resource.stamp, resource.stamped = current, True
    return current == resource.stamp


cdef Resource register(type cls, HandleKind kind, void* pointer):
    cdef Resource previous = registered(kind, <uintptr_t>pointer)
    cdef Resource resource = cls.__new__(cls)
    if previous is not None:
        previous.forget()
    resource.pointer, resource.address, resource.kind = pointer, <uintptr_t>pointer, kind
    (<dict>wrappers[<int>kind])[resource.address] = PyWeakref_NewRef(resource, None)
    return resource


cdef Resource created(type cls, HandleKind kind, void* pointer):
    """Own a handle that the driver has just made. Any wrapper at its address is of a dead object."""
    cdef Resource resource = register(cls, kind, pointer)
    resource.owned = True
    return resource


cdef Resource borrowed(type cls, HandleKind kind, void* pointer, Resource parent):
    cdef Resource resource = registered(kind, <uintptr_t>pointer)
    if (
        resource is None
        or not resource.is_live()
        or not has_its_id(resource)
        or (parent is not None and resource.parent is not None and resource.parent is not parent)
    ):
        resource = register(cls, kind, pointer)
        has_its_id(resource)
    if parent is not None:
        resource.parent = parent
    return resource


cdef Resource from_foreign(type cls, HandleKind kind, object address, object owner, bint take_ownership):
    load()
    handle_type = HANDLE_TYPES[<int>kind]
    if type(address) is not int:
        if interop.handle_type(address) != handle_type:
            raise TypeError(f"Expected a {handle_type} or its address, not {type(address).__name__}.")
        address = int(address)
    if not LOWEST_ADDRESS <= address < 2**64:
        raise ValueError(f"{address:#x} is not the address of a {handle_type}. Was it closed?")

    still_held = None
    if kind == GRAPH or kind == EXECUTABLE:
        still_held = interop.ownership_probe(owner, kind == EXECUTABLE, address)
    cdef Resource resource = borrowed(cls, kind, <void*><uintptr_t>address, None)
    if take_ownership and (still_held or resource.still_held or resource.parent is not None):
        raise ValueError(
            "This handle belongs to an object that will destroy it. Borrow it, or clone() the graph."
        )
    resource.owned |= take_ownership
    if resource.still_held is None:
        resource.still_held = still_held
    if owner is not None and owner is not resource:
        resource.owners = [held for held in resource.owners or () if held is not owner] + [owner]
    return resource


def wrapper_of_graph(uintptr_t address):
    """The Graph that wraps this address now, or None. The driver is not asked, so the graph may be gone."""
    return registered(GRAPH, address)


def open_executables():
    found = [reference() for reference in list((<dict>wrappers[<int>EXECUTABLE]).values())]
    return [executable for executable in found if executable is not None and not executable.closed]
