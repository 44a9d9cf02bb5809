// Computes `activation(norm(input) * scale + shift)`, where each group of channels is normalized separately. `scale`
// and `shift` are both per-channel vectors or both null.
//
// Constants: those of `normalizer.cuh`.
#include "channels/normalizer.cuh"

KERNEL(128)
sparsevox_channels_normalize(const InputElement* __restrict__ input, GroupLayout layout, double epsilon,
                             const Register* __restrict__ scale, const Register* __restrict__ shift,
                             double activation_parameter, InputElement* __restrict__ output) {
    const GroupValues group(input, layout);
    const Normalizer normalizer(group, epsilon);
    if (!group.thread.is_active) return;

    InputElement* output_row = output + group.thread.row * layout.groups_per_row.divisor * GROUP_SIZE;
    const Register parameter = activation_parameter;
    group.for_each_vector([&](u32 step, RegisterVector values) {
        const i64 channel = group.thread.get_channel(step);
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) values[i] = normalizer.normalize(values[i]);
        apply_affine(values, scale, shift, channel);
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            values[i] = compute_activation<ActivationKind(ACTIVATION_FUNCTION)>(values[i], parameter);
        }
        store_registers(output_row + channel, values);
    });
}
