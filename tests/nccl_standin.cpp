// A stand-in for libnccl.so.2, on the stand-in driver. Processes pass their messages as files.
// As in NCCL, calls only queue work, and those of one communicator run in order on any streams.
// It cannot show that NCCL's own kernels work, or how they overlap with others.

#include <cuda.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <iterator>
#include <string>
#include <vector>

// To check the functions below against the real header, compile with `-include nccl.h`.
#ifndef NCCL_H_
enum ncclResult_t { ncclSuccess, ncclInvalidArgument = 4, ncclInvalidUsage, ncclRemoteError };
enum ncclRedOp_t { ncclSum, ncclProd, ncclMax, ncclMin };
enum ncclDataType_t {
    ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64, ncclFloat32 = 7, ncclFloat64
};
struct ncclUniqueId { char internal[128]; };
#endif
static_assert(ncclProd == 1 && ncclMax == 2 && ncclMin == 3 && ncclRemoteError == 6);
static_assert(ncclUint8 == 1 && ncclInt32 == 2 && ncclUint32 == 3 && ncclInt64 == 4);
static_assert(ncclUint64 == 5 && ncclFloat32 == 7 && ncclFloat64 == 8);
static_assert(sizeof(ncclUniqueId) == 128);

using Bytes = std::string;

struct ncclComm {
    std::string folder;
    int size, rank;
    std::vector<long> sent, received;
    CUevent last;
    ncclResult_t error;

    std::string path(int from, int to, long number) const {
        return folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" +
               std::to_string(number);
    }
    // A rank holds a lock on this for as long as it lives.
    std::string life(int of) const { return folder + "/" + std::to_string(of); }

    bool has_died(int other) const {
        const int file = open(life(other).c_str(), O_RDONLY);
        const bool died = file >= 0 && flock(file, LOCK_SH | LOCK_NB) == 0;
        close(file);
        return died;
    }
    void send(int to, const Bytes& bytes) {
        const std::string target = path(rank, to, sent[to]++), draft = target + ".draft";
        std::ofstream(draft) << bytes;
        std::rename(draft.c_str(), target.c_str());
    }
    Bytes receive(int from, size_t nbytes) {
        const std::string source = path(from, rank, received[from]++);
        for (; !error; usleep(200)) {
            const bool died = has_died(from);
            if (std::ifstream file{source}) {
                const Bytes bytes(std::istreambuf_iterator<char>(file), {});
                unlink(source.c_str());
                if (bytes.size() == nbytes) return bytes;
                error = ncclInvalidUsage;
            } else if (died) {
                error = ncclRemoteError;
            }
        }
        return Bytes(nbytes, '\xFF');
    }
    // The bytes of all ranks, in order.
    Bytes gather(const Bytes& own) {
        Bytes all;
        for (int other = 0; other < size; other++) send(other, own);
        for (int other = 0; other < size; other++) all += receive(other, own.size());
        return all;
    }
};

namespace {

constexpr size_t ITEM_SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8};
long all_reduces, aborts;
bool in_group;
std::vector<std::function<ncclResult_t()>> deferred;  // the receives of a group

template <class T> Bytes reduce_as(Bytes all, int ranks, ncclRedOp_t op) {
    T* items = reinterpret_cast<T*>(all.data());
    const size_t count = all.size() / sizeof(T) / ranks;
    for (size_t i = count; i < count * ranks; i++) {
        T &a = items[i % count], b = items[i];
        a = op == ncclSum ? a + b : op == ncclProd ? a * b : op == ncclMax ? std::max(a, b)
                                                                           : std::min(a, b);
    }
    return all.substr(0, count * sizeof(T));
}

Bytes reduce(ncclComm* comm, const Bytes& own, ncclDataType_t type, ncclRedOp_t op) {
    const Bytes all = comm->gather(own);
    switch (type) {
        case ncclInt8: return reduce_as<int8_t>(all, comm->size, op);
        case ncclUint8: return reduce_as<uint8_t>(all, comm->size, op);
        case ncclInt32: return reduce_as<int32_t>(all, comm->size, op);
        case ncclUint32: return reduce_as<uint32_t>(all, comm->size, op);
        case ncclInt64: return reduce_as<int64_t>(all, comm->size, op);
        case ncclUint64: return reduce_as<uint64_t>(all, comm->size, op);
        case ncclFloat32: return reduce_as<float>(all, comm->size, op);
        case ncclFloat64: return reduce_as<double>(all, comm->size, op);
        default: std::abort();
    }
}

struct Work {
    Bytes input, output;
    std::function<Bytes(const Bytes&)> function;
};

// Queues `target = function(source)`. The driver checks the context, the stream and the addresses.
ncclResult_t queue(ncclComm* comm, CUstream stream, const void* source, size_t read, void* target,
                   size_t written, std::function<Bytes(const Bytes&)> function) {
    Work* work = new Work{Bytes(read, 0), Bytes(written, 0), function};
    const auto run = [](void* given) {
        Work* work = static_cast<Work*>(given);
        work->function(work->input).copy(work->output.data(), work->output.size());
    };
    const auto forget = [](void* given) { delete static_cast<Work*>(given); };
    const bool failed =
        cuStreamWaitEvent(stream, comm->last, 0) ||
        (read && cuMemcpyDtoHAsync(work->input.data(), CUdeviceptr(source), read, stream)) ||
        cuLaunchHostFunc(stream, run, work) ||
        (written && cuMemcpyHtoDAsync(CUdeviceptr(target), work->output.data(), written, stream)) ||
        cuLaunchHostFunc(stream, forget, work) || cuEventRecord(comm->last, stream);
    return failed ? ncclInvalidArgument : ncclSuccess;
}

}  // namespace

extern "C" {

long standin_all_reduces() { return all_reduces; }
long standin_aborts() { return aborts; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    // The name goes last, after zeros, so that all of an id has to arrive.
    std::memset(id, 0, sizeof(*id));
    std::string folder = std::string(std::getenv("TMPDIR")) + "/XXXXXX";
    std::memcpy(id->internal + 122, mkdtemp(folder.data()) + folder.size() - 6, 6);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm** made, int size, ncclUniqueId id, int rank) {
    const std::string folder = std::getenv("TMPDIR") + ("/" + std::string(id.internal + 122, 6));
    ncclComm* comm = *made = new ncclComm{folder, size, rank};
    comm->sent.resize(size), comm->received.resize(size);
    const std::string life = comm->life(rank), draft = life + ".draft";
    if (flock(open(draft.c_str(), O_CREAT | O_CLOEXEC, 0600), LOCK_EX)) return ncclInvalidArgument;
    std::rename(draft.c_str(), life.c_str());
    if (cuEventCreate(&comm->last, CU_EVENT_DISABLE_TIMING)) return ncclInvalidUsage;
    comm->gather("");
    return comm->error;
}

ncclResult_t ncclCommAbort(ncclComm* comm) {
    aborts++, comm->error = ncclInvalidUsage;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm* comm, ncclResult_t* error) {
    *error = comm->error;
    return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError ? "remote process exited" : "invalid usage";
}

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm* comm, CUstream stream) {
    const size_t nbytes = count * ITEM_SIZES[type];
    all_reduces++;
    return queue(comm, stream, source, nbytes, target, nbytes,
                 [=](const Bytes& own) { return reduce(comm, own, type, op); });
}

ncclResult_t ncclReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm* comm, CUstream stream) {
    const size_t nbytes = count * ITEM_SIZES[type];
    return queue(comm, stream, source, nbytes, target, comm->rank == root ? nbytes : 0,
                 [=](const Bytes& own) { return reduce(comm, own, type, op); });
}

ncclResult_t ncclReduceScatter(const void* source, void* target, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm* comm, CUstream stream) {
    const size_t nbytes = count * ITEM_SIZES[type];
    return queue(comm, stream, source, nbytes * comm->size, target, nbytes, [=](const Bytes& own) {
        return reduce(comm, own, type, op).substr(nbytes * comm->rank);
    });
}

ncclResult_t ncclAllGather(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclComm* comm, CUstream stream) {
    const size_t nbytes = count * ITEM_SIZES[type];
    return queue(comm, stream, source, nbytes, target, nbytes * comm->size,
                 [=](const Bytes& own) { return comm->gather(own); });
}

ncclResult_t ncclBroadcast(const void* source, void* target, size_t count, ncclDataType_t type,
                           int root, ncclComm* comm, CUstream stream) {
    const size_t nbytes = count * ITEM_SIZES[type];
    return queue(comm, stream, source, nbytes, target, nbytes,
                 [=](const Bytes& own) { return comm->gather(own).substr(nbytes * root); });
}

ncclResult_t ncclSend(const void* source, size_t count, ncclDataType_t type, int peer,
                      ncclComm* comm, CUstream stream) {
    if (peer < 0 || peer >= comm->size) return ncclInvalidArgument;
    return queue(comm, stream, source, count * ITEM_SIZES[type], nullptr, 0,
                 [=](const Bytes& own) { return comm->send(peer, own), Bytes(); });
}

ncclResult_t ncclRecv(void* target, size_t count, ncclDataType_t type, int peer, ncclComm* comm,
                      CUstream stream) {
    if (peer < 0 || peer >= comm->size) return ncclInvalidArgument;
    const size_t nbytes = count * ITEM_SIZES[type];
    const auto receive = [=] {
        return queue(comm, stream, nullptr, 0, target, nbytes,
                     [=](const Bytes&) { return comm->receive(peer, nbytes); });
    };
    return in_group ? (deferred.push_back(receive), ncclSuccess) : receive();
}

ncclResult_t ncclGroupStart() {
    in_group = true;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    ncclResult_t result = in_group ? ncclSuccess : ncclInvalidUsage;
    for (const auto& receive : deferred) result = result ? result : receive();
    in_group = false, deferred.clear();
    return result;
}
}
