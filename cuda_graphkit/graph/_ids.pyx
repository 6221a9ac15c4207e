"""Reads IDs from the driver, or from CUPTI where the driver is older than CUDA 13.1."""

from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._driver.api cimport check, cu, load

from cuda_graphkit._driver.api import version_text
from cuda_graphkit._tools_id import split_tools_id
from cuda_graphkit.errors import UnavailableError

ctypedef int (*CuptiGraphId)(void*, unsigned int*) noexcept nogil
ctypedef int (*CuptiNodeId)(void*, uint64_t*) noexcept nogil

cdef CuptiGraphId cupti_graph_id = NULL
cdef CuptiGraphId cupti_executable_id = NULL
cdef CuptiNodeId cupti_node_id = NULL


def id_source():
    """Return "driver" or "CUPTI", loading the latter if it is needed."""
    version = load()
    if cu.cuGraphGetId != NULL:
        return "driver"
    from cuda_graphkit._cupti.library import INSTALL_HINT
    try:
        if cupti_node_id == NULL:
            use_cupti(None)
    except UnavailableError as error:
        raise UnavailableError(
            f"Graph IDs need a driver for CUDA 13.1 or later, and this one is for {version_text(version)}. "
            f"Upgrade the driver, or {INSTALL_HINT}."
        ) from error
    return "CUPTI"


cdef int use_cupti(path) except -1:
    global cupti_graph_id, cupti_executable_id, cupti_node_id
    from cuda_graphkit._cupti.library import address_of
    cupti_graph_id = <CuptiGraphId><uintptr_t>address_of("cuptiGetGraphId", path)
    cupti_executable_id = <CuptiGraphId><uintptr_t>address_of("cuptiGetGraphExecId", path)
    cupti_node_id = <CuptiNodeId><uintptr_t>address_of("cuptiGetGraphNodeId", path)
    return 0


cdef int ask_cupti(HandleKind kind, void* handle, uint64_t* result) noexcept:
    cdef unsigned int narrow = 0
    if kind == NODE:
        return cupti_node_id(handle, result)
    status = (cupti_graph_id if kind == GRAPH else cupti_executable_id)(handle, &narrow)
    result[0] = narrow
    return status


cdef bint ids_are_loaded() noexcept:
    return cu.cuGraphGetId != NULL or cupti_node_id != NULL


cdef int read_id(HandleKind kind, void* handle, uint64_t* result) except -1:
    cdef unsigned int narrow = 0
    cdef int status
    if cu.cuGraphGetId != NULL:
        if kind == NODE:
            return check(
                cu.cuGraphNodeGetToolsId(handle, <unsigned long long*>result), "cuGraphNodeGetToolsId"
            )
        if kind == GRAPH:
            check(cu.cuGraphGetId(handle, &narrow), "cuGraphGetId")
        else:
            check(cu.cuGraphExecGetId(handle, &narrow), "cuGraphExecGetId")
        result[0] = narrow
        return 0

    if cupti_node_id == NULL:
        id_source()
    status = ask_cupti(kind, handle, result)
    if status != 0:
        from cuda_graphkit._cupti.library import HELD_BY_ANOTHER, loaded_copies
        for path in loaded_copies():
            if status == HELD_BY_ANOTHER:
                use_cupti(path)
                status = ask_cupti(kind, handle, result)
    if status != 0:
        raise UnavailableError(
            f"CUPTI gave no ID (CUptiResult {status}). Run without compute-sanitizer or a debugger, install "
            "the CUPTI release that matches the driver, or use a driver for CUDA 13.1 or later."
        )
    return 0


cdef int read_local_id(void* node, unsigned int* result) except -1:
    cdef uint64_t tools_id
    if cu.cuGraphNodeGetLocalId != NULL:
        return check(cu.cuGraphNodeGetLocalId(node, result), "cuGraphNodeGetLocalId")
    read_id(NODE, node, &tools_id)
    result[0] = split_tools_id(tools_id)[1]
    return 0
