/* cuBLAS and cuBLASLt. Every product is one kernel, which is given the operands and the workspace.
 * Its grid is the shape of the result, so that a list of launches tells one product from another. */
#include <stdint.h>

#include "runtime.h"

enum { NOT_INITIALIZED = 1, EXECUTION_FAILED = 13, BIAS_POINTER = 8, HEURISTIC_RESULT_SIZE = 96 };

typedef struct { CUstream stream; void *workspace; int math_mode, pointer_mode; } Blas;
typedef struct { void *bias; uint64_t rows, columns; } Descriptor; /* of a product, a matrix or a preference */
typedef struct { void *result, *a, *b, *addend, *bias, *workspace; } Operands;

static int multiply(CUstream stream, Dim shape, Operands o) {
    static const Parameter LAYOUT[] = {{0, 8}, {8, 8}, {16, 8}, {24, 8}, {32, 8}, {40, 8}, {0, 0}};
    static struct CUfunc_st kernel = {"sm90_xmma_gemm_simulated_cublas", compute_nothing, "", LAYOUT};
    void *arguments[] = {&o.result, &o.a, &o.b, &o.addend, &o.bias, &o.workspace};
    use_primary_context();
    return cuLaunchKernel(&kernel, shape.x ?: 1, shape.y, shape.z, 1, 1, 1, 0, stream, arguments, NULL) ? EXECUTION_FAILED : 0;
}

/* The real function allocates, and so fails during a capture. */
CONTROL int cublasCreate_v2(Blas **handle) {
    CUdeviceptr memory;
    use_primary_context();
    if (cuMemAlloc(&memory, 1024) ?: cuMemFree(memory)) return NOT_INITIALIZED;
    return *handle = calloc(1, sizeof **handle), 0;
}

CONTROL int cublasDestroy_v2(Blas *handle) { return free(handle), 0; }
CONTROL int cublasSetStream_v2(Blas *handle, CUstream stream) { return handle->stream = stream, handle->workspace = NULL, 0; }
CONTROL int cublasSetWorkspace_v2(Blas *handle, void *workspace, size_t size) { return handle->workspace = workspace, 0; }
CONTROL int cublasSetSmCountTarget(Blas *handle, int count) { return 0; }
CONTROL int cublasSetMathMode(Blas *handle, int mode) { return handle->math_mode = mode, 0; }
CONTROL int cublasGetMathMode(Blas *handle, int *mode) { return *mode = handle->math_mode, 0; }
CONTROL int cublasSetPointerMode_v2(Blas *handle, int mode) { return handle->pointer_mode = mode, 0; }
CONTROL int cublasGetPointerMode_v2(Blas *handle, int *mode) { return *mode = handle->pointer_mode, 0; }

/* Each list of parameters ends with the last one that is used. */
#define PRODUCT(name, shape, ...) \
    CONTROL int name(Blas *handle, __VA_ARGS__) { return multiply(handle->stream, shape, (Operands){c, a, b, .workspace = handle->workspace}); }
#define SHAPE(...) ((Dim){__VA_ARGS__})
#define GEMM int transpose_a, int transpose_b, int m, int n, int k, void *alpha
#define PLAIN(x) void *x, int ld_##x
#define TYPED(x) void *x, int type_##x, int ld_##x
#define STRIDED(kind, x) kind(x), long long stride_##x

#define PRODUCTS_OF(type) \
    PRODUCT(cublas##type##gemm_v2, SHAPE(m, n, 1), GEMM, PLAIN(a), PLAIN(b), void *beta, void *c) \
    PRODUCT(cublas##type##gemmStridedBatched, SHAPE(m, n, batch), GEMM, STRIDED(PLAIN, a), STRIDED(PLAIN, b), void *beta, STRIDED(PLAIN, c), int batch) \
    PRODUCT(cublas##type##gemv_v2, SHAPE(transpose ? n : m, 1, 1), int transpose, int m, int n, void *alpha, PLAIN(a), PLAIN(b), void *beta, void *c) \
    PRODUCT(cublas##type##dot_v2, SHAPE(1, 1, 1), int n, PLAIN(a), PLAIN(b), void *c)
PRODUCTS_OF(S)
PRODUCTS_OF(D)
PRODUCT(cublasGemmEx, SHAPE(m, n, 1), GEMM, TYPED(a), TYPED(b), void *beta, void *c)
PRODUCT(cublasSgemmEx, SHAPE(m, n, 1), GEMM, TYPED(a), TYPED(b), void *beta, void *c)
PRODUCT(cublasGemmStridedBatchedEx, SHAPE(m, n, batch), GEMM, STRIDED(TYPED, a), STRIDED(TYPED, b), void *beta, STRIDED(TYPED, c), int batch)
PRODUCT(cublasDotEx, SHAPE(1, 1, 1), int n, TYPED(a), TYPED(b), void *c)

#define DESTRUCTOR(name) CONTROL int name##Destroy(Descriptor *object) { return free(object), 0; }
#define OBJECT(name) CONTROL int name##Create(Descriptor **object) { return *object = calloc(1, sizeof **object), 0; } DESTRUCTOR(name)
OBJECT(cublasLt) OBJECT(cublasLtMatmulDesc) OBJECT(cublasLtMatmulPreference) DESTRUCTOR(cublasLtMatrixLayout)

CONTROL size_t cublasLtGetVersion(void) { return RUNTIME_VERSION / 1000 * 10000 + RUNTIME_VERSION % 1000 * 10; }
CONTROL int cublasLtMatmulPreferenceSetAttribute(Descriptor *preference, int attribute, void *value) { return 0; }
CONTROL int cublasLtMatrixLayoutSetAttribute(Descriptor *matrix, int attribute, void *value) { return 0; }

CONTROL int cublasLtMatrixLayoutCreate(Descriptor **matrix, int type, uint64_t rows, uint64_t columns) {
    *matrix = malloc(sizeof **matrix);
    return **matrix = (Descriptor){.rows = rows, .columns = columns}, 0;
}

CONTROL int cublasLtMatmulDescSetAttribute(Descriptor *product, int attribute, void **value) {
    if (attribute == BIAS_POINTER) product->bias = *value;
    return 0;
}

CONTROL int cublasLtMatmulAlgoGetHeuristic(void *handle, Descriptor *product, Descriptor *a, Descriptor *b, Descriptor *c, Descriptor *d,
                                           Descriptor *preference, int wanted, void *results, int *found) {
    return memset(results, 0, HEURISTIC_RESULT_SIZE), *found = 1, 0;
}

CONTROL int cublasLtMatmul(void *handle, Descriptor *product, void *alpha, void *a, Descriptor *of_a, void *b, Descriptor *of_b,
                           void *beta, void *c, Descriptor *of_c, void *d, Descriptor *of_d, void *algorithm, void *workspace,
                           size_t workspace_size, CUstream stream) {
    return multiply(stream, SHAPE(of_d->rows, of_d->columns, 1), (Operands){d, a, b, c, product->bias, workspace});
}
