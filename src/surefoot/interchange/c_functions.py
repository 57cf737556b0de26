"""The C functions that exported headers share. They are valid C++ too."""

import struct

from surefoot.core.arrays import MAX_MAGNITUDE
from surefoot.engines.architecture import Dense
from surefoot.interchange.c_arithmetic import c_name
from surefoot.maths.distributions import HeadKind

INCLUDES = """
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>
"""

DOUBLE_CHECKS = """
#if DBL_MANT_DIG < 53
#error "This policy needs a 64-bit double."
#endif

/* An array of float would be read as other numbers, and older compilers only warn of that. */
#if defined(__GNUC__) && !defined(__cplusplus)
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
#elif defined(_MSC_VER)
#pragma warning(error : 4133)
#endif
"""

_FLOATS_FINITE = """
/* This reads the bits, because -Ofast removes isfinite. */
static inline int policy_finite(int size, const float *x)
{
    uint32_t bits;
    volatile uint32_t kept;
    for (int j = 0; j < size; j++) {
        memcpy(&bits, x + j, sizeof bits);
        kept = bits;
        if ((kept & 0x7FFFFFFFu) >= 0x7F800000u) return 0;
    }
    return 1;
}
"""

_LARGEST_BITS = struct.pack(">d", MAX_MAGNITUDE).hex().upper()
_DOUBLES_FINITE = f"""
/* The same. A number beyond {MAX_MAGNITUDE:g} counts as infinite. */
static inline int policy_finite_doubles(int size, const double *x)
{{
    uint64_t bits;
    volatile uint64_t kept;
    for (int j = 0; j < size; j++) {{
        memcpy(&bits, x + j, sizeof bits);
        kept = bits;
        if ((kept & 0x7FFFFFFFFFFFFFFFu) > 0x{_LARGEST_BITS}u) return 0;
    }}
    return 1;
}}
"""

FINITE = {"float": _FLOATS_FINITE, "double": _FLOATS_FINITE + _DOUBLES_FINITE}


def encode(kind: str, *, row: bool = False) -> str:
    """The function from an observation of this C type, or a set's row, to the network's inputs."""
    name, own = ("policy_encode_row", "policy_row") if row else ("policy_encode", "policy")
    size = "POLICY_ROW_SIZE" if row else "POLICY_OBSERVATION_SIZE"
    finite = "policy_finite" if kind == "float" else "policy_finite_doubles"
    return f"""
/* Normalise each number, or make it one-hot. 0 if one is invalid. */
static inline int {name}(const {kind} *observation, float *input)
{{
    if (!{finite}({size}, observation)) return 0;
    for (int j = 0; j < {size}; j++) {{
        volatile {kind} near_mean = observation[j] - {own}_mean[j]; /* -Ofast must not regroup */
        {kind} x = near_mean - {own}_mean_rest[j];
        int choices = {own}_choices[j];
        if (choices) {{
            if (x < 0 || x >= ({kind})choices || x > ({kind})(int)x) return 0;
            for (int k = 0; k < choices; k++) *input++ = k == (int)x ? 1.0f : 0.0f;
        }} else {{
            {kind} low = {own}_input_low[j], high = {own}_input_high[j];
            x *= {own}_inverse_std[j];
            *input++ = (float)(x < low ? low : x > high ? high : x);
        }}
    }}
    return 1;
}}
"""


READ_MASK = """
/* 0 if a flag is neither 0 nor 1. */
static inline int policy_read_mask(const policy_observation_type *observation, unsigned char *mask)
{
    for (int j = 0; j < POLICY_MASK_SIZE; j++) {
        policy_observation_type flag = observation[policy_mask_at[j]];
        if (flag != 0 && flag != 1) return 0;
        mask[j] = flag == 1;
    }
    return 1;
}
"""

LINEAR = """
static inline void policy_linear(
    const float *weight, const float *bias, int inputs, int outputs, const float *x, float *y)
{
    for (int j = 0; j < outputs; j++) y[j] = bias[j];
    for (int i = 0; i < inputs; i++, weight += outputs) {
        float x_i = x[i];
        for (int j = 0; j < outputs; j++) y[j] += x_i * weight[j];
    }
}
"""

_ACTIVATIONS = {
    "tanh": "tanhf(x[j])",
    "relu": "x[j] < 0 ? 0 : x[j]",
    "leaky_relu": "x[j] < 0 ? 0.01f * x[j] : x[j]",
    "elu": "x[j] < 0 ? expm1f(x[j]) : x[j]",
}


def activate(activation: str) -> str:
    """The function that applies this activation in place."""
    return f"""
static inline void policy_activate(int size, float *x)
{{
    for (int j = 0; j < size; j++) x[j] = {_ACTIVATIONS[activation]};
}}
"""


def network_lines(layers: list[Dense], cell: str | None = None, x: str = "input") -> list[str]:
    """From the array `x`, and any `state`, to the last layer's outputs and any `next_state`."""

    def linear(layer: Dense, x: str) -> str:
        y, sizes = c_name(layer), f"{layer.inputs}, {layer.outputs}"
        return f"policy_linear(policy_{y}_weight, policy_{y}_bias, {sizes}, {x}, {y});"

    lines = []
    for layer in layers:
        if layer.name.endswith(".cell.hidden"):  # `x` is what the input adds to the gates.
            lines.append(linear(layer, "state"))
            lines.append(f"policy_{cell}({layer.inputs}, {x}, {c_name(layer)}, state, next_state);")
            x = "next_state"
        else:
            lines.append(linear(layer, x))
            x = c_name(layer)
        if layer.hidden:
            lines.append(f"policy_activate({layer.outputs}, {x});")
    return lines


_SIGMOID = """
static inline float policy_sigmoid(float x)
{
    return 0.5f + 0.5f * tanhf(0.5f * x);
}
"""

_GRU = """
/* a is what the input adds to the gates, and b what h adds. */
static inline void policy_gru(int size, const float *a, const float *b, const float *h, float *next)
{
    for (int j = 0; j < size; j++) {
        float r = policy_sigmoid(a[j] + b[j]);
        float z = policy_sigmoid(a[size + j] + b[size + j]);
        float n = tanhf(a[2 * size + j] + r * b[2 * size + j]);
        next[j] = n + z * (h[j] - n);
    }
}
"""

_LSTM = """
/* a is what the input adds to the gates, and b what h adds. A state is h, and then c. */
static inline void policy_lstm(
    int size, const float *a, const float *b, const float *state, float *next)
{
    for (int j = 0; j < size; j++) {
        float i = policy_sigmoid(a[j] + b[j]);
        float f = policy_sigmoid(a[size + j] + b[size + j]);
        float g = tanhf(a[2 * size + j] + b[2 * size + j]);
        float o = policy_sigmoid(a[3 * size + j] + b[3 * size + j]);
        next[size + j] = f * state[size + j] + i * g;
        next[j] = o * tanhf(next[size + j]);
    }
}
"""

CELLS = {"gru": _SIGMOID + _GRU, "lstm": _SIGMOID + _LSTM}

UNIFORM = """
/* A random number between 0 and 1, and never either, by the SplitMix64 generator. */
static inline float policy_uniform(uint64_t *rng)
{
    uint64_t z = *rng += 0x9E3779B97F4A7C15u;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    z ^= z >> 31;
    return (float)(2 * (uint32_t)(z >> 41) + 1) / 16777216.0f;
}
"""

# With this noise added to a head's outputs, its mode is a draw from its distribution.
NOISE = {
    HeadKind.GAUSSIAN: """
/* Normal noise, by the Box-Muller transform. */
static inline void policy_gaussian_noise(int size, float *means, uint64_t *rng, const float *std)
{
    for (int j = 0; j < size; j++) {
        float radius = sqrtf(-2 * logf(policy_uniform(rng)));
        means[j] += std[j] * radius * cosf(6.2831853f * policy_uniform(rng));
    }
}
""",
    HeadKind.CATEGORICAL: """
/* Gumbel noise. */
static inline void policy_categorical_noise(int size, float *logits, uint64_t *rng)
{
    for (int j = 0; j < size; j++) logits[j] -= logf(-logf(policy_uniform(rng)));
}
""",
    HeadKind.BERNOULLI: """
/* Logistic noise. */
static inline void policy_bernoulli_noise(int size, float *logits, uint64_t *rng)
{
    for (int j = 0; j < size; j++) {
        float u = policy_uniform(rng);
        logits[j] += logf(u / (1 - u));
    }
}
""",
}

MODES = {
    HeadKind.GAUSSIAN: """
static inline void policy_gaussian(int size, const float *means, float *sample)
{
    for (int j = 0; j < size; j++) sample[j] = means[j];
}
""",
    HeadKind.CATEGORICAL: """
/* The likeliest allowed choice. 0 if there is none. */
static inline int policy_categorical(
    int size, const float *logits, const unsigned char *mask, float *sample)
{
    int best = -1;
    for (int j = 0; j < size; j++)
        if ((!mask || mask[j]) && (best < 0 || logits[j] > logits[best])) best = j;
    *sample = (float)best;
    return best >= 0;
}
""",
    HeadKind.BERNOULLI: """
/* Each bit's likelier allowed value. 0 if a bit has none. */
static inline int policy_bernoulli(
    int size, const float *logits, const unsigned char *mask, float *sample)
{
    for (int j = 0; j < size; j++) {
        int zero = !mask || mask[2 * j], one = !mask || mask[2 * j + 1];
        if (!zero && !one) return 0;
        sample[j] = one && (!zero || logits[j] > 0) ? 1.0f : 0.0f;
    }
    return 1;
}
""",
}


def decode(kind: str) -> str:
    """The function from a sample to an action of this C type."""
    rint = "rintf" if kind == "float" else "rint"
    return f"""
static inline void policy_decode(const float *sample, {kind} *action)
{{
    for (int j = 0; j < POLICY_ACTION_SIZE; j++) {{
        {kind} low = policy_action_low[j], high = policy_action_high[j];
        {kind} x = policy_action_offset[j] + policy_action_scale[j] * ({kind})sample[j];
        x = x < low ? low : x > high ? high : x;
        action[j] = policy_action_is_whole[j] ? {rint}(x) : x;
    }}
}}
"""
