// Runs a grid on the calling thread, a fiber for each thread of a block. A warp runs as far as it
// can before the next one starts, which is the order most likely to expose a missing barrier.

#include "grid.h"

#include <cuda.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <cstdio>

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10;

enum State { AT_SHUFFLE, AT_BARRIER, DONE };

// Fibers switch with __builtin_setjmp, as swapcontext makes a system call each time.
struct Fiber {
    void* resume[5];
    bool started;
    State state;
    unsigned long long value;
    int lane_mask;
};

Fiber fibers[MOST_THREADS];
void* scheduler[5];
Machine machine;
const Call* running;
int failure;

__attribute__((noinline)) void jump(void** target) { __builtin_longjmp(target, 1); }

__attribute__((noinline)) void pause_as(State state) {
    Fiber& fiber = fibers[machine.thread];
    fiber.state = state;
    if (!__builtin_setjmp(fiber.resume)) jump(scheduler);
}

void serve() {
    for (;;) {
        running->entry->run(running->arguments.data());
        pause_as(DONE);
    }
}

__attribute__((noinline)) void start_fiber() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_size = STACK_BYTES;
    context.uc_stack.ss_sp =
        mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    context.uc_stack.ss_size -= machine.thread % 64 * 320;  // so that stacks share no cache sets
    makecontext(&context, serve, 0);
    setcontext(&context);
}

__attribute__((noinline)) void resume(unsigned thread) {
    machine.thread = thread;
    if (__builtin_setjmp(scheduler)) return;
    if (fibers[thread].started) jump(fibers[thread].resume);
    fibers[thread].started = true;
    start_fiber();
}

void report(int error, const char* reason) {
    std::fprintf(stderr, "stand-in driver: %s in block %u\n", reason, machine.block);
    failure = error;
}

void fault(int error, const char* reason) {
    report(error, reason);
    pause_as(AT_BARRIER);
}

void barrier() { pause_as(AT_BARRIER); }

unsigned long long exchange(unsigned long long value, int lane_mask) {
    Fiber& fiber = fibers[machine.thread];
    fiber.value = value;
    fiber.lane_mask = lane_mask;
    pause_as(AT_SHUFFLE);
    return fiber.value;
}

unsigned count(State state, unsigned first, unsigned end) {
    return std::count_if(fibers + first, fibers + end, [=](Fiber& f) { return f.state == state; });
}

// Until every lane has finished or reached a barrier.
void run_warp(unsigned first, bool reverse) {
    const unsigned end = std::min(first + WARP, machine.threads);
    for (;;) {
        for (unsigned i = first; i < end && !failure; i++) {
            resume(reverse ? first + end - 1 - i : i);
        }
        const unsigned shuffling = count(AT_SHUFFLE, first, end);
        if (failure || shuffling == 0) return;
        if (shuffling != WARP) return report(CUDA_ERROR_LAUNCH_FAILED, "lanes missed a shuffle");
        Fiber* lanes = fibers + first;
        unsigned long long sent[WARP];
        for (unsigned i = 0; i < WARP; i++) sent[i] = lanes[i].value;
        for (unsigned i = 0; i < WARP; i++) lanes[i].value = sent[i ^ lanes[i].lane_mask];
    }
}

void run_block(bool reverse) {
    const unsigned warps = (machine.threads + WARP - 1) / WARP;
    machine.awaited = false;
    for (;;) {
        for (unsigned i = 0; i < warps; i++) {
            run_warp((reverse ? warps - 1 - i : i) * WARP, reverse);
        }
        const unsigned done = count(DONE, 0, machine.threads);
        if (failure) return;
        if (done == machine.threads) break;
        if (done) return report(CUDA_ERROR_LAUNCH_FAILED, "threads missed a barrier");
    }
    if (!machine.awaited) report(CUDA_ERROR_LAUNCH_FAILED, "no wait for the kernel before");
}

// Unlike NVRTC's flag, this covers float64 as well.
void flush_denormals() {
#ifdef __aarch64__
    __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#else
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#endif
}

}  // namespace

int run_grid(Call call, bool reverse, void* (*translate)(long long)) {
    machine = {0, 0, call.threads, false, barrier, exchange, translate, fault};
    call.entry->prepare(&machine, call.arguments.data());
    running = &call;
    failure = 0;
    std::fenv_t outside;
    std::fegetenv(&outside);
    if (call.entry->flushes_denormals) flush_denormals();
    for (unsigned i = 0; i < call.blocks && !failure; i++) {
        machine.block = reverse ? call.blocks - 1 - i : i;
        run_block(reverse);
    }
    std::fesetenv(&outside);
    if (failure) {  // a fiber that stopped inside a kernel cannot serve another
        for (Fiber& fiber : fibers) fiber.started = false;
    }
    return failure;
}
