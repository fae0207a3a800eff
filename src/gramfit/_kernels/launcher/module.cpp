// The one launcher of the CUDA kernels: a Python module for CuPy and torch, and XLA's handler.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "../xla_abi.hpp"
#include "program.hpp"

namespace nb = nanobind;

namespace gramfit {
namespace {

constexpr int CAPTURING = -1;

// Lets this thread allocate and wait while a graph is being captured on some other stream.
class BesideCapture {
  public:
    explicit BesideCapture(const Driver& driver) : driver_(driver) {
        driver.exchange_capture_mode(&mode_);
    }
    ~BesideCapture() { driver_.exchange_capture_mode.unchecked(&mode_); }

  private:
    const Driver& driver_;
    int mode_ = 2;  // relaxed
};

// Make the kernel `name` of this image known as `key`, with up to `shared` bytes on this device.
void load(Driver& driver, int device, Word key, nb::bytes image, const char* name, int shared) {
    constexpr int MOST_DYNAMIC_SHARED = 8;
    const BesideCapture relaxed(driver);
    const Driver::Context context(driver, device);
    if (!kernels.find(key).kernel) {
        Handle library, kernel;
        driver.load_library(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0);
        driver.get_kernel(&kernel, library, name);
        kernels.add(key, {&driver, kernel});
    }
    driver.set_attribute(MOST_DYNAMIC_SHARED, shared, kernels.find(key).kernel, device);
}

// Run a program on the fits from `first`, wait, and return its flags. If the stream is being
// captured, nothing can be waited for, so do nothing and return CAPTURING.
int run(Driver& driver, int device, Word on, nb::bytes words, std::vector<Word> buffers,
        Word first) {
    Program program(words.c_str(), words.size(), buffers);
    const Handle stream = reinterpret_cast<Handle>(on);
    const nb::gil_scoped_release released;
    const Driver::Context context(driver, device);
    int capturing;
    driver.is_capturing(stream, &capturing);
    if (capturing) return CAPTURING;
    Driver::Flags flags(driver);
    program.queue(stream, first, flags.words);
    return flags.awaited(stream);
}

// Queue a program for all its fits.
void queue(Driver& driver, int device, Word on, nb::bytes words, std::vector<Word> buffers) {
    Program program(words.c_str(), words.size(), buffers);
    const nb::gil_scoped_release released;
    const Driver::Context context(driver, device);
    program.queue_all(reinterpret_cast<Handle>(on));
}

// A stream and memory that belong to no array library.
struct Bench {
    const Driver& driver;
    Handle stream = nullptr;
    std::vector<Word> buffers{};

    ~Bench() {
        for (const Word buffer : buffers) driver.release.unchecked(buffer, stream);
        if (stream) driver.wait.unchecked(stream), driver.destroy_stream.unchecked(stream);
    }
};

// Run a program on copies of the host's arrays, copy them back, and return its flags.
using Bytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
int rehearse(Driver& driver, int device, nb::bytes words, std::vector<Bytes> arrays) {
    constexpr unsigned NON_BLOCKING = 1;
    const char* const text = words.c_str();
    const std::size_t length = words.size();
    const nb::gil_scoped_release released;
    const BesideCapture relaxed(driver);
    const Driver::Context context(driver, device);
    Bench bench{driver};
    driver.make_stream(&bench.stream, NON_BLOCKING);
    const auto host = [&](std::size_t i) { return reinterpret_cast<Word>(arrays[i].data()); };
    for (std::size_t i = 0; i < arrays.size(); ++i) {
        Word buffer;
        driver.allocate(&buffer, arrays[i].size() + !arrays[i].size(), bench.stream);
        bench.buffers.push_back(buffer);
        if (arrays[i].size()) driver.copy(buffer, host(i), arrays[i].size(), bench.stream);
    }
    Driver::Flags flags(driver);
    Program(text, length, bench.buffers).queue_all(bench.stream, flags.words);
    for (std::size_t i = 0; i < arrays.size(); ++i)
        if (arrays[i].size())
            driver.copy(host(i), bench.buffers[i], arrays[i].size(), bench.stream);
    return flags.awaited(bench.stream);
}

// The call's one attribute is a program, whose buffers are the operands and then the results. XLA's
// streams know their contexts. Its CPU has no streams, and serves only to test this.
template <bool HAS_STREAMS>
void* handle(const xla::Call* call) noexcept {
    if (xla::answer_version(*call, xla::CAPTURABLE)) return nullptr;
    xla::StreamQuery query{{sizeof query, nullptr}, call->context, nullptr};
    if (void* const error = HAS_STREAMS ? call->api->get_stream(&query) : nullptr) return error;
    try {
        std::vector<Word> buffers;
        for (const xla::Buffers& list : {call->operands, call->results})
            for (Word i = 0; i < list.count; ++i)
                buffers.push_back(reinterpret_cast<Word>(list.items[i]->data));
        const xla::Vector& words = *call->attributes.items[0];
        Program(words.data, words.length * sizeof(Word), buffers).queue_all(query.stream);
        return nullptr;
    } catch (const std::exception& error) {
        return xla::failure(*call, xla::INVALID_ARGUMENT, error.what());
    }
}

}  // namespace
}  // namespace gramfit

NB_MODULE(_launcher, module) {
    using namespace gramfit;
    module.attr("CAPTURING") = CAPTURING;
    nb::class_<Driver>(module, "Driver")
        .def("attribute",
             [](const Driver& driver, int device, int code) {
                 int value;
                 return driver.get_attribute(&value, code, device), value;
             })
        .def("memory",
             [](const Driver& driver, int device) {
                 std::size_t bytes;
                 return driver.total_memory(&bytes, device), bytes;
             })
        .def("load", &load)
        .def("run", &run)
        .def("queue", &queue)
        .def("rehearse", &rehearse);
    // A driver lasts as long as its kernels.
    module.def("open", [](const char* path) { return new Driver(path); }, nb::rv_policy::reference);
    module.def("xla_handler", [](bool has_streams) {
        return nb::capsule(reinterpret_cast<void*>(has_streams ? &handle<true> : &handle<false>));
    });
    nb::set_leak_warnings(false);
}
