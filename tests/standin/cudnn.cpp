// cuDNN: the three passes of a convolution, in plain loops. Its heuristic puts first what a careful caller must refuse.
#include <algorithm>
#include <climits>
#include <cstring>
#include <numeric>
#include <set>

#include "standin.h"

using namespace standin;

namespace {

constexpr int NOT_SUPPORTED = 3000;
constexpr int FLOAT = 0, BFLOAT16 = 9, NHWC = 1, CROSS_CORRELATION = 1;
constexpr int DEFAULT_MATH = 0, TENSOR_OP_MATH = 1, ALLOW_CONVERSION = 2, FMA_MATH = 3;

enum Pass { FORWARD, DATA, FILTER };

struct Handle {
    int device;
    Stream* stream = nullptr;
};

// A tensor or filters. The sizes are in the order N, C, spatial axes; in memory, C is innermost.
struct Tensor {
    bool is_filter;
    int type = -1;
    std::vector<int> sizes;

    size_t elements() const { return std::accumulate(sizes.begin(), sizes.end(), size_t(1), std::multiplies()); }
    size_t bytes() const { return elements() * (type == FLOAT ? 4 : 2); }
    size_t positions() const { return elements() / sizes[0] / sizes[1]; }
};

struct Convolution {
    std::vector<int> padding, stride, dilation;
    int groups = 1;
    int math = DEFAULT_MATH;
};

struct Advice {
    int algorithm, status;
    float time;
    size_t memory;
    int is_deterministic, math, reserved[3];
};

struct Problem {
    Pass pass;
    Tensor x, w, y;
    Convolution convolution;

    Problem(Pass pass, Handle* handle, Tensor* x, Tensor* w, Tensor* y, Convolution* convolution)
        : pass(pass), x(*x), w(*w), y(*y), convolution(*convolution) {
        require(handle->device == current, "cuDNN is used outside its handle's context");
        require(!x->is_filter && w->is_filter && !y->is_filter, "cuDNN is given a descriptor of the wrong kind");
        require(x->type == w->type && x->type == y->type, "the tensors of a convolution must have one type");
        size_t rank = convolution->stride.size() + 2;
        require(x->sizes.size() == rank && w->sizes.size() == rank && y->sizes.size() == rank, "the ranks of a convolution differ");
        require(x->sizes[0] == y->sizes[0] && y->sizes[1] == w->sizes[0], "the output has the wrong batch or channels");
        require(x->sizes[1] == w->sizes[1] * convolution->groups && w->sizes[0] % convolution->groups == 0, "the channels do not fall into the groups");
        for (size_t axis = 0; axis + 2 < rank; ++axis) {
            long span = (w->sizes[axis + 2] - 1l) * convolution->dilation[axis] + 1;
            long room = x->sizes[axis + 2] + 2l * convolution->padding[axis] - span;
            require(room >= 0 && y->sizes[axis + 2] == room / convolution->stride[axis] + 1, "the output has the wrong size");
        }
    }

    // The real library has gaps too. This one lets a test reach what follows a refusal.
    bool is_supported(int algorithm) const { return w.sizes.size() == 4 || pass != DATA || algorithm == 0; }
    bool is_deterministic(int algorithm) const { return pass == FORWARD || algorithm == 1 || algorithm == fft(); }
    int fft() const { return pass == FORWARD ? 4 : 2; }

    // Tables of offsets grow with the taps, so that large windows need more than any caller has.
    size_t workspace(int algorithm) const {
        if (algorithm != 1) return 0;
        return w.positions() > 100 ? size_t(1) << 40 : x.bytes() + 256;
    }

    // The pixel under a tap of a window, or -1. All three count in row-major order.
    long pixel(size_t window, size_t tap) const {
        long pixel = 0, step = 1;
        for (size_t axis = convolution.stride.size(); axis--;) {
            int pixels = x.sizes[axis + 2], taps = w.sizes[axis + 2], windows = y.sizes[axis + 2];
            long at = long(window % windows) * convolution.stride[axis] + long(tap % taps) * convolution.dilation[axis] - convolution.padding[axis];
            if (at < 0 || at >= pixels) return -1;
            pixel += at * step;
            step *= pixels;
            window /= windows;
            tap /= taps;
        }
        return pixel;
    }

    // Unless it is told not to, cuDNN rounds floats for the tensor cores.
    std::vector<double> read(const Tensor& tensor, const void* data) const {
        std::vector<double> values(tensor.elements());
        for (size_t at = 0; at < values.size(); ++at) {
            float value = tensor.type == FLOAT ? ((const float*)data)[at] : widen(((const uint16_t*)data)[at]);
            if (convolution.math != FMA_MATH && value == value) value = __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, value) + 0x1000) & ~0x1fffu);
            values[at] = value;
        }
        return values;
    }

    // Each triple of elements that meet adds the product of two to the third.
    void accumulate(std::vector<double>& xs, std::vector<double>& ws, std::vector<double>& ys) const {
        size_t images = x.sizes[0], channels = x.sizes[1], outputs = w.sizes[0], inputs = w.sizes[1];
        size_t pixels = x.positions(), taps = w.positions(), windows = y.positions();
        for (size_t window = 0; window < windows; ++window) {
            for (size_t tap = 0; tap < taps; ++tap) {
                long under = pixel(window, tap);
                if (under < 0) continue;
                for (size_t image = 0; image < images; ++image) {
                    for (size_t output = 0; output < outputs; ++output) {
                        size_t group = output / (outputs / convolution.groups);
                        double* own_x = &xs[(image * pixels + under) * channels + group * inputs];
                        double* own_w = &ws[(output * taps + tap) * inputs];
                        double& own_y = ys[(image * windows + window) * outputs + output];
                        for (size_t input = 0; input < inputs; ++input) {
                            if (pass == FORWARD) own_y += own_x[input] * own_w[input];
                            if (pass == DATA) own_x[input] += own_y * own_w[input];
                            if (pass == FILTER) own_w[input] += own_y * own_x[input];
                        }
                    }
                }
            }
        }
    }
};

int describe(Tensor* tensor, bool is_filter, int format, int type, int rank, const int* sizes) {
    require(tensor->is_filter == is_filter, "cuDNN is given a descriptor of the wrong kind");
    require(format == NHWC && (type == FLOAT || type == BFLOAT16), "the stand-in has only NHWC, in f32 and bf16");
    require(rank == 4 || rank == 5, "a convolution's tensors have 4 or 5 axes");
    require(*std::min_element(sizes, sizes + rank) > 0, "the sizes of a tensor must be positive");
    *tensor = {is_filter, type, {sizes, sizes + rank}};
    return tensor->elements() > INT_MAX ? NOT_SUPPORTED : SUCCESS;
}

int advise(const Problem& problem, int room, int* count, Advice* advice) {
    require(room > 0, "the heuristic needs room for an answer");
    int math = problem.convolution.math;
    std::vector<int> order = {problem.fft(), 0, 1};
    if (problem.pass == FORWARD) order = {problem.fft(), 1, 0};
    *count = 0;
    for (int algorithm : order) {
        int status = problem.is_supported(algorithm) ? SUCCESS : NOT_SUPPORTED;
        if (*count < room) advice[(*count)++] = {algorithm, status, -1, problem.workspace(algorithm), problem.is_deterministic(algorithm), math};
    }
    return SUCCESS;
}

int measure(const Problem& problem, int algorithm, size_t* bytes) {
    *bytes = problem.workspace(algorithm);
    return problem.is_supported(algorithm) ? SUCCESS : NOT_SUPPORTED;
}

int run(Handle* handle, const Problem& problem, int algorithm, const float* alpha, const float* beta, void* x, void* w, void* y, void* workspace, size_t bytes) {
    LOCKED;
    if (!problem.is_supported(algorithm)) return NOT_SUPPORTED;
    require(*alpha == 1 && *beta == 0, "the stand-in does not blend a convolution's result");
    require(algorithm != problem.fft(), "a transform rounds otherwise than a sum of products does");
    require(problem.is_deterministic(algorithm), "this algorithm of cuDNN's does not give the same bits each time");
    require(bytes >= problem.workspace(algorithm), "the workspace is too small for the algorithm");
    for (void* address : {x, w, y, workspace}) require(uintptr_t(address) % 16 == 0, "cuDNN needs addresses that are multiples of 16");

    // The first use of a kernel loads it, which a capture may not survive.
    static auto& used = *new std::set<std::vector<int>>;
    std::vector<int> kernel = {current, problem.pass, algorithm, problem.x.type};
    require(!used.insert(kernel).second || !capturing, "cuDNN must have run a kernel before that is captured");

    if (!capturing) count("kernel");
    enqueue(handle->stream, [=, device = current] {
        const Tensor* tensors[] = {&problem.x, &problem.w, &problem.y};
        char* data[] = {(char*)x, (char*)w, (char*)y};
        int made = problem.pass == DATA ? 0 : problem.pass == FILTER ? 1 : 2;
        require_on(device, workspace, bytes);
        // What shares the workspace's memory is spoilt.
        memset(workspace, -1, std::min(bytes, problem.workspace(algorithm)));

        std::vector<double> values[3];
        for (int index = 0; index < 3; ++index) {
            require_on(device, data[index], tensors[index]->bytes());
            moved(tensors[index]->bytes());
            bool is_apart = data[index] + tensors[index]->bytes() <= data[made] || data[made] + tensors[made]->bytes() <= data[index];
            require(index == made || is_apart, "a convolution cannot work in place");
            values[index] = index == made ? std::vector<double>(tensors[index]->elements()) : problem.read(*tensors[index], data[index]);
        }
        problem.accumulate(values[0], values[1], values[2]);
        for (size_t at = 0; at < values[made].size(); ++at) {
            if (problem.x.type == FLOAT) ((float*)data[made])[at] = values[made][at];
            if (problem.x.type == BFLOAT16) ((uint16_t*)data[made])[at] = narrow(values[made][at]);
        }
        return true;
    });
    return SUCCESS;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) size_t cudnnGetVersion() { return 90000; }
extern "C" __attribute__((visibility("default"))) size_t cudnnGetCudartVersion() { return 13000; }
extern "C" __attribute__((visibility("default"))) const char* cudnnGetErrorString(int) { return "as the stand-in has it"; }

API cudnnCreate(Handle** handle) {
    require(current >= 0 && !capturing, "cuDNN needs a context, and no capture under way");
    return *handle = new Handle{current}, SUCCESS;
}

API cudnnDestroy(Handle* handle) {
    require(!capturing, "destroying cuDNN's handle waits for the GPU, which a capture does not survive");
    return delete handle, SUCCESS;
}

API cudnnSetStream(Handle* handle, Stream* stream) { return handle->stream = stream, SUCCESS; }

API cudnnCreateTensorDescriptor(Tensor** tensor) { return *tensor = new Tensor{false}, SUCCESS; }
API cudnnCreateFilterDescriptor(Tensor** filter) { return *filter = new Tensor{true}, SUCCESS; }
API cudnnCreateConvolutionDescriptor(Convolution** convolution) { return *convolution = new Convolution, SUCCESS; }
API cudnnDestroyTensorDescriptor(Tensor* tensor) { return delete tensor, SUCCESS; }
API cudnnDestroyFilterDescriptor(Tensor* filter) { return delete filter, SUCCESS; }
API cudnnDestroyConvolutionDescriptor(Convolution* convolution) { return delete convolution, SUCCESS; }

API cudnnSetTensorNdDescriptorEx(Tensor* tensor, int format, int type, int rank, const int* sizes) { return describe(tensor, false, format, type, rank, sizes); }
API cudnnSetFilterNdDescriptor(Tensor* filter, int type, int format, int rank, const int* sizes) { return describe(filter, true, format, type, rank, sizes); }

API cudnnSetConvolutionNdDescriptor(Convolution* convolution, int axes, const int* padding, const int* stride, const int* dilation, int mode, int sums) {
    require(mode == CROSS_CORRELATION, "the stand-in does not mirror filters");
    require(sums == FLOAT, "convolutions of f32 and of bf16 sum in f32");
    for (int axis = 0; axis < axes; ++axis) require(padding[axis] >= 0 && stride[axis] > 0 && dilation[axis] > 0, "a padding, stride or dilation is out of range");
    convolution->padding.assign(padding, padding + axes);
    convolution->stride.assign(stride, stride + axes);
    convolution->dilation.assign(dilation, dilation + axes);
    return SUCCESS;
}

API cudnnSetConvolutionGroupCount(Convolution* convolution, int groups) {
    require(groups > 0, "a convolution needs a group");
    return convolution->groups = groups, SUCCESS;
}

API cudnnSetConvolutionMathType(Convolution* convolution, int math) {
    require(math != ALLOW_CONVERSION, "this math type would round floats to f16");
    require(math == DEFAULT_MATH || math == TENSOR_OP_MATH || math == FMA_MATH, "there is no such math type");
    return convolution->math = math, SUCCESS;
}

API cudnnGetConvolutionForwardAlgorithm_v7(Handle* handle, Tensor* x, Tensor* w, Convolution* convolution, Tensor* y, int room, int* count, Advice* advice) {
    return advise({FORWARD, handle, x, w, y, convolution}, room, count, advice);
}

API cudnnGetConvolutionBackwardDataAlgorithm_v7(Handle* handle, Tensor* w, Tensor* y, Convolution* convolution, Tensor* x, int room, int* count, Advice* advice) {
    return advise({DATA, handle, x, w, y, convolution}, room, count, advice);
}

API cudnnGetConvolutionBackwardFilterAlgorithm_v7(Handle* handle, Tensor* x, Tensor* y, Convolution* convolution, Tensor* w, int room, int* count, Advice* advice) {
    return advise({FILTER, handle, x, w, y, convolution}, room, count, advice);
}

API cudnnGetConvolutionForwardWorkspaceSize(Handle* handle, Tensor* x, Tensor* w, Convolution* convolution, Tensor* y, int algorithm, size_t* bytes) {
    return measure({FORWARD, handle, x, w, y, convolution}, algorithm, bytes);
}

API cudnnGetConvolutionBackwardDataWorkspaceSize(Handle* handle, Tensor* w, Tensor* y, Convolution* convolution, Tensor* x, int algorithm, size_t* bytes) {
    return measure({DATA, handle, x, w, y, convolution}, algorithm, bytes);
}

API cudnnGetConvolutionBackwardFilterWorkspaceSize(Handle* handle, Tensor* x, Tensor* y, Convolution* convolution, Tensor* w, int algorithm, size_t* bytes) {
    return measure({FILTER, handle, x, w, y, convolution}, algorithm, bytes);
}

API cudnnConvolutionForward(Handle* handle, const float* alpha, Tensor* x, void* xs, Tensor* w, void* ws, Convolution* convolution, int algorithm, void* workspace, size_t bytes, const float* beta, Tensor* y, void* ys) {
    return run(handle, {FORWARD, handle, x, w, y, convolution}, algorithm, alpha, beta, xs, ws, ys, workspace, bytes);
}

API cudnnConvolutionBackwardData(Handle* handle, const float* alpha, Tensor* w, void* ws, Tensor* y, void* ys, Convolution* convolution, int algorithm, void* workspace, size_t bytes, const float* beta, Tensor* x, void* xs) {
    return run(handle, {DATA, handle, x, w, y, convolution}, algorithm, alpha, beta, xs, ws, ys, workspace, bytes);
}

API cudnnConvolutionBackwardFilter(Handle* handle, const float* alpha, Tensor* x, void* xs, Tensor* y, void* ys, Convolution* convolution, int algorithm, void* workspace, size_t bytes, const float* beta, Tensor* w, void* ws) {
    return run(handle, {FILTER, handle, x, w, y, convolution}, algorithm, alpha, beta, xs, ws, ys, workspace, bytes);
}
