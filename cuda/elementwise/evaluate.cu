// Evaluates an elementwise expression, with one thread for each VECTOR_SIZE channels of a row of `output`.
//
// Constants: TERM_CODES, the list of terms; RESULT_INDEX, the term that is stored; VECTOR_SIZE.
#include "common/activation.cuh"
#include "common/thread.cuh"
#include "elementwise/operators.cuh"
#include "elementwise/random.cuh"
#include "ptx/grid_dependency.cuh"

// The variants of the host's `Term`.
enum class TermKind { OPERAND, SCALAR, CAST, UNARY, BINARY, SELECT, ACTIVATION_FUNCTION, ACTIVATION_GRADIENT, UNIFORM };

// How a thread loads its channels of an operand.
enum class OperandAccess { VECTOR, BROADCAST, STRIDED, INDEXED };

constexpr u64 CODES[] = {TERM_CODES};

// The fields of a term, from the lowest bits of its code.
template <int Index>
struct Term {
    static constexpr u64 CODE = CODES[Index];
    static constexpr TermKind KIND = TermKind(CODE & 0xff);
    static constexpr int RESULT_DTYPE = CODE >> 8 & 0xff;
    // An `OperandAccess`, a `UnaryOp`, a `BinaryOp` or an `ActivationKind`.
    static constexpr int OP = CODE >> 16 & 0xff;
    // The indices of earlier terms, of an operand or of a scalar. An activation's second index is that of a scalar.
    static constexpr int FIRST = CODE >> 24 & 0xfff, SECOND = CODE >> 36 & 0xfff, THIRD = CODE >> 48 & 0xfff;
};

struct OperandMatrix {
    const void* values;
    const int* channel_indices;
    i64 row_stride, channel_stride, channel_count;
};

struct Operands {
    OperandMatrix matrices[MAX_OPERANDS];
};

// Each element begins with a value of a register type.
struct Scalars {
    u64 bits[MAX_TERMS];

    template <class T>
    DEVICE T get_value(int index) const {
        return bit_cast<T>(conditional_t<sizeof(T) == 8, u64, u32>(bits[index]));
    }
};

template <int Dtype, OperandAccess Access>
DEVICE Vector<RegisterType<Dtype>, VECTOR_SIZE> load_operand(const OperandMatrix& matrix, i64 row, i64 channel) {
    const auto* source = static_cast<const StorageType<Dtype>*>(matrix.values) + row * matrix.row_stride;
    if constexpr (Access == OperandAccess::VECTOR) {
        return load_registers<VECTOR_SIZE>(source + channel);
    } else if constexpr (Access == OperandAccess::BROADCAST) {
        return load_strided_registers<VECTOR_SIZE>(source, 0);
    } else if constexpr (Access == OperandAccess::STRIDED) {
        return load_strided_registers<VECTOR_SIZE>(source + channel * matrix.channel_stride, matrix.channel_stride);
    } else {
        Vector<RegisterType<Dtype>, VECTOR_SIZE> values;
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            const i64 index = min(i64(max(matrix.channel_indices[channel + i], 0)), matrix.channel_count - 1);
            values[i] = to_register(source[index * matrix.channel_stride]);
        }
        return values;
    }
}

// The values of the terms from `Begin` to before `End`. Halving the range keeps the depth of the templates low.
template <int Begin, int End, bool IsLeaf = Begin + 1 == End>
struct TermRange : TermRange<Begin, (Begin + End) / 2>, TermRange<(Begin + End) / 2, End> {};

template <int Begin, int End>
struct TermRange<Begin, End, true> {
    Vector<RegisterType<Term<Begin>::RESULT_DTYPE>, VECTOR_SIZE> values;
};

struct TermValues : TermRange<0, RESULT_INDEX + 1> {
    template <int Index>
    DEVICE auto& get_values() {
        return static_cast<TermRange<Index, Index + 1>&>(*this).values;
    }

    // Computes the terms from `Begin` to before `End` in order.
    template <int Begin, int End>
    DEVICE void compute_terms(const Operands& operands, const Scalars& scalars, i64 row, i64 channel) {
        using T = Term<Begin>;
        if constexpr (Begin + 1 < End) {
            compute_terms<Begin, (Begin + End) / 2>(operands, scalars, row, channel);
            compute_terms<(Begin + End) / 2, End>(operands, scalars, row, channel);
        } else if constexpr (T::KIND == TermKind::OPERAND) {
            get_values<Begin>() =
                load_operand<T::RESULT_DTYPE, OperandAccess(T::OP)>(operands.matrices[T::FIRST], row, channel);
        } else {
            #pragma unroll
            for (int i = 0; i < VECTOR_SIZE; i++) get_values<Begin>()[i] = compute_value<T>(scalars, row, channel, i);
        }
    }

    template <class T, class Register = RegisterType<T::RESULT_DTYPE>>
    DEVICE Register compute_value(const Scalars& scalars, i64 row, i64 channel, int i) {
        if constexpr (T::KIND == TermKind::SCALAR) {
            return scalars.get_value<Register>(T::FIRST);
        } else if constexpr (T::KIND == TermKind::CAST) {
            return cast_value<T::RESULT_DTYPE>(get_values<T::FIRST>()[i]);
        } else if constexpr (T::KIND == TermKind::UNARY) {
            return apply_unary<UnaryOp(T::OP)>(get_values<T::FIRST>()[i]);
        } else if constexpr (T::KIND == TermKind::BINARY) {
            return apply_binary<BinaryOp(T::OP)>(get_values<T::FIRST>()[i], get_values<T::SECOND>()[i]);
        } else if constexpr (T::KIND == TermKind::SELECT) {
            return get_values<T::FIRST>()[i] ? get_values<T::SECOND>()[i] : get_values<T::THIRD>()[i];
        } else if constexpr (T::KIND == TermKind::UNIFORM) {
            return generate_uniform(get_values<T::FIRST>()[i], row, channel + i);
        } else if constexpr (T::KIND == TermKind::ACTIVATION_GRADIENT) {
            const Register parameter = scalars.get_value<Register>(T::SECOND);
            return compute_activation_gradient<ActivationKind(T::OP)>(get_values<T::FIRST>()[i],
                                                                      get_values<T::THIRD>()[i], parameter);
        } else {
            const Register parameter = scalars.get_value<Register>(T::SECOND);
            return compute_activation<ActivationKind(T::OP)>(get_values<T::FIRST>()[i], parameter);
        }
    }
};

using OutputElement = StorageType<Term<RESULT_INDEX>::RESULT_DTYPE>;

KERNEL(256)
sparsevox_elementwise_evaluate(const Operands operands, const Scalars scalars, u64 vector_count,
                               FastDivmod vectors_per_row, i64 output_row_stride, i64 output_channel_stride,
                               OutputElement* output) {
    wait_for_preceding_grid();
    u64 row = get_global_thread_index();
    if (row >= vector_count) return;
    const i64 channel = vectors_per_row.divmod(row) * VECTOR_SIZE;

    TermValues terms;
    terms.compute_terms<0, RESULT_INDEX + 1>(operands, scalars, row, channel);
    store_registers(output + i64(row) * output_row_stride + channel * output_channel_stride,
                    terms.get_values<RESULT_INDEX>());
}
