/* Building graphs and reading them. */
#include "fake.h"

struct CUuserObject_st { void *data; CUhostFn destroy; unsigned references; };

/* Graphs and executables share one counter, which has gaps. */
unsigned next_graph_id(void) { static unsigned last; return last += 1 + last % 2; }

CONTROL void fake_set_node_type(CUgraphNode node, int type) { node->work.type = type; }

CUgraph new_graph(void) {
    CUgraph graph = new_handle(GRAPHS, sizeof *graph);
    return graph->id = next_graph_id(), graph;
}

CUgraphNode add_node(CUgraph graph, const CUgraphNode *after, size_t count, const Work *work) {
    CUgraphNode node = new_handle(NODES, sizeof *node);
    node->graph = graph, node->local_id = graph->next_local_id++, node->position = graph->nodes.count, node->work = *work;
    own_arguments(&node->work);
    PUSH(graph->nodes, node);
    for (size_t i = 0; i < count; i++) PUSH(graph->edges, ((Edge){after[i], node}));
    return node;
}

CUgraph copy_graph(CUgraph graph) {
    CUgraph copy = new_graph();
    for (size_t i = 0; i < graph->nodes.count; i++) {
        CUgraphNode node = add_node(copy, NULL, 0, &graph->nodes.items[i]->work);
        node->local_id = graph->nodes.items[i]->local_id;
        for (int j = 0; j < MOST_BODIES && node->work.bodies[j]; j++) node->work.bodies[j] = copy_graph(node->work.bodies[j]);
    }
    for (size_t i = 0; i < graph->edges.count; i++) {
        Edge edge = graph->edges.items[i];
        PUSH(copy->edges, ((Edge){copy->nodes.items[edge.from->position], copy->nodes.items[edge.to->position], edge.data}));
    }
    for (size_t i = 0; i < graph->user_objects.count; i++) cuGraphRetainUserObject(copy, graph->user_objects.items[i], 1, 0);
    copy->has_backward_edge = graph->has_backward_edge;
    return copy->next_local_id = graph->next_local_id, copy;
}

static void free_node(CUgraphNode node) {
    for (int i = 0; i < MOST_BODIES && node->work.bodies[i]; i++) free_graph(node->work.bodies[i]);
    free(node->work.copies), free(node->work.laid_out);
    free_handle(node);
}

void free_graph(CUgraph graph) {
    for (size_t i = graph->nodes.count; i--;) free_node(graph->nodes.items[i]);
    for (size_t i = 0; i < graph->user_objects.count; i++) cuUserObjectRelease(graph->user_objects.items[i], 1);
    free(graph->nodes.items), free(graph->edges.items), free(graph->user_objects.items);
    free_handle(graph);
}

bool holds(CUgraph graph, CUgraphNodeType type) {
    for (size_t i = 0; i < graph->nodes.count; i++)
        if (graph->nodes.items[i]->work.type == type) return true;
    return false;
}

CUresult cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy, unsigned references, unsigned flags) {
    *object = malloc(sizeof **object);
    return **object = (struct CUuserObject_st){data, destroy, references}, 0;
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
    if (!(object->references -= count)) object->destroy(object->data), free(object);
    return 0;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
    for (unsigned i = 0; i < count; i++) PUSH(graph->user_objects, object);
    return object->references += flags & CU_GRAPH_USER_OBJECT_MOVE ? 0 : count, 0;
}

CUresult cuGraphReleaseUserObject(CUgraph graph, CUuserObject object, unsigned count) {
    for (size_t i = graph->user_objects.count, left = count; left && i--;)
        if (graph->user_objects.items[i] == object) graph->user_objects.items[i] = graph->user_objects.items[--graph->user_objects.count], left--;
    return cuUserObjectRelease(object, count);
}

#define ON_GRAPH ENTER; NEED(graph, GRAPHS)
#define ON_NODE ENTER; NEED(node, NODES)
#define ON_NODE_OF(kind) ON_NODE; if (node->work.type != CU_GRAPH_NODE_TYPE_##kind) return CUDA_ERROR_INVALID_VALUE

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) { ENTER; return *graph = new_graph(), 0; }
CUresult cuGraphDestroy(CUgraph graph) { ENTER_CLEANUP; NEED(graph, GRAPHS); return free_graph(graph), 0; }

CUresult cuGraphClone(CUgraph *copy, CUgraph graph) {
    ON_GRAPH;
    if (holds(graph, CU_GRAPH_NODE_TYPE_MEM_ALLOC) || holds(graph, CU_GRAPH_NODE_TYPE_CONDITIONAL)) return CUDA_ERROR_NOT_SUPPORTED;
    return *copy = copy_graph(graph), 0;
}

CUresult cuGraphDestroyNode(CUgraphNode node) {
    ON_NODE;
    CUgraph graph = node->graph;
    size_t kept = 0;
    for (size_t i = 0; i < graph->edges.count; i++)
        if (graph->edges.items[i].from != node && graph->edges.items[i].to != node) graph->edges.items[kept++] = graph->edges.items[i];
    graph->edges.count = kept, graph->nodes.count--;
    for (size_t i = node->position; i < graph->nodes.count; i++) (graph->nodes.items[i] = graph->nodes.items[i + 1])->position = i;
    return free_node(node), 0;
}

CUresult cuGraphAddEmptyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count) {
    ON_GRAPH;
    return *node = add_node(graph, after, count, &(Work){CU_GRAPH_NODE_TYPE_EMPTY}), 0;
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, const CUDA_KERNEL_NODE_PARAMS *params) {
    ON_GRAPH;
    Work work;
    TRY(kernel_work(&work, params));
    return *node = add_node(graph, after, count, &work), 0;
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, const CUDA_MEMCPY3D *copy, CUcontext context) {
    ON_GRAPH;
    return *node = add_node(graph, after, count, &(Work){CU_GRAPH_NODE_TYPE_MEMCPY, .copy = *copy}), 0;
}

CUresult cuGraphAddMemsetNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context) {
    ON_GRAPH;
    return *node = add_node(graph, after, count, &(Work){CU_GRAPH_NODE_TYPE_MEMSET, .fill = *fill}), 0;
}

CUresult cuGraphAddChildGraphNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, CUgraph child) {
    ON_GRAPH;
    NEED(child, GRAPHS);
    return *node = add_node(graph, after, count, &(Work){CU_GRAPH_NODE_TYPE_GRAPH, .bodies = {copy_graph(child)}}), 0;
}

/* No simulated kernel sets a condition, so a handle is just its default value, plus one. */
CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle *handle, CUgraph graph, CUcontext context, unsigned value, unsigned flags) {
    return *handle = value + 1, 0;
}

CUresult cuGraphAddNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *data, size_t count, CUgraphNodeParams *params) {
    ON_GRAPH;
    if (params->type == CU_GRAPH_NODE_TYPE_KERNEL) return cuGraphAddKernelNode(node, graph, after, count, (void *)&params->kernel);
    if (params->type == CU_GRAPH_NODE_TYPE_MEMCPY) return cuGraphAddMemcpyNode(node, graph, after, count, &params->memcpy.copyParams, NULL);
    if (params->type == CU_GRAPH_NODE_TYPE_MEMSET) return cuGraphAddMemsetNode(node, graph, after, count, (void *)&params->memset, NULL);
    if (params->type != CU_GRAPH_NODE_TYPE_CONDITIONAL || params->conditional.size > MOST_BODIES) return CUDA_ERROR_NOT_SUPPORTED;
    *node = add_node(graph, after, count, &(Work){params->type, .conditional = params->conditional});
    for (unsigned i = 0; i < params->conditional.size; i++) (*node)->work.bodies[i] = new_graph();
    return params->conditional.phGraph_out = (*node)->work.bodies, 0;
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, const CUgraphEdgeData *data, size_t count) {
    ON_GRAPH;
    for (size_t i = 0; i < count; i++) {
        if (from[i] == to[i]) return CUDA_ERROR_INVALID_VALUE;
        graph->has_backward_edge |= from[i]->position > to[i]->position;
        PUSH(graph->edges, ((Edge){from[i], to[i], data ? data[i] : (CUgraphEdgeData){0}}));
    }
    return 0;
}

CUresult cuGraphRemoveDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, const CUgraphEdgeData *data, size_t count) {
    ON_GRAPH;
    Edge *edges = graph->edges.items;
    for (size_t i = 0; i < count; i++) {
        size_t at = 0;
        while (at < graph->edges.count && (edges[at].from != from[i] || edges[at].to != to[i])) at++;
        if (at == graph->edges.count) return CUDA_ERROR_INVALID_VALUE;
        memmove(edges + at, edges + at + 1, (--graph->edges.count - at) * sizeof *edges);
    }
    return 0;
}

static CUresult list_nodes(CUgraph graph, bool roots_only, CUgraphNode *nodes, size_t *count) {
    if (nodes && !*count) return CUDA_ERROR_INVALID_VALUE;
    bool *waits = calloc(graph->nodes.count + 1, 1);
    size_t found = 0;
    for (size_t i = 0; roots_only && i < graph->edges.count; i++) waits[graph->edges.items[i].to->position] = true;
    for (size_t i = 0; i < graph->nodes.count && (!nodes || found < *count); i++)
        if (!waits[i] && (found++, nodes)) nodes[found - 1] = graph->nodes.items[i];
    return free(waits), *count = found, 0;
}

static CUresult list_edges(CUgraph graph, CUgraphNode source, CUgraphNode target, CUgraphNode *from, CUgraphNode *to, CUgraphEdgeData *data, size_t *count) {
    size_t found = 0;
    if ((from || to) && !*count) return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < graph->edges.count && (!(from || to) || found < *count); i++) {
        Edge edge = graph->edges.items[i];
        if ((source && edge.from != source) || (target && edge.to != target)) continue;
        if ((from || to) && !data && edge.data.type) return CUDA_ERROR_LOSSY_QUERY;
        if (from) from[found] = edge.from;
        if (to) to[found] = edge.to;
        if (data) data[found] = edge.data;
        found++;
    }
    return *count = found, 0;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) { ON_GRAPH; return list_nodes(graph, false, nodes, count); }
CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) { ON_GRAPH; return list_nodes(graph, true, nodes, count); }
CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode *from, CUgraphNode *to, CUgraphEdgeData *data, size_t *count) { ON_GRAPH; return list_edges(graph, NULL, NULL, from, to, data, count); }
CUresult cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode *from, CUgraphEdgeData *data, size_t *count) { ON_NODE; return list_edges(node->graph, NULL, node, from, NULL, data, count); }
CUresult cuGraphNodeGetDependentNodes(CUgraphNode node, CUgraphNode *to, CUgraphEdgeData *data, size_t *count) { ON_NODE; return list_edges(node->graph, node, NULL, NULL, to, data, count); }
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) { ON_NODE; return *type = node->work.type, 0; }
CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D *copy) { ON_NODE_OF(MEMCPY); return *copy = node->work.copy, 0; }
CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS *fill) { ON_NODE_OF(MEMSET); return *fill = node->work.fill, 0; }
CUresult cuGraphMemFreeNodeGetParams(CUgraphNode node, CUdeviceptr *address) { ON_NODE_OF(MEM_FREE); return *address = node->work.address, 0; }
CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph *child) { ON_NODE_OF(GRAPH); return *child = node->work.bodies[0], 0; }
CUresult cuGraphKernelNodeGetAttribute(CUgraphNode node, CUkernelNodeAttrID attribute, CUkernelNodeAttrValue *value) {
    ON_NODE_OF(KERNEL);
    return attribute >= (int)MOST_ATTRIBUTES ? CUDA_ERROR_INVALID_VALUE : (memcpy(value, node->work.attributes[attribute], ATTRIBUTE_SIZE), 0);
}

CUresult cuGraphKernelNodeSetParams(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *params) {
    ON_NODE_OF(KERNEL);
    return replace_kernel(&node->work, params);
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID attribute, const CUkernelNodeAttrValue *value) {
    ON_NODE_OF(KERNEL);
    return attribute >= (int)MOST_ATTRIBUTES ? CUDA_ERROR_INVALID_VALUE : (memcpy(node->work.attributes[attribute], value, ATTRIBUTE_SIZE), 0);
}

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS *params) {
    ON_NODE_OF(MEM_ALLOC);
    return *params = (CUDA_MEM_ALLOC_NODE_PARAMS){.bytesize = node->work.size, .dptr = node->work.address}, 0;
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *params) {
    ON_NODE_OF(KERNEL);
    for (int i = 0; i < MOST_ARGUMENTS; i++) node->argument_pointers[i] = &node->work.arguments[i];
    static char no_copies[COPIES_SIZE];
    if (!node->work.kernel.func->run) node->argument_pointers[0] = no_copies;
    return *params = node->work.kernel, params->kernelParams = node->work.laid_out ?: node->argument_pointers, 0;
}

CUresult cuGraphNodeGetParams(CUgraphNode node, CUgraphNodeParams *params) {
    ON_NODE_OF(CONDITIONAL);
    params->type = node->work.type, params->conditional = node->work.conditional;
    return params->conditional.phGraph_out = node->work.bodies, 0;
}

/* The simulated CUPTI calls these directly, whichever version the driver poses as. */
CONTROL CUresult cuGraphGetId(CUgraph graph, unsigned *id) { ON_GRAPH; return *id = graph->id, 0; }
CONTROL CUresult cuGraphExecGetId(CUgraphExec executable, unsigned *id) { ENTER; NEED(executable, EXECUTABLES); return *id = executable->id, 0; }
CONTROL CUresult cuGraphNodeGetToolsId(CUgraphNode node, unsigned long long *id) { ON_NODE; return *id = (unsigned long long)node->graph->id << 32 | node->local_id, 0; }
CUresult cuGraphNodeGetLocalId(CUgraphNode node, unsigned *id) { ON_NODE; return *id = node->local_id, 0; }
CUresult cuGraphNodeGetContainingGraph(CUgraphNode node, CUgraph *graph) { ON_NODE; return *graph = node->graph, 0; }
