/* The example kernels, compiled for the host. A library's image is ignored: kernels are found by name. */
#include "fake.h"

static const struct { int x; } blockIdx = {0}, blockDim = {1}, gridDim = {1}, threadIdx = {0};
static long long clock64(void) { static long long now; return now += 1ll << 40; }

#define KERNEL static void
#include "../../examples/kernels.cu"
#define __constant__ static
#define __device__ static
#include "../repro/indirect.cu"

#define ARG(type, index) (*(type *)a[index])
static void run_negate(void **a) { negate(ARG(float *, 0), ARG(float *, 1), ARG(int, 2)); }
static void run_square(void **a) { square(ARG(float *, 0), ARG(float *, 1), ARG(int, 2)); }
static void run_scale(void **a) { scale(ARG(float *, 0), ARG(float *, 1), ARG(float, 2), ARG(int, 3)); }
static void run_add(void **a) { add(ARG(float *, 0), ARG(float, 1), ARG(int, 2)); }
static void run_total(void **a) { total(ARG(float *, 0), ARG(float *, 1), ARG(int, 2), ARG(int, 3)); }
static void run_spin(void **a) { spin(ARG(long long, 0)); }
static void run_weigh(void **a) { weigh(ARG(float *, 0), ARG(float **, 1)); }
static void run_nothing(void **a) {}

static struct CUfunc_st KERNELS[] = {
    {"negate", run_negate, "ppi"}, {"square", run_square, "ppi"}, {"scale", run_scale, "ppfi"},
    {"add", run_add, "pfi"}, {"total", run_total, "ppii"}, {"spin", run_spin, "l"},
    {"weigh", run_weigh, "pp"}, {"graphkit_copy", NULL, "c"}, {"graphkit_copy_many", NULL, ""},
};

static size_t size_of(char parameter) { return parameter == 'c' ? COPIES_SIZE : strchr("pl", parameter) ? 8 : 4; }

CUresult kernel_work(Work *work, const CUDA_KERNEL_NODE_PARAMS *params) {
    CUfunction function = params->func ?: (CUfunction)params->kern;
    if (!params->gridDimX || !params->blockDimX) return CUDA_ERROR_INVALID_VALUE;
    *work = (Work){CU_GRAPH_NODE_TYPE_KERNEL, .kernel = *params};
    work->kernel.func = function, work->kernel.kern = (CUkernel)function;
    work->attributes[CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE][0] = CU_CLUSTER_SCHEDULING_POLICY_SPREAD;
    work->attributes[CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP][1] = 1;
    if (function->layout) work->laid_out = params->kernelParams;
    for (size_t i = 0; function->run && function->parameters[i]; i++)
        memcpy(&work->arguments[i], params->kernelParams[i], size_of(function->parameters[i]));
    return 0;
}

static size_t count_of(const Parameter *layout) { return layout->size ? 1 + count_of(layout + 1) : 0; }

/* The copy is one block: a pointer to each argument, and then their bytes. */
void own_arguments(Work *work) {
    if (!work->laid_out) return;
    const Parameter *layout = work->kernel.func->layout;
    size_t count = count_of(layout), size = count ? layout[count - 1].offset + layout[count - 1].size : 1;
    void **copy = malloc(count * sizeof *copy + size);
    for (size_t i = 0; i < count; i++) copy[i] = memcpy((char *)(copy + count) + layout[i].offset, work->laid_out[i], layout[i].size);
    work->laid_out = copy;
}

CUresult replace_kernel(Work *work, const CUDA_KERNEL_NODE_PARAMS *params) {
    Work new;
    TRY(kernel_work(&new, params));
    new.is_disabled = work->is_disabled, memcpy(new.attributes, work->attributes, sizeof new.attributes);
    own_arguments(&new);
    free(work->copies), free(work->laid_out);
    *work = new;
    if (!work->kernel.func->run) work->copies = memcpy(malloc(COPIES_SIZE), params->kernelParams[0], COPIES_SIZE);
    return 0;
}

/* The cache's own kernels. */
typedef struct { char *array, *inside, *shadow; unsigned size, width, pitch; unsigned short unit_in, unit_out; } Copy;
typedef struct { Copy *table; size_t is_after; Copy copies[]; } Batch;

static CUresult copy_one(const Copy *c, bool is_after) {
    char *to = is_after ? c->array : c->inside, *from = is_after ? c->inside : c->array;
    size_t unit = is_after ? c->unit_out : c->unit_in, span = (size_t)(c->size / c->width - 1) * c->pitch + c->width;
    TRY(check_range((CUdeviceptr)to, span) ?: check_range((CUdeviceptr)from, span) ?: check_range((CUdeviceptr)c->shadow, c->size));
    if (((size_t)to | (size_t)from | (size_t)c->shadow | c->width | c->pitch) % unit) return misuse("a misaligned copy");
    for (size_t at = 0; at < c->size; at += unit) {
        size_t offset = at / c->width * c->pitch + at % c->width;
        if (!is_after) memcpy(c->shadow + at, from + offset, unit);
        if (!is_after || !c->shadow || memcmp(c->shadow + at, from + offset, unit)) memcpy(to + offset, from + offset, unit);
    }
    return 0;
}

static CUresult copy_each(const Batch *batch, unsigned rows) {
    TRY(check_range((CUdeviceptr)batch->table, rows * sizeof(Copy)));
    if (batch->table && !batch->is_after) memcpy(batch->table, batch->copies, rows * sizeof(Copy));
    for (unsigned row = 0; row < rows; row++) {
        const Copy *c = (batch->table ?: batch->copies) + row;
        if (c->size && (batch->is_after || c->shadow)) TRY(copy_one(c, batch->is_after));
    }
    return 0;
}

CUresult run_kernel(Work *work) {
    void *arguments[MOST_ARGUMENTS];
    if (work->kernel.func->layout && fake_on_kernel) fake_on_kernel(work->kernel.func->name, work->kernel.func->layout, work->laid_out, &work->kernel);
    if (!work->kernel.func->run) return work->copies ? copy_each(work->copies, work->kernel.gridDimY) : 0;
    for (size_t i = 0; work->kernel.func->parameters[i]; i++) {
        if (work->kernel.func->parameters[i] == 'p') {
            if (work->arguments[i] < 4096) return device_fault = CUDA_ERROR_ILLEGAL_ADDRESS, 0;
            TRY(check_range(work->arguments[i], 1));
        }
        arguments[i] = &work->arguments[i];
    }
    return work->kernel.func->run(arguments), 0;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *options, void **values, unsigned count,
                           CUlibraryOption *library_options, void **library_values, unsigned library_count) {
    *library = (CUlibrary)KERNELS;
    if (fake_tracer.loaded) fake_tracer.loaded((void *[]){library, (void *)image});
    return 0;
}

CUresult cuLibraryUnload(CUlibrary library) { return 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuFuncGetModule(CUmodule *module, CUfunction function) { return *module = (CUmodule)KERNELS, 0; }
CUresult cuKernelGetLibrary(CUlibrary *library, CUkernel kernel) { return *library = (CUlibrary)KERNELS, 0; }
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) { return *function = (CUfunction)kernel, 0; }
CUresult cuFuncGetName(const char **name, CUfunction function) { ENTER; return *name = function->name, 0; }

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
#define VARIABLE(each) if (!strcmp(name, #each)) return *address = (CUdeviceptr)&each, *size = sizeof each, 0;
    VARIABLE(weight) VARIABLE(launches) VARIABLE(bias) VARIABLE(counter)
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLibraryGetGlobal(CUdeviceptr *address, size_t *size, CUlibrary library, const char *name) { return cuModuleGetGlobal(address, size, NULL, name); }

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    for (size_t i = 0; i < sizeof KERNELS / sizeof *KERNELS; i++)
        if (!strcmp(KERNELS[i].name, name)) return *kernel = (CUkernel)&KERNELS[i], 0;
    if (name[0] != 'k') return CUDA_ERROR_NOT_FOUND;
    static struct CUfunc_st numbered[256]; /* k0, k1 and so on do nothing, each under its own name */
    CUfunction function = &numbered[atoi(name + 1) % 256];
    if (!function->name) *function = (struct CUfunc_st){strdup(name), run_nothing, ""};
    return *kernel = (CUkernel)function, 0;
}

static _Thread_local const char *latest_image;
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return latest_image = image, *module = (CUmodule)KERNELS, 0; }

/* A fused kernel computes nothing here. It has the parameters of the image that was loaded just before. */
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    if (strstr(name, "graphkit_fused") != name) return cuLibraryGetKernel((CUkernel *)function, NULL, name);
    *function = malloc(sizeof **function);
    return **function = (struct CUfunc_st){strdup(name), run_nothing, "", fake_layout_in_image(latest_image, name)}, 0;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
    ENTER;
    if (function->layout && index < count_of(function->layout)) return *offset = function->layout[index].offset, *size = function->layout[index].size, 0;
    if (index >= strlen(function->parameters)) return CUDA_ERROR_INVALID_VALUE;
    *offset = *size = 0;
    for (size_t i = 0; i <= index; i++) {
        size_t end = *offset + *size;
        *size = size_of(function->parameters[i]);
        *offset = (end + *size - 1) / *size * *size;
    }
    return 0;
}

/* No real driver was at hand to say which kernels allow updates, so one does not and the rest do. */
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    ENTER;
    if (attribute != CU_FUNC_ATTRIBUTE_DEVICE_NODE_UPDATE_SUPPORTED || driver_version < 13030) return CUDA_ERROR_INVALID_VALUE;
    return *value = function->run != run_spin, 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void **arguments, void **extra) {
    return cuLaunchKernelEx(&(CUlaunchConfig){gx, gy, gz, bx, by, bz, shared, stream}, function, arguments, extra);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments, void **extra) {
    ENTER;
    Work work;
    TRY(kernel_work(&work, &(CUDA_KERNEL_NODE_PARAMS){function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX,
                                                      c->blockDimY, c->blockDimZ, c->sharedMemBytes, arguments}));
    for (unsigned i = 0; i < c->numAttrs; i++)
        if (c->attrs[i].id < (int)MOST_ATTRIBUTES) memcpy(work.attributes[c->attrs[i].id], &c->attrs[i].value, ATTRIBUTE_SIZE);
    if (!function->run && !is_capturing(c->hStream)) work.copies = arguments[0];
    return enqueue(c->hStream, &work);
}
