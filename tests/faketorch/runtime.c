/* The runtime's errors, device, memory, streams, events and graphs. Nearly every function is one driver call. */
#include <execinfo.h>
#include <stdint.h>
#include <stdio.h>

#include RUNTIME_TYPES /* driver_types.h of the CUDA that PyTorch was built with: cudaDeviceProp changed in 13 */
#include "runtime.h"

static __thread CUresult last_error;

void use_primary_context(void) {
    CUcontext context;
    cuCtxGetCurrent(&context);
    if (!context) cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
}

CUresult remember_error(const char *function, CUresult code) {
    if (!code || code == CUDA_ERROR_NOT_READY) return code;
    if (getenv("FAKETORCH_TRACE")) {
        void *frames[12];
        fprintf(stderr, "simulated runtime: %s returned %d\n", function, code);
        backtrace_symbols_fd(frames, backtrace(frames, 12), 2);
    }
    return last_error = code;
}

CONTROL CUresult cudaPeekAtLastError(void) { return last_error; }
CONTROL CUresult cudaGetLastError(void) { CUresult code = last_error; return last_error = 0, code; }
CONTROL const char *cudaGetErrorName(CUresult code) { const char *name; return cuGetErrorName(code, &name), name; }
CONTROL const char *cudaGetErrorString(CUresult code) { return cudaGetErrorName(code); }
CONTROL CUresult cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
CONTROL CUresult cudaRuntimeGetVersion(int *version) { return *version = RUNTIME_VERSION, 0; }

static CUresult not_simulated(void) { return CUDA_ERROR_NOT_SUPPORTED; }

/* PyTorch looks up all the driver's functions that it might ever call at once, and fails if one is missing. */
CONTROL CUresult cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, cuuint64_t flags, int *found) {
    cuGetProcAddress(name, function, version, flags, NULL);
    if (!*function) *function = not_simulated;
    if (found) *found = cudaDriverEntryPointSuccess;
    return 0;
}

CONTROL CUresult cudaGetDriverEntryPoint(const char *name, void **function, cuuint64_t flags, int *found) {
    return cudaGetDriverEntryPointByVersion(name, function, 12000, flags, found);
}

/* PyTorch chooses its kernels and their grids by these, which are an H100's. */
static const struct cudaDeviceProp DEVICE = {
    .name = "simulated GPU", .major = 9, .minor = 0, .totalGlobalMem = 1ul << 34, .unifiedAddressing = 1,
    .multiProcessorCount = 132, .warpSize = 32, .l2CacheSize = 50 << 20,
    .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
    .regsPerBlock = 65536, .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448,
    .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
    .regsPerMultiprocessor = 65536, .sharedMemPerMultiprocessor = 233472,
};

CONTROL CUresult cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
CONTROL CUresult cudaGetDevice(int *device) { return clear_stack(), *device = 0, 0; }
CONTROL CUresult cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) { return *properties = DEVICE, 0; }
CONTROL CUresult cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int device) { return *properties = DEVICE, 0; }
RUNTIME(cudaSetDevice, (int ordinal), cuDeviceGet(&(CUdevice){0}, ordinal))
RUNTIME(cudaDeviceSynchronize, (void), cuCtxSynchronize())
RUNTIME(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), cuCtxGetStreamPriorityRange(least, greatest))

CONTROL CUresult cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
#define PROPERTY(name, field) case cudaDevAttr##name: return *value = DEVICE.field, 0;
    switch (attribute) {
        PROPERTY(MultiProcessorCount, multiProcessorCount) PROPERTY(WarpSize, warpSize)
        PROPERTY(MaxThreadsPerBlock, maxThreadsPerBlock) PROPERTY(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor)
        PROPERTY(MaxBlockDimX, maxThreadsDim[0]) PROPERTY(MaxBlockDimY, maxThreadsDim[1]) PROPERTY(MaxBlockDimZ, maxThreadsDim[2])
        PROPERTY(MaxGridDimX, maxGridSize[0]) PROPERTY(MaxGridDimY, maxGridSize[1]) PROPERTY(MaxGridDimZ, maxGridSize[2])
        PROPERTY(MaxSharedMemoryPerBlock, sharedMemPerBlock) PROPERTY(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin)
        default: return cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device);
    }
}

CONTROL CUresult cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    attributes->maxThreadsPerBlock = DEVICE.maxThreadsPerBlock, attributes->numRegs = 32;
    attributes->sharedSizeBytes = 0, attributes->maxDynamicSharedSizeBytes = DEVICE.sharedMemPerBlock;
    return attributes->ptxVersion = attributes->binaryVersion = 10 * DEVICE.major + DEVICE.minor, 0;
}

/* Unlike the driver, the runtime accepts a size of 0 and a null pointer. */
RUNTIME(cudaMalloc, (CUdeviceptr *address, size_t size), size ? cuMemAlloc(address, size) : (*address = 0))
RUNTIME(cudaFree, (CUdeviceptr address), address ? cuMemFree(address) : 0)
RUNTIME(cudaMallocHost, (void **address, size_t size), cuMemAllocHost(address, size ?: 1))
RUNTIME(cudaHostAlloc, (void **address, size_t size, unsigned flags), cuMemHostAlloc(address, size ?: 1, flags))
RUNTIME(cudaFreeHost, (void *address), address ? cuMemFreeHost(address) : 0)
RUNTIME(cudaMemGetInfo, (size_t *unused, size_t *total), cuMemGetInfo(unused, total))
RUNTIME(cudaMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, int kind, CUstream stream), size ? cuMemcpyAsync(to, from, size, stream) : 0)
RUNTIME(cudaMemcpy, (CUdeviceptr to, CUdeviceptr from, size_t size, int kind), cudaMemcpyAsync(to, from, size, kind, NULL))
RUNTIME(cudaMemsetAsync, (CUdeviceptr to, int value, size_t size, CUstream stream), size ? cuMemsetD8Async(to, value, size, stream) : 0)
RUNTIME(cudaMemset, (CUdeviceptr to, int value, size_t size), cudaMemsetAsync(to, value, size, NULL))

CONTROL CUresult cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
    int type = cudaMemoryTypeUnregistered;
    cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)address);
    attributes->type = type, attributes->device = 0;
    attributes->devicePointer = type == cudaMemoryTypeUnregistered ? NULL : address;
    return attributes->hostPointer = type == cudaMemoryTypeDevice ? NULL : address, 0;
}

RUNTIME(cudaStreamCreate, (CUstream *stream), cuStreamCreate(stream, 0))
RUNTIME(cudaStreamCreateWithFlags, (CUstream *stream, unsigned flags), cuStreamCreate(stream, flags))
RUNTIME(cudaStreamCreateWithPriority, (CUstream *stream, unsigned flags, int priority), cuStreamCreateWithPriority(stream, flags, priority))
RUNTIME(cudaStreamGetPriority, (CUstream stream, int *priority), *priority = 0)
RUNTIME(cudaStreamDestroy, (CUstream stream), cuStreamDestroy(stream))
RUNTIME(cudaStreamSynchronize, (CUstream stream), cuStreamSynchronize(stream))
RUNTIME(cudaStreamQuery, (CUstream stream), cuStreamSynchronize(stream)) /* all work has run already */
RUNTIME(cudaStreamWaitEvent, (CUstream stream, CUevent event, unsigned flags), cuStreamWaitEvent(stream, event, flags))
RUNTIME(cudaLaunchHostFunc, (CUstream stream, CUhostFn function, void *data), cuLaunchHostFunc(stream, function, data))

RUNTIME(cudaEventCreate, (CUevent *event), cuEventCreate(event, 0))
RUNTIME(cudaEventCreateWithFlags, (CUevent *event, unsigned flags), cuEventCreate(event, flags))
RUNTIME(cudaEventDestroy, (CUevent event), cuEventDestroy(event))
RUNTIME(cudaEventRecord, (CUevent event, CUstream stream), cuEventRecord(event, stream))
RUNTIME(cudaEventRecordWithFlags, (CUevent event, CUstream stream, unsigned flags), cuEventRecord(event, stream))
RUNTIME(cudaEventQuery, (CUevent event), cuEventQuery(event))
RUNTIME(cudaEventSynchronize, (CUevent event), cuEventSynchronize(event))
RUNTIME(cudaEventElapsedTime, (float *milliseconds, CUevent start, CUevent end), cuEventElapsedTime(milliseconds, start, end))

RUNTIME(cudaThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *mode), cuThreadExchangeStreamCaptureMode(mode))
RUNTIME(cudaStreamBeginCapture, (CUstream stream, CUstreamCaptureMode mode), cuStreamBeginCapture(stream, mode))
RUNTIME(cudaStreamEndCapture, (CUstream stream, CUgraph *graph), cuStreamEndCapture(stream, graph))
RUNTIME(cudaStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status), cuStreamIsCapturing(stream, status))
RUNTIME(cudaStreamGetCaptureInfo,
        (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **tips, const CUgraphEdgeData **data, size_t *count),
        cuStreamGetCaptureInfo(stream, status, id, graph, tips, data, count))
RUNTIME(cudaStreamGetCaptureInfo_v2,
        (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **tips, size_t *count),
        cuStreamGetCaptureInfo(stream, status, id, graph, tips, NULL, count))

RUNTIME(cudaGraphGetNodes, (CUgraph graph, CUgraphNode *nodes, size_t *count), cuGraphGetNodes(graph, nodes, count))
RUNTIME(cudaGraphDestroy, (CUgraph graph), cuGraphDestroy(graph))
RUNTIME(cudaGraphInstantiate, (CUgraphExec *executable, CUgraph graph, cuuint64_t flags), cuGraphInstantiateWithFlags(executable, graph, flags))
RUNTIME(cudaGraphInstantiateWithFlags, (CUgraphExec *executable, CUgraph graph, cuuint64_t flags), cuGraphInstantiateWithFlags(executable, graph, flags))
RUNTIME(cudaGraphLaunch, (CUgraphExec executable, CUstream stream), cuGraphLaunch(executable, stream))
RUNTIME(cudaGraphExecDestroy, (CUgraphExec executable), cuGraphExecDestroy(executable))
RUNTIME(cudaUserObjectCreate, (CUuserObject *object, void *data, CUhostFn destroy, unsigned count, unsigned flags), cuUserObjectCreate(object, data, destroy, count, flags))
RUNTIME(cudaUserObjectRelease, (CUuserObject object, unsigned count), cuUserObjectRelease(object, count))
RUNTIME(cudaGraphRetainUserObject, (CUgraph graph, CUuserObject object, unsigned count, unsigned flags), cuGraphRetainUserObject(graph, object, count, flags))
