// The functions of elements, with the corner cases that they have on the CPU.

template <class X> constexpr bool is_float = (X)0.5 != (X)0;

// Integers wrap, and dividing one by zero gives zero, as on the CPU.
template <class X> FUNCTION X plus(X a, X b) {
    if constexpr (is_float<X>) return a + b; else return (X)((u64)a + (u64)b);
}
template <class X> FUNCTION X minus(X a, X b) {
    if constexpr (is_float<X>) return a - b; else return (X)((u64)a - (u64)b);
}
template <class X> FUNCTION X times(X a, X b) {
    if constexpr (is_float<X>) return a * b; else return (X)((u64)a * (u64)b);
}
template <class X> FUNCTION X negated(X a) {
    if constexpr (is_float<X>) return -a; else return minus((X)0, a);
}
template <class X> FUNCTION X magnitude(X a) {
    if constexpr (is_float<X>) return fabs(a); else return (i64)a < 0 ? negated(a) : a;
}
template <class X> FUNCTION X over(X a, X b) {
    if constexpr (is_float<X>) return a / b; else return b == 0 ? (X)0 : (i64)b == -1 ? negated(a) : (X)(a / b);
}
template <class X> FUNCTION X left_over(X a, X b) {
    if constexpr (is_float<X>) return fmod(a, b); else return b == 0 || (i64)b == -1 ? (X)0 : (X)(a % b);
}
template <class X> FUNCTION X power(X a, X b) {
    if constexpr (is_float<X>) {
        return pow(a, b);
    } else {
        if ((u64)(i64)b >> 32) return a == 1 || (i64)a == -1 ? (b & 1 ? a : (X)1) : (X)0;
        X result = 1;
        for (; b; b /= 2, a = times(a, a)) result = b & 1 ? times(result, a) : result;
        return result;
    }
}
template <class X> FUNCTION X larger(X a, X b) { return a > b || a != a ? a : b; }
template <class X> FUNCTION X smaller(X a, X b) { return a < b || a != a ? a : b; }
template <class X> FUNCTION X sign_of(X x) { return x > (X)0 ? (X)1 : (f64)x < 0 ? (X)-1 : x; }
template <class X> FUNCTION X gated(X value, X gate) { return gate <= (X)0 ? (X)0 : value; }
template <class X> FUNCTION X relu6(X x) { return x >= (X)6 ? (X)6 : gated(x, x); }
template <class X> FUNCTION X relu6_grad(X g, X y) { return y >= (X)6 ? (X)0 : gated(g, y); }
template <class X> FUNCTION X sigmoid(X x) { return (X)1 / ((X)1 + exp(-x)); }
template <class X> FUNCTION X silu(X x) { return x * sigmoid(x); }
template <class X> FUNCTION X silu_slope(X x) {
    X gate = sigmoid(x);
    return gate + x * gate * ((X)1 - gate);
}
template <class X> FUNCTION X swiglu(X gate, X x) { return silu(gate) * x; }
template <class X> FUNCTION X softplus(X x) { return larger(x, (X)0) + log1p(exp(-fabs(x))); }
template <class X> FUNCTION X normal_share(X x) { return (X)0.5 * erfc(x * (X)-0.7071067811865476); }
template <class X> FUNCTION X gelu(X x) { return x * normal_share(x); }
template <class X> FUNCTION X gelu_slope(X x) { return normal_share(x) + x * (X)0.3989422804014327 * exp(x * x * (X)-0.5); }
template <class X> FUNCTION X gelu_cubic(X x, f64 weight) {
    return (X)1.5957691216057308 + (X)(1.5957691216057308 * 0.044715 * weight) * x * x;
}
template <class X> FUNCTION X gelu_tanh(X x) { return x * sigmoid(x * gelu_cubic(x, 1)); }
template <class X> FUNCTION X gelu_tanh_slope(X x) {
    X gate = sigmoid(x * gelu_cubic(x, 1));
    return gate + x * gate * ((X)1 - gate) * gelu_cubic(x, 3);
}
template <class X> FUNCTION X inverse_deviation(X variance, f64 epsilon) { return (X)1 / sqrt(variance + (X)epsilon); }

// A float as an integer: NaN is 0, and what is too large is the nearest that fits.
template <class To> FUNCTION To saturated(f64 x, To lowest, To highest) {
    return x != x ? (To)0 : x <= (f64)lowest ? lowest : x >= (f64)highest ? highest : (To)x;
}

// The same draws as on the CPU: SplitMix64 of a key and a position.
FUNCTION u64 bits(u64 key, u64 position) {
    u64 x = key + (position + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

FUNCTION f32 uniform(u64 key, u64 position) { return (f32)(i32)(bits(key, position) >> 40) / 16777216.0f; }
