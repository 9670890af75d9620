// Layer norm and RMS norm, and the gradients of their inputs. Those of their weights are sums down the columns.

// The row that is normalised. With a residual it is a sum, which each thread writes before it reads it again.
template <class Arguments> FUNCTION auto own_row(const Arguments& a) {
    if constexpr (Arguments::has_residual) {
        EACH_PACK(column) {
            PACK(x, ROW(x) + column);
            PACK(residual, ROW(residual) + column);
            EACH_LANE(lane) x[lane] += residual[lane];
            store(ROW(sum) + column, x);
        }
        return ROW(sum);
    } else {
        return ROW(x);
    }
}

// The mean square of a row's distances from a centre.
template <class Arguments, class X> FUNCTION A mean_square(const Arguments& a, const X* row, A centre) {
    A squares = 0;
    EACH_PACK(column) {
        PACK(x, row + column);
        EACH_LANE(lane) squares += (x[lane] - centre) * (x[lane] - centre);
    }
    return sum_across(squares) / (A)a.width;
}

// Without a shift, it is an RMS norm.
KERNEL(norm) {
    const auto* row = own_row(a);
    A mean = 0;
    if constexpr (Arguments::has_shift) {
        EACH_PACK(column) {
            PACK(x, row + column);
            EACH_LANE(lane) mean += x[lane];
        }
        mean = sum_across(mean) / (A)a.width;
    }
    const A variance = mean_square(a, row, mean), factor = inverse_deviation(variance, a.epsilon);
    EACH_PACK(column) {
        PACK(y, row + column);
        PACK(scale, a.scale + column);
        EACH_LANE(lane) y[lane] = (y[lane] - mean) * factor * scale[lane];
        if constexpr (Arguments::has_shift) {
            PACK(shift, a.shift + column);
            EACH_LANE(lane) y[lane] += shift[lane];
        }
        store(ROW(y) + column, y);
    }
    if constexpr (Arguments::has_shift) {
        if (threadIdx.x > 0) return;
        put(a.mean + blockIdx.x, mean);
        put(a.variance + blockIdx.x, variance);
    }
}

// Without a mean, it is that of an RMS norm. It leaves each row's factor for the sums down the columns.
KERNEL(norm_grad) {
    A mean = 0, variance;
    if constexpr (Arguments::has_mean) {
        mean = wide(a.mean[blockIdx.x]);
        variance = wide(a.variance[blockIdx.x]);
    } else {
        variance = mean_square(a, ROW(x), 0);
    }
    const A factor = inverse_deviation(variance, a.epsilon);
    if (threadIdx.x == 0) a.factors[blockIdx.x] = factor;

    A offset = 0, slope = 0;
    EACH_PACK(column) {
        PACK(to_y, ROW(to_y) + column);
        PACK(x, ROW(x) + column);
        PACK(scale, a.scale + column);
        EACH_LANE(lane) {
            const A scaled = to_y[lane] * scale[lane] * factor;
            offset += scaled;
            slope += scaled * (x[lane] - mean);
        }
    }
    offset = Arguments::has_mean ? sum_across(offset) / (A)a.width : (A)0;
    slope = sum_across(slope) * factor * factor / (A)a.width;

    EACH_PACK(column) {
        PACK(to_x, ROW(to_y) + column);
        PACK(x, ROW(x) + column);
        PACK(scale, a.scale + column);
        EACH_LANE(lane) to_x[lane] = to_x[lane] * scale[lane] * factor - offset - (x[lane] - mean) * slope;
        if constexpr (Arguments::has_residual) {
            PACK(residual, ROW(residual) + column);
            // It rounds as the two ops would apart.
            EACH_LANE(lane) to_x[lane] = as_stored_in(a.to_x, to_x[lane]) + residual[lane];
        }
        store(ROW(to_x) + column, to_x);
    }
}
