"""Collects CUPTI's records of kernels, copies and fills. CUPTI's own thread calls in, without the GIL."""

from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock, PyThread_type_lock,
)
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc, realloc

from ctypes import c_void_p

from cuda_graphkit._cupti.library import address_of, call, release


cdef extern from "_cupti/types.h" nogil:
    enum:
        CUPTI_ACTIVITY_KIND_MEMCPY
        CUPTI_ACTIVITY_KIND_MEMCPY2
        CUPTI_ACTIVITY_KIND_MEMSET
        CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL
        CUPTI_ACTIVITY_FLAG_FLUSH_FORCED

    ctypedef struct KernelRecord:
        int kind
        uint64_t start, end, graphNodeId, sourceGraphNodeId
        uint32_t deviceId, streamId, correlationId
        const char* name

    ctypedef struct MemcpyRecord:
        uint64_t start, end, graphNodeId, sourceGraphNodeId
        uint32_t deviceId, streamId, correlationId

    ctypedef struct MemsetRecord:
        uint64_t start, end, graphNodeId, sourceGraphNodeId
        uint32_t deviceId, streamId, correlationId

    ctypedef struct MemcpyPtoPRecord:
        uint64_t start, end, graphNodeId
        uint32_t deviceId, streamId, correlationId

ctypedef fused Native:
    MemcpyPtoPRecord
    KernelRecord
    MemcpyRecord
    MemsetRecord

ctypedef int (*NextRecord)(char*, size_t, KernelRecord**) noexcept nogil
ctypedef int (*CountDropped)(void*, uint32_t, size_t*) noexcept nogil

cdef struct Record:
    uint64_t start, end, node, source
    uint32_t device, stream, correlation
    const char* name  # CUPTI keeps its names for good

cdef enum:
    BUFFER_BYTES = 4 << 20
    FIRST_RELEASE_WITH_SOURCES = 1304

cdef tuple KINDS = (
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET,
    CUPTI_ACTIVITY_KIND_MEMCPY2,
)
cdef PyThread_type_lock lock = PyThread_allocate_lock()
cdef NextRecord next_record = NULL
cdef CountDropped count_dropped = NULL
cdef Record* records = NULL
cdef size_t count = 0, room = 0, limit = 0, dropped = 0
cdef bint has_sources = False


cdef void give_buffer(char** buffer, size_t* size, size_t* most_records) noexcept nogil:
    buffer[0] = <char*>malloc(BUFFER_BYTES)
    size[0], most_records[0] = BUFFER_BYTES if buffer[0] != NULL else 0, 0


cdef void keep(Native* native, const char* name) noexcept nogil:
    global records, count, room, dropped
    cdef Record* larger
    if count == room and room < limit:
        larger = <Record*>realloc(records, min(2 * room + 4096, limit) * sizeof(Record))
        if larger != NULL:
            records, room = larger, min(2 * room + 4096, limit)
    if count == room or native.start == 0 or native.end < native.start:  # full, or cut off while running
        dropped += 1
        return
    cdef uint64_t source = 0
    if Native is not MemcpyPtoPRecord:
        source = native.sourceGraphNodeId if has_sources else 0
    records[count] = Record(
        native.start, native.end, native.graphNodeId, source,
        native.deviceId, native.streamId, native.correlationId, name,
    )
    count += 1


cdef void take_buffer(void* context, uint32_t stream, char* buffer, size_t size, size_t used) noexcept nogil:
    global dropped
    cdef KernelRecord* record = NULL
    cdef size_t lost = 0
    PyThread_acquire_lock(lock, WAIT_LOCK)
    while used and next_record(buffer, used, &record) == 0:
        if record.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
            keep(record, record.name if record.name != NULL else <const char*>"")
        elif record.kind == CUPTI_ACTIVITY_KIND_MEMCPY:
            keep(<MemcpyRecord*>record, "[copy]")
        elif record.kind == CUPTI_ACTIVITY_KIND_MEMCPY2:
            keep(<MemcpyPtoPRecord*>record, "[copy]")
        elif record.kind == CUPTI_ACTIVITY_KIND_MEMSET:
            keep(<MemsetRecord*>record, "[fill]")
    count_dropped(context, stream, &lost)
    dropped += lost
    PyThread_release_lock(lock)
    free(buffer)


def start(size_t most_records):
    """The caller holds the subscription."""
    global next_record, count_dropped, has_sources, limit
    has_sources, limit = release() >= FIRST_RELEASE_WITH_SOURCES, most_records
    next_record = <NextRecord><uintptr_t>address_of("cuptiActivityGetNextRecord")
    count_dropped = <CountDropped><uintptr_t>address_of("cuptiActivityGetNumDroppedRecords")
    callbacks = c_void_p(<uintptr_t>give_buffer), c_void_p(<uintptr_t>take_buffer)
    call("cuptiActivityRegisterCallbacks", *callbacks)
    for kind in KINDS:
        call("cuptiActivityEnable", kind)


def stop():
    """Return the names, the records in the field order of ``trace.Record``, and how many were lost."""
    global records, count, room, dropped, limit
    for kind in KINDS:
        call("cuptiActivityDisable", kind)
    call("cuptiActivityFlushAll", CUPTI_ACTIVITY_FLAG_FLUSH_FORCED)
    with nogil:
        PyThread_acquire_lock(lock, WAIT_LOCK)
    cdef Record* taken = records
    cdef Record record
    total, lost = count, dropped
    records, count, room, dropped, limit = NULL, 0, 0, 0, 0
    PyThread_release_lock(lock)

    cdef dict numbers = {}
    try:
        rows = [
            (
                record.start, record.end, numbers.setdefault(<uintptr_t>record.name, len(numbers)),
                record.node, record.correlation, record.device, record.stream, record.source,
            )
            for record in taken[:total]
        ]
    finally:
        free(taken)
    return [(<const char*><uintptr_t>name).decode(errors="replace") for name in numbers], rows, lost
