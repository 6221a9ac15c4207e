/* Plain C, so that NVRTC can build these for a GPU and a C compiler for the simulated driver. */
#ifndef KERNEL
#define KERNEL extern "C" __global__ void
#endif
#define EACH(i, n) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += gridDim.x * blockDim.x)

KERNEL negate(float *out, const float *in, int n) { EACH(i, n) out[i] = -in[i]; }

KERNEL square(float *out, const float *in, int n) { EACH(i, n) out[i] = in[i] * in[i]; }

KERNEL scale(float *out, const float *in, float factor, int n) { EACH(i, n) out[i] = in[i] * factor; }

KERNEL add(float *values, float amount, int n) { EACH(i, n) values[i] += amount; }

KERNEL total(float *out, const float *in, int stride, int n) {
    EACH(first, 1) {
        out[first] = 0;
        for (int i = 0; i < n; i++) out[first] += in[i * stride];
    }
}

KERNEL spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
