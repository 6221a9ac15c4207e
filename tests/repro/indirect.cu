/* A kernel whose arguments show little of what it uses. The simulated driver compiles it for the host. */
#ifndef KERNEL
#define KERNEL extern "C" __global__ void
#endif

__constant__ float weight;
__device__ float launches, *bias;
__device__ float *counter = &launches; /* the loader fills this in */

KERNEL weigh(float *out, float **rows) {
    if (threadIdx.x) return;
    for (int i = 0; i < 16; i++) out[i] = rows[1][i] * weight + bias[i];
    out[0] += *counter += 1;
}
