/* The log of launches, and the chosen results of reads. See controls.py.
 * The driver calls these hooks under its lock and from any thread, where Python would deadlock or be traced. */
#include <stdio.h>

#include "runtime.h"

typedef struct { void *bytes; size_t size; } Answer;

static FILE *log_file;
static LIST(Answer) answers;
static size_t next_answer;

static bool is_on_device(CUdeviceptr address) {
    int type;
    return !cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) && type == CU_MEMORYTYPE_DEVICE;
}

static void log_buffer(CUdeviceptr address) {
    unsigned long long id;
    if (address >> 32 && !cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, address)) fprintf(log_file, " %llu", id);
}

/* PyTorch leaves the unused parts of its structs uninitialised, where an earlier operator's pointers would pass for
 * this one's. Every operator asks for the current device before it builds them, and that call clears the stack. */
void clear_stack(void) {
    char below[1 << 18]; /* a kernel's arguments can take 32 KiB, and are copied from frame to frame */
    if (log_file) explicit_bzero(below, sizeof below);
}

/* Many arguments are structs, so any aligned word may be a pointer. */
static void log_kernel(const char *name, const Parameter *layout, void **arguments, const CUDA_KERNEL_NODE_PARAMS *k) {
    if (!log_file) return;
    fprintf(log_file, "%s %u %u %u %u %u %u", name, k->gridDimX, k->gridDimY, k->gridDimZ, k->blockDimX, k->blockDimY, k->blockDimZ);
    for (size_t i = 0; layout[i].size; i++)
        for (size_t word = 0; word < layout[i].size / sizeof(CUdeviceptr); word++) log_buffer(((CUdeviceptr *)arguments[i])[word]);
    fputc('\n', log_file);
}

static void log_fill(CUdeviceptr to, size_t size) {
    if (log_file) fprintf(log_file, "memset %zu 1 1 1 1 1", size), log_buffer(to), fputc('\n', log_file);
}

static void after_copy(CUdeviceptr to, CUdeviceptr from, size_t size) {
    if (log_file) fprintf(log_file, "memcpy %zu 1 1 1 1 1", size), log_buffer(to), log_buffer(from), fputc('\n', log_file);
    if (!answers.count || is_on_device(to) || !is_on_device(from)) return;
    Answer answer = answers.items[next_answer];
    for (size_t at = 0; at < size; at++) ((char *)to)[at] = ((char *)answer.bytes)[at % answer.size];
    if (next_answer + 1 < answers.count) next_answer++;
}

/* Starts a log in the file at `path`, or with null ends it. */
CONTROL void fake_log_to(const char *path) {
    if (log_file) fclose(log_file);
    log_file = path ? fopen(path, "w") : NULL;
    fake_on_kernel = log_kernel, fake_on_fill = log_fill, fake_on_copy = after_copy;
}

CONTROL void fake_add_answer(const void *bytes, size_t size) {
    PUSH(answers, ((Answer){memcpy(malloc(size), bytes, size), size}));
    fake_on_copy = after_copy;
}

CONTROL void fake_clear_answers(void) {
    while (answers.count) free(answers.items[--answers.count].bytes);
    next_answer = 0;
}
