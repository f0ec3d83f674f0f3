// The part of the CUDA driver API that mgrt calls, for two devices that the host plays.

#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "driver.h"
#include "grid.h"

struct CUctx_st {
    int major, minor, multiprocessors;
    CUresult fatal;
    size_t capacity = size_t(4) << 30, used = 0;
    std::vector<CUstream> streams;  // the first is the legacy stream, which is not ordered either
};
struct Capture {
    CUstream origin;
    bool is_relaxed, is_spoilt = false;
    std::vector<Work> work;
};
struct CUstream_st {
    CUcontext context;
    std::deque<Work> queue;
    size_t finished = 0;
    Capture* capture = nullptr;
    size_t end() const { return finished + queue.size(); }
};
// A place in a stream. An event for a whole context has one in each.
struct Mark {
    CUstream stream;
    size_t position;
};
struct CUevent_st {
    CUcontext context;
    bool timing;
    std::vector<Mark> marks;
    std::shared_ptr<std::chrono::steady_clock::time_point> time;
    int queries;
    CUstream captured_on;
};
struct CUfunc_st {
    CUcontext context;
    const Entry* entry;  // null once its module is unloaded
};
struct CUmod_st {
    CUcontext context;
    void* library;
    std::vector<CUfunction> functions;
};
struct CUgraphNode_st {
    CUgraph graph;
    size_t position;
    bool follows_previous;
    CUfunction function;  // null for a child graph
    Call call;
    std::vector<Work> child;
};
struct CUgraph_st {
    std::deque<CUgraphNode_st> nodes;
    std::vector<Work> captured;
};
struct CUgraphExec_st {
    CUgraph source;
    std::deque<CUgraphNode_st> nodes;
};

namespace {

constexpr size_t PAGE = 4096, DEVICE_PAGE = 2 << 20;
// A stream moves on for a caller that keeps asking, as a real one would have.
constexpr int PATIENCE = 100;
// Set in every device address, so that the host faults if it follows one.
constexpr long long DEVICE_BIT = 1ll << 62;

struct Block {
    size_t size;
    CUcontext context;  // null for pinned memory
};

// A page of device memory is a file, so that it can be mapped anywhere.
struct DevicePage {
    CUcontext context;
    bool mapped;
};

// Never destroyed, as the last calls may come after static destructors have run.
auto& lock = *new std::recursive_mutex;
auto& blocks = *new std::map<long long, Block>;
auto& device_pages = *new std::map<int, DevicePage>;
auto& mappings = *new std::map<CUdeviceptr, int>;
auto& calls = *new std::map<std::string, long>;
auto& objects = *new std::map<std::string, long>;
std::atomic<long> calls_to_failure;
std::atomic<long> capture_queries;  // counted apart, as they take no lock
CUresult planned_failure;
int spoilt_captures;
CUctx_st* const devices = new CUctx_st[2]{{9, 0, 132}, {8, 0, 108}};
thread_local CUcontext current;
thread_local bool in_callback;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
CUcontext executing;
bool initialised, reverse_order;
void (*resolve)(const void* image, char* path);

#define REQUIRE(condition, error) if (!(condition)) return refuse(CUDA_ERROR_##error, #condition)
// Calls are counted by their name without the suffix, such as _v2, that cuda.h may give it.
#define IN_CONTEXT                                                                 \
    std::lock_guard<std::recursive_mutex> guard(lock);                             \
    if (standin_note(std::string(__func__, std::strcspn(__func__, "_")).c_str())) { \
        return planned_failure;                                                    \
    }                                                                              \
    REQUIRE(!in_callback, NOT_PERMITTED);                                          \
    REQUIRE(current, INVALID_CONTEXT);                                             \
    if (current->fatal) return current->fatal
// A call that may wait is refused, and spoils the capture, unless it or the thread is relaxed.
#define MAY_WAIT                                                                  \
    if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED && spoil_captures(false)) \
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
#define OWNED(object) REQUIRE((object)->context == current, INVALID_CONTEXT)

CUresult refuse(CUresult error, const char* rule) {
    std::fprintf(stderr, "stand-in driver: a call broke the rule `%s`\n", rule);
    return error;
}

bool spoil_captures(bool also_relaxed) {
    bool spoilt = false;
    for (CUstream stream : current->streams) {
        Capture* capture = stream->capture;
        if (capture && (also_relaxed || !capture->is_relaxed)) spoilt = capture->is_spoilt = true;
    }
    return spoilt;
}

CUresult push(CUstream stream, Work work) {
    if (!stream->capture) return stream->queue.push_back(work), CUDA_SUCCESS;
    stream->capture->work.push_back(work);
    return stream->capture->is_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// Dirty memory, which ends as near to an inaccessible page as the driver's alignment allows.
char* map_block(size_t size) {
    const size_t span = round_up(size, PAGE);
    void* base = mmap(nullptr, span + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(base, span, PROT_READ | PROT_WRITE);
    std::memset(base, 0xFF, span);
    return static_cast<char*>(base) + span - round_up(size, 64);
}

CUresult unmap_block(long long address) {
    const auto found = blocks.find(address);
    REQUIRE(found != blocks.end(), INVALID_VALUE);
    void* base = reinterpret_cast<void*>((address & ~DEVICE_BIT) / PAGE * PAGE);
    munmap(base, round_up(found->second.size, PAGE) + PAGE);
    if (found->second.context) found->second.context->used -= found->second.size;
    blocks.erase(found);
    return CUDA_SUCCESS;
}

// Where the host keeps bytes that `context` can reach, or null if it cannot.
void* locate(long long address, size_t size, CUcontext context) {
    auto after = blocks.upper_bound(address);
    if (after == blocks.begin()) return nullptr;
    const auto& [start, block] = *--after;
    const bool reachable = !block.context || block.context == context;
    const bool inside = address - start + size <= block.size;
    return reachable && inside ? reinterpret_cast<void*>(address & ~DEVICE_BIT) : nullptr;
}

void* translate(long long address) { return locate(address, 0, executing); }

CUresult advance(const Mark& mark) {
    CUstream stream = mark.stream;
    CUresult& fatal = stream->context->fatal;
    for (; stream->finished < mark.position; stream->finished++, stream->queue.pop_front()) {
        executing = stream->context;
        if (!fatal) fatal = CUresult(stream->queue.front()());
    }
    return fatal;
}

CUresult drain(CUstream stream) { return advance({stream, stream->end()}); }

CUstream named(CUstream stream) {
    return size_t(stream) <= size_t(CU_STREAM_PER_THREAD) ? current->streams[0] : stream;
}

CUresult copy_later(CUstream stream, void* target, const void* origin, size_t size) {
    stream = named(stream);
    OWNED(stream);
    REQUIRE(target && origin, INVALID_VALUE);
    return push(stream, [=] { return std::memcpy(target, origin, size), 0; });
}

void* on_host(CUdeviceptr address) { return reinterpret_cast<void*>(address & ~DEVICE_BIT); }

void drain_all(CUcontext context) {
    for (CUstream stream : context->streams) drain(stream);
}

CUresult describe(const CUDA_KERNEL_NODE_PARAMS* given, CUgraphNode_st& node) {
    OWNED(given->func);
    REQUIRE(given->func->entry, INVALID_HANDLE);
    REQUIRE(0 < given->gridDimX && given->gridDimX <= INT_MAX, INVALID_VALUE);
    REQUIRE(0 < given->blockDimX && given->blockDimX <= 1024, INVALID_VALUE);
    REQUIRE(given->gridDimY == 1 && given->gridDimZ == 1, NOT_SUPPORTED);
    REQUIRE(given->blockDimY == 1 && given->blockDimZ == 1, NOT_SUPPORTED);
    REQUIRE(!given->sharedMemBytes && !given->extra && !given->kern && !given->ctx, NOT_SUPPORTED);
    node.function = given->func;
    node.call = {given->func->entry, given->gridDimX, given->blockDimX, {}};
    for (int i = 0; i < node.call.entry->parameter_count; i++) {
        node.call.arguments.push_back(*static_cast<long long*>(given->kernelParams[i]));
    }
    return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, const CUgraphNode_st& node) {
    stream = named(stream);
    OWNED(stream);
    if (!node.function) {
        stream->queue.insert(stream->queue.end(), node.child.begin(), node.child.end());
        return CUDA_SUCCESS;
    }
    OWNED(node.function);
    REQUIRE(node.function->entry, INVALID_HANDLE);
    const Call call = node.call;
    return push(stream, [call] { return run_grid(call, reverse_order, translate); });
}

}  // namespace

CUresult standin_enqueue(CUstream stream, Work work) {
    IN_CONTEXT;
    stream = named(stream);
    OWNED(stream);
    return push(stream, work);
}

void* standin_locate(const void* address, size_t size) {
    return locate(reinterpret_cast<long long>(address), size, executing);
}

// Calls that give something back are never made to fail, as a caller could do nothing about it.
bool standin_note(const char* name) {
    std::lock_guard<std::recursive_mutex> guard(lock);
    calls[name]++;
    for (const char* verb : {"Destroy", "Free", "Release", "Unload", "Unmap", "EndCapture", " "}) {
        if (std::strstr(name, verb)) return false;
    }
    return --calls_to_failure == 0;
}

void standin_own(const char* kind, int change) {
    std::lock_guard<std::recursive_mutex> guard(lock);
    objects[kind] += change;
}

// Controls for tests

extern "C" {
void standin_set_resolver(void (*function)(const void*, char*)) { resolve = function; }
void standin_set_reverse(int reverse) { reverse_order = reverse; }
void standin_fail(int device, int error) { devices[device].fatal = CUresult(error); }
void standin_set_capacity(int device, size_t nbytes) { devices[device].capacity = nbytes; }
void standin_spoil_captures(int count) { spoilt_captures = count; }
// Makes the call with this number fail, counted from 1. Returns whether the last plan came true.
int standin_plan_failure(long number, int error) {
    planned_failure = CUresult(error);
    return calls_to_failure.exchange(number) <= 0;
}
long standin_live(const char* kind) {
    std::lock_guard<std::recursive_mutex> guard(lock);
    objects["block"] = blocks.size();
    objects["page"] = device_pages.size();
    return objects[kind];
}
long standin_count(const char* name) {
    std::lock_guard<std::recursive_mutex> guard(lock);
    return std::strcmp(name, "capture query") ? calls[name] : capture_queries.load();
}
}

// Devices and contexts

CUresult cuInit(unsigned) {
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = 13000;
    return CUDA_SUCCESS;
}

// NVRTC probes the driver through this, and crashes if it is absent.
CUresult cuGetExportTable(const void**, const CUuuid*) {
    standin_note("export table");
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
    thread_local std::string text;
    text = "CUDA_ERROR_" + std::to_string(error);
    *name = text.c_str();
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
    *text = "from the stand-in driver";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    REQUIRE(initialised, NOT_INITIALIZED);
    *count = 2;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
    REQUIRE(initialised && 0 <= index && index < 2, INVALID_DEVICE);
    *device = index;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
    std::snprintf(name, length, "Stand-in %d", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
    const CUctx_st& gpu = devices[device];
    switch (which) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = gpu.major; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = gpu.minor; break;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = gpu.multiprocessors; break;
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    *context = &devices[device];
    if ((*context)->streams.empty()) (*context)->streams.push_back(new CUstream_st{*context});
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = current;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current = context;
    return CUDA_SUCCESS;
}

// Streams and memory

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, NOT_SUPPORTED);
    current->streams.push_back(*stream = new CUstream_st{current});
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    stream = named(stream);
    OWNED(stream);
    if (stream->capture) spoil_captures(true);
    REQUIRE(!stream->capture, STREAM_CAPTURE_UNSUPPORTED);
    MAY_WAIT;
    return drain(stream);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    REQUIRE(named(stream) == stream, STREAM_CAPTURE_UNSUPPORTED);
    OWNED(stream);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    stream->capture = new Capture{stream, mode == CU_STREAM_CAPTURE_MODE_RELAXED};
    if (spoilt_captures > 0) stream->capture->is_spoilt = spoilt_captures--;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    IN_CONTEXT;
    REQUIRE(stream->capture && stream->capture->origin == stream, ILLEGAL_STATE);
    const std::unique_ptr<Capture> capture(stream->capture);
    for (CUstream each : current->streams) {
        if (each->capture == capture.get()) each->capture = nullptr;
    }
    *graph = capture->is_spoilt ? nullptr : new CUgraph_st{{}, capture->work};
    objects["graph"] += *graph != nullptr;
    return *graph ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    capture_queries++;
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

// It takes no lock, as mgrt asks while it holds the GIL, for which a callback may be waiting.
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    REQUIRE(!in_callback, NOT_PERMITTED);
    REQUIRE(current, INVALID_CONTEXT);
    if (--calls_to_failure == 0) return planned_failure;
    capture_queries++;
    const bool is_active = named(stream)->capture;
    *status = is_active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetDevice(CUstream stream, CUdevice* device) {
    IN_CONTEXT;
    *device = named(stream)->context - devices;
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
    IN_CONTEXT;
    stream = named(stream);
    OWNED(stream);
    return push(stream, [=] {
        in_callback = true;
        function(argument);
        return in_callback = false;
    });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    IN_CONTEXT;
    *event = new CUevent_st{current, !(flags & CU_EVENT_DISABLE_TIMING)};
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    stream = named(stream);
    OWNED(stream);
    OWNED(event);
    if ((event->captured_on = stream->capture ? stream : nullptr)) return CUDA_SUCCESS;
    if (event->timing) {
        const auto time = event->time = std::make_shared<std::chrono::steady_clock::time_point>();
        stream->queue.push_back([time] { return *time = std::chrono::steady_clock::now(), 0; });
    }
    event->marks = {{stream, stream->end()}};
    event->queries = 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    IN_CONTEXT;
    REQUIRE(event->context == context, INVALID_HANDLE);
    if (spoil_captures(true)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    event->captured_on = nullptr;
    event->marks.clear();
    for (CUstream stream : context->streams) event->marks.push_back({stream, stream->end()});
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    IN_CONTEXT;
    MAY_WAIT;
    for (const Mark& mark : event->marks) advance(mark);
    return event->context->fatal;
}

CUresult cuEventQuery(CUevent event) {
    IN_CONTEXT;
    MAY_WAIT;
    if (++event->queries > PATIENCE) return cuEventSynchronize(event);
    for (const Mark& mark : event->marks) {
        if (mark.stream->finished < mark.position) return CUDA_ERROR_NOT_READY;
    }
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT;
    REQUIRE(start->time && end->time && start->context == end->context, INVALID_HANDLE);
    REQUIRE(!cuEventQuery(start) && !cuEventQuery(end), NOT_READY);
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    IN_CONTEXT;
    stream = named(stream);
    OWNED(stream);
    if (event->captured_on) {  // the stream joins that capture
        stream->capture = event->captured_on->capture;
        return CUDA_SUCCESS;
    }
    if (stream->capture) spoil_captures(true);
    REQUIRE(!stream->capture, STREAM_CAPTURE_ISOLATION);
    for (const Mark mark : event->marks) {
        if (mark.stream != stream) stream->queue.push_back([mark] { return advance(mark), 0; });
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
    IN_CONTEXT;
    *total = current->capacity;
    *available = current->capacity - std::min(current->used, current->capacity);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
    IN_CONTEXT;
    MAY_WAIT;
    REQUIRE(size > 0, INVALID_VALUE);
    if (current->used + size > current->capacity) return CUDA_ERROR_OUT_OF_MEMORY;
    current->used += size;
    *address = reinterpret_cast<long long>(map_block(size)) | DEVICE_BIT;
    blocks[*address] = {size, current};
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned flags) {
    IN_CONTEXT;
    MAY_WAIT;
    REQUIRE(size > 0, INVALID_VALUE);
    REQUIRE(flags == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP), NOT_SUPPORTED);
    *address = map_block(size);
    blocks[reinterpret_cast<long long>(*address)] = {size, nullptr};
    return CUDA_SUCCESS;
}

// Neither waits for queued work, which then finds no memory.
CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT;
    MAY_WAIT;
    return unmap_block(address);
}

CUresult cuMemFreeHost(void* address) {
    IN_CONTEXT;
    MAY_WAIT;
    return unmap_block(reinterpret_cast<long long>(address));
}

// They touch the host's memory only when the stream gets there, as they do if it is pinned.
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t size, CUstream stream) {
    IN_CONTEXT;
    return copy_later(stream, locate(target, size, current), source, size);
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t size, CUstream stream) {
    IN_CONTEXT;
    return copy_later(stream, target, locate(source, size, current), size);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    IN_CONTEXT;
    return copy_later(stream, locate(target, size, current), locate(source, size, current), size);
}

CUresult cuMemcpyPeerAsync(
    CUdeviceptr target, CUcontext to, CUdeviceptr source, CUcontext from, size_t size,
    CUstream stream
) {
    IN_CONTEXT;
    return copy_later(stream, locate(target, size, to), locate(source, size, from), size);
}

// Virtual memory, a page at a time. Unmapping does not wait for queued work either.

CUresult cuMemGetAllocationGranularity(
    size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags
) {
    *size = DEVICE_PAGE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(
    CUmemGenericAllocationHandle* page, size_t size, const CUmemAllocationProp* kind,
    unsigned long long
) {
    IN_CONTEXT;
    REQUIRE(size == DEVICE_PAGE && kind->location.id == current - devices, NOT_SUPPORTED);
    REQUIRE(kind->type == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
    REQUIRE(kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    if (current->used + size > current->capacity) return CUDA_ERROR_OUT_OF_MEMORY;
    const int file = memfd_create("device page", MFD_CLOEXEC);
    REQUIRE(file >= 0 && ftruncate(file, size) == 0, OUT_OF_MEMORY);
    current->used += size;
    device_pages[*page = file] = {current, false};
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
    IN_CONTEXT;
    REQUIRE(device_pages.count(page) && !device_pages[page].mapped, INVALID_VALUE);
    device_pages[page].context->used -= DEVICE_PAGE;
    device_pages.erase(page);
    close(page);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(
    CUdeviceptr* address, size_t size, size_t, CUdeviceptr, unsigned long long
) {
    IN_CONTEXT;
    REQUIRE(size > 0 && size % DEVICE_PAGE == 0, INVALID_VALUE);
    void* base = mmap(nullptr, size + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *address = reinterpret_cast<long long>(base) | DEVICE_BIT;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    IN_CONTEXT;
    REQUIRE(!mappings.count(address), INVALID_VALUE);
    munmap(on_host(address), size + PAGE);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(
    CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle page,
    unsigned long long
) {
    IN_CONTEXT;
    REQUIRE(size == DEVICE_PAGE && offset == 0 && !mappings.count(address), INVALID_VALUE);
    REQUIRE(device_pages.count(page) && !device_pages[page].mapped, INVALID_VALUE);
    mmap(on_host(address), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, page, 0);
    std::memset(on_host(address), 0xFF, size);
    device_pages[mappings[address] = page].mapped = true;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access, size_t) {
    IN_CONTEXT;
    REQUIRE(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, NOT_SUPPORTED);
    for (size_t at = 0; at < size; at += DEVICE_PAGE) {
        REQUIRE(mappings.count(address + at), INVALID_VALUE);
    }
    blocks[address] = {size, &devices[access->location.id]};
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    IN_CONTEXT;
    for (size_t at = 0; at < size; at += DEVICE_PAGE) {
        REQUIRE(mappings.count(address + at), INVALID_VALUE);
        device_pages[mappings.extract(address + at).mapped()].mapped = false;
    }
    mmap(on_host(address), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    blocks.erase(address);
    return CUDA_SUCCESS;
}

// Code

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    char path[PATH_MAX] = "";
    resolve(image, path);  // takes the GIL, so it comes before the lock
    IN_CONTEXT;
    void* library = path[0] ? dlopen(path, RTLD_NOW) : nullptr;
    REQUIRE(library, INVALID_IMAGE);
    *module = new CUmod_st{current, library};
    objects["module"]++;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    IN_CONTEXT;
    OWNED(module);
    const void* entry = dlsym(module->library, (std::string("entry_") + name).c_str());
    REQUIRE(entry, NOT_FOUND);
    *function = new CUfunc_st{current, static_cast<const Entry*>(entry)};
    module->functions.push_back(*function);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) {
    IN_CONTEXT;
    if (index >= size_t(function->entry->parameter_count)) return CUDA_ERROR_INVALID_VALUE;
    *offset = 8 * index;
    *size = 8;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    OWNED(module);
    drain_all(current);
    for (CUfunction function : module->functions) function->entry = nullptr;
    dlclose(module->library);
    delete module;
    objects["module"]--;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(
    CUfunction function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
    unsigned threads_x, unsigned threads_y, unsigned threads_z,
    unsigned shared, CUstream stream, void** arguments, void** extra
) {
    IN_CONTEXT;
    const CUDA_KERNEL_NODE_PARAMS given = {
        function, blocks_x, blocks_y, blocks_z, threads_x, threads_y, threads_z,
        shared, arguments, extra,
    };
    CUgraphNode_st node;
    if (const CUresult error = describe(&given, node)) return error;
    return enqueue(stream, node);
}

// Graphs, which must be chains of kernels and of captured graphs

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
    IN_CONTEXT;
    *graph = new CUgraph_st;
    objects["graph"]++;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    IN_CONTEXT;
    delete graph;
    objects["graph"]--;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(
    CUgraphNode* handle, CUgraph graph, const CUgraphNode*, size_t dependency_count,
    const CUDA_KERNEL_NODE_PARAMS* given
) {
    IN_CONTEXT;
    REQUIRE(dependency_count == 0, NOT_SUPPORTED);
    CUgraphNode_st node = {graph, graph->nodes.size()};
    if (const CUresult error = describe(given, node)) return error;
    *handle = &graph->nodes.emplace_back(node);
    return CUDA_SUCCESS;
}

CUresult cuGraphAddChildGraphNode(
    CUgraphNode* handle, CUgraph graph, const CUgraphNode*, size_t dependency_count, CUgraph child
) {
    IN_CONTEXT;
    REQUIRE(dependency_count == 0 && !child->captured.empty(), NOT_SUPPORTED);
    const CUgraphNode_st node = {graph, graph->nodes.size(), false, nullptr, {}, child->captured};
    *handle = &graph->nodes.emplace_back(node);
    return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(
    CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, const CUgraphEdgeData* edge,
    size_t count
) {
    IN_CONTEXT;
    REQUIRE(count == 1 && (*from)->position + 1 == (*to)->position, NOT_SUPPORTED);
    REQUIRE((*from)->graph == graph && (*to)->graph == graph, INVALID_VALUE);
    const CUgraphEdgeData plain = {};
    const CUgraphEdgeData programmatic = {
        CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC,
    };
    if (std::memcmp(edge, &plain, sizeof plain)) {
        REQUIRE(!std::memcmp(edge, &programmatic, sizeof plain), INVALID_VALUE);
        REQUIRE((*from)->function && (*to)->function, INVALID_VALUE);
        REQUIRE(current->major >= 9, NOT_SUPPORTED);
        calls["programmatic edge"]++;
    }
    (*to)->follows_previous = true;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    IN_CONTEXT;
    for (const auto& node : graph->nodes) {
        REQUIRE(node.position == 0 || node.follows_previous, NOT_SUPPORTED);
    }
    *executable = new CUgraphExec_st{graph, graph->nodes};
    objects["graph"]++;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    IN_CONTEXT;
    for (const auto& node : executable->nodes) {
        REQUIRE(!node.function || node.function->entry, INVALID_HANDLE);
    }
    delete executable;
    objects["graph"]--;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(
    CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* given
) {
    IN_CONTEXT;
    REQUIRE(node->graph == executable->source && node->function, INVALID_VALUE);
    return describe(given, executable->nodes[node->position]);
}

CUresult cuGraphExecChildGraphNodeSetParams(
    CUgraphExec executable, CUgraphNode node, CUgraph child
) {
    IN_CONTEXT;
    REQUIRE(node->graph == executable->source && !node->function, INVALID_VALUE);
    REQUIRE(child->captured.size() == node->child.size(), INVALID_VALUE);
    executable->nodes[node->position].child = child->captured;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    IN_CONTEXT;
    if (named(stream)->capture) spoil_captures(true);
    REQUIRE(!named(stream)->capture, STREAM_CAPTURE_UNSUPPORTED);
    for (const auto& node : executable->nodes) {
        if (const CUresult error = enqueue(stream, node)) return error;
    }
    return CUDA_SUCCESS;
}

// The loader asks for each function by its base name and the version of its signature. It gets
// null for any other version than the one that cuda.h gave the definition above.
CUresult cuGetProcAddress(
    const char* name, void** function, int version, cuuint64_t, CUdriverProcAddressQueryResult*
) {
#define AT(base, since) {#base "@" #since, reinterpret_cast<void*>(base)}
    static const std::map<std::string, void*> known = {
        AT(cuInit, 2000), AT(cuDriverGetVersion, 2020), AT(cuGetErrorName, 6000),
        AT(cuGetErrorString, 6000), AT(cuDeviceGetCount, 2000), AT(cuDeviceGet, 2000),
        AT(cuDeviceGetName, 2000), AT(cuDeviceGetAttribute, 2000),
        AT(cuDevicePrimaryCtxRetain, 7000), AT(cuCtxGetCurrent, 4000), AT(cuCtxSetCurrent, 4000),
        AT(cuStreamCreate, 2000), AT(cuStreamSynchronize, 2000), AT(cuMemAlloc, 3020),
        AT(cuMemHostAlloc, 2020), AT(cuMemFree, 3020), AT(cuMemFreeHost, 2000),
        AT(cuMemcpyHtoDAsync, 3020), AT(cuMemcpyDtoHAsync, 3020), AT(cuModuleLoadData, 2000),
        AT(cuModuleGetFunction, 2000), AT(cuModuleUnload, 2000), AT(cuLaunchKernel, 4000),
        AT(cuGraphCreate, 10000), AT(cuGraphDestroy, 10000), AT(cuGraphAddKernelNode, 12000),
        AT(cuGraphAddDependencies, 12030), AT(cuGraphInstantiateWithFlags, 11040),
        AT(cuGraphExecDestroy, 10000), AT(cuGraphExecKernelNodeSetParams, 12000),
        AT(cuGraphLaunch, 10000), AT(cuStreamGetDevice, 12080), AT(cuLaunchHostFunc, 10000),
        AT(cuEventCreate, 2000), AT(cuEventRecord, 2000), AT(cuCtxRecordEvent, 12050),
        AT(cuEventSynchronize, 2000), AT(cuEventQuery, 2000), AT(cuEventElapsedTime, 12080),
        AT(cuStreamWaitEvent, 3020), AT(cuMemGetInfo, 3020), AT(cuMemcpyDtoDAsync, 3020),
        AT(cuMemcpyPeerAsync, 4000), AT(cuMemGetAllocationGranularity, 10020),
        AT(cuMemCreate, 10020), AT(cuMemRelease, 10020), AT(cuMemAddressReserve, 10020),
        AT(cuMemAddressFree, 10020), AT(cuMemMap, 10020), AT(cuMemSetAccess, 10020),
        AT(cuMemUnmap, 10020), AT(cuFuncGetParamInfo, 12040), AT(cuStreamBeginCapture, 10010),
        AT(cuStreamEndCapture, 10000), AT(cuStreamIsCapturing, 10000),
        AT(cuGraphAddChildGraphNode, 10000), AT(cuGraphExecChildGraphNodeSetParams, 11010),
        AT(cuThreadExchangeStreamCaptureMode, 10010),
    };
    const auto found = known.find(name + ("@" + std::to_string(version)));
    *function = found == known.end() ? nullptr : found->second;
    return CUDA_SUCCESS;
}
