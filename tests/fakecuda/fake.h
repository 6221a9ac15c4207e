/* A simulated libcuda.so.1. All work runs at once, on the host. It is built against NVIDIA's cuda.h. */
#pragma once
#pragma GCC visibility push(default) /* PyTorch and tests/faketorch link against the driver's functions */
#include <cuda.h>
#pragma GCC visibility pop
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define CONTROL __attribute__((visibility("default")))
#define MOST_ARGUMENTS 4
#define MOST_BODIES 4
#define COPIES_SIZE 336

typedef enum { GRAPHS, EXECUTABLES, EVENTS, ALLOCATIONS, CAPTURES, STREAMS, NODES, KINDS } Kind;

typedef struct Handle { struct Handle *next_free; Kind kind; bool alive; } Handle;
#define LIST(type) struct { type *items; size_t count, room; }
#define PUSH(list, item) do { \
        if ((list).count == (list).room) \
            (list).items = realloc((list).items, ((list).room = 2 * (list).room + 4) * sizeof *(list).items); \
        (list).items[(list).count++] = (item); \
    } while (0)
typedef LIST(CUgraphNode) Nodes;

typedef struct { unsigned offset, size; } Parameter;

struct CUfunc_st {
    const char *name;
    void (*run)(void **arguments);
    const char *parameters; /* one letter each: p is a pointer, l has 8 bytes, c is the copies, and the rest have 4 */
    const Parameter *layout; /* instead, for a compiled kernel: any parameters, and then one of size 0 */
};

enum { MOST_ATTRIBUTES = 19, ATTRIBUTE_SIZE = sizeof(CUaccessPolicyWindow) };

typedef struct {
    CUgraphNodeType type;
    bool is_disabled; /* only in an executable */
    CUDA_KERNEL_NODE_PARAMS kernel;
    unsigned long long arguments[MOST_ARGUMENTS];
    void *copies; /* the argument of the cache's kernel, which only an executable's node is ever given */
    void **laid_out; /* the arguments of a kernel that has a layout; a node owns its copy of them */
    char attributes[MOST_ATTRIBUTES][ATTRIBUTE_SIZE];
    CUDA_MEMCPY3D copy;
    CUDA_MEMSET_NODE_PARAMS fill;
    CUDA_HOST_NODE_PARAMS host;
    CUDA_CONDITIONAL_NODE_PARAMS conditional;
    CUgraph bodies[MOST_BODIES];
    CUdeviceptr address;
    size_t size;
} Work;

struct CUgraphNode_st {
    Handle handle;
    CUgraph graph;
    unsigned local_id;
    unsigned long long origin; /* in an executable, the tools ID of the node that it was instantiated from */
    size_t position;
    Work work;
    void *argument_pointers[MOST_ARGUMENTS];
};

typedef struct { CUgraphNode from, to; CUgraphEdgeData data; } Edge;

struct CUgraph_st {
    Handle handle;
    unsigned id, next_local_id, executables;
    Nodes nodes;
    LIST(Edge) edges;
    bool has_backward_edge; /* to an earlier node, so that the nodes cannot run as they are listed */
    LIST(CUuserObject) user_objects;
};

/* The local IDs in an executable's copy of its graph are the numbers that profilers show. */
struct CUgraphExec_st { Handle handle; unsigned id, flags; CUgraph graph; };

/* Set by the simulated CUPTI. */
typedef struct {
    void (*ran)(const Work *work, unsigned long long node, unsigned correlation);
    void (*lose_times)(void); /* of the latest record */
    void (*loaded)(void *handle_and_image[2]);
    void (*called)(unsigned callback_id, void *parameters[], CUresult *status); /* NULL before the call */
} Tracer;
CONTROL extern Tracer fake_tracer;

/* Set by tests/faketorch. They are called as each kernel with a layout, each copy and each fill has run. */
CONTROL const Parameter *fake_layout_in_image(const char *image, const char *kernel);
CONTROL extern void (*fake_on_kernel)(const char *name, const Parameter *layout, void **arguments, const CUDA_KERNEL_NODE_PARAMS *launch);
CONTROL extern void (*fake_on_copy)(CUdeviceptr to, CUdeviceptr from, size_t size);
CONTROL extern void (*fake_on_fill)(CUdeviceptr to, size_t size);

/* driver.c */
extern int driver_version;
CUresult enter(const char *function, bool may_fail);
void leave(CUresult *unused);
void *new_handle(Kind kind, size_t size);
void free_handle(void *handle);
bool is_alive(void *handle, Kind kind);
CUresult misuse(const char *what);
bool has_context(void);

#define ENTER_IF(may_fail) \
    __attribute__((cleanup(leave))) CUresult injected = enter(__func__, may_fail); \
    if (injected) return injected
#define ENTER ENTER_IF(true)
#define ENTER_CLEANUP ENTER_IF(false)
#define TRY(call) do { CUresult status_ = (call); if (status_) return status_; } while (0)
#define NEED(handle, kind) if (!is_alive(handle, kind)) return misuse(__func__)

/* streams.c */
CUresult enqueue(CUstream stream, Work *work);
CUresult unsafe_call(void);
CUresult outside_capture(CUstream stream);
bool is_capturing(CUstream stream);
extern bool device_is_busy;

/* graphs.c */
unsigned next_graph_id(void);
CUgraph new_graph(void);
CUgraph copy_graph(CUgraph graph);
void free_graph(CUgraph graph);
bool holds(CUgraph graph, CUgraphNodeType type);
CUgraphNode add_node(CUgraph graph, const CUgraphNode *after, size_t count, const Work *work);

/* memory.c, kernels.c, executables.c */
CUresult check_range(CUdeviceptr address, size_t size);
CUresult kernel_work(Work *work, const CUDA_KERNEL_NODE_PARAMS *params);
CUresult replace_kernel(Work *work, const CUDA_KERNEL_NODE_PARAMS *params);
void own_arguments(Work *work);
CUresult run_kernel(Work *work);
CUresult run_plain(Work *work);
extern CUresult device_fault;
