// A mock libcuda with five GPUs that run no kernel, and a subset of the symbols of CUDA 12.0. Like the real driver, it
// checks that each stream and kernel belongs to the current context.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The low byte of every handle is its device's context, which is the ordinal plus one.
typedef uintptr_t Handle;
enum { OK, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801 };

static const struct {
    const char* name;
    int major, minor, has_memory_pools;
} GPUS[] = {{"First", 8, 0, 1}, {"Second", 8, 0, 1}, {"Volta", 7, 0, 1}, {"Future", 99, 9, 1}, {"Virtual", 7, 5, 0}};
// Tests read these: the live blocks of `cuMemAlloc`, and the dynamic shared memory of the last launch.
_Atomic int mock_unpooled_block_count, mock_launch_shared_bytes;
static _Thread_local Handle current;
static _Atomic Handle next_handle_id = 1, next_address = 1 << 24;

static int check_context(Handle handle) { return current && handle % 256 == current ? OK : INVALID_CONTEXT; }
static int check_pool_support(void) { return current && GPUS[current - 1].has_memory_pools ? OK : NOT_SUPPORTED; }
static int create_handle(Handle* handle) { return check_context(*handle = next_handle_id++ << 8 | current); }
static int allocate(Handle* address, size_t bytes) {
    *address = (next_address += bytes / 256 * 256 + 256) - (bytes / 256 * 256 + 256);
    return check_context(current);
}

int cuInit(void) { return OK; }
int cuDriverGetVersion(int* version) { return *version = atoi(getenv("MOCK_DRIVER_VERSION")), OK; }
int cuGetErrorName(int error, const char** name) { return *name = "mock", OK; }
int cuGetErrorString(int error, const char** text) { return *text = "mock", OK; }
// NVRTC calls it whenever it finds a driver.
int cuGetExportTable(void) { return NOT_SUPPORTED; }
int cuDeviceGetCount(int* count) { return *count = sizeof GPUS / sizeof *GPUS, OK; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, OK; }
int cuDeviceGetName(char* name, int capacity, int device) { return strncpy(name, GPUS[device].name, capacity), OK; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = 1ull << 34, OK; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum { MAJOR = 75, MINOR = 76, SHARED_MEMORY = 97, MEMORY_POOLS = 115 };
    *value = attribute == MAJOR           ? GPUS[device].major
             : attribute == MINOR         ? GPUS[device].minor
             : attribute == MEMORY_POOLS  ? GPUS[device].has_memory_pools
             : attribute == SHARED_MEMORY ? 163 << 10
                                          : 8;
    return OK;
}

int cuDevicePrimaryCtxRetain(Handle* context, int device) { return *context = device + 1, OK; }
int cuDevicePrimaryCtxRelease_v2(void) { return OK; }
int cuCtxGetCurrent(Handle* context) { return *context = current, OK; }
int cuCtxSetCurrent(Handle context) { return current = context, OK; }
int cuCtxSynchronize(void) { return check_context(current); }

int cuStreamCreate(Handle* stream) { return create_handle(stream); }
int cuStreamDestroy_v2(Handle stream) { return check_context(stream); }
int cuStreamSynchronize(Handle stream) { return check_context(stream); }
int cuStreamWaitEvent(Handle stream) { return check_context(stream); }
int cuEventCreate(Handle* event) { return create_handle(event); }
int cuEventDestroy_v2(Handle event) { return check_context(event); }
int cuEventRecord(Handle event, Handle stream) { return check_context(event) | check_context(stream); }
int cuEventSynchronize(Handle event) { return check_context(event); }

int cuMemPoolCreate(Handle* pool) { return create_handle(pool) | check_pool_support(); }
int cuMemPoolSetAttribute(Handle pool) { return check_context(pool); }
int cuMemAlloc_v2(Handle* address, size_t bytes) { return mock_unpooled_block_count++, allocate(address, bytes); }
int cuMemAllocFromPoolAsync(Handle* address, size_t bytes, Handle pool, Handle stream) {
    return allocate(address, bytes) | check_context(pool) | check_context(stream);
}
int cuMemHostAlloc(void** address, size_t bytes) { return *address = calloc(bytes, 1), check_context(current); }
int cuMemFreeHost(void* address) { return free(address), OK; }
int cuMemFree_v2(void) { return mock_unpooled_block_count--, OK; }
int cuMemFreeAsync(Handle address, Handle stream) { return check_context(stream); }
int cuMemsetD8Async(Handle destination, char byte, size_t bytes, Handle stream) { return check_context(stream); }
int cuMemcpyAsync(Handle destination, Handle source, size_t bytes, Handle stream) { return check_context(stream); }

int cuModuleLoadData(Handle* module) { return create_handle(module); }
int cuModuleGetFunction(Handle* function, Handle module) { return check_context(*function = module); }
int cuFuncGetAttribute(int* threads, int attribute, Handle function) { return *threads = 256, check_context(function); }
int cuFuncSetAttribute(Handle function) { return check_context(function); }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Handle function) {
    return *blocks = 2, check_context(function);
}
int cuLaunchKernel(Handle function, int x, int y, int z, int tx, int ty, int tz, int shared_bytes, Handle stream) {
    mock_launch_shared_bytes = shared_bytes;
    return check_context(function) | check_context(stream);
}

int cuStreamGetCaptureInfo_v2(Handle stream, int* status) { return *status = 0, check_context(stream); }
int cuGraphCreate(Handle* graph) { return create_handle(graph); }
int cuGraphAddKernelNode_v2(Handle* node, Handle graph, Handle* dependencies, size_t count, Handle* function) {
    return create_handle(node) | check_context(graph) | check_context(*function);
}
int cuGraphAddMemsetNode(Handle* node, Handle graph, Handle* dependencies, size_t count, void* params, Handle context) {
    return create_handle(node) | check_context(graph) | check_context(context);
}
int cuGraphAddMemcpyNode(Handle* node, Handle graph, Handle* dependencies, size_t count, void* params, Handle context) {
    return create_handle(node) | check_context(graph) | check_context(context);
}
int cuGraphInstantiateWithFlags(Handle* executable, Handle graph) { return check_context(*executable = graph); }
int cuGraphLaunch(Handle executable, Handle stream) { return check_context(executable) | check_context(stream); }
int cuGraphExecDestroy(Handle executable) { return check_context(executable); }
int cuGraphDestroy(Handle graph) { return check_context(graph); }
