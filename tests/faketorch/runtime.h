/* A simulated libcudart, cuBLAS and cuBLASLt over the simulated driver, for a real PyTorch to link against.
 * The runtime's handles and error codes are the driver's, so its functions are declared with the driver's types. */
#pragma once
#include "../fakecuda/fake.h"

typedef struct { unsigned x, y, z; } Dim;

/* runtime.c */
void use_primary_context(void);
CUresult remember_error(const char *function, CUresult code);

#define RUNTIME(name, parameters, ...) \
    CONTROL CUresult name parameters { return use_primary_context(), remember_error(#name, (__VA_ARGS__)); }

/* kernels.c */
void compute_nothing(void **arguments);

/* controls.c */
void clear_stack(void);

/* images.c */
const Parameter *layout_in(const char *fatbin, const char *kernel);
