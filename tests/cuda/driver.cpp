// A stand-in for NVIDIA's driver, whose device is the host. An image is the path of a library that
// was built from a kernel's source with shim.hpp. It holds the launcher to the real driver's rules.
#define DRIVER
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "fibers.hpp"

void fail(const char* why) {
    std::fprintf(stderr, "emulated CUDA: %s\n", why);
    std::abort();
}

namespace {

constexpr int SUCCESS = 0, INVALID_VALUE = 1, INVALID_IMAGE = 200, INVALID_CONTEXT = 201;
constexpr int NOT_FOUND = 500, CAPTURED = 900;
constexpr int SHARED_UNASKED = 48 * 1024;
using Word = std::int64_t;

struct Launch {
    const Entry* kernel;
    long blocks, threads, shared;
    std::vector<char> record;
    Word argument;
};

std::mutex mutex;  // the fibers are the process's
thread_local std::vector<Word> contexts;
std::map<std::pair<const Entry*, Word>, int> shared_limits;
std::map<std::string, long> first_blocks;
std::map<Word, std::vector<Launch>> captures;
std::vector<Launch> graph;
std::string events, shown;

void note(const std::string& name, Word stream) {
    const Word device = contexts.empty() ? 0 : contexts.back() - 1;
    events += name + " " + std::to_string(device) + " " + std::to_string(stream) + "\n";
}

void run(Launch& launch) {
    void* arguments[] = {launch.record.data(), &launch.argument};
    const long first = first_blocks[first_blocks[""] ? "" : launch.kernel->name];
    if (first < launch.blocks)
        run_grid(launch.kernel->call, first, launch.blocks, launch.threads, launch.shared,
                 arguments);
}

}  // namespace

#define LOCKED const std::lock_guard lock(mutex)

extern "C" {

int cuInit(unsigned) { return SUCCESS; }
int cuGetErrorName(int, const char** name) { return *name = "an error of the stand-in's", SUCCESS; }

// Those of an H100, but for the count of multiprocessors.
int cuDeviceGetAttribute(int* value, int code, int) {
    return *value = std::map<int, int>{{75, 9}, {16, 2}, {97, 232448}, {87, 2}}[code], SUCCESS;
}

int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = size_t(1) << 33, SUCCESS; }
int cuDevicePrimaryCtxRetain(Word* context, int device) { return *context = device + 1, SUCCESS; }
int cuCtxPushCurrent_v2(Word context) { return contexts.push_back(context), SUCCESS; }
int cuCtxPopCurrent_v2(Word*) { return contexts.pop_back(), SUCCESS; }
int cuThreadExchangeStreamCaptureMode(int*) { return SUCCESS; }
int cuStreamCreate(Word* stream, unsigned) { return *stream = -1, SUCCESS; }
int cuStreamDestroy_v2(Word) { return SUCCESS; }
int cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
    return !(*memory = std::malloc(bytes));
}
int cuMemAllocAsync(void** memory, size_t bytes, Word) { return !(*memory = std::malloc(bytes)); }
int cuMemFreeAsync(void* memory, Word) { return std::free(memory), SUCCESS; }
int cuMemcpyAsync(void* to, void* from, size_t bytes, Word) {
    return !std::memcpy(to, from, bytes);
}

int cuLibraryLoadData(void** library, const char* path, ...) {
    return (*library = dlopen(path, RTLD_NOW)) ? SUCCESS : INVALID_IMAGE;
}

int cuLibraryGetKernel(void** kernel, void* library, const char* name) {
    return (*kernel = dlsym(library, (std::string("entry_") + name).c_str())) ? SUCCESS : NOT_FOUND;
}

int cuKernelSetAttribute(int, int bytes, const Entry* kernel, int device) {
    LOCKED;
    return shared_limits[{kernel, device + 1}] = bytes, SUCCESS;
}

int cuStreamIsCapturing(Word stream, int* status) {
    LOCKED;
    return *status = int(captures.count(stream)), SUCCESS;
}

int cuStreamSynchronize(Word stream) {
    LOCKED;
    return note("wait", stream), captures.count(stream) ? CAPTURED : SUCCESS;
}

// XLA's CPU, which stands in for its GPU, has no context and the stream 0.
int cuLaunchKernel(const Entry* kernel, unsigned blocks, unsigned, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned shared, Word stream, char** parameters, void**) {
    LOCKED;
    if (contexts.empty() && stream) return INVALID_CONTEXT;
    const int limit = shared_limits[{kernel, contexts.empty() ? 1 : contexts.back()}];
    if (!blocks || blocks >> 31 || !threads || threads % 32 || threads > 1024) return INVALID_VALUE;
    if (int(shared) > std::max(limit, SHARED_UNASKED)) return INVALID_VALUE;
    Launch launch{kernel, blocks, threads, shared,
                  {parameters[0], parameters[0] + kernel->record_bytes},
                  *reinterpret_cast<Word*>(parameters[1])};
    note(kernel->name, stream);
    if (captures.count(stream)) captures[stream].push_back(launch);
    else run(launch);
    return SUCCESS;
}

// For the tests.

// A line for each launch and wait since the last call: its name, device and stream.
const char* take_events() {
    LOCKED;
    return (shown = std::move(events), events.clear(), shown.c_str());
}

// Leave out a kernel's first blocks, or with no name those of every kernel.
void skip_blocks(const char* name, long count) { first_blocks[name] = count; }

void begin_capture(Word stream) { captures[stream]; }
void end_capture(Word stream) { graph = captures.extract(stream).mapped(); }
void replay() {
    for (Launch& launch : graph) run(launch);
}
}
