// What a kernel compiled for the host and the stand-in driver know of each other.
#pragma once

// The running thread, and what it can ask of the scheduler.
struct Machine {
    unsigned thread, block, threads;
    bool awaited;  // whether the block has called await_inputs
    void (*barrier)();
    unsigned long long (*exchange)(unsigned long long value, int lane_mask);
    void* (*translate)(long long address);
    void (*fault)(int error, const char* reason);
};

struct Entry {
    int parameter_count;
    bool flushes_denormals;
    // Turns the device addresses among the arguments into the host's.
    void (*prepare)(Machine* machine, long long* arguments);
    void (*run)(const long long* arguments);
};
