/* The parts of CUPTI's records that we read. tests/test_abi.py compares them with each accepted release.
 * sourceGraphNodeId is there only from CUPTI 13.4. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
    CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED = 39,
    CUPTI_ACTIVITY_KIND_MEMCPY = 1,
    CUPTI_ACTIVITY_KIND_MEMSET = 2,
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL = 10,
    CUPTI_ACTIVITY_KIND_MEMCPY2 = 22,
    CUPTI_ACTIVITY_FLAG_FLUSH_FORCED = 1,
    CUPTI_API_EXIT = 1,
    CUPTI_CB_DOMAIN_DRIVER_API = 1,
    CUPTI_CB_DOMAIN_RESOURCE = 3,
    CUPTI_CBID_RESOURCE_MODULE_LOADED = 6,
    CUPTI_DRIVER_TRACE_CBID_cuModuleLoad = 18,
    CUPTI_DRIVER_TRACE_CBID_cuModuleLoadFatBinary = 21,
    CUPTI_DRIVER_TRACE_CBID_cuLibraryLoadData = 678,
};

typedef struct {
    int kind;
    char reserved0[12];
    uint64_t start, end;
    char reserved1[8];
    uint32_t deviceId, contextId, streamId;
    char reserved2[40];
    uint32_t correlationId;
    char reserved3[8];
    const char *name;
    char reserved4[32];
    uint64_t graphNodeId;
    char reserved5[88];
    uint64_t sourceGraphNodeId;
} KernelRecord;

typedef struct {
    char reserved0[16];
    uint64_t start, end;
    uint32_t deviceId, contextId, streamId, correlationId;
    char reserved1[16];
    uint64_t graphNodeId;
    char reserved2[32];
    uint64_t sourceGraphNodeId;
} MemcpyRecord;

typedef struct {
    char reserved0[16];
    uint64_t start, end;
    uint32_t deviceId, contextId, streamId;
    char reserved1[16];
    uint32_t correlationId;
    char reserved2[8];
    uint64_t graphNodeId;
} MemcpyPtoPRecord;

typedef struct {
    char reserved0[16];
    uint64_t start, end;
    uint32_t deviceId, contextId, streamId, correlationId;
    char reserved1[16];
    uint64_t graphNodeId;
    char reserved2[24];
    uint64_t sourceGraphNodeId;
} MemsetRecord;

typedef struct {
    int callbackSite;
    const char *functionName;
    const void *functionParams;
    void *functionReturnValue;
} CUpti_CallbackData;

typedef struct {
    void *reserved0[2];
    void *resourceDescriptor;
} CUpti_ResourceData;

typedef struct {
    uint32_t moduleId;
    size_t cubinSize;
    const char *pCubin;
} CUpti_ModuleResourceData;
