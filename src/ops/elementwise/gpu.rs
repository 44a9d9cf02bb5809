//! Evaluates an expression in one kernel, which is compiled for the structure of its terms.

use super::{
    MAX_OPERANDS, MAX_TERMS, Operand, Term,
    lowering::{Program, encode_scalar},
};
use crate::{
    base::Result,
    launch::{DevicePtr, FastDivmod, KernelSpec, LaunchContext, define_kernel},
    ops::gpu::is_vector_aligned,
    tensor::{TensorView, TensorViewMut},
};

/// `OperandMatrix` in `cuda/elementwise/evaluate.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct OperandMatrix {
    values: DevicePtr,
    channel_indices: DevicePtr<i32>,
    /// The strides in elements. That of a broadcast axis is 0.
    strides: [isize; 2],
    channel_count: usize,
}

define_kernel! {
    path = "elementwise/evaluate.cu";
    test_constants = "TERM_CODES=256 RESULT_INDEX=0 VECTOR_SIZE=4";
    struct EvaluateParams {
        operands: [OperandMatrix; MAX_OPERANDS],
        scalars: [u64; MAX_TERMS],
        vector_count: usize,
        vectors_per_row: FastDivmod,
        output_row_stride: isize,
        output_channel_stride: isize,
        output: DevicePtr,
    }
    /// # Safety
    /// `output` must have `vector_count` vectors of the result's dtype, which are aligned. Each operand that a term
    /// reads must have that term's dtype, the alignment that its `OperandAccess` requires, and an element for each of
    /// `output`.
    unsafe fn launch_evaluate;
}

/// `OperandAccess` in `cuda/elementwise/evaluate.cu`.
#[derive(Clone, Copy)]
enum OperandAccess {
    Vector,
    Broadcast,
    Strided,
    Indexed,
}

fn select_access(operand: &Operand, vector_size: usize) -> OperandAccess {
    match operand.channel_indices {
        _ if operand.values.shape()[1] == 1 => OperandAccess::Broadcast,
        Some(_) => OperandAccess::Indexed,
        None if is_vector_aligned(operand.values, vector_size) => OperandAccess::Vector,
        None => OperandAccess::Strided,
    }
}

/// Returns the channels per thread: up to 8, and up to 16 bytes of the narrowest matrix.
fn select_vector_size(operands: &[Operand], output: TensorView) -> usize {
    let matrices = operands.iter().map(|operand| operand.values).filter(|values| values.shape()[1] > 1);
    let element_size = matrices.fold(output.dtype().size(), |size, values| size.min(values.dtype().size()));
    let is_usable = |&size: &usize| {
        size * element_size <= 16 && output.shape()[1].is_multiple_of(size) && is_vector_aligned(output, size)
    };
    [8, 4, 2].into_iter().find(is_usable).unwrap_or(1)
}

/// Returns the kernel for `program`, and its parameter `scalars`. `Term` in the kernel describes the encoding.
fn make_spec(
    program: &Program,
    vector_size: usize,
    get_access: impl Fn(usize) -> OperandAccess,
) -> (KernelSpec<EvaluateParams>, [u64; MAX_TERMS]) {
    const { assert!(3 * MAX_TERMS <= 1 << 12, "the index of a lowered term must fit in 12 bits") };
    let (mut scalars, mut scalar_count) = ([0; MAX_TERMS], 0);
    let mut push_scalar = |value, dtype| {
        scalars[scalar_count] = u64::from_ne_bytes(encode_scalar(value, dtype));
        scalar_count += 1;
        scalar_count - 1
    };
    let codes = program.terms.iter().map(|&(term, dtype)| {
        let (kind, op, arguments) = match term {
            Term::Operand(operand) => (0, get_access(operand) as usize, [operand, 0, 0]),
            Term::Scalar(value) => (1, 0, [push_scalar(value, dtype), 0, 0]),
            Term::Cast(x) => (2, 0, [x, 0, 0]),
            Term::Unary(op, x) => (3, op as usize, [x, 0, 0]),
            Term::Binary(op, a, b) => (4, op as usize, [a, b, 0]),
            Term::Select(arguments) => (5, 0, arguments),
            Term::Activation(activation, x) => {
                (6, activation.kernel_constant(), [x, push_scalar(activation.kernel_slope(), dtype), 0])
            }
            Term::ActivationGradient(activation, x, gradient) => {
                (7, activation.kernel_constant(), [x, push_scalar(activation.kernel_slope(), dtype), gradient])
            }
            Term::Uniform(key) => (8, 0, [key, 0, 0]),
        };
        let indices = arguments.into_iter().rfold(0, |code, index| code << 12 | index as u64);
        [kind, dtype as usize, op].into_iter().rfold(indices, |code, field| code << 8 | field as u64)
    });
    let mut spec =
        KernelSpec::new().with("RESULT_INDEX", program.result).with("VECTOR_SIZE", vector_size).with_early_launch();
    spec.key = spec.key.with_list("TERM_CODES", codes.collect());
    (spec, scalars)
}

/// # Safety
/// `program`, `operands` and `output` must have passed the checks of [`super::evaluate_into`].
pub(super) unsafe fn evaluate_into(
    launcher: &LaunchContext,
    program: &Program,
    operands: &[Operand],
    output: TensorViewMut,
) -> Result<()> {
    let vector_size = select_vector_size(operands, output.view());
    let (spec, scalars) = make_spec(program, vector_size, |operand| select_access(&operands[operand], vector_size));
    let vector_count = output.layout().len() / vector_size;
    // SAFETY: the caller guarantees the dtypes and the shapes, and the vector size and each access follow from the
    // alignment of the matrices.
    unsafe {
        launch_evaluate(launcher, launcher.configure_1d(&spec, vector_count)?, |tracker| EvaluateParams {
            operands: std::array::from_fn(|index| match operands.get(index) {
                Some(Operand { values, channel_indices }) => OperandMatrix {
                    values: tracker.track(values),
                    channel_indices: tracker.track(channel_indices),
                    strides: [0, 1]
                        .map(|axis| if values.shape()[axis] == 1 { 0 } else { values.layout().strides()[axis] }),
                    channel_count: values.shape()[1],
                },
                None => OperandMatrix {
                    values: DevicePtr::NULL,
                    channel_indices: DevicePtr::NULL,
                    strides: [0; 2],
                    channel_count: 0,
                },
            }),
            scalars,
            vector_count,
            vectors_per_row: FastDivmod::new(output.shape()[1] / vector_size),
            output_row_stride: output.layout().strides()[0],
            output_channel_stride: output.layout().strides()[1],
            output: tracker.track(&output),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, de::IntoDeserializer};

    use super::*;
    use crate::{
        base::DType,
        ops::{BinaryOp, Expression, UnaryOp, validate::ALL_DTYPES},
        runtime::{assert_compiles, jit::kernel::SOURCES},
    };

    fn list_variants<T: for<'a> Deserialize<'a>>() -> Vec<T> {
        let get_variant = |index: u32| T::deserialize(IntoDeserializer::<serde_json::Error>::into_deserializer(index));
        (0..).map_while(|index| get_variant(index).ok()).collect()
    }

    #[test]
    fn cuda_lists_the_operators_in_the_same_order() {
        let source = SOURCES.iter().find(|&&(path, _)| path == "elementwise/operators.cuh").unwrap().1;
        let source: String = source.split_whitespace().collect();
        let unary = ("UnaryOp", serde_json::to_string(&list_variants::<UnaryOp>()).unwrap());
        let binary = ("BinaryOp", serde_json::to_string(&list_variants::<BinaryOp>()).unwrap());
        for (name, variants) in [unary, binary] {
            let expected = format!("enumclass{name}{{{},}}", variants.replace(['[', ']', '"'], "").to_uppercase());
            assert!(source.contains(&expected), "{expected}");
        }
    }

    #[test]
    fn every_operator_compiles_for_every_dtype() {
        let make_key = |(index, &dtype): (usize, &DType)| {
            let unary = list_variants::<UnaryOp>().into_iter().map(|op| (Term::Unary(op, 0), op.infer_dtype(dtype)));
            let binary = list_variants().into_iter().map(|op| (Term::Binary(op, 0, 0), op.infer_dtype(dtype)));
            let mut terms = vec![(Term::Operand(0), dtype)];
            terms.extend(unary.chain(binary).filter_map(|(term, result)| Some((term, result.ok()?))));
            terms.extend(ALL_DTYPES.iter().map(|&target| (Term::Cast(0), target)));
            terms.extend([(Term::Scalar(1.0), DType::Bool), (Term::Select([terms.len(), 0, 0]), dtype)]);
            use OperandAccess::*;
            let get_access = |_| [Vector, Broadcast, Strided, Indexed][index % 4];
            make_spec(&Program::new(&Expression { terms }), 1 << (index % 4), get_access).0.key
        };
        assert_compiles(&ALL_DTYPES.iter().enumerate().map(make_key).collect::<Vec<_>>(), &[80]);
    }
}
