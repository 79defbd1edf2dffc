// A CUDA driver with two cards, whose memory is the host's and whose kernels do nothing. It lets either major
// version of cuda-bindings be called for real. The tests set and read the variables.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int version = 13000, major = 9, peers = 1, query_status, launches, early_launches, graph_launches, peer_copies;
int concurrent_access = 1, contexts, priority, frees, host_frees;
int fault, handles, blocks, context_resets;  // what waits return; how many are alive; calls that must not come
uint64_t updated_node, updated_argument;
uint64_t last_node = 100;

int cuDriverGetVersion(int *out) { *out = version; return 0; }
static int succeed(void) { return 0; }
static int make(uint64_t *out) { static uint64_t next = 1000; *out = ++next; return 0; }
static int create(uint64_t *out) { handles++; return make(out); }
static int destroy(void) { handles--; return 0; }
static int reset_context(void) { context_resets++; return 0; }
static int finish(void) { return fault; }
static int retain(uint64_t *out) { contexts++; return make(out); }
static int count(int *out) { *out = 2; return 0; }
static int device(int *out, int index) { *out = index; return 0; }
static int name(char *out) { strcpy(out, "Mock GPU"); return 0; }
static int uuid(char *out, int card) { for (int n = 0; n < 16; n++) out[n] = 16 * n + card; return 0; }
static int total(size_t *out) { *out = 1ull << 33; return 0; }
static int attribute(int *out, int which, int card) {
    const int values[128] = {
        [1] = 1024, [8] = 48 << 10, [10] = 32, [16] = 2, [31] = 1, [32] = 1, [33] = 0x3b + card, [36] = 2619000,
        [37] = 5120, [38] = 50 << 20, [39] = 2048, [75] = major, [83] = 1, [89] = concurrent_access, [95] = 1,
        [97] = 227 << 10,
    };
    *out = values[which];
    return 0;
}
static int allocate(void **out, size_t size) { return (*out = size >> 32 ? NULL : aligned_alloc(256, size)) ? !++blocks : 2; }
static int release(void *address) { frees++, blocks--; free(address); return 0; }
static int release_host(void *address) { host_frees++, blocks--; free(address); return 0; }
static int mapped(void **out, void *address) { *out = address; return 0; }
static int memory_info(size_t *spare, size_t *whole) { *spare = 16 << 20; return total(whole); }
static int urgent_stream(uint64_t *out, unsigned flags, int asked) { priority = asked; return create(out); }
static int elapsed(float *out) { *out = 250; return 0; }
static int copy(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
static int can_access(int *out) { *out = peers; return 0; }
static int copy_peer(void *to, void *here, void *from, void *there, size_t size) {
    peer_copies++;
    return copy(to, from, size);
}
static int query(void) { return fault ? fault : query_status; }
static int launch(void) { launches++, last_node++; return 0; }
static int launch_early(void) { early_launches++; return launch(); }
static int launch_graph(void) { graph_launches++; return 0; }
static int end_capture(void *stream, uint64_t *out) { return create(out); }
static int capture_info_12(void *stream, int *status, void *id, void *graph, uint64_t **nodes, size_t *size) {
    *status = 1, *nodes = &last_node, *size = 1;
    return 0;
}
static int capture_info_13(void *stream, int *status, void *id, void *graph, uint64_t **nodes, void **edges, size_t *size) {
    static uint64_t edge;
    *edges = &edge;
    return capture_info_12(stream, status, id, graph, nodes, size);
}
static int update(void *graph, uint64_t node, struct { void *function; unsigned shape[7]; uint64_t **arguments; } *p) {
    updated_node = node, updated_argument = p->arguments[0][0];
    return 0;
}

int cuGetProcAddress_v2(const char *symbol, void **out, int since, uint64_t flags, int *found) {
    const struct { const char *symbol; void *function; } table[] = {
        {"cuGetProcAddress", cuGetProcAddress_v2}, {"cuDriverGetVersion", cuDriverGetVersion},
        {"cuDeviceGetCount", count}, {"cuDeviceGet", device},
        {"cuDeviceGetName", name}, {"cuDeviceTotalMem", total}, {"cuDeviceGetAttribute", attribute},
        {"cuDevicePrimaryCtxRetain", retain}, {"cuStreamCreate", create}, {"cuEventCreate", create},
        {"cuModuleLoadData", create}, {"cuModuleGetFunction", make}, {"cuGraphInstantiateWithFlags", create},
        {"cuMemAlloc", allocate}, {"cuMemHostAlloc", allocate}, {"cuMemcpyHtoDAsync", copy}, {"cuMemcpyDtoHAsync", copy},
        {"cuDeviceCanAccessPeer", can_access}, {"cuMemcpyPeerAsync", copy_peer}, {"cuEventQuery", query},
        {"cuLaunchKernel", launch}, {"cuLaunchKernelEx", launch_early},
        {"cuGraphLaunch", launch_graph}, {"cuStreamEndCapture", end_capture},
        {"cuStreamGetCaptureInfo", since < 12030 ? (void *)capture_info_12 : (void *)capture_info_13},
        {"cuGraphExecKernelNodeSetParams", update}, {"cuMemAllocManaged", allocate}, {"cuMemFree", release},
        {"cuMemFreeHost", release_host}, {"cuMemHostGetDevicePointer", mapped}, {"cuMemGetInfo", memory_info},
        {"cuStreamCreateWithPriority", urgent_stream}, {"cuEventElapsedTime", elapsed}, {"cuEventSynchronize", finish},
        {"cuStreamDestroy", destroy}, {"cuEventDestroy", destroy}, {"cuModuleUnload", destroy}, {"cuGraphDestroy", destroy},
        {"cuGraphExecDestroy", destroy}, {"cuDevicePrimaryCtxReset", reset_context}, {"cuCtxDestroy", reset_context},
        {"cuDevicePrimaryCtxRelease", reset_context}, {"cuDeviceGetUuid", uuid},
    };
    *out = succeed;
    for (size_t n = 0; n < sizeof table / sizeof *table; n++)
        if (!strcmp(symbol, table[n].symbol)) *out = table[n].function;
    if (found) *found = 0;
    return 0;
}
