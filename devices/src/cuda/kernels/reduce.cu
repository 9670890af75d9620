// Combines the rows of a stack of matrices. TERMS is what an element adds to a `State`, and FINISH stores the `state` of a column
// as result `to`. Long columns are done in parts, which a second launch combines. The order follows from the shape, and
// there are no atomics. With FOLDS the matrices have one column, and a thread's lanes are neighbouring rows.

// Two sums, products or extremes.
struct Totals {
    A first = UNIT, second = UNIT;

    __device__ __forceinline__ void add(A one, A two = UNIT) {
        first = COMBINE(first, one);
        second = COMBINE(second, two);
    }

    __device__ __forceinline__ void merge(const Totals& other) { add(other.first, other.second); }
};

// A mean and the squared deviations from it, in one pass and without cancellation (Welford; Chan, Golub and LeVeque).
struct Spread {
    A count = 0, mean = 0, squares = 0;

    // `share` is one over the new count.
    __device__ __forceinline__ void add(A x, A share) {
        const A deviation = x - mean;
        count += 1;
        mean += deviation * share;
        squares += deviation * (x - mean);
    }

    __device__ __forceinline__ void merge(const Spread& other) {
        if (other.count == 0) return;
        const A deviation = other.mean - mean, share = other.count / (count + other.count);
        mean += deviation * share;
        squares += other.squares + deviation * deviation * count * share;
        count += other.count;
    }
};

typedef STATE State;

// A block is packs of columns by rows by matrices. The grid is columns and matrices, by parts.
struct Seat {
    I column, matrix;
    bool is_inside;
};

template <class Arguments> FUNCTION Seat own_seat(const Arguments& a) {
    I matrices = blockIdx.x;
    const I column = (a.tiles.take_from(matrices) * blockDim.x + threadIdx.x) * (FOLDS ? 1 : LANES);
    const I matrix = matrices * blockDim.z + threadIdx.z;
    return Seat{column, matrix, column < a.width && matrix < a.matrices};
}

// Gives the first row of the block's threads the state of all their rows.
FUNCTION void merge_down(State& state) {
    __shared__ A memory[256][sizeof(State) / sizeof(A)];
    State* const own = (State*)memory + (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
        if (threadIdx.y >= half && threadIdx.y < 2 * half) *own = state;
        __syncthreads();
        if (threadIdx.y < half) state.merge(own[half * blockDim.x]);
    }
    // The next call writes where this one has read.
    __syncthreads();
}

template <class Arguments> FUNCTION void finish(const Arguments& a, const State& state, I matrix, I column) {
    if constexpr (Arguments::has_parts) {
        ((State*)a.parts)[(matrix * gridDim.y + blockIdx.y) * a.width + column] = state;
    } else {
        const I to = matrix * a.width + column;
        FINISH;
    }
}

#define OF_ELEMENT(name) \
    A name[LANES];       \
    load(name, a.name + at, left);
#define OF_COLUMN(name) \
    A name[LANES];      \
    load(name, a.name + seat.column);

KERNEL(reduce) {
    const Seat seat = own_seat(a);
    State states[LANES];
    if (seat.is_inside) {
        COLUMN_INPUTS(OF_COLUMN)
        const I step = FOLDS ? LANES : 1;
        const I start = blockIdx.y * a.span, end = smaller(a.rows, start + a.span);
        A seen = 0;
#pragma unroll 2
        for (I row = start + threadIdx.y * step; row < end; row += blockDim.y * step) {
            const I at = (seat.matrix * a.rows + row) * a.width + seat.column;
            if (at >= a.elements) break;
            const I left = FOLDS ? smaller(end - row, a.elements - at) : LANES;
            ELEMENT_INPUTS(OF_ELEMENT)
            seen += 1;
            EACH_LANE(lane) if ((I)lane < left) states[lane].add(TERMS);
        }
    }
    if constexpr (FOLDS) {
        EACH_LANE(lane) if (lane > 0) states[0].merge(states[lane]);
    }
    UNROLLED for (int lane = 0; lane < (FOLDS ? 1 : LANES); ++lane) {
        merge_down(states[lane]);
        if (seat.is_inside && threadIdx.y == 0) finish(a, states[lane], seat.matrix, seat.column + lane);
    }
}

KERNEL(reduce_parts) {
    const Seat seat = own_seat(a);
    State state;
    for (I part = threadIdx.y; seat.is_inside && part < a.rows; part += blockDim.y)
        state.merge(((const State*)a.states)[(seat.matrix * a.rows + part) * a.width + seat.column]);
    merge_down(state);
    if (seat.is_inside && threadIdx.y == 0) finish(a, state, seat.matrix, seat.column);
}
