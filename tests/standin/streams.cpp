// Streams, events and graphs.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <random>

#include "nccl.h"

namespace standin {

thread_local bool capturing;

struct Point {
    Stream* stream;
    bool past = false;
    std::chrono::steady_clock::time_point time{};
};

struct Event {
    bool timed;
    int role = -1;
    std::shared_ptr<Point> point;
    // If it was last recorded in a capture: which, and its number there.
    Graph* capture = nullptr;
    size_t mark = 0;
    // Tells that capture from a later one at the same address.
    long serial = 0;
};

// Launching a graph does again, on streams of its own, what its capture was given.
struct Launching {
    std::map<Stream*, Stream*> lanes;
    std::map<size_t, std::shared_ptr<Point>> marks;
};

struct Graph {
    Stream* origin;
    std::vector<std::function<void(Launching&)>> calls;
    // For each other stream: its last call, and the last that the origin has waited for.
    std::map<Stream*, std::pair<size_t, size_t>> forks;
    std::map<size_t, Stream*> marked;
    Launching launching;
};

static auto& streams = *new std::vector<Stream*>;
static long captures;
// The number of the capture that this thread has under way.
static thread_local long serial;
static std::mt19937 dice(setting("STANDIN_SEED", 1));

static Stream* create(int device, int role) { return streams.push_back(new Stream{device, role}), streams.back(); }

static void note(Stream* stream, std::function<void(Launching&)> call) {
    stream->capture->calls.push_back(call);
    if (stream != stream->capture->origin) stream->capture->forks[stream].first = stream->capture->calls.size();
}

void enqueue(Stream* stream, Work work) {
    require(stream && stream->device == current, "a stream is used outside its context");
    require_enqueued(stream);
    if (stream->capture) return note(stream, [=](Launching& own) { own.lanes[stream]->queue.push_back(work); });
    require(!capturing, "work on a stream that has not joined the capture would be missing from the graph");
    stream->queue.push_back(work);
}

static std::shared_ptr<Point> mark(Stream* stream) {
    auto point = std::make_shared<Point>(Point{stream});
    stream->queue.push_back([=] { return point->time = std::chrono::steady_clock::now(), point->past = true; });
    return point;
}

static bool step(Stream* stream) {
    if (stream->queue.empty() || !stream->queue.front()()) return false;
    end_launch();
    return stream->queue.pop_front(), true;
}

// Either the other streams run as early as they can, or only as far as the goal needs them to.
static void advance(Stream* goal, const std::function<bool()>& reached) {
    std::vector<Stream*> others;
    std::copy_if(streams.begin(), streams.end(), back_inserter(others), [&](Stream* other) { return other != goal && other->device == goal->device; });
    auto any_other = [&] { return std::shuffle(others.begin(), others.end(), dice), std::any_of(others.begin(), others.end(), step); };
    bool others_first = dice() % 2;
    expose(true);
    while (!reached() && (others_first ? any_other() || step(goal) : step(goal) || any_other())) {}
    // A real GPU goes on whether or not anybody waits for it.
    if (!reached()) std::any_of(streams.begin(), streams.end(), step);
    expose(false);
}

void drain(Stream* stream, std::unique_lock<std::mutex>& held) {
    require(!capturing, "the host cannot wait during a capture");
    while (!stream->queue.empty()) {
        advance(stream, [=] { return stream->queue.empty(); });
        if (!stream->queue.empty()) held.unlock(), usleep(100), held.lock();
    }
}

}  // namespace standin

using namespace standin;

API cuStreamCreateWithPriority(Stream** stream, unsigned, int) {
    static thread_local int created;
    LOCKED;
    require(current >= 0, "a stream needs a context");
    return *stream = create(current, created++ % 3), SUCCESS;
}

API cuStreamDestroy_v2(Stream* stream) {
    LOCKED;
    return std::erase(streams, stream), SUCCESS;
}

API cuStreamSynchronize(Stream* stream) {
    LOCKED;
    require_enqueued(stream);
    return drain(stream, held), SUCCESS;
}

API cuEventCreate(Event** event, unsigned flags) { return require(current >= 0, "an event needs a context"), *event = new Event{!(flags & 2)}, SUCCESS; }
API cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }

API cuEventRecordWithFlags(Event* event, Stream* stream, unsigned external) {
    LOCKED;
    require(stream->device == current && (!external || stream->capture), "an event is recorded outside its context, or as external outside a capture");
    require_enqueued(stream);
    if (external) return note(stream, [=](Launching& own) { event->capture = nullptr, event->point = mark(own.lanes[stream]); }), SUCCESS;
    event->role = stream->role, event->capture = stream->capture;
    event->serial = serial;
    if (!stream->capture) return event->point = mark(stream), SUCCESS;
    size_t number = event->mark = stream->capture->calls.size() + 1;
    stream->capture->marked[number] = stream;
    return note(stream, [=](Launching& own) { own.marks[number] = mark(own.lanes[stream]); }), SUCCESS;
}

API cuEventRecord(Event* event, Stream* stream) { return cuEventRecordWithFlags(event, stream, 0); }

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    LOCKED;
    require_enqueued(stream);
    bool ignored = setting("STANDIN_IGNORE_WAIT", -1) == 10 * event->role + stream->role;
    require(event->capture ? capturing && event->serial == serial : !stream->capture, "a wait cannot cross the border of a capture");
    if (!event->capture) return enqueue(stream, [=, point = event->point] { return ignored || !point || point->past; }), SUCCESS;
    Graph* graph = stream->capture = event->capture;
    size_t number = event->mark;
    if (stream == graph->origin && graph->marked[number] != stream) {
        size_t& joined = graph->forks[graph->marked[number]].second;
        joined = std::max(joined, number);
    }
    note(stream, [=](Launching& own) { own.lanes[stream]->queue.push_back([=, point = own.marks[number]] { return ignored || point->past; }); });
    return SUCCESS;
}

// The first look after a record finds nothing done, as with a GPU that has work.
API cuEventQuery(Event* event) {
    LOCKED;
    require(!capturing && !event->capture, "an event of a capture cannot be queried");
    auto point = event->point;
    if (point && !point->past && dice() % 3) advance(point->stream, [&] { return point->past; });
    return !point || point->past ? SUCCESS : NOT_READY;
}

API cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    LOCKED;
    require(start->timed && end->timed && start->point && end->point && !start->capture && !end->capture, "these events have no times");
    if (!start->point->past || !end->point->past) return NOT_READY;
    return *milliseconds = std::chrono::duration<float, std::milli>(end->point->time - start->point->time).count(), SUCCESS;
}

API cuStreamBeginCapture_v2(Stream* stream, int) {
    LOCKED;
    require(!capturing, "captures do not nest");
    serial = ++captures;
    return capturing = true, stream->capture = new Graph{stream}, SUCCESS;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    LOCKED;
    *graph = std::exchange(stream->capture, nullptr);
    require_enqueued(stream);
    for (auto& [fork, calls] : (*graph)->forks) {
        require_enqueued(fork);
        require(calls.second >= calls.first, "a stream has not been joined back into its capture");
        fork->capture = nullptr;
    }
    return capturing = false, SUCCESS;
}

API cuGraphInstantiateWithFlags(Graph** instance, Graph* graph, unsigned long long) {
    LOCKED;
    *instance = new Graph(*graph);
    for (auto& [fork, calls] : graph->forks) (*instance)->launching.lanes[fork] = create(fork->device, fork->role);
    return SUCCESS;
}

API cuGraphLaunch(Graph* graph, Stream* stream) {
    LOCKED;
    require(stream->device == current && graph->origin->device == current, "a graph is launched outside its context");
    count("graph");
    graph->launching.lanes[graph->origin] = stream;
    for (auto& call : graph->calls) call(graph->launching);
    return SUCCESS;
}

API cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }

API cuGraphExecDestroy(Graph* graph) {
    LOCKED;
    for (auto& [fork, calls] : graph->forks) std::erase(streams, graph->launching.lanes[fork]);
    return delete graph, SUCCESS;
}
