"""Reads a node's parameters from the driver."""

from libc.stdint cimport uintptr_t
from libc.string cimport memset

from cuda_graphkit._driver cimport api as abi
from cuda_graphkit._driver.api cimport CUfunction, CUgraph, CUgraphNode, check, cu, load
from cuda_graphkit.graph._resource cimport LOWEST_ADDRESS

from cuda_graphkit import interop
from cuda_graphkit._driver.api import too_old
from cuda_graphkit._driver.calls import call
from cuda_graphkit.graph.params import (
    MEMORY_TYPES,
    ConditionalParams,
    CopyEndpoint,
    CopyParams,
    FillParams,
    KernelParams,
    MemoryParams,
    NodeType,
)

cdef dict MEMORY_NAMES = {code: name for name, code in MEMORY_TYPES.items()}
cdef dict CONDITIONAL_NAMES = {0: "if", 1: "while", 2: "switch"}


cdef object read_params(CUgraphNode node, object node_type):
    cdef abi.CUDA_MEMSET_NODE_PARAMS fill
    cdef abi.CUDA_CONDITIONAL_NODE_PARAMS conditional
    if node_type is NodeType.KERNEL:
        return kernel_params(node)
    if node_type is NodeType.MEMCPY:
        return copy_params(node)
    if node_type is NodeType.MEMSET:
        check(cu.cuGraphMemsetNodeGetParams(node, &fill), "cuGraphMemsetNodeGetParams")
        return FillParams(fill.dst, fill.value, fill.elementSize, fill.width, fill.height, fill.pitch)
    if node_type is NodeType.MEM_ALLOC:
        allocation = call("cuGraphMemAllocNodeGetParams", <uintptr_t>node)
        return MemoryParams(int(allocation.dptr), allocation.bytesize)
    if node_type is NodeType.MEM_FREE:
        return MemoryParams(int(call("cuGraphMemFreeNodeGetParams", <uintptr_t>node)), None)
    if node_type is NodeType.CONDITIONAL:
        read_conditional(node, &conditional)
        return ConditionalParams(CONDITIONAL_NAMES.get(conditional.type, "unknown"), conditional.size)
    return None


cdef list nested_graphs(CUgraphNode node, object node_type):
    cdef CUgraph child
    cdef abi.CUDA_CONDITIONAL_NODE_PARAMS conditional
    if node_type is NodeType.GRAPH:
        check(cu.cuGraphChildGraphNodeGetGraph(node, &child), "cuGraphChildGraphNodeGetGraph")
        return [<uintptr_t>child]
    if node_type is NodeType.CONDITIONAL:
        read_conditional(node, &conditional)
        return [<uintptr_t>conditional.phGraph_out[body] for body in range(conditional.size)]
    return []


cdef int read_conditional(CUgraphNode node, abi.CUDA_CONDITIONAL_NODE_PARAMS* result) except -1:
    cdef abi.CUgraphNodeParams params
    if cu.cuGraphNodeGetParams == NULL:
        raise too_old("Looking inside a conditional node", 13020, load())
    memset(&params, 0, sizeof(params))
    check(cu.cuGraphNodeGetParams(node, &params), "cuGraphNodeGetParams")
    result[0] = params.conditional
    return 0


cdef int read_kernel(CUgraphNode node, abi.CUDA_KERNEL_NODE_PARAMS* params) except -1:
    memset(params, 0, sizeof(params[0]))
    check(cu.cuGraphKernelNodeGetParams(node, params), "cuGraphKernelNodeGetParams")
    if params.func == NULL:
        check(cu.cuKernelGetFunction(&params.func, params.kern), "cuKernelGetFunction")
    return 0


cdef CUfunction kernel_function(CUgraphNode node) except NULL:
    cdef abi.CUDA_KERNEL_NODE_PARAMS params
    read_kernel(node, &params)
    return params.func


cdef object kernel_params(CUgraphNode node):
    cdef abi.CUDA_KERNEL_NODE_PARAMS params
    cdef abi.CUkernelNodeAttrValue cluster, cooperative, priority
    cdef unsigned int* size = <unsigned int*>&cluster
    cdef const char* name
    read_kernel(node, &params)
    check(cu.cuFuncGetName(&name, params.func), "cuFuncGetName")
    read_attribute(node, abi.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &cluster)
    read_attribute(node, abi.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &cooperative)
    read_attribute(node, abi.CU_LAUNCH_ATTRIBUTE_PRIORITY, &priority)
    return KernelParams(
        name.decode(errors="replace"),
        (params.gridDimX, params.gridDimY, params.gridDimZ),
        (params.blockDimX, params.blockDimY, params.blockDimZ),
        params.sharedMemBytes,
        kernel_arguments(&params),
        (size[0], size[1], size[2]) if size[0] else None,
        cooperative.cooperative != 0,
        priority.priority,
        <uintptr_t>params.func,
    )


cdef int read_attribute(CUgraphNode node, int attribute, abi.CUkernelNodeAttrValue* value) except -1:
    memset(value, 0, sizeof(value[0]))
    return check(cu.cuGraphKernelNodeGetAttribute(node, attribute, value), "cuGraphKernelNodeGetAttribute")


cdef tuple kernel_arguments(abi.CUDA_KERNEL_NODE_PARAMS* params):
    cdef size_t index = 0, offset, size
    cdef int status
    cdef list arguments = []
    cdef bytes packed = packed_arguments(params.extra)
    while True:
        status = cu.cuFuncGetParamInfo(params.func, index, &offset, &size)
        if status == abi.CUDA_ERROR_INVALID_VALUE:  # past the last one
            return tuple(arguments)
        check(status, "cuFuncGetParamInfo")
        if params.kernelParams != NULL:
            arguments.append((<char*>params.kernelParams[index])[:size])
        else:
            arguments.append(packed[offset:offset + size])
        index += 1


cdef bytes packed_arguments(void** extra):
    """Some launches, cuBLAS's among them, pass all arguments as one buffer in `extra`."""
    cdef char* data = NULL
    cdef size_t size = 0
    while extra != NULL and extra[0] != NULL:
        if <uintptr_t>extra[0] == abi.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT:
            data = <char*>extra[1]
        elif <uintptr_t>extra[0] == abi.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT:
            size = (<size_t*>extra[1])[0]
        extra += 2
    return data[:size] if data != NULL else b""


cdef object copy_params(CUgraphNode node):
    cdef abi.CUDA_MEMCPY3D copy
    memset(&copy, 0, sizeof(copy))
    check(cu.cuGraphMemcpyNodeGetParams(node, &copy), "cuGraphMemcpyNodeGetParams")
    source = CopyEndpoint(
        MEMORY_NAMES[copy.srcMemoryType],
        copy_address(copy.srcMemoryType, copy.srcHost, copy.srcDevice, copy.srcArray),
        (copy.srcXInBytes, copy.srcY, copy.srcZ), copy.srcPitch, copy.srcHeight,
    )
    destination = CopyEndpoint(
        MEMORY_NAMES[copy.dstMemoryType],
        copy_address(copy.dstMemoryType, copy.dstHost, copy.dstDevice, copy.dstArray),
        (copy.dstXInBytes, copy.dstY, copy.dstZ), copy.dstPitch, copy.dstHeight,
    )
    return CopyParams(source, destination, (copy.WidthInBytes, copy.Height, copy.Depth))


cdef uintptr_t copy_address(int memory, const void* host, abi.CUdeviceptr device, void* array) noexcept:
    if memory == abi.CU_MEMORYTYPE_HOST:
        return <uintptr_t>host
    return <uintptr_t>array if memory == abi.CU_MEMORYTYPE_ARRAY else device


cdef bint supports_device_update(CUfunction function) except -1:
    cdef int supported = 0
    if load() < 13030:
        raise too_old("device_node_update_supported", 13030, load())
    check(
        cu.cuFuncGetAttribute(&supported, abi.CU_FUNC_ATTRIBUTE_DEVICE_NODE_UPDATE_SUPPORTED, function),
        "cuFuncGetAttribute",
    )
    return supported != 0


def function_of(kernel):
    """Return the address of the ``CUfunction`` that `kernel` stands for in the current context."""
    if type(kernel) is int and LOWEST_ADDRESS <= kernel < 2**64:
        return kernel
    handle = getattr(kernel, "handle", kernel)
    handle_type = interop.handle_type(handle)
    if handle_type not in ("CUkernel", "CUfunction") or not int(handle):
        raise TypeError(f"Expected a cuda.core Kernel, a CUkernel or a CUfunction, not {kernel!r}.")
    return int(call("cuKernelGetFunction", handle) if handle_type == "CUkernel" else handle)


def device_node_update_supported(kernel):
    """Whether a graph node that runs `kernel` can be updated from the device. Needs CUDA 13.3.

    `kernel` is a cuda.core ``Kernel``, a cuda.bindings ``CUkernel`` or ``CUfunction``, or a node's
    ``params.function``.
    """
    return supports_device_update(<CUfunction><uintptr_t>function_of(kernel))
