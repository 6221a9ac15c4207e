/* Executables, and the running of work. */
#include "fake.h"

Tracer fake_tracer;
typeof(fake_on_kernel) fake_on_kernel;
typeof(fake_on_copy) fake_on_copy;
typeof(fake_on_fill) fake_on_fill;
CUresult device_fault;
static unsigned last_correlation;

/* Run `call`, the function itself, between CUPTI's two callbacks. Calls inside those get none. */
static __thread bool is_traced;
#define TRACE(callback_id, call, ...) if (fake_tracer.called && !is_traced) { \
        void (*called)(unsigned, void **, CUresult *) = fake_tracer.called, *parameters[] = {__VA_ARGS__}; \
        is_traced = true, called(callback_id, parameters, NULL); \
        CUresult status = call; \
        return called(callback_id, parameters, &status), is_traced = false, status; \
    }

typedef struct { unsigned executable, correlation; } Launch;
static CUresult run(Work *work, Launch launch, unsigned number);

static bool runs_latest_first;
CONTROL void fake_run_latest_first(bool on) { runs_latest_first = on; }

/* Latest first is as far from the order of their capture as the edges allow, so that a missing edge shows. */
static CUresult run_by_edges(CUgraph graph, Launch launch) {
    CUresult status = 0;
    int *waits = calloc(graph->nodes.count + 1, sizeof *waits);
    for (size_t i = 0; i < graph->edges.count; i++) waits[graph->edges.items[i].to->position]++;
    for (size_t left = graph->nodes.count; left && !status; left--) {
        size_t next = runs_latest_first ? graph->nodes.count - 1 : 0;
        while (next < graph->nodes.count && waits[next]) next += runs_latest_first ? -1 : 1;
        if (next >= graph->nodes.count) return free(waits), misuse("a graph with a cycle");
        CUgraphNode node = graph->nodes.items[next];
        waits[next] = -1, status = run(&node->work, launch, node->local_id);
        for (size_t i = 0; i < graph->edges.count; i++) waits[graph->edges.items[i].to->position] -= graph->edges.items[i].from == node;
    }
    return free(waits), status;
}

static CUresult run_graph(CUgraph graph, Launch launch) {
    if (graph && (runs_latest_first || graph->has_backward_edge)) return run_by_edges(graph, launch);
    for (size_t i = 0; graph && i < graph->nodes.count; i++) TRY(run(&graph->nodes.items[i]->work, launch, graph->nodes.items[i]->local_id));
    return 0;
}

static CUresult run_conditional(Work *work, Launch launch) {
    unsigned value = work->conditional.handle - 1;
    launch.correlation = 0;
    switch (work->conditional.type) {
        case CU_GRAPH_COND_TYPE_IF: return run_graph(work->bodies[!value], launch);
        case CU_GRAPH_COND_TYPE_SWITCH: return value < MOST_BODIES ? run_graph(work->bodies[value], launch) : 0;
        default: return value ? CUDA_ERROR_NOT_SUPPORTED : 0; /* the loop could never end */
    }
}

CUresult run_plain(Work *work) { return run(work, (Launch){0, ++last_correlation}, 0); }

static CUresult run(Work *work, Launch launch, unsigned number) {
    if (device_fault || work->is_disabled) return 0;
    if (fake_tracer.ran && work->type <= CU_GRAPH_NODE_TYPE_MEMSET)
        fake_tracer.ran(work, (unsigned long long)launch.executable << 32 | number, launch.correlation);
    CUDA_MEMCPY3D *copy = &work->copy;
    CUDA_MEMSET_NODE_PARAMS *fill = &work->fill;
    switch (work->type) {
        case CU_GRAPH_NODE_TYPE_KERNEL: return run_kernel(work);
        case CU_GRAPH_NODE_TYPE_GRAPH: return run_graph(work->bodies[0], launch);
        case CU_GRAPH_NODE_TYPE_CONDITIONAL: return run_conditional(work, launch);
        case CU_GRAPH_NODE_TYPE_HOST: return work->host.fn(work->host.userData), 0;
        case CU_GRAPH_NODE_TYPE_MEMCPY:
            TRY(check_range(copy->srcDevice, copy->WidthInBytes) ?: check_range(copy->dstDevice, copy->WidthInBytes));
            memmove((void *)copy->dstDevice, (void *)copy->srcDevice, copy->WidthInBytes);
            if (fake_on_copy) fake_on_copy(copy->dstDevice, copy->srcDevice, copy->WidthInBytes);
            return 0;
        case CU_GRAPH_NODE_TYPE_MEMSET:
            TRY(check_range(fill->dst, fill->width * fill->elementSize));
            for (size_t i = 0; i < fill->width; i++) memcpy((char *)fill->dst + i * fill->elementSize, &fill->value, fill->elementSize);
            if (fake_on_fill) fake_on_fill(fill->dst, fill->width * fill->elementSize);
            return 0;
        default: return 0;
    }
}

static void number_nested(CUgraph graph, unsigned *next) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        CUgraph *bodies = graph->nodes.items[i]->work.bodies;
        int count = 0;
        for (; count < MOST_BODIES && bodies[count]; count++)
            for (size_t j = 0; j < bodies[count]->nodes.count; j++) bodies[count]->nodes.items[j]->local_id = (*next)++;
        while (count--) number_nested(bodies[count], next);
    }
}

static unsigned long long tools_id(CUgraphNode node) { return (unsigned long long)node->graph->id << 32 | node->local_id; }

static void note_origins(CUgraph copy, CUgraph graph) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        CUgraphNode node = copy->nodes.items[i], original = graph->nodes.items[i];
        node->origin = tools_id(original);
        for (int j = 0; j < MOST_BODIES && node->work.bodies[j]; j++) note_origins(node->work.bodies[j], original->work.bodies[j]);
    }
}

static Work *work_of(CUgraph copy, CUgraphNode original) {
    Work *found = NULL;
    for (size_t i = 0; !found && i < copy->nodes.count; i++) {
        CUgraphNode node = copy->nodes.items[i];
        if (node->origin == tools_id(original)) return &node->work;
        for (int j = 0; !found && j < MOST_BODIES && node->work.bodies[j]; j++) found = work_of(node->work.bodies[j], original);
    }
    return found;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    TRACE(643, cuGraphInstantiateWithFlags(executable, graph, flags), executable, graph);
    ENTER;
    NEED(graph, GRAPHS);
    TRY(unsafe_call());
    if (graph->executables++ && holds(graph, CU_GRAPH_NODE_TYPE_MEM_ALLOC)) return CUDA_ERROR_NOT_SUPPORTED;
    *executable = new_handle(EXECUTABLES, sizeof **executable);
    (*executable)->flags = flags;
    (*executable)->id = next_graph_id(), (*executable)->graph = copy_graph(graph);
    note_origins((*executable)->graph, graph);
    return number_nested((*executable)->graph, &(unsigned){graph->next_local_id}), 0;
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *executable, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params) {
    TRACE(656, cuGraphInstantiateWithParams(executable, graph, params), executable, graph);
    CUresult status = cuGraphInstantiateWithFlags(executable, graph, params->flags);
    return params->result_out = status ? CUDA_GRAPH_INSTANTIATE_ERROR : CUDA_GRAPH_INSTANTIATE_SUCCESS, status;
}

#define ON_EXECUTABLE ENTER; NEED(executable, EXECUTABLES)

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    TRACE(514, cuGraphLaunch(executable, stream), executable, stream);
    ON_EXECUTABLE;
    return outside_capture(stream) ?: run_graph(executable->graph, (Launch){executable->id, ++last_correlation});
}

CONTROL bool fake_uses_priorities(CUgraphExec executable) { return executable->flags & CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY; }

CUresult cuGraphExecGetFlags(CUgraphExec executable, cuuint64_t *flags) {
    ON_EXECUTABLE;
    return *flags = executable->flags & ~CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY, 0; /* as the real one */
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) { ON_EXECUTABLE; return outside_capture(stream); }

#define ON_WORK(is_allowed) \
    ON_EXECUTABLE; \
    NEED(node, NODES); \
    Work *work = work_of(executable->graph, node); \
    if (!work || !(is_allowed)) return CUDA_ERROR_INVALID_VALUE

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *params) {
    TRACE(692, cuGraphExecKernelNodeSetParams(executable, node, params), executable, node, (void *)params);
    ON_WORK(work->type == CU_GRAPH_NODE_TYPE_KERNEL);
    return replace_kernel(work, params);
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_MEMCPY3D *copy, CUcontext context) {
    TRACE(562, cuGraphExecMemcpyNodeSetParams(executable, node, copy, context), executable, node, (void *)copy);
    ON_WORK(work->type == CU_GRAPH_NODE_TYPE_MEMCPY && copy->WidthInBytes && copy->Height <= 1 && copy->Depth <= 1);
    if (copy->srcMemoryType != work->copy.srcMemoryType || copy->dstMemoryType != work->copy.dstMemoryType) return CUDA_ERROR_INVALID_VALUE;
    return work->copy = *copy, 0;
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context) {
    TRACE(563, cuGraphExecMemsetNodeSetParams(executable, node, fill, context), executable, node, (void *)fill);
    ON_WORK(work->type == CU_GRAPH_NODE_TYPE_MEMSET && fill->width && fill->height == work->fill.height);
    return work->fill = *fill, 0;
}

CUresult cuGraphExecNodeSetParams(CUgraphExec executable, CUgraphNode node, CUgraphNodeParams *params) {
    TRACE(714, cuGraphExecNodeSetParams(executable, node, params), executable, node, params);
    switch (params->type) { /* each of these structs begins as the older one does */
        case CU_GRAPH_NODE_TYPE_KERNEL: return cuGraphExecKernelNodeSetParams(executable, node, (void *)&params->kernel);
        case CU_GRAPH_NODE_TYPE_MEMCPY: return cuGraphExecMemcpyNodeSetParams(executable, node, &params->memcpy.copyParams, NULL);
        case CU_GRAPH_NODE_TYPE_MEMSET: return cuGraphExecMemsetNodeSetParams(executable, node, (void *)&params->memset, NULL);
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuGraphNodeSetEnabled(CUgraphExec executable, CUgraphNode node, unsigned enabled) {
    TRACE(650, cuGraphNodeSetEnabled(executable, node, enabled), executable, node, (void *)(size_t)enabled);
    ON_WORK(work->type <= CU_GRAPH_NODE_TYPE_MEMSET);
    if (device_is_busy && !enabled && fake_tracer.ran) fake_tracer.lose_times(); /* A real GPU does so now and then. */
    return work->is_disabled = !enabled, 0;
}

CUresult cuGraphNodeGetEnabled(CUgraphExec executable, CUgraphNode node, unsigned *enabled) {
    ON_WORK(work->type <= CU_GRAPH_NODE_TYPE_MEMSET);
    return *enabled = !work->is_disabled, 0;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    TRACE(516, cuGraphExecDestroy(executable), executable);
    ENTER_CLEANUP;
    NEED(executable, EXECUTABLES);
    TRY(unsafe_call());
    return free_graph(executable->graph), free_handle(executable), 0;
}

static Nodes dependencies(CUgraph graph, CUgraphNode node) {
    Nodes found = {0};
    bool *is_awaited = calloc(graph->nodes.count + 1, 1);
    for (size_t i = 0; i < graph->edges.count; i++) {
        is_awaited[graph->edges.items[i].from->position] = true;
        if (graph->edges.items[i].to == node) PUSH(found, graph->edges.items[i].from);
    }
    for (size_t i = 0; !node && i < graph->nodes.count; i++) /* with no node, the sinks */
        if (!is_awaited[i]) PUSH(found, graph->nodes.items[i]);
    return free(is_awaited), found;
}

static CUgraphExecUpdateResult pair_graphs(CUgraph old, CUgraph new, bool renumber, CUgraphNode *culprit);

/* Nodes are paired by walking back from the sinks. */
static CUgraphExecUpdateResult pair(CUgraph old, CUgraph new, CUgraphNode a, CUgraphNode b, CUgraphNode *partners, bool renumber, CUgraphNode *culprit) {
    CUgraphExecUpdateResult result = 0;
    if (a) {
        if (partners[b->position]) return partners[b->position] == a ? 0 : CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
        partners[b->position] = a;
        if (renumber) b->local_id = a->local_id, b->origin = a->origin, b->work.is_disabled = a->work.is_disabled;
        if (a->work.type != b->work.type) return *culprit = b, CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
        if (a->work.address != b->work.address) return *culprit = b, CU_GRAPH_EXEC_UPDATE_ERROR_NOT_SUPPORTED;
        for (int i = 0; !result && i < MOST_BODIES && a->work.bodies[i]; i++) result = pair_graphs(a->work.bodies[i], b->work.bodies[i], renumber, culprit);
    }
    Nodes left = dependencies(old, a), right = dependencies(new, b);
    if (left.count != right.count) *culprit = b, result = CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    for (size_t i = 0; !result && i < left.count; i++) result = pair(old, new, left.items[i], right.items[i], partners, renumber, culprit);
    return free(left.items), free(right.items), result;
}

static CUgraphExecUpdateResult pair_graphs(CUgraph old, CUgraph new, bool renumber, CUgraphNode *culprit) {
    if (!new || old->nodes.count != new->nodes.count) return CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    CUgraphNode *partners = calloc(new->nodes.count + 1, sizeof *partners);
    CUgraphExecUpdateResult result = pair(old, new, NULL, NULL, partners, renumber, culprit);
    return free(partners), result;
}

CUresult cuGraphExecUpdate(CUgraphExec executable, CUgraph graph, CUgraphExecUpdateResultInfo *info) {
    TRACE(696, cuGraphExecUpdate(executable, graph, info), executable, graph);
    ON_EXECUTABLE;
    NEED(graph, GRAPHS);
    *info = (CUgraphExecUpdateResultInfo){0};
    if ((info->result = pair_graphs(executable->graph, graph, false, &info->errorNode))) return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
    CUgraph copy = copy_graph(graph);
    pair_graphs(executable->graph, copy, true, &info->errorNode);
    return free_graph(executable->graph), executable->graph = copy, 0;
}
