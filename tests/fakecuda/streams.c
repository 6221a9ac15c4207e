/* Streams, events and capture. */
#include <pthread.h>
#include <time.h>

#include "fake.h"

typedef struct {
    Handle handle;
    CUgraph graph;
    CUstream origin;
    pthread_t thread;
    CUstreamCaptureMode mode;
    bool invalidated, owns_graph;
} Capture;

struct CUstream_st { Handle handle; unsigned flags; Capture *capture; Nodes tips; };
struct CUevent_st { Handle handle; unsigned graph_id; Nodes tips; double milliseconds; bool is_timed; };

static LIST(CUstream) capturing;
static struct CUstream_st legacy_stream = {{.kind = STREAMS, .alive = true}};
static __thread struct CUstream_st per_thread_stream = {{.kind = STREAMS, .alive = true}};
static __thread CUstreamCaptureMode thread_mode;
bool device_is_busy;

/* While it is busy, no event has completed, and waiting for one or for a stream ends that. */
CONTROL void fake_set_busy(bool busy) { device_is_busy = busy; }

static CUresult invalidate(Capture *capture, CUresult code) { return capture->invalidated = true, code; }

static Capture *blocking_capture(void) {
    for (size_t i = 0; i < capturing.count; i++)
        if (!(capturing.items[i]->flags & CU_STREAM_NON_BLOCKING)) return capturing.items[i]->capture;
    return NULL;
}

static CUresult resolve(CUstream *stream) {
    if (*stream > CU_STREAM_PER_THREAD) return is_alive(*stream, STREAMS) ? 0 : misuse("a stream");
    *stream = *stream == CU_STREAM_PER_THREAD ? &per_thread_stream : &legacy_stream;
    return has_context() ? 0 : CUDA_ERROR_INVALID_CONTEXT;
}

static CUresult resolve_for_work(CUstream *stream) {
    TRY(resolve(stream));
    if (*stream == &legacy_stream && blocking_capture())
        return invalidate(blocking_capture(), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    return (*stream)->capture && (*stream)->capture->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : 0;
}

bool is_capturing(CUstream stream) { return !resolve(&stream) && stream->capture; }

CUresult outside_capture(CUstream stream) {
    TRY(resolve_for_work(&stream));
    return stream->capture ? invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : 0;
}

CUresult unsafe_call(void) {
    for (size_t i = 0; i < capturing.count && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED; i++) {
        Capture *capture = capturing.items[i]->capture;
        if (pthread_equal(capture->thread, pthread_self())
                ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL)
            return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return 0;
}

CUresult enqueue(CUstream stream, Work *work) {
    TRY(resolve_for_work(&stream));
    if (!stream->capture) return run_plain(work);
    CUgraphNode node = add_node(stream->capture->graph, stream->tips.items, stream->tips.count, work);
    stream->tips.count = 0;
    PUSH(stream->tips, node);
    return 0;
}

static bool contains(Nodes *nodes, CUgraphNode node) {
    for (size_t i = 0; i < nodes->count; i++)
        if (nodes->items[i] == node) return true;
    return false;
}

static void merge(Nodes *into, Nodes *from) {
    for (size_t i = 0; i < from->count; i++)
        if (!contains(into, from->items[i])) PUSH(*into, from->items[i]);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER;
    if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT;
    *stream = new_handle(STREAMS, sizeof **stream);
    return (*stream)->flags = flags, 0;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) { return cuStreamCreate(stream, flags); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { return cuDevicePrimaryCtxRetain(context, 0); }
CUresult cuStreamGetFlags(CUstream stream, unsigned *flags) { TRY(resolve(&stream)); return *flags = stream->flags, 0; }
CUresult cuStreamSynchronize(CUstream stream) { ENTER; return device_is_busy = false, outside_capture(stream) ?: unsafe_call() ?: device_fault; }

CUresult cuCtxSynchronize(void) {
    ENTER_CLEANUP;
    return capturing.count ? invalidate(capturing.items[0]->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : device_fault;
}

CUresult cuStreamDestroy(CUstream stream) {
    ENTER_CLEANUP;
    NEED(stream, STREAMS);
    if (stream->capture && stream->capture->origin == stream) return misuse("cuStreamDestroy, during a capture");
    for (size_t i = capturing.count; i--;)
        if (capturing.items[i] == stream) capturing.items[i] = capturing.items[--capturing.count];
    return free(stream->tips.items), free_handle(stream), 0;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
    ENTER;
    return enqueue(stream, &(Work){CU_GRAPH_NODE_TYPE_HOST, .host = {function, data}});
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode previous = thread_mode;
    return thread_mode = *mode, *mode = previous, 0;
}

CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *tips, const CUgraphEdgeData *data, size_t count, unsigned flags) {
    ENTER;
    TRY(resolve(&stream));
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) stream->tips.count = 0;
    return merge(&stream->tips, &(Nodes){tips, count}), 0;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    ENTER;
    return cuStreamBeginCaptureToGraph(stream, NULL, NULL, NULL, 0, mode);
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *tips, const CUgraphEdgeData *data,
                                     size_t count, CUstreamCaptureMode mode) {
    ENTER_CLEANUP;
    TRY(resolve(&stream));
    if (stream == &legacy_stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    Capture *capture = stream->capture = new_handle(CAPTURES, sizeof *capture);
    merge(&stream->tips, &(Nodes){(CUgraphNode *)tips, count});
    capture->graph = graph ?: new_graph(), capture->owns_graph = !graph;
    capture->origin = stream, capture->thread = pthread_self(), capture->mode = mode;
    PUSH(capturing, stream);
    return 0;
}

static bool has_unjoined_work(CUstream origin) {
    CUgraph graph = origin->capture->graph;
    bool *is_awaited = calloc(graph->nodes.count + 1, 1), found = false;
    for (size_t i = 0; i < graph->edges.count; i++) is_awaited[graph->edges.items[i].from->position] = true;
    for (size_t i = 0; i < graph->nodes.count; i++)
        found |= !is_awaited[i] && !contains(&origin->tips, graph->nodes.items[i]);
    return free(is_awaited), found;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    __attribute__((cleanup(leave))) CUresult status = enter(__func__, true);
    TRY(resolve(&stream));
    Capture *capture = stream->capture;
    if (!capture || capture->origin != stream) return CUDA_ERROR_ILLEGAL_STATE;
    if (capture->invalidated) status = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    else if (has_unjoined_work(stream)) status = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    for (size_t i = capturing.count; i--;) {
        CUstream member = capturing.items[i];
        if (member->capture != capture) continue;
        member->capture = NULL, member->tips.count = 0;
        capturing.items[i] = capturing.items[--capturing.count];
    }
    if (status && capture->owns_graph) free_graph(capture->graph);
    *graph = status ? NULL : capture->graph;
    return free_handle(capture), status;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                const CUgraphNode **tips, const CUgraphEdgeData **data, size_t *count) {
    static const CUgraphEdgeData ORDINARY[64];
    ENTER_CLEANUP;
    TRY(resolve(&stream));
    if (stream == &legacy_stream && blocking_capture()) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    Capture *capture = stream->capture;
    *status = !capture ? CU_STREAM_CAPTURE_STATUS_NONE
            : capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (count) *count = *status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? stream->tips.count : 0;
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return 0;
    if (id) *id = capture->graph->id;
    if (graph) *graph = capture->graph;
    if (tips) *tips = stream->tips.items;
    if (data) *data = ORDINARY;
    return 0;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return cuStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL, NULL);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER;
    *event = new_handle(EVENTS, sizeof **event);
    return (*event)->is_timed = !(flags & CU_EVENT_DISABLE_TIMING), 0;
}

/* An event that a capture has recorded is of no use outside it. */
static CUresult usable(CUevent event) { return event->graph_id ? CUDA_ERROR_INVALID_VALUE : 0; }

CUresult cuEventDestroy(CUevent event) { ENTER_CLEANUP; NEED(event, EVENTS); return free(event->tips.items), free_handle(event), 0; }
CUresult cuEventQuery(CUevent event) { ENTER; return unsafe_call() ?: usable(event) ?: device_is_busy ? CUDA_ERROR_NOT_READY : 0; }
CUresult cuEventSynchronize(CUevent event) { ENTER; return device_is_busy = false, unsafe_call() ?: usable(event); }

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    ENTER;
    TRY(usable(start) ?: usable(end));
    if (!start->is_timed || !end->is_timed) return CUDA_ERROR_INVALID_HANDLE;
    return device_is_busy ? CUDA_ERROR_NOT_READY : (*milliseconds = end->milliseconds - start->milliseconds, 0);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER;
    NEED(event, EVENTS);
    TRY(resolve_for_work(&stream));
    event->graph_id = stream->capture ? stream->capture->graph->id : 0;
    event->tips.count = 0;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return merge(&event->tips, &stream->tips), 0;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER;
    NEED(event, EVENTS);
    TRY(resolve_for_work(&stream));
    for (size_t i = 0; i < capturing.count; i++) {
        Capture *capture = capturing.items[i]->capture;
        if (capture->graph->id != event->graph_id) continue;
        if (stream == &legacy_stream) return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        if (stream->capture && stream->capture != capture) return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
        if (!stream->capture) PUSH(capturing, stream);
        stream->capture = capture;
        return merge(&stream->tips, &event->tips), 0;
    }
    return usable(event);
}
