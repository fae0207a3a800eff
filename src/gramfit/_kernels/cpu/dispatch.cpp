// Which instruction sets this CPU can run. Compiled for the baseline only.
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

}  // namespace gramfit
