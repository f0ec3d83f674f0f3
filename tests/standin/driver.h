// What the stand-in driver offers to the stand-ins for libraries that run on it.
#pragma once

#include <cuda.h>

#include <functional>

// Returns 0, or the CUresult with which the context is lost.
using Work = std::function<int()>;

// Queues what a library's kernel would do, or adds it to the stream's capture.
CUresult standin_enqueue(CUstream stream, Work work);
// For such work: where the host keeps some bytes of its device, or null if they are not all there.
void* standin_locate(const void* address, size_t size);
// Counts a call or an event by name. True if the call is the one that a test wants to fail.
bool standin_note(const char* name);
// Counts the objects that are made (+1) and destroyed (-1).
void standin_own(const char* kind, int change);
