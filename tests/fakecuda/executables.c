/* Executables, and the running of work. */
#include "fake.h"

static CUresult run_graph(CUgraph graph) {
    for (size_t i = 0; graph && i < graph->nodes.count; i++) TRY(run(&graph->nodes.items[i]->work));
    return 0;
}

static CUresult run_conditional(Work *work) {
    unsigned value = work->conditional.handle - 1;
    switch (work->conditional.type) {
        case CU_GRAPH_COND_TYPE_IF: return run_graph(work->bodies[!value]);
        case CU_GRAPH_COND_TYPE_SWITCH: return value < MOST_BODIES ? run_graph(work->bodies[value]) : 0;
        default: return value ? CUDA_ERROR_NOT_SUPPORTED : 0; /* the loop could never end */
    }
}

CUresult run(Work *work) {
    CUDA_MEMCPY3D *copy = &work->copy;
    CUDA_MEMSET_NODE_PARAMS *fill = &work->fill;
    switch (work->type) {
        case CU_GRAPH_NODE_TYPE_KERNEL: return run_kernel(work);
        case CU_GRAPH_NODE_TYPE_GRAPH: return run_graph(work->bodies[0]);
        case CU_GRAPH_NODE_TYPE_CONDITIONAL: return run_conditional(work);
        case CU_GRAPH_NODE_TYPE_HOST: return work->host.fn(work->host.userData), 0;
        case CU_GRAPH_NODE_TYPE_MEMCPY:
            TRY(check_range(copy->srcDevice, copy->WidthInBytes) ?: check_range(copy->dstDevice, copy->WidthInBytes));
            return memmove((void *)copy->dstDevice, (void *)copy->srcDevice, copy->WidthInBytes), 0;
        case CU_GRAPH_NODE_TYPE_MEMSET:
            TRY(check_range(fill->dst, fill->width * fill->elementSize));
            for (size_t i = 0; i < fill->width; i++) memcpy((char *)fill->dst + i * fill->elementSize, &fill->value, fill->elementSize);
            return 0;
        default: return 0;
    }
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    ENTER;
    NEED(graph, GRAPHS);
    TRY(unsafe_call());
    if (graph->executables++ && holds(graph, CU_GRAPH_NODE_TYPE_MEM_ALLOC)) return CUDA_ERROR_NOT_SUPPORTED;
    *executable = new_handle(EXECUTABLES, sizeof **executable);
    return (*executable)->id = next_graph_id(), (*executable)->graph = copy_graph(graph), 0;
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *executable, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params) {
    CUresult status = cuGraphInstantiateWithFlags(executable, graph, params->flags);
    return params->result_out = status ? CUDA_GRAPH_INSTANTIATE_ERROR : CUDA_GRAPH_INSTANTIATE_SUCCESS, status;
}

#define ON_EXECUTABLE ENTER; NEED(executable, EXECUTABLES)

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) { ON_EXECUTABLE; return outside_capture(stream) ?: run_graph(executable->graph); }
CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) { ON_EXECUTABLE; return outside_capture(stream); }

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER_CLEANUP;
    NEED(executable, EXECUTABLES);
    TRY(unsafe_call());
    return free_graph(executable->graph), free_handle(executable), 0;
}

static CUgraphExecUpdateResult mismatch(CUgraph old, CUgraph new, CUgraphNode *culprit) {
    if (old->nodes.count != new->nodes.count || old->edges.count != new->edges.count) return CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    for (size_t i = 0; i < old->edges.count; i++) {
        Edge a = old->edges.items[i], b = new->edges.items[i];
        if (a.from->position != b.from->position || a.to->position != b.to->position)
            return *culprit = b.to, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    }
    for (size_t i = 0; i < old->nodes.count; i++) {
        Work *a = &old->nodes.items[i]->work, *b = &new->nodes.items[i]->work;
        if (a->type != b->type) return *culprit = new->nodes.items[i], CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
        if (a->address != b->address) return *culprit = new->nodes.items[i], CU_GRAPH_EXEC_UPDATE_ERROR_NOT_SUPPORTED;
        CUgraphExecUpdateResult inner = a->bodies[0] ? mismatch(a->bodies[0], b->bodies[0], culprit) : 0;
        if (inner) return inner;
    }
    return CU_GRAPH_EXEC_UPDATE_SUCCESS;
}

CUresult cuGraphExecUpdate(CUgraphExec executable, CUgraph graph, CUgraphExecUpdateResultInfo *info) {
    ON_EXECUTABLE;
    NEED(graph, GRAPHS);
    *info = (CUgraphExecUpdateResultInfo){0};
    if ((info->result = mismatch(executable->graph, graph, &info->errorNode))) return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
    free_graph(executable->graph);
    return executable->graph = copy_graph(graph), 0;
}
