// Measures what launches read and write. Kernels are then compiled to report each access, and a launch counts each byte of
// device memory once if it reads it, and once if it writes it.
#include <bitset>
#include <cstdio>
#include <unordered_map>

#include "standin.h"

namespace standin {

constexpr size_t PAGE = 4096;
// By twice the number of the page, and one more for writes.
static auto& touched = *new std::unordered_map<uintptr_t, std::bitset<PAGE>>;
static size_t declared;

bool measures_traffic() {
    static bool measures = getenv("STANDIN_TRAFFIC");
    return measures;
}

void touch(const void* address, size_t bytes, bool writes) {
    if (owner(address) < 0) return;
    for (uintptr_t at = uintptr_t(address); at < uintptr_t(address) + bytes; ++at) touched[at / PAGE * 2 + writes].set(at % PAGE);
}

void moved(size_t bytes) { declared += bytes; }

void end_launch() {
    size_t bytes = std::exchange(declared, 0);
    if (!measures_traffic()) return;
    for (auto& [page, marks] : touched) bytes += marks.count();
    touched.clear();
    static FILE* file = fopen(getenv("STANDIN_TRAFFIC"), "a");
    if (bytes) fprintf(file, "%zu\n", bytes), fflush(file);
}

}  // namespace standin
