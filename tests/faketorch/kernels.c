/* PyTorch's kernels. They compute nothing, but each has its true name, grid and arguments.
 * The code that nvcc generates registers every kernel under the address of a host stub, and launches it by that. */
#include "runtime.h"

typedef struct { struct CUfunc_st function; const void *stub; const char *fatbin; } Kernel;
typedef struct { int magic, version; const char *fatbin; } FatbinWrapper;
typedef struct { Dim grid, block; size_t shared; CUstream stream; } Configuration; /* as cudaLaunchConfig_t begins */

enum { SLOT_BITS = 18, SLOTS = 1 << SLOT_BITS };
static Kernel kernels[SLOTS]; /* a hash table, by stub */
static __thread Configuration pending[8];
static __thread int depth;

void compute_nothing(void **arguments) {}

static Kernel *slot_of(const void *stub) {
    size_t at = (size_t)stub * 0x9E3779B97F4A7C15ul >> (64 - SLOT_BITS);
    while (kernels[at].stub && kernels[at].stub != stub) at = (at + 1) % SLOTS;
    return &kernels[at];
}

CONTROL FatbinWrapper *__cudaRegisterFatBinary(FatbinWrapper *wrapper) { return wrapper; }
CONTROL void __cudaRegisterFatBinaryEnd(FatbinWrapper *wrapper) {}
CONTROL void __cudaUnregisterFatBinary(FatbinWrapper *wrapper) {}
CONTROL void __cudaRegisterVar(FatbinWrapper *wrapper) {}
CONTROL bool __cudaInitModule(FatbinWrapper *wrapper) { return true; }
CONTROL CUresult __cudaGetKernel(const void **kernel, const void *stub) { return *kernel = stub, 0; }

CONTROL void __cudaRegisterFunction(FatbinWrapper *wrapper, const void *stub, const char *name) {
    *slot_of(stub) = (Kernel){{name, compute_nothing, ""}, stub, wrapper->fatbin};
}

CONTROL CUresult __cudaPushCallConfiguration(Dim grid, Dim block, size_t shared, CUstream stream) {
    return pending[depth++] = (Configuration){grid, block, shared, stream}, 0;
}

CONTROL CUresult __cudaPopCallConfiguration(Dim *grid, Dim *block, size_t *shared, CUstream *stream) {
    Configuration top = pending[--depth];
    return *grid = top.grid, *block = top.block, *shared = top.shared, *stream = top.stream, 0;
}

static CUresult launch(const void *stub, Configuration c, void **arguments) {
    Kernel *kernel = slot_of(stub);
    if (kernel->stub && !kernel->function.layout) kernel->function.layout = layout_in(kernel->fatbin, kernel->function.name);
    if (!kernel->function.layout) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    return cuLaunchKernel(&kernel->function, c.grid.x, c.grid.y, c.grid.z, c.block.x, c.block.y, c.block.z, c.shared, c.stream, arguments, NULL);
}

#define LAUNCHER(name) \
    RUNTIME(name, (const void *stub, Dim grid, Dim block, void **arguments, size_t shared, CUstream stream), \
            launch(stub, (Configuration){grid, block, shared, stream}, arguments))
LAUNCHER(cudaLaunchKernel) LAUNCHER(__cudaLaunchKernel) LAUNCHER(cudaLaunchCooperativeKernel)
RUNTIME(cudaLaunchKernelExC, (const Configuration *configuration, const void *stub, void **arguments), launch(stub, *configuration, arguments))

CONTROL CUresult cudaFuncSetAttribute(const void *stub, int attribute, int value) { return 0; }
CONTROL CUresult cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return *blocks = 2, 0; }
CONTROL CUresult cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 2, 0; }
