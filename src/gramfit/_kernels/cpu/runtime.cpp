// Memory and threads. Compiled for the baseline only.
#include <atomic>
#include <cstddef>
#include <exception>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#include "api.hpp"

namespace gramfit {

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
        for (Index i = 1; i < threads && i < count; ++i) others.emplace_back(work);
    } catch (const std::system_error&) {
        // The system has no more threads to give: those that started do the work.
    }
    work();
    for (std::thread& other : others) other.join();
    if (failure) std::rethrow_exception(failure);
}

}  // namespace gramfit
