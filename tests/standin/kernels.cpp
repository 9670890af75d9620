// NVRTC, modules and launches. A kernel's real source is compiled for the host, and each thread of a block is a fiber.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#define STANDIN_RUNTIME
#include "kernel.h"
#include "standin.h"

using namespace standin;

namespace {

struct Program {
    std::string source, code, log;
};

struct Function {
    int device;
    void (*entry)(const void*);
    size_t bytes;
    unsigned most_threads;
    bool is_faulty;
    size_t most_shared = 48 << 10;
};

struct Module {
    int device;
    void* library;
    bool is_faulty;
    std::map<std::string, Function> functions;
};

struct Fiber {
    jmp_buf resume;
    Triple index;
    bool ended;
    // It can go on once this counter has passed `seen`.
    const unsigned* awaited;
    unsigned seen;
};

// Threads that meet: how many are here, and how often all have been.
struct Meeting {
    unsigned here, rounds;
};

Machine machine;
alignas(128) unsigned char shared_memory[100 << 10];
jmp_buf scheduler;
Fiber fibers[1024], *running;
unsigned made, alive;
Meeting of_block, of_warps[32];
unsigned long long lanes[32][2][32];
std::function<void()> body;

void suspend() {
    if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

void meet(Meeting& meeting, unsigned all) {
    if (++meeting.here == all) return void(meeting = {0, meeting.rounds + 1});
    running->awaited = &meeting.rounds, running->seen = meeting.rounds;
    suspend();
}

const unsigned long long* exchange(unsigned long long value) {
    unsigned thread = running - fibers;
    auto* own = lanes[thread / 32][of_warps[thread / 32].rounds % 2];
    own[thread % 32] = value;
    return meet(of_warps[thread / 32], 32), own;
}

void live() {
    for (;;) suspend(), body(), running->ended = true;
}

// Every other block runs its threads backwards, so that a missing barrier shows either way.
void run_block(unsigned threads, bool backwards) {
    for (; made < threads; ++made) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {malloc(1 << 16), 0, 1 << 16};
        makecontext(&context, live, 0);
        running = &fibers[made];
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    auto [x, y, z] = machine.block_size;
    for (unsigned thread = 0; thread < threads; ++thread) {
        Fiber& fiber = fibers[thread];
        fiber.index = {thread % x, thread / x % y, thread / x / y}, fiber.ended = false, fiber.awaited = nullptr;
    }
    static unsigned turn, left, moved;
    for (alive = left = threads; left;) {
        for (turn = moved = 0; turn < threads; ++turn) {
            running = &fibers[backwards ? threads - 1 - turn : turn];
            if (running->ended || (running->awaited && *running->awaited == running->seen)) continue;
            machine.thread = running->index, running->awaited = nullptr, ++moved;
            if (!_setjmp(scheduler)) _longjmp(running->resume, 1);
            left -= running->ended;
        }
        require(moved, "not all threads of a block or warp have come to its barrier or shuffle");
    }
}

std::string contents(const std::string& path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

std::string scratch_folder() {
    std::string name = std::filesystem::temp_directory_path() / "standin-XXXXXX";
    return mkdtemp(name.data());
}

}  // namespace

// No real version, so that its code never passes for real code in a cache.
API nvrtcVersion(int* major, int* minor) { return *major = 0, *minor = measures_traffic(), SUCCESS; }
API nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char**, const char**) { return *program = new Program{source}, SUCCESS; }
API nvrtcDestroyProgram(Program** program) { return delete *program, SUCCESS; }
API nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->code.size(), SUCCESS; }
API nvrtcGetCUBIN(Program* program, char* code) { return program->code.copy(code, program->code.size()), SUCCESS; }
API nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size() + 1, SUCCESS; }
API nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), SUCCESS; }

// An access that is not aligned for its type, or an overflow, is an illegal instruction.
API nvrtcCompileProgram(Program* program, int, const char**) {
    std::string folder = scratch_folder(), source = program->source;
    if (const char* sources = getenv("STANDIN_SOURCES")) std::ofstream(sources + ("/" + std::to_string(std::hash<std::string>()(source)) + ".cu")) << source;
    std::ofstream(folder + "/kernel.cpp") << source;
    std::string compiler = measures_traffic() ? "c++ -fsanitize=kernel-address --param asan-instrumentation-with-call-threshold=0" : "c++";
    bool failed = system(("cd '" + folder + "' && " + compiler + " -std=c++17 -O1 -pipe -fsanitize=alignment,signed-integer-overflow,shift,bounds,integer-divide-by-zero -fsanitize-undefined-trap-on-error -ffp-contract=off -fno-strict-aliasing -fno-gnu-unique -shared -fPIC -nostdlib -include '" STANDIN_FOLDER "/kernel.h' kernel.cpp -o kernel.so 2> log").c_str());
    std::string code = contents(folder + "/kernel.so");
    program->code = std::to_string(code.size()) + '\n' + code + source + '\0', program->log = contents(folder + "/log");
    return std::filesystem::remove_all(folder), failed ? 6 : SUCCESS;
}

API cuModuleLoadData(Module** module, const char* image) {
    require(current >= 0 && !capturing, "a module needs a context, and no capture under way");
    // Its calls of the C library's mathematics find that here.
    dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
    std::string folder = scratch_folder();
    std::ofstream(folder + "/kernel.so").write(strchr(image, '\n') + 1, atol(image));
    const char *source = strchr(image, '\n') + 1 + atol(image), *fault = getenv("STANDIN_FAULTY");
    *module = new Module{current, dlopen((folder + "/kernel.so").c_str(), RTLD_NOW), current == 1 && fault && strstr(source, fault)};
    require((*module)->library, dlerror());
    *(Machine**)dlsym((*module)->library, "machine") = &machine;
    return std::filesystem::remove_all(folder), SUCCESS;
}

API cuModuleGetFunction(Function** function, Module* module, const char* name) {
    auto symbol = [&](const char* suffix) { return dlsym(module->library, (name + std::string(suffix)).c_str()); };
    require(symbol(""), "the module has no such kernel");
    LOCKED;
    Function own{module->device, (void (*)(const void*))symbol(""), *(size_t*)symbol("_bytes"), *(unsigned*)symbol("_threads"), module->is_faulty};
    *function = &module->functions.emplace(name, own).first->second;
    return SUCCESS;
}

API cuFuncSetAttribute(Function* function, int attribute, int value) {
    // The least of any GPU from sm_80 on.
    require(attribute == 8 && value <= 99 << 10, "a kernel asks for more shared memory than some GPUs have");
    function->most_shared = value;
    return SUCCESS;
}

API cuLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned x, unsigned y, unsigned z, unsigned shared, Stream* stream, void** parameters, void**) {
    LOCKED;
    require(function->device == current, "a kernel is launched outside its module's context");
    require(gx && gy && gz && gx < 1u << 31 && gy < 65536 && gz < 65536, "the grid is empty or too large");
    require(x && y && z && z <= 64 && x * y * z <= function->most_threads && function->bytes <= 4096, "the block or the parameter is empty or too large");
    require(shared <= function->most_shared, "a kernel has not asked for so much shared memory");
    if (!capturing) count("kernel");
    std::vector<void*> words((void**)parameters[0], (void**)parameters[0] + function->bytes / 8);
    enqueue(stream, [=] {
        static unsigned blocks;
        for (void* word : words) require(owner(word) < 0 || owner(word) == function->device, "a kernel has an address on another device");
        machine = {{}, {}, {x, y, z}, {gx, gy, gz}, shared_memory, shared, touch, [] { meet(of_block, alive); }, exchange};
        body = [&] { function->entry(words.data()); };
        for (size_t block = size_t(gx) * gy * gz; block--;) {
            if (block == 0 && function->is_faulty) break;
            machine.block = {unsigned(block % gx), unsigned(block / gx % gy), unsigned(block / gx / gy)};
            memset(shared_memory, -1, shared);
            run_block(x * y * z, blocks++ % 2);
        }
        return true;
    });
    return SUCCESS;
}
