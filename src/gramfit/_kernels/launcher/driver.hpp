// The part of NVIDIA's driver API that the launcher uses. The library is opened when it is first
// wanted, so gramfit builds and runs where there is no CUDA.
#pragma once

#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace gramfit {

using Word = std::int64_t;
using Handle = void*;  // a context, stream, library or kernel

class Driver {
    // A function of the driver's, which throws if it fails.
    template <class... Parameters>
    struct Entry {
        const Driver& driver;
        const char* name;
        int (*unchecked)(Parameters...) =
            reinterpret_cast<int (*)(Parameters...)>(driver.find(name));

        void operator()(Parameters... arguments) const {
            if (const int status = unchecked(arguments...)) driver.fail(name, status);
        }
    };

    const Handle library_;

  public:
    static constexpr int FLAGS = 3;  // as in cuda/job.cuh
    using U = unsigned;

    explicit Driver(const char* path) : library_(opened(path)) { init(0); }

    Entry<U> init{*this, "cuInit"};
    Entry<int, const char**> error_name{*this, "cuGetErrorName"};
    Entry<int*, int, int> get_attribute{*this, "cuDeviceGetAttribute"};
    Entry<std::size_t*, int> total_memory{*this, "cuDeviceTotalMem_v2"};
    Entry<Handle*, int> retain_context{*this, "cuDevicePrimaryCtxRetain"};
    Entry<Handle> push_context{*this, "cuCtxPushCurrent_v2"};
    Entry<Handle*> pop_context{*this, "cuCtxPopCurrent_v2"};
    Entry<Handle*, const void*, void*, void*, U, void*, void*, U> load_library{
        *this, "cuLibraryLoadData"};
    Entry<Handle*, Handle, const char*> get_kernel{*this, "cuLibraryGetKernel"};
    Entry<int, int, Handle, int> set_attribute{*this, "cuKernelSetAttribute"};
    Entry<Handle, U, U, U, U, U, U, U, Handle, void**, void**> launch{*this, "cuLaunchKernel"};
    Entry<Handle*, U> make_stream{*this, "cuStreamCreate"};
    Entry<Handle> destroy_stream{*this, "cuStreamDestroy_v2"};
    Entry<Handle> wait{*this, "cuStreamSynchronize"};
    Entry<Handle, int*> is_capturing{*this, "cuStreamIsCapturing"};
    Entry<int*> exchange_capture_mode{*this, "cuThreadExchangeStreamCaptureMode"};
    Entry<void**, std::size_t, U> allocate_pinned{*this, "cuMemHostAlloc"};
    Entry<Word*, std::size_t, Handle> allocate{*this, "cuMemAllocAsync"};
    Entry<Word, Handle> release{*this, "cuMemFreeAsync"};
    Entry<Word, Word, std::size_t, Handle> copy{*this, "cuMemcpyAsync"};

    // Makes a device's primary context, which every array library uses, this thread's for a while.
    class Context {
      public:
        Context(Driver& driver, int device) : driver_(driver) {
            const std::lock_guard lock(driver.mutex_);
            Handle& context = driver.contexts_[device];
            if (!context) driver.retain_context(&context, device);
            driver.push_context(context);
        }
        Context(const Context&) = delete;
        ~Context() {
            Handle context;
            driver_.pop_context.unchecked(&context);
        }

      private:
        Driver& driver_;
    };

    // Cleared words that kernels on any device can write, and the host can read with no copy.
    class Flags {
      public:
        int* words;

        explicit Flags(Driver& driver) : driver_(driver) {
            constexpr U PORTABLE_AND_MAPPED = 3;
            const std::lock_guard lock(driver.mutex_);
            if (driver.idle_flags_.empty()) {
                void* memory;
                driver.allocate_pinned(&memory, FLAGS * sizeof(int), PORTABLE_AND_MAPPED);
                driver.idle_flags_.push_back(static_cast<int*>(memory));
            }
            words = driver.idle_flags_.back(), driver.idle_flags_.pop_back();
            for (int i = 0; i < FLAGS; ++i) words[i] = 0;
        }

        // A bit for each, once the stream is done. After an error the words are not used again,
        // since a kernel may yet write them.
        int awaited(Handle stream) {
            driver_.wait(stream);
            int bits = 0;
            for (int i = 0; i < FLAGS; ++i) bits |= (words[i] != 0) << i;
            const std::lock_guard lock(driver_.mutex_);
            driver_.idle_flags_.push_back(words);
            return bits;
        }

      private:
        Driver& driver_;
    };

  private:
    static Handle opened(const char* path) {
#ifdef _WIN32
        const Handle library = LoadLibraryA(path);
#else
        const Handle library = dlopen(path, RTLD_NOW);
#endif
        if (!library) throw std::runtime_error(std::string(path) + " could not be opened");
        return library;
    }

    void* find(const char* name) const {
#ifdef _WIN32
        void* const found = reinterpret_cast<void*>(GetProcAddress(HMODULE(library_), name));
#else
        void* const found = dlsym(library_, name);
#endif
        if (!found) throw std::runtime_error(std::string("the driver is too old to have ") + name);
        return found;
    }

    [[noreturn]] void fail(const char* name, int status) const {
        const char* text = nullptr;
        error_name.unchecked(status, &text);
        throw std::runtime_error(name + (" gave " + (text ? text : std::to_string(status))));
    }

    std::mutex mutex_;
    std::map<int, Handle> contexts_;
    std::vector<int*> idle_flags_;
};

}  // namespace gramfit
