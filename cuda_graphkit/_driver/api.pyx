"""Loads the driver's function table, and turns its result codes into exceptions."""

from libc.stdint cimport uintptr_t

import os

from cuda_graphkit.errors import CudaError, UnavailableError

cdef enum:
    OLDEST_DRIVER = 12040
    NOT_INITIALIZED = 3
    LEGACY_STREAM_SEMANTICS = 1

cdef int driver_version = 0
cdef bint is_forked_child = False

cdef str FORKED = "CUDA does not work in a forked child. Start processes with the 'spawn' method."
cdef dict REMEDIES = {
    2: "Free device memory, or lower the cache's max_entries or max_bytes.",
    201: "Make a CUDA context current in this thread first.",
    801: "Graphs with allocation or conditional nodes cannot be cloned, and have one executable at a time.",
    900: "Move the call out of the capture, or capture on a stream other than the default one.",
    901: "An earlier call in the capture was not allowed there, such as a synchronisation or an allocation.",
    904: "Work went to a second stream that did not rejoin the capturing one. Join it, or use one stream.",
    906: "Work went to the default stream during a capture. Enqueue it on the capturing stream.",
}


cpdef int load() except -1:
    """Return the driver's CUDA version, such as 13010, filling the table on first use."""
    global driver_version
    refuse_forked_child()
    if driver_version:
        return driver_version

    from cuda.bindings import driver
    try:
        status, = driver.cuInit(0)
    except Exception as error:  # the type differs between cuda-bindings releases
        raise UnavailableError(
            "No CUDA driver (libcuda.so.1) could be loaded. Install an NVIDIA driver, release 550 or later."
        ) from error
    if status:
        raise UnavailableError(
            f"The CUDA driver did not start ({status.name}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    version = driver.cuDriverGetVersion()[1]
    if version < OLDEST_DRIVER:
        raise too_old("cuda_graphkit", OLDEST_DRIVER, version)

    cdef const DriverSymbol* symbol = DRIVER_SYMBOLS
    while symbol.name != NULL:
        status, address, _ = driver.cuGetProcAddress(symbol.name, symbol.version, LEGACY_STREAM_SEMANTICS)
        if not status and address:
            (<void**>(<char*>&cu + symbol.offset))[0] = <void*><uintptr_t>int(address)
        elif symbol.version <= OLDEST_DRIVER:
            raise UnavailableError(f"The CUDA driver lacks {symbol.name.decode()}. Reinstall the driver.")
        symbol += 1
    os.register_at_fork(after_in_child=_disable_the_table)
    driver_version = version
    return version


cpdef object error_for(int code, str call):
    cdef const char* name = NULL
    cdef const char* meaning = NULL
    cu.cuGetErrorName(code, &name)
    cu.cuGetErrorString(code, &meaning)
    described = f"{name.decode()} ({meaning.decode()})" if name and meaning else f"error {code}"
    remedy = REMEDIES.get(code, "")
    if is_forked_child:
        remedy = FORKED
    return CudaError(f"{call} failed with {described}. {remedy}".rstrip(), code)


cpdef int copy_on_stream(CUdeviceptr destination, CUdeviceptr source, size_t size, size_t stream) except -1:
    cdef CUresult status
    with nogil:
        status = cu.cuMemcpyAsync(destination, source, size, <CUstream>stream)
    return check(status, "cuMemcpyAsync")


def buffer_id(CUdeviceptr address):
    """A number that tells the allocation at `address` from any later one there, or 0 if there is none."""
    cdef unsigned long long number = 0
    return 0 if cu.cuPointerGetAttribute(&number, CU_POINTER_ATTRIBUTE_BUFFER_ID, address) else number


def elapsed_milliseconds(uintptr_t start, uintptr_t end):
    """The time between two events. cuda-bindings calls a version of this that needs a driver for 12.8."""
    cdef float milliseconds = 0
    check(cu.cuEventElapsedTime(&milliseconds, <CUevent>start, <CUevent>end), "cuEventElapsedTime")
    return milliseconds


cpdef int refuse_forked_child() except -1:
    if is_forked_child:
        raise CudaError(FORKED, NOT_INITIALIZED)
    return 0


cdef int not_initialized() noexcept nogil:
    return NOT_INITIALIZED


def _disable_the_table():
    """In a forked child the driver does not refuse a launch: it drops it, or crashes."""
    global is_forked_child
    cdef const DriverSymbol* symbol = DRIVER_SYMBOLS
    is_forked_child = True
    while symbol.name != NULL:
        (<void**>(<char*>&cu + symbol.offset))[0] = <void*>not_initialized
        symbol += 1


def version_text(version):
    return f"{version // 1000}.{version % 1000 // 10}"


def too_old(feature, needed, found):
    return UnavailableError(
        f"{feature} needs a driver for CUDA {version_text(needed)} or later; this one is for "
        f"{version_text(found)}. Upgrade the driver, or install NVIDIA's cuda-compat package."
    )
