/* Each driver function that Cython calls, with the ABI version that its prototype belongs to.
 * tests/test_abi.py compares every line with NVIDIA's cudaTypedefs.h. */
#pragma once

#define GK_DRIVER_FUNCTIONS(X) \
    X(cuGetErrorName, 6000, (CUresult, const char **)) \
    X(cuGetErrorString, 6000, (CUresult, const char **)) \
    X(cuCtxGetId, 12000, (CUcontext, unsigned long long *)) \
    X(cuStreamIsCapturing, 10000, (CUstream, CUstreamCaptureStatus *)) \
    X(cuStreamGetCaptureInfo, 12030, (CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *, const CUgraphNode **, const CUgraphEdgeData **, size_t *)) \
    X(cuThreadExchangeStreamCaptureMode, 10010, (CUstreamCaptureMode *)) \
    X(cuEventElapsedTime, 2000, (float *, CUevent, CUevent)) \
    X(cuMemcpyAsync, 4000, (CUdeviceptr, CUdeviceptr, size_t, CUstream)) \
    X(cuPointerGetAttribute, 4000, (void *, CUpointer_attribute, CUdeviceptr)) \
    X(cuLaunchKernel, 4000, (CUfunction, unsigned int, unsigned int, unsigned int, unsigned int, unsigned int, unsigned int, unsigned int, CUstream, void **, void **)) \
    X(cuFuncGetName, 12030, (const char **, CUfunction)) \
    X(cuFuncGetParamInfo, 12040, (CUfunction, size_t, size_t *, size_t *)) \
    X(cuFuncGetAttribute, 2020, (int *, CUfunction_attribute, CUfunction)) \
    X(cuKernelGetFunction, 12000, (CUfunction *, CUkernel)) \
    X(cuGraphClone, 10000, (CUgraph *, CUgraph)) \
    X(cuGraphDestroy, 10000, (CUgraph)) \
    X(cuGraphGetNodes, 10000, (CUgraph, CUgraphNode *, size_t *)) \
    X(cuGraphGetRootNodes, 10000, (CUgraph, CUgraphNode *, size_t *)) \
    X(cuGraphNodeGetDependencies, 12030, (CUgraphNode, CUgraphNode *, CUgraphEdgeData *, size_t *)) \
    X(cuGraphNodeGetDependentNodes, 12030, (CUgraphNode, CUgraphNode *, CUgraphEdgeData *, size_t *)) \
    X(cuGraphAddDependencies, 12030, (CUgraph, const CUgraphNode *, const CUgraphNode *, const CUgraphEdgeData *, size_t)) \
    X(cuGraphRemoveDependencies, 12030, (CUgraph, const CUgraphNode *, const CUgraphNode *, const CUgraphEdgeData *, size_t)) \
    X(cuGraphNodeGetType, 10000, (CUgraphNode, CUgraphNodeType *)) \
    X(cuGraphKernelNodeGetParams, 12000, (CUgraphNode, CUDA_KERNEL_NODE_PARAMS *)) \
    X(cuGraphKernelNodeGetAttribute, 11000, (CUgraphNode, CUkernelNodeAttrID, CUkernelNodeAttrValue *)) \
    X(cuGraphKernelNodeSetAttribute, 11000, (CUgraphNode, CUkernelNodeAttrID, const CUkernelNodeAttrValue *)) \
    X(cuGraphMemcpyNodeGetParams, 10000, (CUgraphNode, CUDA_MEMCPY3D *)) \
    X(cuGraphMemsetNodeGetParams, 10000, (CUgraphNode, CUDA_MEMSET_NODE_PARAMS *)) \
    X(cuGraphChildGraphNodeGetGraph, 10000, (CUgraphNode, CUgraph *)) \
    X(cuGraphInstantiateWithFlags, 11040, (CUgraphExec *, CUgraph, unsigned long long)) \
    X(cuGraphLaunch, 10000, (CUgraphExec, CUstream)) \
    X(cuGraphUpload, 11010, (CUgraphExec, CUstream)) \
    X(cuGraphExecUpdate, 12000, (CUgraphExec, CUgraph, CUgraphExecUpdateResultInfo *)) \
    X(cuGraphExecKernelNodeSetParams, 12000, (CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS *)) \
    X(cuGraphExecDestroy, 10000, (CUgraphExec)) \
    X(cuGraphGetId, 13010, (CUgraph, unsigned int *)) \
    X(cuGraphExecGetId, 13010, (CUgraphExec, unsigned int *)) \
    X(cuGraphNodeGetLocalId, 13010, (CUgraphNode, unsigned int *)) \
    X(cuGraphNodeGetToolsId, 13010, (CUgraphNode, unsigned long long *)) \
    X(cuGraphNodeGetContainingGraph, 13010, (CUgraphNode, CUgraph *)) \
    X(cuGraphNodeGetParams, 13020, (CUgraphNode, CUgraphNodeParams *))

#define GK_MEMBER(name, version, parameters) CUresult (*name) parameters;
#define GK_SYMBOL(name, version, parameters) {#name, version, offsetof(DriverTable, name)},

typedef struct { GK_DRIVER_FUNCTIONS(GK_MEMBER) } DriverTable;
typedef struct { const char *name; int version; size_t offset; } DriverSymbol;

__attribute__((unused)) static const DriverSymbol DRIVER_SYMBOLS[] = {GK_DRIVER_FUNCTIONS(GK_SYMBOL) {NULL, 0, 0}};
