// The gradient of `channels/normalize.cu` with respect to its input, from the packed `gradient` of its output.
//
// Unless they are null, `normalized_output` receives the values before the scale, and `affine_gradient` the gradient
// of those before the activation. The gradients of the scale and the shift are sums over their rows.
//
// Constants: those of `normalizer.cuh`.
#include "channels/normalizer.cuh"

struct GradientTerms {
    RegisterVector normalized, affine_gradient, normalized_gradient;
};

KERNEL(128)
sparsevox_channels_normalize_gradient(const InputElement* __restrict__ input, GroupLayout layout, double epsilon,
                                      const Register* __restrict__ scale, const Register* __restrict__ shift,
                                      double activation_parameter, const InputElement* __restrict__ gradient,
                                      InputElement* __restrict__ normalized_output,
                                      InputElement* __restrict__ affine_gradient, InputElement* __restrict__ output) {
    const GroupValues group(input, layout);
    const Normalizer normalizer(group, epsilon);
    const u64 row_offset = group.thread.row * layout.groups_per_row.divisor * GROUP_SIZE;

    auto compute_terms = [&](i64 channel, RegisterVector values) {
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) values[i] = normalizer.normalize(values[i]);
        GradientTerms terms = {values, load_registers<VECTOR_SIZE>(gradient + row_offset + channel)};
        apply_affine(values, scale, shift, channel);
        const RegisterVector scales = scale ? load_registers<VECTOR_SIZE>(scale + channel) : RegisterVector{};
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            terms.affine_gradient[i] = compute_activation_gradient<ActivationKind(ACTIVATION_FUNCTION)>(
                values[i], terms.affine_gradient[i], Register(activation_parameter));
            terms.normalized_gradient[i] = terms.affine_gradient[i] * (scale ? scales[i] : 1);
        }
        return terms;
    };

    // Compute the two sums over the group.
    Register sum = 0, weighted_sum = 0;
    group.for_each_vector([&](u32 step, const RegisterVector& values) {
        const GradientTerms terms = compute_terms(group.thread.get_channel(step), values);
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            sum += terms.normalized_gradient[i];
            weighted_sum += terms.normalized_gradient[i] * terms.normalized[i];
        }
    });
    auto add = [](Register a, Register b) { return a + b; };
    sum = combine_lanes(sum, add);
    weighted_sum = combine_lanes(weighted_sum, add);
    if (!group.thread.is_active) return;

    // Store the results.
    group.for_each_vector([&](u32 step, RegisterVector values) {
        const i64 channel = group.thread.get_channel(step);
        const GradientTerms terms = compute_terms(channel, values);
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++)
            values[i] = normalizer.compute_gradient(terms.normalized[i], terms.normalized_gradient[i], sum,
                                                    weighted_sum, epsilon);
        store_registers(output + row_offset + channel, values);
        if (normalized_output) store_registers(normalized_output + row_offset + channel, terms.normalized);
        if (affine_gradient) store_registers(affine_gradient + row_offset + channel, terms.affine_gradient);
    });
}
