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
    global cupti_graph_id, cupti_executable_id, cupti_node_id
    version = load()
    if cu.cuGraphGetId != NULL:
        return "driver"
    from cuda_graphkit._cupti.library import INSTALL_HINT, address_of
    try:
        cupti_graph_id = <CuptiGraphId><uintptr_t>address_of("cuptiGetGraphId")
        cupti_executable_id = <CuptiGraphId><uintptr_t>address_of("cuptiGetGraphExecId")
        cupti_node_id = <CuptiNodeId><uintptr_t>address_of("cuptiGetGraphNodeId")
    except UnavailableError as error:
        raise UnavailableError(
            f"Graph IDs need a driver for CUDA 13.1 or later, and this one is for {version_text(version)}. "
            f"Upgrade the driver, or {INSTALL_HINT}."
        ) from error
    return "CUPTI"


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
    if kind == NODE:
        status = cupti_node_id(handle, result)
    else:
        status = (cupti_graph_id if kind == GRAPH else cupti_executable_id)(handle, &narrow)
        result[0] = narrow
    if status != 0:
        raise UnavailableError(
            f"CUPTI gave no ID (CUptiResult {status}). Install the CUPTI release that matches the driver, "
            "or a driver for CUDA 13.1 or later."
        )
    return 0


cdef int read_local_id(void* node, unsigned int* result) except -1:
    cdef uint64_t tools_id
    if cu.cuGraphNodeGetLocalId != NULL:
        return check(cu.cuGraphNodeGetLocalId(node, result), "cuGraphNodeGetLocalId")
    read_id(NODE, node, &tools_id)
    result[0] = split_tools_id(tools_id)[1]
    return 0
