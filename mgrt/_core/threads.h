// What the thread pools and the queues need and Cython cannot spell.
#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>

#include <pthread.h>
#include <sched.h>
#include <signal.h>

namespace mgrt {

// How long an idle thread spins before it sleeps.
constexpr int64_t SPIN_NANOSECONDS = 50'000;

// Alone on its pair of cache lines, which the hardware fetches together.
template <typename T>
struct alignas(128) Padded {
    T value;
};

// Lets one thread sleep until another has changed an atomic. It has no destructor, because
// workers are still waiting on it when the process exits.
class Doorbell {
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

  public:
    void wait_while(const std::atomic<int>& state, int value) {
        pthread_mutex_lock(&mutex);
        while (state.load() == value) pthread_cond_wait(&changed, &mutex);
        pthread_mutex_unlock(&mutex);
    }

    void ring() {
        // Once the mutex has been held, the sleeper is either waiting or yet to read the state.
        pthread_mutex_lock(&mutex);
        pthread_mutex_unlock(&mutex);
        pthread_cond_signal(&changed);
    }

    void reset() { *this = Doorbell(); }
};

// A mutex with one condition. Like the doorbell, it has no destructor.
class Monitor {
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

  public:
    void lock() { pthread_mutex_lock(&mutex); }
    void unlock() { pthread_mutex_unlock(&mutex); }
    void wait() { pthread_cond_wait(&changed, &mutex); }
    void wait_for(int64_t nanoseconds) {
        timespec end;
        clock_gettime(CLOCK_REALTIME, &end);
        nanoseconds += end.tv_nsec;
        end.tv_sec += nanoseconds / 1'000'000'000;
        end.tv_nsec = nanoseconds % 1'000'000'000;
        pthread_cond_timedwait(&changed, &mutex, &end);
    }
    void notify_all() { pthread_cond_broadcast(&changed); }
    void reset() { *this = Monitor(); }
};

// Starts a detached thread that leaves signals to the others.
inline bool start_thread(void* (*main)(void*), void* argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, 8 << 20);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool started = pthread_create(&thread, &attributes, main, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    pthread_attr_destroy(&attributes);
    return started;
}

inline void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// This thread's floating-point control register, and its bits that treat denormals as zero.
#if defined(__x86_64__)
constexpr uint64_t FLUSH_DENORMALS = 0x8040;
inline uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
constexpr uint64_t FLUSH_DENORMALS = 1 << 24;
inline uint64_t float_mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
inline void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

// Different in every living thread, and never zero. The first form takes one instruction.
inline uintptr_t thread_identity() {
#if defined(__linux__) && __has_builtin(__builtin_thread_pointer)
    return (uintptr_t)__builtin_thread_pointer();
#else
    return (uintptr_t)pthread_self();
#endif
}

inline void yield_core() { sched_yield(); }

}  // namespace mgrt
