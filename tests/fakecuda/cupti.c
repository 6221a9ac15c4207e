/* A simulated libcupti.so.13, over the simulated driver: IDs, activity records and library loads. */
#include "../../cuda_graphkit/_cupti/types.h"
#include "fake.h"

CONTROL int cuptiGetGraphId(CUgraph graph, unsigned *id) { return cuGraphGetId(graph, id); }
CONTROL int cuptiGetGraphExecId(CUgraphExec executable, unsigned *id) { return cuGraphExecGetId(executable, id); }
CONTROL int cuptiGetGraphNodeId(CUgraphNode node, unsigned long long *id) { return cuGraphNodeGetToolsId(node, id); }

typedef union { KernelRecord kernel; MemcpyRecord copy; } Activity;
static void (*give_buffer)(char **, size_t *, size_t *), (*take_buffer)(void *, unsigned, char *, size_t, size_t);
static void (*subscriber)(void *, int, unsigned, const void *);
static char *buffer;
static size_t room, used;

CONTROL int cuptiGetVersion(unsigned *version) { return *version = atoi(getenv("FAKECUPTI_VERSION") ?: "130001"), 0; }
CONTROL int cuptiSubscribe(void **handle, void *callback, void *data) { return subscriber ? CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED : (subscriber = *handle = callback, 0); }
CONTROL int cuptiUnsubscribe(void *handle) { return subscriber = NULL, fake_tracer.loaded = NULL, 0; }
CONTROL int cuptiActivityRegisterCallbacks(void *give, void *take) { return give_buffer = give, take_buffer = take, 0; }
CONTROL int cuptiActivityGetNumDroppedRecords(void *context, unsigned stream, size_t *dropped) { return *dropped = 0; }

CONTROL int cuptiActivityFlushAll(unsigned flags) {
    if (buffer) take_buffer(NULL, 0, buffer, room, used);
    return buffer = NULL, used = 0;
}

CONTROL int cuptiActivityGetNextRecord(char *data, size_t size, Activity **record) {
    *record = *record ? *record + 1 : (Activity *)data;
    return (char *)*record >= data + size;
}

/* The clock is made up: each record takes a microsecond, after a gap of a tenth. */
static void ran(const Work *work, unsigned long long node, unsigned correlation) {
    static uint64_t now = 1ull << 60;
    if (buffer && used + sizeof(Activity) > room) cuptiActivityFlushAll(0);
    if (!buffer) give_buffer(&buffer, &room, &(size_t){0});
    Activity *record = (Activity *)(buffer + used);
    used += sizeof *record, now += 1100;
    if (work->type == CU_GRAPH_NODE_TYPE_KERNEL) {
        record->kernel = (KernelRecord){CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .start = now, .end = now + 1000,
                                        .correlationId = correlation, .name = work->kernel.func->name, .graphNodeId = node};
    } else {
        record->copy = (MemcpyRecord){.start = now, .end = now + 1000, .correlationId = correlation, .graphNodeId = node};
        record->kernel.kind = work->type == CU_GRAPH_NODE_TYPE_MEMCPY ? CUPTI_ACTIVITY_KIND_MEMCPY : CUPTI_ACTIVITY_KIND_MEMSET;
    }
}

static void lose_times(void) {
    Activity *latest = used ? (Activity *)(buffer + used) - 1 : NULL;
    if (latest && latest->kernel.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) latest->kernel.start = latest->kernel.end = 0;
}

static void loaded(void *parameters[2]) {
    CUpti_CallbackData call = {CUPTI_API_EXIT, "cuLibraryLoadData", parameters, &(int){0}};
    subscriber(NULL, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLibraryLoadData, &call);
}

CONTROL int cuptiActivityEnable(int kind) { return fake_tracer.ran = ran, fake_tracer.lose_times = lose_times, 0; }
CONTROL int cuptiActivityDisable(int kind) { return fake_tracer.ran = NULL, 0; }

static void called(unsigned callback_id, void *parameters[], CUresult *status) {
    CUpti_CallbackData call = {status ? CUPTI_API_EXIT : 0, "", parameters, status};
    if (subscriber) subscriber(NULL, CUPTI_CB_DOMAIN_DRIVER_API, callback_id, &call);
}

/* Callbacks are switched in two groups: that of loads, and that of graph calls, by cuGraphLaunch's ID. */
CONTROL int cuptiEnableCallback(unsigned enable, void *handle, int domain, unsigned event) {
    if (event == CUPTI_DRIVER_TRACE_CBID_cuLibraryLoadData) fake_tracer.loaded = enable ? loaded : NULL;
    if (event == 514) fake_tracer.called = enable ? called : NULL;
    return 0;
}
