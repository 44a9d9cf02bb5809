// Activation functions, with torch's definitions.
#pragma once
#include "ptx/math.cuh"

// Mirrors `ActivationKind` in `src/ops/activation.rs`.
enum class ActivationKind {
    // Also ReLU (slope 0) and the identity (slope 1), so that all three share one compiled kernel.
    LEAKY_RELU,
    SIGMOID,
    GELU,
    GELU_TANH,
    SILU,
    TANH,
    ELU,
    MISH,
    HARDSWISH,
    HARDSIGMOID,
    SOFTPLUS,
};

// The logistic function, with an absolute error of a few times 2^-24. An IEEE division would be a subroutine call.
DEVICE float compute_fast_sigmoid(float x) { return approximate_reciprocal(1 + approximate_exp2(-1.442695f * x)); }

DEVICE double compute_fast_sigmoid(double x) { return 1 / (1 + exp(-x)); }

// The distribution function of the standard normal distribution, with an absolute error near 2^-23. The polynomial is
// `NORMAL_TAIL_COEFFICIENTS` in `src/ops/cpu/math.rs`.
DEVICE float compute_normal_cdf(float x) {
    const float magnitude = fabsf(x);
    float logarithm = fmaf(-9.891979e-7f, magnitude, 1.7514565e-5f);
    logarithm = fmaf(logarithm, magnitude, -8.636382e-5f);
    logarithm = fmaf(logarithm, magnitude, -3.6184237e-4f);
    logarithm = fmaf(logarithm, magnitude, 0.007328514f);
    logarithm = fmaf(logarithm, magnitude, -0.052655037f);
    logarithm = fmaf(logarithm, magnitude, -0.4591654f);
    logarithm = fmaf(logarithm, magnitude, -1.1511089f);
    const float tail = approximate_exp2(fmaf(logarithm, magnitude, -1.0f));
    return x < 0 ? tail : 1 - tail;
}

DEVICE double compute_normal_cdf(double x) { return 0.5 * erfc(-0.7071067811865476 * x); }

template <class T, class Slope>
DEVICE void apply_leaky_relu(T& value, Slope slope) {
    // A slope of 0 selects zero, because the product would be -0, or NaN for an infinite value.
    if (value < 0) value = slope ? value * T(slope) : 0;
}

// `parameter` is the slope of a leaky ReLU or the alpha of an ELU. The other kinds ignore it.
template <ActivationKind Kind, class T, class Parameter>
DEVICE T compute_activation(T x, Parameter parameter) {
    if constexpr (Kind == ActivationKind::LEAKY_RELU) {
        apply_leaky_relu(x, parameter);
        return x;
    } else if constexpr (Kind == ActivationKind::SIGMOID) {
        return 1 / (1 + exp(-x));
    } else if constexpr (Kind == ActivationKind::GELU) {
        return x * compute_normal_cdf(x);
    } else if constexpr (Kind == ActivationKind::GELU_TANH) {
        // (1 + tanh(y)) / 2 is sigmoid(2 y).
        return x * compute_fast_sigmoid(x * (T(1.5957691216057308) + T(0.07135481627260025) * x * x));
    } else if constexpr (Kind == ActivationKind::SILU) {
        return x * compute_fast_sigmoid(x);
    } else if constexpr (Kind == ActivationKind::TANH) {
        return tanh(x);
    } else if constexpr (Kind == ActivationKind::ELU) {
        return x < 0 ? T(parameter) * expm1(x) : x;
    } else if constexpr (Kind == ActivationKind::MISH) {
        // tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2). It rounds to 1 above 20.
        const T exponential = exp(x), numerator = exponential * (exponential + 2);
        return x > 20 ? x : x * (numerator / (numerator + 2));
    } else if constexpr (Kind == ActivationKind::HARDSWISH) {
        return x * compute_activation<ActivationKind::HARDSIGMOID>(x, parameter);
    } else if constexpr (Kind == ActivationKind::HARDSIGMOID) {
        return x <= -3 ? T(0) : x >= 3 ? T(1) : (x + 3) * T(1.0 / 6);
    } else if constexpr (Kind == ActivationKind::SOFTPLUS) {
        return x > 20 ? x : log1p(exp(x));
    } else {
        static_assert(sizeof(T) == 0, "compute_activation has no case for Kind");
    }
}

// Returns the gradient with respect to `x`, from the `gradient` of the result. Each boundary follows torch.
template <ActivationKind Kind, class T>
DEVICE T compute_activation_gradient(T x, T gradient, T parameter) {
    if constexpr (Kind == ActivationKind::LEAKY_RELU) {
        return x <= 0 ? (parameter ? gradient * parameter : 0) : gradient;
    } else if constexpr (Kind == ActivationKind::SIGMOID) {
        const T sigmoid = compute_activation<Kind>(x, parameter);
        return gradient * (sigmoid * (1 - sigmoid));
    } else if constexpr (Kind == ActivationKind::GELU) {
        return gradient * (compute_normal_cdf(x) + x * T(0.3989422804014327) * exp(T(-0.5) * x * x));
    } else if constexpr (Kind == ActivationKind::GELU_TANH) {
        const T square_term = T(0.07135481627260025) * x * x;
        const T sigmoid = compute_fast_sigmoid(x * (T(1.5957691216057308) + square_term));
        return gradient * (sigmoid + sigmoid * (1 - sigmoid) * x * (T(1.5957691216057308) + 3 * square_term));
    } else if constexpr (Kind == ActivationKind::SILU) {
        const T sigmoid = compute_fast_sigmoid(x);
        return gradient * (sigmoid * (1 + x * (1 - sigmoid)));
    } else if constexpr (Kind == ActivationKind::TANH) {
        const T result = tanh(x);
        return gradient * (1 - result * result);
    } else if constexpr (Kind == ActivationKind::ELU) {
        return x <= 0 ? gradient * parameter * exp(x) : gradient;
    } else if constexpr (Kind == ActivationKind::MISH) {
        const T exponential = exp(x), numerator = exponential * (exponential + 2), inverse = 1 / (numerator + 2);
        return x > 20 ? gradient
                      : gradient * (numerator + 4 * x * (exponential * (exponential + 1) * inverse)) * inverse;
    } else if constexpr (Kind == ActivationKind::HARDSWISH) {
        return x <= -3 ? T(0) : x < 3 ? gradient * (x * T(1.0 / 3) + T(0.5)) : gradient;
    } else if constexpr (Kind == ActivationKind::HARDSIGMOID) {
        return x > -3 && x < 3 ? gradient * T(1.0 / 6) : T(0);
    } else if constexpr (Kind == ActivationKind::SOFTPLUS) {
        return x > 20 ? gradient : gradient / (1 + exp(-x));
    } else {
        static_assert(sizeof(T) == 0, "compute_activation_gradient has no case for Kind");
    }
}

#ifdef ACTIVATION
constexpr ActivationKind ACTIVATION_KIND = ActivationKind(ACTIVATION);

// Applies the activation that ACTIVATION selects.
template <class Parameter>
DEVICE void apply_activation(Accum& value, Parameter parameter) {
    // NOTE: an unconditional assignment of a leaky ReLU adds several instructions per value to an epilogue.
    if constexpr (ACTIVATION_KIND == ActivationKind::LEAKY_RELU) {
        apply_leaky_relu(value, parameter);
    } else {
        value = compute_activation<ACTIVATION_KIND>(value, parameter);
    }
}

// Returns whether `apply_activation` would leave every value unchanged.
DEVICE bool is_identity_activation(Accum slope) { return ACTIVATION_KIND == ActivationKind::LEAKY_RELU && slope == 1; }
#endif
