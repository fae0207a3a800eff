// A grid's threads as fibers. Blocks run one after another, and so do a block's warps between its
// barriers. Each thread runs alone until it must meet others, in an order that is often reversed.
//
// ThreadSanitizer sees each fiber as a thread, ordered with others only by barriers and launches.
// Even and odd blocks have separate fibers, so it sees races between those blocks too.
#pragma once

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>

#include "shim.hpp"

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

Indices indices;
double (*block_memory)[];

constexpr size_t STACK_BYTES = 256 * 1024;

struct Fiber {
    void* registers[5];
    void *stack, *thread;
    size_t stack_bytes;
    const void* waiting_at;  // null at the kernel's end
    unsigned waiting_for;    // lanes of its warp, or 0 for the block
    Offer offer;
};

static Fiber fibers[2][1024], scheduler;
static Offer offers[32];
static int votes, verdict, turn;
// Only their addresses are used.
[[maybe_unused]] static char launched, finished, barriers[2][2], warp_barriers[2][1024][33][2];
// By leader and size, since some lanes may wait for the warp while its leader meets fewer.
static int warp_turns[2][1024][33];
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

UNWATCHED static void wait_at(const void* place, unsigned lanes, [[maybe_unused]] char* meeting) {
    Fiber& self = fibers[indices.block % 2][indices.thread];
    self.waiting_at = place, self.waiting_for = lanes;
    IF_THREAD(if (meeting) __tsan_release(meeting));
    change(self, scheduler);
    IF_THREAD(if (meeting) __tsan_acquire(meeting));
}

UNWATCHED int barrier(int vote) {
    votes |= vote;
    wait_at(__builtin_return_address(0), 0, &barriers[indices.block % 2][turn]);
    return verdict;
}

UNWATCHED const Offer* meet(unsigned lanes, bool orders_memory, double a, double b, double c) {
    const unsigned side = indices.block % 2, thread = indices.thread;
    const unsigned leader = (thread & ~31) + __builtin_ctz(lanes);
    if (!(lanes >> thread % 32 & 1)) fail("a thread is not in its own mask");
    Offer& offer = fibers[side][thread].offer;
    offer.a = a, offer.b = b, offer.c = c;
    const int size = __builtin_popcount(lanes);
    char* const meeting = &warp_barriers[side][leader][size][warp_turns[side][leader][size]];
    wait_at(__builtin_return_address(0), lanes, orders_memory ? meeting : nullptr);
    return offers;
}

// A fiber serves one block after another for as long as the process lives.
UNWATCHED static void serve() {
    IF_ADDRESS(__sanitizer_finish_switch_fiber(nullptr, (const void**)&scheduler.stack,
                                               &scheduler.stack_bytes));
    for (;;) {
        IF_THREAD(__tsan_acquire(&launched));
        kernel(kernel_arguments);
        IF_THREAD(__tsan_release(&finished));
        wait_at(nullptr, 0, &barriers[indices.block % 2][turn]);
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

// Until each of its threads waits for the block, or has ended.
UNWATCHED static void run_warp(Fiber* block, unsigned first) {
    Fiber* const warp = block + first;
    unsigned waiting = 0;
    for (unsigned ready = ~0u, reversed = turn; ready; reversed ^= 1) {
        for (unsigned i = 0; i < 32; ++i) {
            const unsigned lane = reversed ? 31 - i : i;
            if (ready >> lane & 1) indices.thread = first + lane, resume(warp[lane]);
        }
        ready = waiting = 0;
        for (unsigned lane = 0; lane < 32; ++lane) {
            const unsigned lanes = warp[lane].waiting_for;
            waiting |= lanes;
            if (!lanes || unsigned(__builtin_ctz(lanes)) != lane) continue;
            bool met = true;
            for (unsigned rest = lanes; rest; rest &= rest - 1) {
                const Fiber& other = warp[__builtin_ctz(rest)];
                met &= other.waiting_for == lanes && other.waiting_at == warp[lane].waiting_at;
            }
            if (met) ready |= lanes;
            warp_turns[indices.block % 2][first + lane][__builtin_popcount(lanes)] ^= met;
        }
        for (unsigned lane = 0; lane < 32; ++lane) {
            const Offer& own = warp[lane].offer;
            offers[lane].a = own.a, offers[lane].b = own.b, offers[lane].c = own.c;
        }
    }
    if (waiting) fail("a warp's threads reached different barriers");
}

// A card leaves undefined what happens when a block's threads wait at different barriers.
UNWATCHED static void run_block(Fiber* block) {
    static int turns[2];
    do {
        verdict = votes, votes = 0, turn = turns[indices.block % 2] ^= 1;
        for (unsigned i = 0; i < indices.threads; i += 32)
            run_warp(block, turn ? indices.threads - 32 - i : i);
        for (unsigned i = 1; i < indices.threads; ++i)
            if (block[i].waiting_at != block[0].waiting_at)
                fail("a block's threads reached different barriers");
    } while (block[0].waiting_at);
}

// Shared memory starts as NaN, and ends where the launch said. Blocks before `first` are left out.
UNWATCHED static void run_grid(void (*call)(void**), long first, long blocks, long threads,
                               long shared, void** arguments) {
    kernel = call, kernel_arguments = arguments, indices.blocks = blocks, indices.threads = threads;
    void* const memory[2] = {std::malloc(shared), std::malloc(shared)};
    for (void* own : memory) std::memset(own, 0xff, shared);
    IF_THREAD(scheduler.thread = __tsan_get_current_fiber(), __tsan_release(&launched));
    for (indices.block = blocks; indices.block-- > first;) {
        block_memory = static_cast<double(*)[]>(memory[indices.block % 2]);
        run_block(fibers[indices.block % 2]);
    }
    IF_THREAD(__tsan_acquire(&finished));
    for (void* own : memory) std::free(own);
}
