// Devices, contexts and memory.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>

#include "standin.h"

namespace standin {

std::mutex lock;
thread_local int current = -1;

void require(bool holds, const char* rule) {
    if (holds) return;
    fprintf(stderr, "CUDA stand-in: %s\n", rule);
    abort();
}

long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

void count(const char* what) {
    static FILE* file = getenv("STANDIN_COUNTS") ? fopen(getenv("STANDIN_COUNTS"), "a") : nullptr;
    if (file) fprintf(file, "%s\n", what), fflush(file);
}

// It ends at a page that nothing may touch, but for the slack of its alignment, whose poison must stay.
struct Allocation {
    char* pages;
    size_t mapped, bytes;
    int device;
    bool pinned;
};

static const size_t PAGE = getpagesize();
constexpr char POISON = -1;  // As a float, NaN.
static auto& allocations = *new std::map<const char*, Allocation>;
// Freed pages, by their size. Mapping them afresh would take most of the tests' time.
static auto& spare = *new std::multimap<size_t, char*>;
static bool initialised, hidden;
static size_t used[16];

static const Allocation* find(const void* address, size_t bytes) {
    auto after = allocations.upper_bound((const char*)address);
    if (after == allocations.begin()) return nullptr;
    auto& [start, allocation] = *--after;
    return (const char*)address + bytes <= start + allocation.bytes ? &allocation : nullptr;
}

int owner(const void* address) {
    auto found = find(address, 1);
    return found && !found->pinned ? found->device : -1;
}

void require_on(int device, const void* address, size_t bytes) {
    require(!bytes || (find(address, bytes) && owner(address) == device), "an operand is out of bounds, freed, or on another device");
}

static void check_slack(const char* start, const Allocation& own) {
    const char *end = own.pages + own.mapped, *slack = start + own.bytes;
    require(std::count(slack, end, POISON) == end - slack, "a kernel has written past the end of its memory");
}

// Hiding all is slow, so it happens only now and then.
void expose(bool exposed) {
    static unsigned calls;
    if (exposed ? !hidden : calls++ % 251) return;
    hidden = !exposed;
    for (auto& [start, own] : allocations) {
        if (hidden) check_slack(start, own);
        if (!own.pinned) mprotect(own.pages, own.mapped, exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
    }
}

static size_t capacity() { return setting("STANDIN_MEMORY", 1l << 33); }

static int allocate(char** address, size_t bytes, bool pinned) {
    LOCKED;
    require(current >= 0 && bytes > 0 && !capturing, "memory needs a context and a size, and no capture under way");
    count("allocation");
    if (!pinned && used[current] + bytes > capacity()) return OUT_OF_MEMORY;
    used[current] += pinned ? 0 : bytes;
    size_t aligned = (bytes + 255) / 256 * 256, mapped = (aligned + PAGE - 1) / PAGE * PAGE;
    auto kept = spare.extract(mapped);
    char* pages = kept ? kept.mapped() : (char*)mmap(nullptr, mapped + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) + PAGE;
    if (!kept) mprotect(pages, mapped, PROT_READ | PROT_WRITE);
    *address = pages + mapped - aligned;
    // Of a large one, such as cuBLAS's workspace, only the ends.
    size_t ends = std::min(aligned, size_t(1) << 20);
    memset(*address, POISON, ends), memset(pages + mapped - ends, POISON, ends);
    allocations[*address] = {pages, mapped, bytes, current, pinned};
    return SUCCESS;
}

// Work that still has the address finds poison.
static int release(char* address, bool pinned) {
    LOCKED;
    auto found = allocations.find(address);
    require(found != allocations.end() && found->second.pinned == pinned && !capturing, "this cannot be freed, or not now");
    used[found->second.device] -= pinned ? 0 : found->second.bytes;
    expose(true), check_slack(address, found->second);
    memset(address, POISON, std::min(found->second.bytes, size_t(1) << 20));
    spare.emplace(found->second.mapped, found->second.pages);
    allocations.erase(found);
    return SUCCESS;
}

}  // namespace standin

using namespace standin;

API cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
API cuGetErrorString(int, const char** text) { return *text = "as the stand-in has it", SUCCESS; }
API cuInit(unsigned) { return initialised = true, setting("STANDIN_GPUS", 3) ? SUCCESS : NO_DEVICE; }
API cuDeviceGetCount(int* count) { return require(initialised, "cuInit comes first"), *count = setting("STANDIN_GPUS", 3), SUCCESS; }
API cuDeviceGet(int* device, int ordinal) { return require(ordinal < setting("STANDIN_GPUS", 3), "no such device"), *device = ordinal, SUCCESS; }
API cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "stand-in"), SUCCESS; }
API cuDeviceGetUuid_v2(char* identity, int device) { return memset(identity, 1 + device, 16), SUCCESS; }
API cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, SUCCESS; }
API cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = 1 + device, SUCCESS; }
API cuCtxSetCurrent(intptr_t context) { return current = context - 1, SUCCESS; }
API cuMemGetInfo_v2(size_t* free, size_t* total) { return *total = capacity(), *free = *total - used[current], SUCCESS; }
API cuMemAlloc_v2(char** address, size_t bytes) { return allocate(address, bytes, false); }
API cuMemHostAlloc(char** address, size_t bytes, unsigned) { return allocate(address, bytes, true); }
API cuMemFree_v2(char* address) { return release(address, false); }
API cuMemFreeHost(char* address) { return release(address, true); }

API cuMemsetD8Async(char* to, unsigned char value, size_t bytes, Stream* stream) {
    LOCKED;
    enqueue(stream, [=] { return require_on(stream->device, to, bytes), moved(bytes), memset(to, value, bytes), true; });
    return SUCCESS;
}

// Pinned memory is read and written when the stream gets there. Pageable memory is staged at once, or waited for.
API cuMemcpyAsync(char* to, const char* from, size_t bytes, Stream* stream) {
    LOCKED;
    bool known[] = {find(to, 1) != nullptr, find(from, 1) != nullptr};
    require((known[0] && known[1]) || !capturing, "a graph cannot copy pageable memory");
    require(to + bytes <= from || from + bytes <= to, "a copy must not overlap");
    auto staged = std::make_shared<std::string>(from, known[1] ? 0 : bytes);
    enqueue(stream, [=] {
        for (auto [address, is_known] : {std::pair<const char*, bool>{to, known[0]}, {from, known[1]}}) {
            auto found = find(address, bytes);
            require(!is_known || (found && (found->pinned || found->device == stream->device)), "a copy is out of bounds");
        }
        if (owner(from) >= 0 && owner(to) >= 0) moved(2 * bytes);
        return memcpy(to, known[1] ? from : staged->data(), bytes), true;
    });
    if (!known[0]) drain(stream, held);
    return SUCCESS;
}
