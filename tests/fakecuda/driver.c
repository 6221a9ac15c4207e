/* Entry points, handles, the one device, and the controls that tests use. */
#include <pthread.h>
#include <stdio.h>

#include "fake.h"

int driver_version = 13030;
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Handle *free_handles[KINDS];
static long live[KINDS], misuses;
static struct { char name[64]; long skip; CUresult code; } failure;
static __thread CUcontext context_stack[16];
static __thread int context_depth;
static int the_context;

CONTROL long fake_live(Kind kind) { return live[kind]; }
CONTROL long fake_misuses(void) { return misuses; }

/* Fail one call of `name` ("" is any), after `skip` good ones. Returns whether the last one is still due. */
CONTROL bool fake_fail(const char *name, long skip, CUresult code) {
    bool was_due = failure.code;
    snprintf(failure.name, sizeof failure.name, "%s", name);
    failure.skip = skip, failure.code = code;
    return was_due;
}

CUresult enter(const char *function, bool may_fail) {
    pthread_mutex_lock(&lock);
    if (!failure.code || !may_fail) return 0;
    size_t length = strcspn(function, "_");
    if (*failure.name && (strlen(failure.name) != length || strncmp(failure.name, function, length))) return 0;
    if (failure.skip--) return 0;
    CUresult code = failure.code;
    failure.code = 0;
    return code;
}

void leave(CUresult *unused) { pthread_mutex_unlock(&lock); }

/* The address that was freed last comes back first, as on the real driver. */
void *new_handle(Kind kind, size_t size) {
    Handle *handle = free_handles[kind];
    if (handle) free_handles[kind] = handle->next_free;
    handle = memset(handle ?: malloc(size), 0, size);
    handle->kind = kind, handle->alive = true;
    live[kind]++;
    return handle;
}

void free_handle(void *pointer) {
    Handle *handle = pointer;
    handle->alive = false, handle->next_free = free_handles[handle->kind];
    free_handles[handle->kind] = handle;
    live[handle->kind]--;
}

bool is_alive(void *handle, Kind kind) { return handle && ((Handle *)handle)->alive && ((Handle *)handle)->kind == kind; }

/* Here the real driver could crash or corrupt memory. */
CUresult misuse(const char *what) {
    fprintf(stderr, "simulated driver: use after free in %s\n", what);
    misuses++;
    return CUDA_ERROR_INVALID_VALUE;
}

bool has_context(void) { return context_stack[context_depth]; }

/* NVRTC takes a driver that exports this name for a real one, and crashes on its missing private tables. */
__asm__(".hidden cuInit");
CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDriverGetVersion(int *version) { return *version = driver_version, 0; }
CUresult cuDeviceGetCount(int *count) { return *count = 1, 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = 0, ordinal ? CUDA_ERROR_INVALID_DEVICE : 0; }
CUresult cuDeviceGetName(char *name, int room, CUdevice device) { return snprintf(name, room, "simulated GPU"), 0; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { ENTER; return *bytes = 1ul << 32, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)&the_context, 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = context_stack[context_depth], 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return context_stack[context_depth] = context, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return context_stack[++context_depth] = context, 0; }
CUresult cuCtxGetDevice(CUdevice *device) { ENTER; return *device = 0, has_context() ? 0 : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }

CUresult cuCtxPopCurrent(CUcontext *context) {
    if (context) *context = context_stack[context_depth];
    return context_depth--, 0;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    ENTER;
    return *id = 1, context || has_context() ? 0 : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
           : attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED || attribute == CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING;
    return 0;
}

CUresult cuGetErrorName(CUresult code, const char **name) {
#define NAMED(error) case CUDA_ERROR_##error: return *name = "CUDA_ERROR_" #error, 0;
    switch (code) {
        NAMED(INVALID_VALUE) NAMED(NOT_INITIALIZED) NAMED(OUT_OF_MEMORY) NAMED(INVALID_CONTEXT) NAMED(ILLEGAL_STATE) NAMED(NOT_FOUND)
        NAMED(ILLEGAL_ADDRESS) NAMED(NOT_READY) NAMED(NOT_SUPPORTED) NAMED(STREAM_CAPTURE_UNSUPPORTED) NAMED(STREAM_CAPTURE_INVALIDATED)
        NAMED(STREAM_CAPTURE_UNJOINED) NAMED(STREAM_CAPTURE_IMPLICIT) NAMED(GRAPH_EXEC_UPDATE_FAILURE)
        default: return *name = "CUDA_ERROR_UNKNOWN", 0;
    }
}

CUresult cuGetErrorString(CUresult code, const char **text) { return *text = "simulated", 0; }

static CUresult not_simulated(void) { return CUDA_ERROR_NOT_SUPPORTED; }

/* Before CUDA 12.3 these took no edge data, and cuda-bindings 12 still asks for them in that form. */
#define PLAIN(name) static CUresult plain_##name
PLAIN(cuStreamGetCaptureInfo)(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **tips, size_t *count) { return cuStreamGetCaptureInfo(stream, status, id, graph, tips, NULL, count); }
PLAIN(cuStreamUpdateCaptureDependencies)(CUstream stream, CUgraphNode *tips, size_t count, unsigned flags) { return cuStreamUpdateCaptureDependencies(stream, tips, NULL, count, flags); }
PLAIN(cuGraphAddNode)(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, CUgraphNodeParams *params) { return cuGraphAddNode(node, graph, after, NULL, count, params); }
PLAIN(cuGraphAddDependencies)(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count) { return cuGraphAddDependencies(graph, from, to, NULL, count); }
PLAIN(cuGraphRemoveDependencies)(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count) { return cuGraphRemoveDependencies(graph, from, to, NULL, count); }
PLAIN(cuGraphGetEdges)(CUgraph graph, CUgraphNode *from, CUgraphNode *to, size_t *count) { return cuGraphGetEdges(graph, from, to, NULL, count); }
PLAIN(cuGraphNodeGetDependencies)(CUgraphNode node, CUgraphNode *from, size_t *count) { return cuGraphNodeGetDependencies(node, from, NULL, count); }
PLAIN(cuGraphNodeGetDependentNodes)(CUgraphNode node, CUgraphNode *to, size_t *count) { return cuGraphNodeGetDependentNodes(node, to, NULL, count); }

#define EDGES(name) {#name, 12030, name}, {#name, 0, plain_##name},
#define NO(name) {#name, 0, not_simulated},
#define SINCE(version, name) {#name, version, name},
#define F(name) {#name, 0, name},
static const struct { const char *name; int since; void *function; } FUNCTIONS[] = {
    F(cuInit) F(cuDriverGetVersion) F(cuGetProcAddress) F(cuGetErrorName) F(cuGetErrorString)
    F(cuDeviceGetCount) F(cuDeviceGet) F(cuDeviceGetName) F(cuDeviceTotalMem) F(cuDeviceGetAttribute)
    F(cuDevicePrimaryCtxRetain) F(cuDevicePrimaryCtxRelease) F(cuCtxGetCurrent) F(cuCtxSetCurrent)
    F(cuCtxPushCurrent) F(cuCtxPopCurrent) F(cuCtxGetDevice) F(cuCtxGetId) F(cuCtxSynchronize)
    F(cuCtxGetStreamPriorityRange) F(cuDevicePrimaryCtxGetState)
    F(cuStreamCreate) F(cuStreamCreateWithPriority) F(cuStreamDestroy) F(cuStreamSynchronize) F(cuStreamWaitEvent)
    F(cuStreamGetCtx) F(cuStreamGetFlags) F(cuStreamBeginCapture) F(cuStreamEndCapture) F(cuStreamIsCapturing)
    EDGES(cuStreamGetCaptureInfo)
    F(cuStreamBeginCaptureToGraph) EDGES(cuStreamUpdateCaptureDependencies) F(cuThreadExchangeStreamCaptureMode)
    F(cuLaunchHostFunc)
    F(cuEventCreate) F(cuEventDestroy) F(cuEventRecord) F(cuEventQuery) F(cuEventSynchronize) F(cuEventElapsedTime)
    F(cuMemAlloc) F(cuMemFree) F(cuMemHostAlloc) F(cuMemAllocHost) F(cuMemFreeHost) F(cuMemAllocAsync)
    F(cuMemAllocFromPoolAsync) F(cuMemFreeAsync) F(cuDeviceGetMemPool) F(cuMemPoolGetAttribute)
    F(cuMemPoolSetAttribute) F(cuPointerGetAttribute) F(cuPointerGetAttributes) F(cuMemcpyAsync) F(cuMemcpyHtoD)
    F(cuMemcpyDtoH) F(cuMemcpyDtoDAsync) F(cuMemsetD8Async) F(cuMemsetD32Async)
    F(cuLibraryLoadData) F(cuLibraryUnload) F(cuLibraryGetKernel) F(cuKernelGetFunction) F(cuFuncGetName)
    F(cuFuncGetParamInfo) F(cuFuncGetAttribute) F(cuLaunchKernel) F(cuLaunchKernelEx)
    F(cuModuleLoadData) F(cuModuleUnload) F(cuModuleGetFunction) F(cuFuncGetModule) F(cuKernelGetLibrary)
    F(cuModuleGetGlobal) F(cuLibraryGetGlobal)
    F(cuMemGetInfo) F(cuMemGetAddressRange) F(cuMemAddressReserve) F(cuMemAddressFree) F(cuMemCreate) F(cuMemRelease)
    F(cuMemMap) F(cuMemUnmap) F(cuMemSetAccess) F(cuGraphAddMemcpyNode) F(cuGraphAddMemsetNode)
    F(cuGraphCreate) F(cuGraphClone) F(cuGraphDestroy) F(cuGraphDestroyNode) F(cuGraphAddEmptyNode)
    F(cuGraphAddKernelNode) F(cuGraphAddChildGraphNode) EDGES(cuGraphAddNode) F(cuGraphConditionalHandleCreate)
    EDGES(cuGraphAddDependencies) EDGES(cuGraphRemoveDependencies) F(cuGraphGetNodes) F(cuGraphGetRootNodes) EDGES(cuGraphGetEdges)
    EDGES(cuGraphNodeGetDependencies) EDGES(cuGraphNodeGetDependentNodes) F(cuGraphNodeGetType)
    F(cuGraphKernelNodeSetParams)
    F(cuGraphKernelNodeGetParams) F(cuGraphKernelNodeGetAttribute) F(cuGraphKernelNodeSetAttribute) F(cuGraphMemcpyNodeGetParams)
    F(cuGraphMemsetNodeGetParams) F(cuGraphMemAllocNodeGetParams) F(cuGraphMemFreeNodeGetParams)
    F(cuGraphChildGraphNodeGetGraph) F(cuUserObjectCreate) F(cuUserObjectRelease) F(cuGraphRetainUserObject)
    F(cuGraphReleaseUserObject)
    F(cuGraphInstantiateWithFlags) F(cuGraphInstantiateWithParams) F(cuGraphLaunch) F(cuGraphUpload) F(cuGraphExecGetFlags)
    F(cuGraphExecUpdate) F(cuGraphExecKernelNodeSetParams) F(cuGraphExecDestroy)
    F(cuGraphExecMemcpyNodeSetParams) F(cuGraphExecMemsetNodeSetParams) F(cuGraphExecNodeSetParams)
    F(cuGraphNodeSetEnabled) F(cuGraphNodeGetEnabled)
    SINCE(13010, cuGraphGetId) SINCE(13010, cuGraphExecGetId) SINCE(13010, cuGraphNodeGetLocalId)
    SINCE(13010, cuGraphNodeGetToolsId) SINCE(13010, cuGraphNodeGetContainingGraph) SINCE(13020, cuGraphNodeGetParams)
    /* cuda.core refuses a driver that lacks any of these. */
    NO(cuArray3DCreate) NO(cuArrayDestroy) NO(cuCtxFromGreenCtx) NO(cuDevResourceGenerateDesc)
    NO(cuGraphNodeFindInClone) NO(cuGraphNodeSetParams) NO(cuGraphicsUnmapResources) NO(cuGraphicsUnregisterResource)
    NO(cuGreenCtxCreate) NO(cuGreenCtxDestroy) NO(cuGreenCtxStreamCreate) NO(cuIpcOpenEventHandle)
    NO(cuLibraryLoadFromFile) NO(cuLinkDestroy) NO(cuMemImportFromShareableHandle) NO(cuMemPoolCreate)
    NO(cuMemPoolDestroy) NO(cuMemPoolImportFromShareableHandle) NO(cuMemPoolImportPointer) NO(cuMemPoolSetAccess)
    NO(cuMipmappedArrayCreate) NO(cuMipmappedArrayDestroy) NO(cuMipmappedArrayGetLevel) NO(cuSurfObjectCreate)
    NO(cuSurfObjectDestroy) NO(cuTexObjectCreate) NO(cuTexObjectDestroy)
};

CONTROL CUresult cuGetProcAddress(
    const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *result) {
    *function = NULL;
    if (version > driver_version) return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < sizeof FUNCTIONS / sizeof *FUNCTIONS && !*function; i++)
        if (!strcmp(FUNCTIONS[i].name, name) && FUNCTIONS[i].since <= version) *function = FUNCTIONS[i].function;
    if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}

__attribute__((constructor)) static void pose(void) {
    if (getenv("FAKECUDA_VERSION")) driver_version = atoi(getenv("FAKECUDA_VERSION"));
}
