// Memory, threads and interruption. Compiled for the baseline only.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#endif

#include "api.hpp"

namespace gramfit {
namespace {

// The clock is read once in this many multiply-adds, some tens of microseconds. A poll may have to
// wait 5 ms for Python's lock, so those are far rarer.
constexpr double CHECK_WORK = 1e6;
constexpr std::chrono::milliseconds POLL_PERIOD{100};

struct Watch {
    Poll poll = nullptr;
    const std::atomic<bool>* failed = nullptr;  // of the tasks that this thread is working on
    double work = 0;
    std::chrono::steady_clock::time_point next_poll{};
};
thread_local Watch watch;

struct Abandoned {};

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
    void* const memory = ::operator new(static_cast<std::size_t>(bytes), std::align_val_t{64});
#ifdef MADV_HUGEPAGE
    // As NumPy does: faults on small pages would cost as much as the work done in them.
    if (bytes >= 4 << 20) {
        const std::uintptr_t at = reinterpret_cast<std::uintptr_t>(memory), skip = -at & 4095;
        madvise(reinterpret_cast<void*>(at + skip), bytes - skip, MADV_HUGEPAGE);
    }
#endif
    return memory;
}

void release(void* memory) { ::operator delete(memory, std::align_val_t{64}); }

Poll set_poll(Poll poll) { return std::exchange(watch.poll, poll); }

void checkpoint(double work) {
    Watch& own = watch;
    if ((own.work += work) < CHECK_WORK) return;
    own.work = 0;
    if (own.failed && *own.failed) throw Abandoned{};
    if (!own.poll) return;
    const auto now = std::chrono::steady_clock::now();
    if (now < own.next_poll) return;
    own.next_poll = now + POLL_PERIOD;
    own.poll();
}

void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context) {
    std::atomic<Index> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr failure;
    const auto guarded = [&](const auto& step) {
        const std::atomic<bool>* const outer = std::exchange(watch.failed, &failed);
        try {
            step();
        } catch (...) {
            if (!failed.exchange(true)) failure = std::current_exception();
        }
        watch.failed = outer;
    };
    const auto work = [&] {
        for (Index i; !failed && (i = next.fetch_add(1)) < count;) task(context, i);
    };
    std::mutex guard;
    std::condition_variable changed;
    std::size_t finished = 0;
    const auto help = [&] {
        guarded(work);
        const std::lock_guard<std::mutex> lock(guard);
        ++finished;
        changed.notify_one();
    };
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
        for (Index i = 1; i < threads && i < count; ++i) send_away(others.emplace_back(help));
    } catch (const std::exception&) {
        // The system has no more threads to give: those that started do the work.
    }
    guarded(work);
    // Only this thread polls, so it must go on doing so while the others finish.
    guarded([&] {
        std::unique_lock<std::mutex> lock(guard);
        while (!changed.wait_for(lock, POLL_PERIOD, [&] { return finished == others.size(); }))
            checkpoint(CHECK_WORK);
    });
    for (std::thread& other : others) other.join();
    if (failure) std::rethrow_exception(failure);
}

}  // namespace gramfit
