cdef extern from "_driver/types.h" nogil:
    ctypedef int CUresult
    ctypedef int CUgraphNodeType
    ctypedef int CUfunction_attribute
    ctypedef int CUstreamCaptureStatus
    ctypedef int CUstreamCaptureMode
    ctypedef unsigned long long CUdeviceptr
    ctypedef void* CUcontext
    ctypedef void* CUstream
    ctypedef void* CUevent
    ctypedef void* CUfunction
    ctypedef void* CUkernel
    ctypedef void* CUgraph
    ctypedef void* CUgraphExec
    ctypedef void* CUgraphNode

    enum:
        CUDA_ERROR_INVALID_VALUE
        CUDA_ERROR_NOT_SUPPORTED
        CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE
        CU_STREAM_CAPTURE_STATUS_ACTIVE
        CU_STREAM_CAPTURE_MODE_RELAXED
        CU_FUNC_ATTRIBUTE_DEVICE_NODE_UPDATE_SUPPORTED
        CU_POINTER_ATTRIBUTE_BUFFER_ID
        CU_MEMORYTYPE_HOST
        CU_MEMORYTYPE_ARRAY
        CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT
        CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT
        CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        CU_LAUNCH_ATTRIBUTE_PRIORITY
        CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
        CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY

    ctypedef struct CUDA_KERNEL_NODE_PARAMS:
        CUfunction func
        unsigned int gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes
        void** kernelParams
        void** extra
        CUkernel kern

    ctypedef struct CUDA_MEMSET_NODE_PARAMS:
        CUdeviceptr dst
        size_t pitch, width, height
        unsigned int value, elementSize

    ctypedef struct CUDA_MEMCPY3D:
        size_t srcXInBytes, srcY, srcZ, srcPitch, srcHeight, dstXInBytes, dstY, dstZ, dstPitch, dstHeight
        size_t WidthInBytes, Height, Depth
        int srcMemoryType, dstMemoryType
        const void* srcHost
        void* dstHost
        CUdeviceptr srcDevice, dstDevice
        void* srcArray
        void* dstArray

    ctypedef struct CUDA_CONDITIONAL_NODE_PARAMS:
        int type
        unsigned int size
        CUgraph* phGraph_out

    ctypedef struct CUgraphNodeParams:
        CUDA_CONDITIONAL_NODE_PARAMS conditional

    ctypedef struct CUgraphEdgeData:
        unsigned char from_port, to_port, type

    ctypedef struct CUgraphExecUpdateResultInfo:
        int result
        CUgraphNode errorNode

    ctypedef union CUkernelNodeAttrValue:
        int cooperative
        int priority


cdef extern from "_driver/functions.h" nogil:
    ctypedef struct DriverTable:
        CUresult (*cuGetErrorName)(CUresult, const char**) nogil
        CUresult (*cuGetErrorString)(CUresult, const char**) nogil
        CUresult (*cuCtxGetId)(CUcontext, unsigned long long*) nogil
        CUresult (*cuStreamIsCapturing)(CUstream, CUstreamCaptureStatus*) nogil
        CUresult (*cuStreamGetCaptureInfo)(CUstream, int*, void*, CUgraph*, void*, void*, size_t*) nogil
        CUresult (*cuThreadExchangeStreamCaptureMode)(CUstreamCaptureMode*) nogil
        CUresult (*cuEventElapsedTime)(float*, CUevent, CUevent) nogil
        CUresult (*cuMemcpyAsync)(CUdeviceptr, CUdeviceptr, size_t, CUstream) nogil
        CUresult (*cuPointerGetAttribute)(void*, int, CUdeviceptr) nogil
        CUresult (*cuLaunchKernel)(
            CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
            CUstream, void**,
            void**,
        ) nogil
        CUresult (*cuFuncGetName)(const char**, CUfunction) nogil
        CUresult (*cuFuncGetParamInfo)(CUfunction, size_t, size_t*, size_t*) nogil
        CUresult (*cuFuncGetAttribute)(int*, CUfunction_attribute, CUfunction) nogil
        CUresult (*cuKernelGetFunction)(CUfunction*, CUkernel) nogil
        CUresult (*cuGraphClone)(CUgraph*, CUgraph) nogil
        CUresult (*cuGraphDestroy)(CUgraph) nogil
        CUresult (*cuGraphGetNodes)(CUgraph, CUgraphNode*, size_t*) nogil
        CUresult (*cuGraphGetRootNodes)(CUgraph, CUgraphNode*, size_t*) nogil
        CUresult (*cuGraphNodeGetDependencies)(CUgraphNode, CUgraphNode*, CUgraphEdgeData*, size_t*) nogil
        CUresult (*cuGraphNodeGetDependentNodes)(CUgraphNode, CUgraphNode*, CUgraphEdgeData*, size_t*) nogil
        CUresult (*cuGraphAddDependencies)(
            CUgraph, const CUgraphNode*, const CUgraphNode*, const CUgraphEdgeData*, size_t
        ) nogil
        CUresult (*cuGraphRemoveDependencies)(
            CUgraph, const CUgraphNode*, const CUgraphNode*, const CUgraphEdgeData*, size_t
        ) nogil
        CUresult (*cuGraphNodeGetType)(CUgraphNode, CUgraphNodeType*) nogil
        CUresult (*cuGraphKernelNodeGetParams)(CUgraphNode, CUDA_KERNEL_NODE_PARAMS*) nogil
        CUresult (*cuGraphKernelNodeGetAttribute)(CUgraphNode, int, CUkernelNodeAttrValue*) nogil
        CUresult (*cuGraphKernelNodeSetAttribute)(CUgraphNode, int, const CUkernelNodeAttrValue*) nogil
        CUresult (*cuGraphMemcpyNodeGetParams)(CUgraphNode, CUDA_MEMCPY3D*) nogil
        CUresult (*cuGraphMemsetNodeGetParams)(CUgraphNode, CUDA_MEMSET_NODE_PARAMS*) nogil
        CUresult (*cuGraphChildGraphNodeGetGraph)(CUgraphNode, CUgraph*) nogil
        CUresult (*cuGraphInstantiateWithFlags)(CUgraphExec*, CUgraph, unsigned long long) nogil
        CUresult (*cuGraphLaunch)(CUgraphExec, CUstream) nogil
        CUresult (*cuGraphUpload)(CUgraphExec, CUstream) nogil
        CUresult (*cuGraphExecUpdate)(CUgraphExec, CUgraph, CUgraphExecUpdateResultInfo*) nogil
        CUresult (*cuGraphExecKernelNodeSetParams)(CUgraphExec, CUgraphNode, CUDA_KERNEL_NODE_PARAMS*) nogil
        CUresult (*cuGraphExecDestroy)(CUgraphExec) nogil
        CUresult (*cuGraphGetId)(CUgraph, unsigned int*) nogil
        CUresult (*cuGraphExecGetId)(CUgraphExec, unsigned int*) nogil
        CUresult (*cuGraphNodeGetLocalId)(CUgraphNode, unsigned int*) nogil
        CUresult (*cuGraphNodeGetToolsId)(CUgraphNode, unsigned long long*) nogil
        CUresult (*cuGraphNodeGetContainingGraph)(CUgraphNode, CUgraph*) nogil
        CUresult (*cuGraphNodeGetParams)(CUgraphNode, CUgraphNodeParams*) nogil

    ctypedef struct DriverSymbol:
        const char* name
        int version
        size_t offset

    const DriverSymbol* DRIVER_SYMBOLS


# Filled by load(). A function newer than the driver stays NULL.
cdef DriverTable cu

cpdef int load() except -1
cpdef object error_for(int code, str call)
cpdef int copy_on_stream(CUdeviceptr destination, CUdeviceptr source, size_t size, size_t stream) except -1


cdef inline int check(CUresult code, const char* call) except -1:
    if code != 0:
        raise error_for(code, call.decode())
    return 0
