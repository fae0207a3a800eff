// A kernel call as Python should see it: other threads run meanwhile, and Ctrl-C stops it.
#pragma once

#include <nanobind/nanobind.h>

#ifndef _WIN32
#include <pthread.h>
#endif

#include "api.hpp"

namespace gramfit {

// While one lives the GIL is released, and a signal handler's exception ends the kernel's work.
class Released {
  public:
    Released() : outer_(set_poll(PyThread_get_thread_ident() == main_ ? check_signals : nullptr)) {}
    Released(const Released&) = delete;
    ~Released() { set_poll(outer_); }

    // Python runs signal handlers in its main thread alone, so the others have nothing to poll.
    static void find_main_thread() {
        const auto thread = nanobind::module_::import_("threading").attr("main_thread")();
        main_ = nanobind::cast<unsigned long>(thread.attr("ident"));
#ifndef _WIN32
        pthread_atfork(nullptr, nullptr, [] { main_ = (unsigned long)pthread_self(); });
#endif
    }

  private:
    static void check_signals() {
        const nanobind::gil_scoped_acquire held;
        if (PyErr_CheckSignals() < 0) throw nanobind::python_error();
    }

    static inline unsigned long main_ = 0;
    const Poll outer_;
    const nanobind::gil_scoped_release released_;
};

}  // namespace gramfit
