// What the thread pool needs and Cython cannot spell.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include <pthread.h>
#include <sched.h>
#include <signal.h>

namespace mgrt {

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

inline void yield_core() { sched_yield(); }

inline int64_t nanoseconds() {
    using namespace std::chrono;
    return duration_cast<std::chrono::nanoseconds>(steady_clock::now().time_since_epoch()).count();
}

}  // namespace mgrt
