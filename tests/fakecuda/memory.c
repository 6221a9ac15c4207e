/* Memory, fills and copies. Freed blocks are poisoned, reused, and reported when work touches them. */
#include <sys/mman.h>

#include "fake.h"

#define ARENA (1ul << 34)
#define MOST_POISONED (1ul << 18) /* PyTorch's blocks are large, and its kernels never touch them */
#define UNBACKED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

typedef struct { Handle *handle; char *data; size_t size; CUmemorytype type; bool of_graph; unsigned long long id; } Block;

static LIST(Block) blocks;
static int the_pool;

static Block *block_at(CUdeviceptr address) {
    for (size_t i = 0; i < blocks.count; i++)
        if (address - (CUdeviceptr)blocks.items[i].data < blocks.items[i].size) return &blocks.items[i];
    return NULL;
}

static bool is_mapped(Block *block) { return block && (block->handle || block->of_graph); }

CUresult check_range(CUdeviceptr address, size_t size) {
    Block *block = block_at(address);
    if (!block || (is_mapped(block) && address + size <= (CUdeviceptr)block->data + block->size)) return 0;
    return misuse("device work");
}

static CUresult allocate(CUdeviceptr *address, size_t size, CUmemorytype type) {
    if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT;
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    size = (size + 511) / 512 * 512;
    Block *block = NULL;
    for (size_t i = 0; i < blocks.count && !block; i++)
        if (!is_mapped(&blocks.items[i]) && blocks.items[i].size == size) block = &blocks.items[i];
    if (!block) {
        static char *arena, *unused;
        if (!arena) arena = unused = mmap((void *)0x500000000000, ARENA, PROT_READ | PROT_WRITE, UNBACKED, -1, 0);
        if (arena == MAP_FAILED || size > (size_t)(arena + ARENA - unused)) return CUDA_ERROR_OUT_OF_MEMORY;
        PUSH(blocks, ((Block){NULL, unused, size}));
        unused += size;
        block = &blocks.items[blocks.count - 1];
    }
    block->handle = new_handle(ALLOCATIONS, sizeof(Handle)), block->type = type;
    static unsigned long long latest_id;
    block->id = ++latest_id;
    return *address = (CUdeviceptr)block->data, 0;
}

static CUresult release(CUdeviceptr address) {
    Block *block = block_at(address);
    if (!is_mapped(block)) return misuse("a free");
    memset(block->data, 0xFF, block->size < MOST_POISONED ? block->size : MOST_POISONED);
    if (block->handle) free_handle(block->handle);
    return block->handle = NULL, 0;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { ENTER; return unsafe_call() ?: allocate(address, size, CU_MEMORYTYPE_DEVICE); }
CUresult cuMemAllocHost(void **address, size_t size) { ENTER; return unsafe_call() ?: allocate((CUdeviceptr *)address, size, CU_MEMORYTYPE_HOST); }
CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) { return cuMemAllocHost(address, size); }
CUresult cuMemFree(CUdeviceptr address) { ENTER_CLEANUP; return unsafe_call() ?: release(address); }
CUresult cuMemFreeHost(void *address) { return cuMemFree((CUdeviceptr)address); }
CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) { return *pool = (CUmemoryPool)&the_pool, 0; }
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) { return *(cuuint64_t *)value = 0, 0; }
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) { return 0; }

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
    ENTER;
    TRY(allocate(address, size, CU_MEMORYTYPE_DEVICE));
    if (!is_capturing(stream)) return 0;
    Block *block = block_at(*address); /* a graph's memory keeps its address for good */
    free_handle(block->handle);
    block->handle = NULL, block->of_graph = true;
    return enqueue(stream, &(Work){CU_GRAPH_NODE_TYPE_MEM_ALLOC, .address = *address, .size = size});
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
    return cuMemAllocAsync(address, size, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    ENTER_CLEANUP;
    if (!is_capturing(stream)) return release(address);
    if (!block_at(address) || !block_at(address)->of_graph) return CUDA_ERROR_INVALID_VALUE;
    return enqueue(stream, &(Work){CU_GRAPH_NODE_TYPE_MEM_FREE, .address = address});
}

CUresult cuMemGetInfo(size_t *unused, size_t *total) { return *unused = *total = ARENA, 0; }
/* The real driver refuses some addresses that it has freed, so here none comes back. */
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) { return mprotect((void *)address, size, PROT_NONE); }
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *kind, unsigned long long flags) { return *handle = 1, 0; }
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return 0; }
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) { return mprotect((void *)address, size, PROT_READ | PROT_WRITE); }
CUresult cuMemUnmap(CUdeviceptr address, size_t size) { ENTER_CLEANUP; *block_at(address) = blocks.items[blocks.count - 1]; return blocks.count--, 0; }

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr wanted, unsigned long long flags) {
    return *address = (CUdeviceptr)mmap((void *)wanted, size, PROT_NONE, UNBACKED, -1, 0), 0;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER;
    PUSH(blocks, ((Block){NULL, (char *)address, size, CU_MEMORYTYPE_DEVICE, true}));
    return 0;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    ENTER;
    Block *block = block_at(address);
    return is_mapped(block) ? *base = (CUdeviceptr)block->data, *size = block->size, 0 : CUDA_ERROR_NOT_FOUND;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER_CLEANUP;
    Block *block = block_at(address);
    if (!is_mapped(block)) return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID) return *(unsigned long long *)value = block->id, 0;
    return *(int *)value = attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? block->type : 0, 0;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address) {
    for (unsigned i = 0; i < count; i++)
        if (cuPointerGetAttribute(values[i], attributes[i], address)) *(int *)values[i] = 0;
    return 0;
}

static Work copy(CUdeviceptr to, CUdeviceptr from, size_t size) {
    return (Work){CU_GRAPH_NODE_TYPE_MEMCPY, .copy = {
        .srcMemoryType = CU_MEMORYTYPE_UNIFIED, .srcDevice = from, .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
        .dstDevice = to, .WidthInBytes = size, .Height = 1, .Depth = 1}};
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    ENTER;
    Work work = copy(to, from, size);
    work.copy.srcMemoryType = work.copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    return enqueue(stream, &work);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    ENTER;
    Work work = copy(to, from, size);
    return enqueue(stream, &work);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { return cuMemcpyAsync(to, (CUdeviceptr)from, size, NULL); }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return cuMemcpyAsync((CUdeviceptr)to, from, size, NULL); }

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
    ENTER;
    return enqueue(stream, &(Work){CU_GRAPH_NODE_TYPE_MEMSET, .fill = {to, 0, value, 1, count, 1}});
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    ENTER;
    return enqueue(stream, &(Work){CU_GRAPH_NODE_TYPE_MEMSET, .fill = {to, 0, value, 4, count, 1}});
}
