// As much of CUDA as the kernels use, on the host.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "fibers.hpp"

#define __global__
#define __launch_bounds__(...)

// The kernels declare `extern __shared__ double shared_memory[]`.
#define __shared__
#define shared_memory (*block_memory)

#define __syncthreads() barrier(0)
#define __syncthreads_or(vote) barrier(vote)

inline void __trap() { fail("the kernel trapped"); }

struct int2 {
    int x, y;
};

// A card faults on a load that is not aligned.
template <class T>
T __ldg(const T* at) {
    if (reinterpret_cast<size_t>(at) % sizeof(T)) fail("a load is misaligned");
    return *at;
}

inline long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return std::bit_cast<double>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline double __hiloint2double(int hi, int lo) { return std::bit_cast<double>(int2{lo, hi}); }

inline void atomicAdd(unsigned long long* to, unsigned long long x) {
    __atomic_fetch_add(to, x, __ATOMIC_RELAXED);
}

inline void atomicMax(unsigned long long* to, unsigned long long x) {
    if (__atomic_load_n(to, __ATOMIC_RELAXED) < x) __atomic_store_n(to, x, __ATOMIC_RELAXED);
}

// What Python may ask about a type: its kind and size, as in a NumPy dtype.
template <class T>
constexpr int code() {
    if constexpr (std::is_pointer_v<T>) return -code<std::remove_cv_t<std::remove_pointer_t<T>>>();
    else if constexpr (std::is_class_v<T>) return 'V' + 256 * sizeof(T);
    else if constexpr (std::is_same_v<T, bool>) return 'b' + 256;
    else if constexpr (std::is_same_v<T, char>) return 'S' + 256;
    else if constexpr (std::is_floating_point_v<T>) return 'f' + 256 * sizeof(T);
    else return (std::is_signed_v<T> ? 'i' : 'u') + 256 * sizeof(T);
}

// A kernel as Python sees it: its signature, and a call that takes its arguments as a driver does.
struct Entry {
    void (*call)(void**);
    int codes[8];
};

template <auto KERNEL, class... Parameters>
constexpr Entry entry_for(void (*)(Parameters...)) {
    const auto call = [](void** arguments) {
        [&]<size_t... I>(std::index_sequence<I...>) {
            KERNEL(*static_cast<Parameters*>(arguments[I])...);
        }(std::index_sequence_for<Parameters...>{});
    };
    return {call, {code<Parameters>()...}};
}

#define EXPORT(kernel) extern "C" const Entry entry_##kernel = entry_for<kernel>(kernel);
