// A stand-in for the calls that Polyreme makes to the CUDA driver, NVRTC, cuBLAS and NCCL. It is for tests only, and no
// timing comes from it. A call that breaks one of NVIDIA's documented rules ends the process.
//
// Work is queued, and runs only when the host waits, in a seeded order that keeps nothing but what streams and events
// promise. These variables change it:
//   STANDIN_GPUS, STANDIN_MEMORY  the number of GPUs (3), and the bytes of each
//   STANDIN_IGNORE_WAIT=ab        waits of each place's stream b for its stream a do nothing; they count from 0
//   STANDIN_NCCL_BREAK=n          NCCL reports an error at its nth launch, and then cannot be aborted
//   STANDIN_COUNTS=file           gets a line for each graph launch, kernel launch and allocation
//   STANDIN_TRAFFIC=file          gets a line for each launch that has run, with the bytes that it has read and written
//   STANDIN_FAULTY=text           the kernels of GPU 1 whose source has this text leave out their first block
//   STANDIN_SOURCES=folder        gets each source that is compiled
#pragma once

#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#define API extern "C" __attribute__((visibility("default"))) int
#define LOCKED std::unique_lock<std::mutex> held(standin::lock)

namespace standin {

constexpr int SUCCESS = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_READY = 600;

// Says whether it is done. If not, it is tried again later.
using Work = std::function<bool()>;

struct Graph;

struct Stream {
    int device, role;
    std::deque<Work> queue;
    Graph* capture = nullptr;
};

extern std::mutex lock;
// The device whose context this thread has bound, or -1.
extern thread_local int current;
extern thread_local bool capturing;

void require(bool holds, const char* rule);
long setting(const char* name, long otherwise);
void count(const char* what);

bool measures_traffic();
// Notes that the launch under way reads or writes these bytes, or so many.
void touch(const void* address, size_t bytes, bool writes);
void moved(size_t bytes);
void end_launch();

// Puts work on a stream of the current context, or in its capture.
void enqueue(Stream* stream, Work work);
// Runs work until a stream is empty.
void drain(Stream* stream, std::unique_lock<std::mutex>& held);

// Ends the process unless these bytes lie in one allocation of the device.
void require_on(int device, const void* address, size_t bytes);
// The device that has an address, or -1.
int owner(const void* address);
// Makes device memory accessible, or no longer so. The host faults if it follows a device's address.
void expose(bool exposed);

inline float widen(uint16_t bf16) { return __builtin_bit_cast(float, uint32_t(bf16) << 16); }
inline uint16_t narrow(float x) {
    uint32_t bits = __builtin_bit_cast(uint32_t, x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace standin
