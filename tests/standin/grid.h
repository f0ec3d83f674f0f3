#pragma once

#include <vector>

#include "kernel.h"

struct Call {
    const Entry* entry;
    unsigned blocks, threads;
    std::vector<long long> arguments;
};

// Runs every thread of a call, in ascending order or the reverse. Returns 0 or a CUresult.
int run_grid(Call call, bool reverse, void* (*translate)(long long));
