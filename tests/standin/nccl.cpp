// NCCL. A message is a file, so that GPUs in one process and in several are alike. A launch ends only when all its
// messages have been taken, so calls in an order that would deadlock on GPUs do so here.
//
// A call that needs other ranks blocks, or on a non-blocking communicator stays in progress until it is polled.
//   STANDIN_NCCL_FAIL=n    NCCL reports an error at its nth launch
//   STANDIN_NCCL_HANG=n    that launch never ends, and NCCL reports nothing
//   STANDIN_NCCL_STALL=w   rank 1 never gets through w: init, connect or finalize, or the blocking calls group or destroy
//   STANDIN_COUNTS         also gets a line for each launch outside a graph, and each communicator that is aborted or destroyed
#include "nccl.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <sstream>

using namespace standin;
namespace files = std::filesystem;

namespace {

constexpr int SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, REMOTE_ERROR = 6, IN_PROGRESS = 7;

struct Id {
    char folder[128];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

// It is never deleted, so that a use after its end is noticed.
struct Comm {
    std::string folder;
    int rank, ranks, device;
    bool blocking;
    // The rest of a call that is in progress, and the stream that it is yet to put work on.
    Work pending;
    Stream* target = nullptr;
    // The calls and groups that threads are inside.
    int inside = 0;
    std::set<std::string> links;
    std::map<int, long> sent, received;
    // The messages that have been captured, for each peer.
    std::map<int, long> captured_sends, captured_receives;
    // Each graph that holds the communicator has a copy.
    std::shared_ptr<int> graphs = std::make_shared<int>();
    long groups = 0, launches = 0;
    bool failed = false, finalized = false, ended = false;
};

// Sends `from` to some ranks, and makes `to` of what others send. `what` must be the same at both ends.
struct Call {
    Comm* comm;
    Stream* stream;
    std::string what;
    const char* from;
    char* to;
    size_t count;
    int type, how;
    std::vector<int> targets, sources;
    // In a graph: for each of those, the number of this message among those that the two have captured.
    std::map<int, long> target_captures, source_captures;
};

thread_local int depth;
thread_local std::vector<Call> group;
// What the open group has of calls that move no data.
thread_local std::vector<std::pair<Comm*, Work>> chores;
auto& comms = *new std::vector<Comm*>;

bool stalls(const Comm* comm, const std::string& where) {
    const char* stalled = getenv("STANDIN_NCCL_STALL");
    return comm->rank == 1 && stalled && where == stalled;
}

void block_until(std::unique_lock<std::mutex>& held, const Work& holds) {
    while (!holds()) {
        held.unlock();
        usleep(1000);
        held.lock();
    }
}

void require_ready(const Comm* comm) {
    require(!comm->ended, "a communicator is used after it was destroyed or aborted");
    require(!comm->pending, "a communicator is used while its last call is in progress");
}

// Ranks tell one another how far they are by empty files.
void announce(const Comm* comm, const std::string& what) { std::ofstream(comm->folder + "/" + what); }
bool is_announced(const Comm* comm, const std::string& what) { return files::exists(comm->folder + "/" + what); }

Work barrier(Comm* comm, const std::string& name) {
    return [=] {
        if (stalls(comm, name)) return false;
        announce(comm, name + "-" + std::to_string(comm->rank));
        for (int rank = 0; rank < comm->ranks; ++rank)
            if (!is_announced(comm, name + "-" + std::to_string(rank))) return false;
        return true;
    };
}

size_t size_of(int type) { return type == 1 ? 1 : type == 9 ? 2 : type == 2 || type == 7 ? 4 : 8; }

template <class X> void combine(char* to, const char* from, const Call& call) {
    for (size_t at = 0; at < call.count; ++at) {
        X a, b;
        memcpy(&a, to + at * sizeof a, sizeof a), memcpy(&b, from + at * sizeof b, sizeof b);
        if constexpr (std::is_same_v<X, uint16_t>) a = narrow(call.how == 0 ? widen(a) + widen(b) : call.how == 2 ? std::max(widen(a), widen(b)) : std::min(widen(a), widen(b)));
        else a = call.how == 0 ? X(a + b) : call.how == 2 ? std::max(a, b) : std::min(a, b);
        memcpy(to + at * sizeof a, &a, sizeof a);
    }
}

// It adds from the last rank to the first, which is not the order of shards.
void finish(const Call& call, const std::vector<std::string>& messages) {
    size_t bytes = call.count * size_of(call.type);
    for (size_t index = messages.size(); index--;) {
        std::string message = (std::stringstream() << std::ifstream(messages[index]).rdbuf()).str();
        long capture = call.source_captures.empty() ? 0 : call.source_captures.at(call.sources[index]);
        require(message.starts_with(std::to_string(capture) + " "), "ranks must capture a collective together, and launch the graphs of that capture");
        message.erase(0, message.find(' ') + 1);
        require(message.size() == call.what.size() + bytes && message.starts_with(call.what), "the ranks' NCCL calls do not match");
        require_on(call.comm->device, call.to, bytes);
        auto add = std::map<int, decltype(&combine<float>)>{{1, combine<uint8_t>}, {2, combine<int32_t>}, {4, combine<int64_t>}, {7, combine<float>}, {8, combine<double>}, {9, combine<uint16_t>}}.at(call.type);
        index + 1 == messages.size() ? void(memcpy(call.to, message.data() + call.what.size(), bytes)) : add(call.to, message.data() + call.what.size(), call);
        files::remove(messages[index]);
    }
}

// Both ends take part when two ranks first send one way.
bool connect(Comm* comm, const std::vector<Call>& calls) {
    if (stalls(comm, "connect")) return false;
    bool connected = true;
    auto link = [&](int from, int to, const std::string& own, const std::string& other) {
        std::string pair = std::to_string(from) + "-" + std::to_string(to);
        if (comm->links.contains(own + pair)) return;
        announce(comm, own + pair);
        if (is_announced(comm, other + pair)) comm->links.insert(own + pair);
        else connected = false;
    };
    for (auto& call : calls) {
        for (int target : call.targets) link(comm->rank, target, "sends-", "receives-");
        for (int source : call.sources) link(source, comm->rank, "receives-", "sends-");
    }
    return connected;
}

// Gives what keeps the communicator for as long as the graph lives.
std::shared_ptr<int> capture(Comm* comm, std::vector<Call>& calls) {
    for (Comm* other : comms) require(other == comm || other->folder != comm->folder, "graphs with collectives may deadlock if a process has several GPUs");
    for (auto& call : calls) {
        for (int target : call.targets) call.target_captures[target] = ++comm->captured_sends[target];
        for (int source : call.sources) call.source_captures[source] = ++comm->captured_receives[source];
    }
    return comm->graphs;
}

bool is_in_a_graph(const Comm* comm) { return comm->graphs.use_count() > 1; }

void launch(Comm* comm, std::vector<Call> calls) {
    std::shared_ptr<int> held_by_graph;
    if (calls[0].stream->capture) held_by_graph = capture(comm, calls);
    else count("collective");
    std::vector<std::vector<std::string>> inbox;
    std::vector<std::string> outbox;
    enqueue(calls[0].stream, [=, phase = 0, held_by_graph = held_by_graph]() mutable {
        auto name = [&](int from, int to, long number) { return comm->folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number); };
        auto exists = [](const std::string& path) { return access(path.c_str(), F_OK) == 0; };
        if (phase == 0 && ++comm->launches == setting("STANDIN_NCCL_BREAK", setting("STANDIN_NCCL_FAIL", -1))) comm->failed = true;
        if (comm->ended || comm->failed || comm->launches >= setting("STANDIN_NCCL_HANG", LONG_MAX)) return comm->ended;
        if (phase == 0) {
            for (auto& call : calls) {
                for (int target : call.targets) {
                    require_on(comm->device, call.from, call.count * size_of(call.type));
                    outbox.push_back(name(comm->rank, target, comm->sent[target]++));
                    (std::ofstream(outbox.back() + "-draft") << call.target_captures[target] << " " << call.what).write(call.from, call.count * size_of(call.type));
                    rename((outbox.back() + "-draft").c_str(), outbox.back().c_str());
                }
                inbox.emplace_back();
                for (int source : call.sources) inbox.back().push_back(name(source, comm->rank, comm->received[source]++));
            }
            phase = 1;
        }
        if (phase == 1 && std::all_of(inbox.begin(), inbox.end(), [&](auto& own) { return std::all_of(own.begin(), own.end(), exists); })) {
            for (size_t index = 0; index < calls.size(); ++index) finish(calls[index], inbox[index]);
            phase = 2;
        }
        return phase == 2 && std::none_of(outbox.begin(), outbox.end(), exists);
    });
}

// Connects and launches. Every other time it is slow to, as NCCL's own thread may be.
Work start(Comm* comm, const std::vector<Call>& calls) {
    require(comm->device == current, "a communicator is used outside its context");
    comm->target = calls[0].stream;
    return [=, delay = ++comm->groups % 2 * 3]() mutable {
        if (!connect(comm, calls) || delay-- > 0) return false;
        comm->target = nullptr;
        launch(comm, calls);
        return true;
    };
}

// Says whether no call is in progress any more.
bool advance(Comm* comm) {
    if (comm->pending && comm->pending()) comm->pending = nullptr;
    return !comm->pending;
}

int end_group(std::unique_lock<std::mutex>& held) {
    if (!group.empty()) {
        Comm* comm = group[0].comm;
        chores.emplace_back(comm, start(comm, std::exchange(group, {})));
        block_until(held, [=] { return !stalls(comm, "group"); });
    }
    auto begun = std::exchange(chores, {});
    for (auto& [comm, work] : begun) comm->pending = work;
    bool done = false;
    block_until(held, [&] {
        done = true;
        for (auto& [comm, work] : begun) done &= advance(comm);
        return done || !begun[0].first->blocking;
    });
    for (auto& [comm, work] : begun) --comm->inside;
    return done ? SUCCESS : IN_PROGRESS;
}

int post_chore(Comm* comm, Work work, std::unique_lock<std::mutex>& held) {
    ++comm->inside;
    chores.emplace_back(comm, work);
    return depth ? SUCCESS : end_group(held);
}

int post(Call call) {
    LOCKED;
    require_ready(call.comm);
    require(!call.comm->finalized, "a communicator is used after it was finalized");
    for (auto& ranks : {call.targets, call.sources})
        for (int rank : ranks) require(rank >= 0 && rank < call.comm->ranks, "there is no such rank");
    require(group.empty() || (group[0].comm == call.comm && group[0].stream == call.stream), "one group has one communicator and stream here");
    call.what += std::to_string(call.type) + std::to_string(call.how);
    if (group.empty()) ++call.comm->inside;
    group.push_back(call);
    return depth ? SUCCESS : end_group(held);
}

// The last to leave takes the folder away.
int leave(Comm* comm, const char* how) {
    announce(comm, "finalize-" + std::to_string(comm->rank));
    std::error_code ignored;
    files::remove(comm->folder + "/device-" + std::to_string(comm->device), ignored);
    auto is_member = [](auto& file) { return file.path().filename().string().starts_with("device"); };
    if (std::none_of(files::directory_iterator(comm->folder, ignored), {}, is_member)) files::remove_all(comm->folder, ignored);
    count(how);
    return SUCCESS;
}

std::vector<int> all(Comm* comm, bool wanted = true) {
    std::vector<int> ranks;
    for (int rank = 0; wanted && rank < comm->ranks; ++rank) ranks.push_back(rank);
    return ranks;
}

}  // namespace

void standin::require_enqueued(const Stream* stream) {
    for (Comm* comm : comms) require(comm->target != stream, "a stream is used while NCCL is still putting work on it");
}

API ncclGetVersion(int* version) { return *version = 0, SUCCESS; }
extern "C" __attribute__((visibility("default"))) const char* ncclGetErrorString(int) { return "remote process exited or there was a network error"; }
extern "C" __attribute__((visibility("default"))) const char* ncclGetLastError(Comm*) { return ""; }

API ncclGetUniqueId(Id* id) {
    snprintf(id->folder, sizeof id->folder, "%s/nccl-XXXXXX", files::temp_directory_path().c_str());
    return mkdtemp(id->folder) ? SUCCESS : SYSTEM_ERROR;
}

API ncclGroupStart() { return ++depth, SUCCESS; }

API ncclGroupEnd() {
    LOCKED;
    return --depth ? SUCCESS : end_group(held);
}

API ncclCommInitRankConfig(Comm** made, int ranks, Id id, int rank, const Config* config) {
    LOCKED;
    if (config && (config->size < sizeof(Config) || config->magic != 0xcafebeef)) return INVALID_ARGUMENT;
    bool blocking = !config || config->version < 21400 || config->blocking != 0;
    Comm* comm = *made = comms.emplace_back(new Comm{id.folder, rank, ranks, current, blocking});
    std::string device = "device-" + std::to_string(current);
    require(current >= 0 && !is_announced(comm, device), "each rank needs a GPU of its own");
    announce(comm, device);
    return post_chore(comm, barrier(comm, "init"), held);
}

API ncclCommInitRank(Comm** made, int ranks, Id id, int rank) { return ncclCommInitRankConfig(made, ranks, id, rank, nullptr); }

API ncclCommGetAsyncError(Comm* comm, int* state) {
    LOCKED;
    require(!comm->ended, "a communicator is polled after it was destroyed or aborted");
    *state = comm->failed ? REMOTE_ERROR : advance(comm) ? SUCCESS : IN_PROGRESS;
    return SUCCESS;
}

API ncclCommFinalize(Comm* comm) {
    LOCKED;
    require_ready(comm);
    require(!std::exchange(comm->finalized, true), "a communicator is finalized twice");
    return post_chore(comm, [=] { return !is_in_a_graph(comm) && barrier(comm, "finalize")(); }, held);
}

API ncclCommDestroy(Comm* comm) {
    LOCKED;
    require_ready(comm);
    require(!comm->inside, "a communicator is destroyed while a thread is inside a call");
    comm->ended = true;
    if (!comm->finalized) block_until(held, barrier(comm, "finalize"));
    block_until(held, [=] { return !is_in_a_graph(comm) && !stalls(comm, "destroy"); });
    return leave(comm, "destroyed");
}

API ncclCommAbort(Comm* comm) {
    LOCKED;
    require(!comm->ended, "a communicator is aborted after it was destroyed or aborted");
    require(!comm->blocking, "only a non-blocking communicator may be aborted");
    require(!comm->inside, "a communicator is aborted while a thread is inside a call");
    block_until(held, [=] { return !comm->failed || !getenv("STANDIN_NCCL_BREAK"); });
    comm->ended = true;
    comm->pending = nullptr;
    comm->target = nullptr;
    // Its kernels end now, but it returns only when its graphs are gone.
    block_until(held, [=] { return !is_in_a_graph(comm); });
    return leave(comm, "aborted");
}

API ncclAllReduce(const char* from, char* to, size_t count, int type, int how, Comm* comm, Stream* stream) {
    return post({comm, stream, "all_reduce", from, to, count, type, how, all(comm), all(comm)});
}

API ncclReduce(const char* from, char* to, size_t count, int type, int how, int root, Comm* comm, Stream* stream) {
    return post({comm, stream, "reduce", from, to, count, type, how, {root}, all(comm, root == comm->rank)});
}

API ncclBroadcast(const char* from, char* to, size_t count, int type, int root, Comm* comm, Stream* stream) {
    return post({comm, stream, "broadcast", from, to, count, type, 0, all(comm, root == comm->rank), {root}});
}

API ncclSend(const char* from, size_t count, int type, int peer, Comm* comm, Stream* stream) {
    return post({comm, stream, "send", from, nullptr, count, type, 0, {peer}, {}});
}

API ncclRecv(char* to, size_t count, int type, int peer, Comm* comm, Stream* stream) {
    return post({comm, stream, "send", nullptr, to, count, type, 0, {}, {peer}});
}
