// Memory, threads, and the choice of instruction set. Compiled for the baseline only.
#include <atomic>
#include <cstddef>
#include <exception>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#include "api.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace gramfit {

extern const Kernel kernel_avx512, kernel_avx2, kernel_neon, kernel_baseline;

namespace {

std::vector<const Kernel*> supported() {
    std::vector<const Kernel*> found;
#ifdef __x86_64__
    // The CPU must have the instructions, and the system must save their registers.
    unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
    __get_cpuid(1, &a, &b, &c, &d);
    const bool fma = (c & bit_FMA) && (c & bit_AVX) && (c & bit_OSXSAVE);
    if (fma) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) b = 0;
    const bool avx2 = fma && (b & bit_AVX2) && (saved & 0x06) == 0x06;
    if (avx2 && (b & bit_AVX512F) && (b & bit_AVX512DQ) && (b & bit_AVX512VL) &&
        (saved & 0xe0) == 0xe0)
        found.push_back(&kernel_avx512);
    if (avx2) found.push_back(&kernel_avx2);
#elif defined(__aarch64__)
    found.push_back(&kernel_neon);
#endif
    found.push_back(&kernel_baseline);
    found.push_back(nullptr);
    return found;
}

}  // namespace

const Kernel* const* kernels() {
    static const std::vector<const Kernel*> found = supported();
    return found.data();
}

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
