// cuBLAS and cuBLASLt: one product, column-major, in plain loops.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "standin.h"

using namespace standin;

namespace {

constexpr int R_32F = 0, R_64F = 1, R_16BF = 14, COMPUTE_32F = 68, COMPUTE_64F = 70, COMPUTE_TF32 = 77, NOT_SUPPORTED = 15;

struct Handle {
    int device;
    Stream* stream = nullptr;
    bool has_workspace = false;
};

struct Matrices {
    char* start;
    int rows, columns, leading;
    long long stride;
};

size_t size_of(int type) { return type == R_64F ? 8 : type == R_32F ? 4 : 2; }

double read(const char* matrix, size_t at, int type) {
    return type == R_64F ? ((const double*)matrix)[at] : type == R_32F ? ((const float*)matrix)[at] : widen(((const uint16_t*)matrix)[at]);
}

// One operand as `lines` runs of the inner size.
std::vector<double> gather(const Matrices& own, int batch, bool inner_first, int lines, int inner, int type, bool tf32) {
    std::vector<double> runs(size_t(lines) * inner);
    for (size_t line = 0; line < size_t(lines); ++line) {
        for (size_t at = 0; at < size_t(inner); ++at) {
            double x = read(own.start, batch * own.stride + (inner_first ? line * own.leading + at : at * own.leading + line), type);
            runs[line * inner + at] = tf32 ? __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, float(x)) + 0x1000) & ~0x1fffu) : x;
        }
    }
    return runs;
}

void write(char* matrix, size_t at, int type, double x) {
    if (type == R_64F) ((double*)matrix)[at] = x;
    if (type == R_32F) ((float*)matrix)[at] = x;
    if (type == R_16BF) ((uint16_t*)matrix)[at] = narrow(x);
}

// What follows the sums, by cuBLASLt's numbers.
constexpr unsigned RELU = 2, BIAS = 4, GELU = 32, AUX = 128;

struct Epilogue {
    unsigned kind = 1;
    char *bias = nullptr, *aux = nullptr;
    int64_t aux_leading = 0;
};

struct Product {
    Matrices a, b, c;
    bool turn_a, turn_b;
    int type, result_type, compute, count;
    double factor, kept;
    Epilogue epilogue;

    int inner() const { return turn_a ? a.rows : a.columns; }

    void check_types() const {
        bool has_result = result_type == type || (type == R_16BF && result_type == R_32F);
        require(has_result && (type == R_64F) == (compute == COMPUTE_64F) && (compute != COMPUTE_TF32 || type == R_32F), "cuBLAS has no product of these types");
    }

    void use(int device, const Matrices& own, int own_type, int passes = 1) const {
        require(own.rows > 0 && own.columns > 0 && own.leading >= own.rows, "a matrix is empty, or its leading dimension too small");
        require_on(device, own.start, ((count - 1) * own.stride + size_t(own.columns - 1) * own.leading + own.rows) * size_of(own_type));
        moved(passes * size_t(own.stride ? count : 1) * own.rows * own.columns * size_of(own_type));
    }

    void finish(double sum, size_t row, size_t column, size_t to) const {
        sum = factor * sum + (kept ? kept * read(c.start, to, result_type) : 0);
        if (epilogue.kind & BIAS) sum = float(sum) + float(read(epilogue.bias, row, result_type));
        if (epilogue.kind & AUX) write(epilogue.aux, column * epilogue.aux_leading + row, result_type, sum);
        if (epilogue.kind & RELU) sum = sum < 0 ? 0 : sum;
        if (epilogue.kind & GELU) sum *= 0.5 + 0.5 * tanh(sqrt(2 / M_PI) * (sum + 0.044715 * sum * sum * sum));
        write(c.start, to, result_type, sum);
    }

    void run(int device) const {
        use(device, a, type), use(device, b, type), use(device, c, result_type, kept ? 2 : 1);
        if (epilogue.kind & BIAS) use(device, {epilogue.bias, c.rows, 1, c.rows, 0}, result_type);
        if (epilogue.kind & AUX) use(device, {epilogue.aux, c.rows, c.columns, int(epilogue.aux_leading), 0}, result_type);
        const int k = inner();
        for (int batch = 0; batch < count; ++batch) {
            auto left = gather(a, batch, turn_a, c.rows, k, type, compute == COMPUTE_TF32);
            auto right = gather(b, batch, !turn_b, c.columns, k, type, compute == COMPUTE_TF32);
            for (size_t column = 0; column < size_t(c.columns); ++column) {
                for (size_t row = 0; row < size_t(c.rows); ++row) {
                    double sum = 0;
#pragma omp simd reduction(+ : sum)
                    for (int at = 0; at < k; ++at) sum += left[row * k + at] * right[column * k + at];
                    finish(sum, row, column, batch * c.stride + column * c.leading + row);
                }
            }
        }
    }

    void put_on(Stream* stream) const {
        check_types();
        if (!capturing) standin::count("kernel");
        enqueue(stream, [own = *this, device = current] { return own.run(device), true; });
    }
};

struct Description {
    int compute, turn_a = 0, turn_b = 0;
    Epilogue epilogue;
};

struct Layout {
    int type;
    Matrices matrices;

    Matrices at(char* start) const {
        require(uintptr_t(start) % 16 == 0, "an operand is less aligned than cuBLASLt's heuristic was told");
        Matrices own = matrices;
        own.start = start;
        return own;
    }
};

struct Preference {
    uint32_t reductions = 7, alignments[4] = {256, 256, 256, 256};
    uint64_t workspace = 0;
};

struct Suggestion {
    uint64_t algorithm[8];
    size_t workspace;
    int state;
    float waves;
    int reserved[4];
};

constexpr uint64_t ALGORITHM = 0x600d;

template <class X> int set(X& field, const void* value, size_t bytes) {
    require(bytes == sizeof field, "an attribute has another size");
    memcpy(&field, value, bytes);
    return SUCCESS;
}

}  // namespace

API cublasCreate_v2(Handle** handle) { return require(current >= 0, "cuBLAS needs a context"), *handle = new Handle{current}, SUCCESS; }
API cublasDestroy_v2(Handle* handle) { return delete handle, SUCCESS; }
API cublasSetStream_v2(Handle* handle, Stream* stream) { return handle->stream = stream, handle->has_workspace = false, SUCCESS; }
API cublasSetMathMode(Handle*, int) { return SUCCESS; }

API cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t bytes) {
    LOCKED;
    return require_on(handle->device, workspace, bytes), handle->has_workspace = true, SUCCESS;
}

API cublasGemmStridedBatchedEx(Handle* handle, int turn_a, int turn_b, int m, int n, int k, const void* alpha, char* a, int type, int lda, long long stride_a, char* b, int type_b, int ldb, long long stride_b, const void* beta, char* c, int type_c, int ldc, long long stride_c, int count, int compute, int) {
    LOCKED;
    require(handle->device == current && (handle->has_workspace || !capturing), "cuBLAS needs its context, and in a capture a workspace");
    require(type == type_b, "the operands of a product have one type");
    Matrices left{a, turn_a ? k : m, turn_a ? m : k, lda, stride_a}, right{b, turn_b ? n : k, turn_b ? k : n, ldb, stride_b};
    double factor = read((const char*)alpha, 0, type == R_64F), kept = read((const char*)beta, 0, type == R_64F);
    Product{left, right, {c, m, n, ldc, stride_c}, turn_a != 0, turn_b != 0, type, type_c, compute, count, factor, kept}.put_on(handle->stream);
    return SUCCESS;
}

extern "C" __attribute__((visibility("default"))) size_t cublasLtGetVersion() { return 0; }
API cublasLtCreate(Handle** handle) { return cublasCreate_v2(handle); }
API cublasLtDestroy(Handle* handle) { return delete handle, SUCCESS; }
API cublasLtMatmulDescDestroy(Description* description) { return delete description, SUCCESS; }
API cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, SUCCESS; }
API cublasLtMatmulPreferenceCreate(Preference** preference) { return *preference = new Preference, SUCCESS; }
API cublasLtMatmulPreferenceDestroy(Preference* preference) { return delete preference, SUCCESS; }

API cublasLtMatmulDescCreate(Description** description, int compute, int scale_type) {
    require(scale_type == R_32F && compute != COMPUTE_64F, "epilogues are for sums in f32");
    *description = new Description{compute};
    return SUCCESS;
}

API cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t columns, int64_t leading) {
    *layout = new Layout{type, {nullptr, int(rows), int(columns), int(leading), 0}};
    return SUCCESS;
}

API cublasLtMatmulDescSetAttribute(Description* description, int attribute, const void* value, size_t bytes) {
    switch (attribute) {
        case 3: return set(description->turn_a, value, bytes);
        case 4: return set(description->turn_b, value, bytes);
        case 7: return set(description->epilogue.kind, value, bytes);
        case 8: return set(description->epilogue.bias, value, bytes);
        case 11: return set(description->epilogue.aux, value, bytes);
        case 12: return set(description->epilogue.aux_leading, value, bytes);
    }
    return require(false, "the stand-in has no such attribute"), SUCCESS;
}

API cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute, const void* value, size_t bytes) {
    if (attribute == 1) return set(preference->workspace, value, bytes);
    if (attribute == 3) return set(preference->reductions, value, bytes);
    require(attribute >= 5 && attribute <= 8, "the stand-in has no such preference");
    return set(preference->alignments[attribute - 5], value, bytes);
}

// As the real one may, it has nothing for some sizes: here, for a result of one column.
API cublasLtMatmulAlgoGetHeuristic(Handle*, Description* description, Layout*, Layout*, Layout*, Layout* d, Preference* preference, int, Suggestion* first, int* count) {
    require(!capturing, "an algorithm is chosen before a capture");
    require(preference->reductions == 2, "partial sums would be rounded to the result's type");
    require(*std::max_element(preference->alignments, preference->alignments + 4) == 16, "operands are only aligned to 16 bytes");
    const Epilogue& epilogue = description->epilogue;
    require(!(epilogue.kind & AUX) || (epilogue.aux_leading % 8 == 0 && epilogue.aux_leading >= d->matrices.rows), "GELU's input needs rows that are a multiple of 8");
    *count = d->matrices.rows > 1;
    if (*count == 0) return NOT_SUPPORTED;
    *first = {{ALGORITHM}, preference->workspace};
    return SUCCESS;
}

API cublasLtMatmul(Handle* handle, Description* description, const float* alpha, char* a, Layout* of_a, char* b, Layout* of_b, const float* beta, char* c, Layout* of_c, char* d, Layout* of_d, const uint64_t* algorithm, void* workspace, size_t bytes, Stream* stream) {
    LOCKED;
    require(handle->device == current && *algorithm == ALGORITHM, "cuBLASLt needs its context, and an algorithm that it has suggested");
    require(c == d && of_c == of_d && of_a->type == of_b->type, "the stand-in adds in place, and takes operands of one type");
    require_on(current, workspace, bytes);
    Product product{of_a->at(a), of_b->at(b), of_d->at(d), description->turn_a != 0, description->turn_b != 0, of_a->type, of_d->type, description->compute, 1, *alpha, *beta, description->epilogue};
    const auto [rows, inner] = product.turn_a ? std::pair{product.a.columns, product.a.rows} : std::pair{product.a.rows, product.a.columns};
    const auto [other, columns] = product.turn_b ? std::pair{product.b.columns, product.b.rows} : std::pair{product.b.rows, product.b.columns};
    require(rows == product.c.rows && columns == product.c.columns && inner == other, "the layouts of a product do not fit");
    product.put_on(stream);
    return SUCCESS;
}
