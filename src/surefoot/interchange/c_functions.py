"""The C functions that are the same in every exported header. They are valid C++ too."""

from surefoot.maths.distributions import HeadKind

ENCODE = """
static inline float policy_clip(float x, float low, float high)
{
    return x < low ? low : x > high ? high : x;
}

/* Normalise each number, or make it one-hot. 0 if one is invalid. */
static inline int policy_encode(const float *observation, float *input)
{
    for (int j = 0; j < POLICY_OBSERVATION_SIZE; j++) {
        float shifted = (observation[j] - policy_mean[j]) - policy_mean_rest[j];
        int choices = policy_choices[j];
        if (!isfinite(shifted)) return 0;
        if (choices) {
            if (shifted < 0 || shifted >= (float)choices || shifted > floorf(shifted)) return 0;
            for (int k = 0; k < choices; k++) *input++ = k == (int)shifted ? 1.0f : 0.0f;
        } else {
            float scaled = shifted * policy_inverse_std[j];
            *input++ = policy_clip(scaled, policy_input_low[j], policy_input_high[j]);
        }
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

DECODE = """
static inline void policy_decode(const float *sample, float *action)
{
    for (int j = 0; j < POLICY_ACTION_SIZE; j++) {
        float mapped = policy_action_offset[j] + policy_action_scale[j] * sample[j];
        float held = policy_clip(mapped, policy_action_low[j], policy_action_high[j]);
        action[j] = policy_action_is_whole[j] ? rintf(held) : held;
    }
}
"""
