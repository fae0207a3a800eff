// Memory and threads. Compiled for the baseline only.
#include <atomic>
#include <cstddef>
#include <exception>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#endif

#include "api.hpp"

namespace gramfit {
namespace {

// In a virtual machine Linux takes a sleeping core for a busy one, and queues a new thread behind
// its parent for milliseconds. Barring the parent's core for an instant moves it to another.
void send_away([[maybe_unused]] std::thread& thread) {
#ifdef __linux__
    cpu_set_t allowed;
    const int own = sched_getcpu();
    if (own < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    cpu_set_t others = allowed;
    CPU_CLR(own, &others);
    pthread_setaffinity_np(thread.native_handle(), sizeof others, &others);
    pthread_setaffinity_np(thread.native_handle(), sizeof allowed, &allowed);
#endif
}

}  // namespace

void* allocate(Index bytes) {
    return ::operator new(static_cast<std::size_t>(bytes), std::align_val_t{64});
}

void release(void* memory) { ::operator delete(memory, std::align_val_t{64}); }

void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context) {
    std::atomic<Index> next{0};
    std::exception_ptr failure;
    std::mutex guard;
    const auto work = [&] {
        try {
            for (Index i; (i = next.fetch_add(1)) < count;) task(context, i);
        } catch (...) {
            const std::lock_guard<std::mutex> lock(guard);
            failure = std::current_exception();
            next = count;
        }
    };
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
        for (Index i = 1; i < threads && i < count; ++i) send_away(others.emplace_back(work));
    } catch (const std::system_error&) {
        // The system has no more threads to give: those that started do the work.
    }
    work();
    for (std::thread& other : others) other.join();
    if (failure) std::rethrow_exception(failure);
}

}  // namespace gramfit
