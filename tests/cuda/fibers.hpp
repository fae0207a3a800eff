// A grid's threads as fibers. Blocks run one after another, and each thread runs alone from one
// barrier to the next, in an order that is reversed every time.
//
// ThreadSanitizer sees each fiber as a thread, ordered with others only by barriers and launches.
// Even and odd blocks have separate fibers, so it sees races between those blocks too.
#pragma once

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

#define UNWATCHED __attribute__((noinline, no_sanitize_address, no_sanitize_thread))

#ifdef __SANITIZE_THREAD__
#define IF_THREAD(...) __VA_ARGS__
#else
#define IF_THREAD(...)
#endif
#ifdef __SANITIZE_ADDRESS__
#define IF_ADDRESS(...) __VA_ARGS__
#else
#define IF_ADDRESS(...)
#endif

static struct {
    unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;
double (*block_memory)[];

[[noreturn]] inline void fail(const char* why) {
    std::fprintf(stderr, "emulated CUDA: %s\n", why);
    std::abort();
}

constexpr size_t STACK_BYTES = 256 * 1024;

struct Fiber {
    void* registers[5];
    void *stack, *thread;
    size_t stack_bytes;
    const void* waiting_at;  // null at the kernel's end
};

static Fiber fibers[2][1024], scheduler;
static int votes, verdict, turn;
[[maybe_unused]] static char launched, finished, barriers[2][2];  // only their addresses are used
static void (*kernel)(void**);
static void** kernel_arguments;

UNWATCHED static void jump(Fiber& to) { __builtin_longjmp(to.registers, 1); }

// swapcontext would make a system call at every switch, so a context only starts a fiber.
UNWATCHED static void change(Fiber& from, Fiber& to, ucontext_t* start = nullptr) {
    IF_ADDRESS(__sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes));
    IF_THREAD(__tsan_switch_to_fiber(to.thread, __tsan_switch_to_fiber_no_sync));
    if (!__builtin_setjmp(from.registers)) {
        if (start) setcontext(start);
        jump(to);
    }
    IF_ADDRESS(__sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr));
}

UNWATCHED static void wait_at(const void* place) {
    Fiber& self = fibers[blockIdx.x % 2][threadIdx.x];
    [[maybe_unused]] char* const meeting = &barriers[blockIdx.x % 2][turn];
    self.waiting_at = place;
    IF_THREAD(__tsan_release(meeting));
    change(self, scheduler);
    IF_THREAD(__tsan_acquire(meeting));
}

UNWATCHED static int barrier(int vote) {
    votes |= vote;
    wait_at(__builtin_return_address(0));
    return verdict;
}

// A fiber serves one block after another for as long as the process lives.
UNWATCHED static void serve() {
    IF_ADDRESS(__sanitizer_finish_switch_fiber(nullptr, (const void**)&scheduler.stack,
                                               &scheduler.stack_bytes));
    for (;;) {
        IF_THREAD(__tsan_acquire(&launched));
        kernel(kernel_arguments);
        IF_THREAD(__tsan_release(&finished));
        wait_at(nullptr);
    }
}

UNWATCHED static void resume(Fiber& fiber) {
    if (fiber.stack) return change(scheduler, fiber);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = fiber.stack = std::malloc(STACK_BYTES);
    start.uc_stack.ss_size = fiber.stack_bytes = STACK_BYTES;
    makecontext(&start, serve, 0);
    IF_THREAD(fiber.thread = __tsan_create_fiber(0));
    change(scheduler, fiber, &start);
}

// A card leaves undefined what happens when a block's threads wait at different barriers.
UNWATCHED static void run_block(Fiber* block) {
    static int turns[2];
    do {
        verdict = votes, votes = 0, turn = turns[blockIdx.x % 2] ^= 1;
        for (unsigned i = 0; i < blockDim.x; ++i)
            resume(block[threadIdx.x = turn ? blockDim.x - 1 - i : i]);
        for (unsigned i = 1; i < blockDim.x; ++i)
            if (block[i].waiting_at != block[0].waiting_at)
                fail("a block's threads reached different barriers");
    } while (block[0].waiting_at);
}

// Shared memory starts as NaN, and ends where the launch said.
extern "C" UNWATCHED void launch(void (*call)(void**), long first, long blocks, long threads,
                                 long shared, void** arguments) {
    if (blocks < 1 || blocks > 0x7fffffff || threads < 1 || threads > 1024 || shared > 48 * 1024)
        fail("a card would refuse this launch");
    kernel = call, kernel_arguments = arguments, gridDim.x = blocks, blockDim.x = threads;
    void* const memory[2] = {std::malloc(shared), std::malloc(shared)};
    for (void* own : memory) std::memset(own, 0xff, shared);
    IF_THREAD(scheduler.thread = __tsan_get_current_fiber(), __tsan_release(&launched));
    for (blockIdx.x = blocks; blockIdx.x-- > first;) {
        block_memory = static_cast<double(*)[]>(memory[blockIdx.x % 2]);
        run_block(fibers[blockIdx.x % 2]);
    }
    IF_THREAD(__tsan_acquire(&finished));
    for (void* own : memory) std::free(own);
}
