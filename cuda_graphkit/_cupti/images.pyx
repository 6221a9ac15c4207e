"""Copies each kernel image that the driver loads. CUPTI calls in from any thread, without the GIL."""

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from libc.stdint cimport uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport malloc
from libc.string cimport memcpy, strncmp

from cuda_graphkit._cupti.library import call


cdef extern from "_cupti/types.h" nogil:
    enum:
        CUPTI_API_EXIT
        CUPTI_CB_DOMAIN_DRIVER_API
        CUPTI_CB_DOMAIN_RESOURCE
        CUPTI_CBID_RESOURCE_MODULE_LOADED
        CUPTI_DRIVER_TRACE_CBID_cuModuleLoad
        CUPTI_DRIVER_TRACE_CBID_cuModuleLoadFatBinary
        CUPTI_DRIVER_TRACE_CBID_cuLibraryLoadData

    ctypedef struct CUpti_CallbackData:
        int callbackSite
        const void* functionParams
        void* functionReturnValue

    ctypedef struct CUpti_ResourceData:
        void* resourceDescriptor

    ctypedef struct CUpti_ModuleResourceData:
        size_t cubinSize
        const char* pCubin


cdef extern from "pythread.h" nogil:
    unsigned long PyThread_get_thread_ident()


cdef extern from "elf.h" nogil:
    ctypedef struct Elf64_Ehdr:
        uint64_t e_phoff, e_shoff
        uint16_t e_phentsize, e_phnum, e_shentsize, e_shnum


cdef struct Image:
    Image* earlier
    void* handle  # the CUmodule or CUlibrary that was made from it, where the load call shows that
    unsigned long thread
    size_t size

cdef PyThread_type_lock lock = PyThread_allocate_lock()
cdef Image* latest = NULL


cdef void keep(const char* data, size_t size, void* handle) noexcept nogil:
    global latest
    cdef Image* image = <Image*>malloc(sizeof(Image) + size)
    if image != NULL:
        memcpy(image + 1, data, size)
        image[0] = Image(latest, handle, PyThread_get_thread_ident(), size)
        latest = image


cdef void note_load(uint32_t function, const CUpti_CallbackData* data) noexcept nogil:
    """Each load call has the handle's address as its first parameter, and the image as its second."""
    cdef void*** parameters = <void***>data.functionParams
    cdef Elf64_Ehdr* elf = <Elf64_Ehdr*>parameters[1]
    cdef Image* image = latest
    cdef bint succeeded = data.callbackSite == CUPTI_API_EXIT and (<int*>data.functionReturnValue)[0] == 0
    if function == CUPTI_DRIVER_TRACE_CBID_cuLibraryLoadData:
        # A library's module loads later, inside some other call. An ELF file ends with one of its tables.
        if succeeded and strncmp(<char*>elf, "\x7fELF", 4) == 0:
            keep(
                <char*>elf,
                max(elf.e_phoff + elf.e_phnum * elf.e_phentsize, elf.e_shoff + elf.e_shnum * elf.e_shentsize),
                parameters[0][0],
            )
        return
    # Entering the call clears this thread's marks, so that leaving it finds only what it has loaded.
    while image != NULL:
        if image.thread == PyThread_get_thread_ident():
            image.thread = 0
            if succeeded:
                image.handle = parameters[0][0]
        image = image.earlier


cdef void on_event(void* unused, int domain, uint32_t event, const void* data) noexcept nogil:
    cdef CUpti_ModuleResourceData* module
    PyThread_acquire_lock(lock, WAIT_LOCK)
    if domain == CUPTI_CB_DOMAIN_RESOURCE:
        module = <CUpti_ModuleResourceData*>(<CUpti_ResourceData*>data).resourceDescriptor
        keep(module.pCubin, module.cubinSize, NULL)
    else:
        note_load(event, <CUpti_CallbackData*>data)
    PyThread_release_lock(lock)


def callback_address():
    return <uintptr_t>on_event


def watch_loads(subscriber, bint enable):
    modules = range(CUPTI_DRIVER_TRACE_CBID_cuModuleLoad, CUPTI_DRIVER_TRACE_CBID_cuModuleLoadFatBinary + 1)
    loads = *modules, CUPTI_DRIVER_TRACE_CBID_cuLibraryLoadData
    events = [(CUPTI_CB_DOMAIN_DRIVER_API, each) for each in loads]
    for domain, event in (*events, (CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_MODULE_LOADED)):
        call("cuptiEnableCallback", enable, subscriber, domain, event)


def loaded_images():
    """Each image with its handle or 0, latest first. They stay for the life of the process."""
    cdef Image* image = latest
    cdef list found = []
    while image != NULL:
        contents = PyMemoryView_FromMemory(<char*>(image + 1), image.size, PyBUF_READ)
        found.append((<uintptr_t>image.handle, contents))
        image = image.earlier
    return found
