// The part of XLA's foreign-function interface that the CPU kernel and the CUDA launcher use,
// declared here so that gramfit builds without jaxlib. tests/backends/jax/test_ffi.py holds each
// offset and code against jaxlib's header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gramfit::xla {

// The version declared. XLA accepts one for at least a year after the next, and then refuses it.
constexpr int MAJOR = 0, MINOR = 3;

enum Dtype { BOOL = 1, INT32 = 4, FLOAT32 = 11, COMPLEX64 = 15 };
enum Failure { INVALID_ARGUMENT = 3, RESOURCE_EXHAUSTED = 8 };
constexpr int ASKS_VERSION = 1;  // the kind of extension that XLA sends when a handler registers
constexpr int CAPTURABLE = 1;    // the trait of a handler whose launches may go into a CUDA graph

struct Extension {
    std::size_t size;
    int kind;
    Extension* next;
};

// How most of the interface's records begin.
struct Head {
    std::size_t size;
    Extension* extension;
};

struct Version {
    Head head;
    int major, minor;
};

struct Metadata {
    std::size_t size;
    Version version;
    std::uint32_t traits;
};

struct VersionQuery {
    Extension base;
    Metadata* answer;
};

// A dense array in C order.
struct Buffer {
    Head head;
    int dtype;
    void* data;
    std::int64_t rank;
    const std::int64_t* shape;
};

struct Buffers {
    Head head;
    std::int64_t count;
    const int* kinds;
    const Buffer* const* items;
};

// An attribute that is a vector.
struct Vector {
    int dtype;
    std::size_t length;
    const void* data;
};

// In the alphabetical order of their names.
struct Attributes {
    Head head;
    std::int64_t count;
    const int* kinds;
    const void* names;
    const Vector* const* items;
};

struct ErrorReport {
    Head head;
    const char* message;
    int failure;
};

struct StreamQuery {
    Head head;
    void *context, *stream;
};

struct Api {
    Head head;
    Version version;
    const void* internal;
    void* (*make_error)(ErrorReport*);
    void* unused[3];
    void* (*get_stream)(StreamQuery*);  // returns an error, or null
};

struct Call {
    Head head;
    const Api* api;
    void* context;
    int stage;
    Buffers operands, results;
    Attributes attributes;
};

// Whether the call only asked for this.
inline bool answer_version(const Call& call, std::uint32_t traits) {
    if (!call.head.extension || call.head.extension->kind != ASKS_VERSION) return false;
    Metadata& answer = *reinterpret_cast<VersionQuery*>(call.head.extension)->answer;
    answer.version = {{sizeof(Version), nullptr}, MAJOR, MINOR};
    answer.traits = traits;
    return true;
}

// What a handler returns if it failed.
inline void* failure(const Call& call, Failure kind, const char* message) {
    ErrorReport report{{sizeof report, nullptr}, message, kind};
    return call.api->make_error(&report);
}

}  // namespace gramfit::xla
