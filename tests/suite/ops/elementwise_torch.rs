//! The elementwise ops on special values, compared with libtorch.

use ndarray::Array2;
use sparsevox::{
    Context, DType, Result,
    ops::{Activation, BinaryOp, Expression, Term, UnaryOp},
};
use tch::{Kind, Tensor};

use super::elementwise::evaluate_values;
use crate::support::{
    conv_reference::ACTIVATIONS,
    expression_reference::{BINARY_OPS, UNARY_OPS, Value, list_special_values},
};

trials! {
    cpu_only: special_values_match_torch;
    cpu_and_gpu: gradients_match_torch_at_ties_and_boundaries;
}

fn apply_in_torch(term: Term, a: &Tensor, b: &Tensor) -> Tensor {
    macro_rules! match_methods {
        ($op:ident: $enum:ident { $($variant:pat => $method:ident($($argument:expr),*),)+ }) => {{
            use $enum::*;
            match $op { $($variant => a.$method($($argument),*),)+ }
        }};
    }
    match term {
        Term::Unary(op, _) => match_methods!(op: UnaryOp {
            Neg => neg(), Abs => abs(), Sign => sign(), Exp => exp(), Exp2 => exp2(), Expm1 => expm1(), Log => log(),
            Log2 => log2(), Log10 => log10(), Log1p => log1p(), Sqrt => sqrt(), Rsqrt => rsqrt(),
            Reciprocal => reciprocal(), Sin => sin(), Cos => cos(), Tan => tan(), Asin => asin(), Acos => acos(),
            Atan => atan(), Erf => erf(), Floor => floor(), Ceil => ceil(), Round => round(), Trunc => trunc(),
            Not => bitwise_not(), IsNan => isnan(), IsInf => isinf(), IsFinite => isfinite(),
        }),
        Term::Binary(op, ..) => match_methods!(op: BinaryOp {
            Add => g_add(b), Subtract => g_sub(b), Multiply => g_mul(b), Divide => g_div(b),
            FloorDivide => floor_divide(b), TruncDivide => divide_tensor_mode(b, "trunc"),
            Remainder => remainder_tensor(b), Fmod => fmod_tensor(b), Power => pow(b), Minimum => minimum(b),
            Maximum => maximum(b), Atan2 => atan2(b), Equal => eq_tensor(b), NotEqual => ne_tensor(b),
            Less => lt_tensor(b), LessEqual => le_tensor(b), Greater => gt_tensor(b), GreaterEqual => ge_tensor(b),
            And => bitwise_and_tensor(b), Or => bitwise_or_tensor(b), Xor => bitwise_xor_tensor(b),
        }),
        Term::Activation(Activation::LeakyRelu(slope), _) => a.where_self(&a.gt(0), &(a * slope)),
        Term::Activation(Activation::Elu(alpha), _) => a.where_self(&a.gt(0), &(a.elu() * alpha)),
        Term::Activation(activation, _) => match_methods!(activation: Activation {
            Relu => relu(), Sigmoid => sigmoid(), Gelu => gelu("none"), GeluTanh => gelu("tanh"), Silu => silu(),
            Tanh => tanh(), Mish => mish(), Hardswish => hardswish(), Hardsigmoid => hardsigmoid(),
            Softplus => softplus(), None | LeakyRelu(_) | Elu(_) => copy(),
        }),
        _ => panic!("{term:?} is not an op"),
    }
}

fn special_values_match_torch() -> Result<()> {
    for (dtype, kind) in [(DType::F64, Kind::Double), (DType::I64, Kind::Int64), (DType::Bool, Kind::Bool)] {
        let values = list_special_values(dtype);
        // torch raises an error for an integer division by 0, and a division of the lowest integer by -1 can trap.
        let is_defined = |&&b: &&Value| dtype != DType::I64 || ![0, -1].contains(&b.to_i64());
        let divisors: Vec<_> = values.iter().filter(is_defined).collect();
        let a = Array2::from_shape_fn((divisors.len(), values.len()), |(_, column)| values[column]);
        let b = Array2::from_shape_fn(a.dim(), |(row, _)| *divisors[row]);
        let [torch_a, torch_b] = [&a, &b].map(|values| match dtype {
            DType::F64 => Tensor::from_slice(values.mapv(Value::to_f64).as_slice().unwrap()),
            _ => Tensor::from_slice(values.mapv(Value::to_i64).as_slice().unwrap()).to_kind(kind),
        });
        let unary = UNARY_OPS.map(|op| (Term::Unary(op, 0), op.infer_dtype(dtype).ok()));
        let binary = BINARY_OPS.map(|op| (Term::Binary(op, 0, 1), op.infer_dtype(dtype).ok()));
        let activations = ACTIVATIONS.map(|op| (Term::Activation(op, 0), (dtype == DType::F64).then_some(dtype)));
        for (term, result) in unary.into_iter().chain(binary).chain(activations) {
            let Some(result) = result else { continue };
            let terms = vec![(Term::Operand(0), dtype), (Term::Operand(1), dtype), (term, result)];
            let actual = evaluate_values(Context::CPU, &Expression { terms }, &[&a, &b])?;
            let torch_result = apply_in_torch(term, &torch_a, &torch_b);
            for (index, ((actual, a), b)) in (0..).zip(actual.into_iter().zip(&a).zip(&b)) {
                let expected = match result {
                    DType::F64 => Value::Float(torch_result.double_value(&[index])),
                    _ => Value::Integer(torch_result.int64_value(&[index]).into()),
                };
                let is_close = actual.is_within(1e-14 * expected.to_f64().abs().max(1.0), expected);
                assert!(is_close, "{term:?} of {a:?}, {b:?} is {actual:?}, expected {expected:?}");
            }
        }
    }
    Ok(())
}

/// The last cases have a scalar as their second argument.
fn gradients_match_torch_at_ties_and_boundaries(context: Context) -> Result<()> {
    const VALUES: [f64; 12] = [-25.0, -3.0, -1.0, -0.3, 0.0, 0.5, 0.7, 1.0, 2.0, 3.0, 20.0, 25.0];
    let a = Array2::from_shape_fn((VALUES.len(), VALUES.len()), |(_, column)| VALUES[column]);
    let (b, gradient) = (a.t().as_standard_layout().into_owned(), Array2::from_elem(a.dim(), 1.5));
    let unary = UNARY_OPS.into_iter().filter(|op| op.infer_dtype(DType::F64).is_ok_and(|dtype| dtype == DType::F64));
    let binary = BINARY_OPS.into_iter().filter(|op| op.infer_dtype(DType::F64).is_ok_and(|dtype| dtype == DType::F64));
    // torch has no derivative of a floor division.
    let binary = binary.filter(|&op| op != BinaryOp::FloorDivide).map(|op| Term::Binary(op, 0, 1));
    let terms = unary.map(|op| Term::Unary(op, 0)).chain(binary).chain(ACTIVATIONS.map(|op| Term::Activation(op, 0)));
    let mut cases: Vec<_> = terms.map(|term| (term, None)).collect();
    cases.extend([BinaryOp::Minimum, BinaryOp::Maximum].map(|op| (Term::Binary(op, 0, 1), Some(1.0))));
    cases.extend([0.0, 1.0, 2.0, 0.5, -1.5].map(|exponent| (Term::Binary(BinaryOp::Power, 0, 1), Some(exponent))));
    for (term, scalar) in cases {
        let inputs = [&a, &b].map(|values| Tensor::from_slice(values.as_slice().unwrap()).set_requires_grad(true));
        let torch_result = match (term, scalar) {
            (Term::Binary(BinaryOp::Minimum, ..), Some(value)) => inputs[0].clamp_max(value),
            (Term::Binary(BinaryOp::Maximum, ..), Some(value)) => inputs[0].clamp_min(value),
            (_, Some(value)) => inputs[0].pow_tensor_scalar(value),
            _ => apply_in_torch(term, &inputs[0], &inputs[1]),
        };
        (torch_result * 1.5f64).sum(Kind::Double).backward();
        let terms = [Term::Operand(0), scalar.map_or(Term::Operand(1), Term::Scalar), term];
        let expression = Expression { terms: terms.map(|term| (term, DType::F64)).into() };
        let operands = [&a, &b, &gradient].map(|values| values.mapv(Value::Float));
        for (operand, input) in inputs.iter().enumerate() {
            let actual = match expression.differentiate(2, operand)? {
                Some(mut derivative) => {
                    let used: Vec<_> =
                        derivative.compact_operands().into_iter().map(|index| &operands[index]).collect();
                    match derivative.terms[..] {
                        [(Term::Scalar(value), _)] => vec![Value::Float(value); a.len()],
                        _ => evaluate_values(context, &derivative, &used)?,
                    }
                }
                None => vec![Value::Float(0.0); a.len()],
            };
            let torch_gradient = if input.grad().defined() { input.grad() } else { input.zeros_like() };
            for (index, ((actual, a), b)) in (0..).zip(actual.into_iter().zip(&a).zip(&b)) {
                let expected = torch_gradient.double_value(&[index]);
                // torch's hardsigmoid has a float32 slope.
                let tolerance = if matches!(term, Term::Activation(Activation::Hardsigmoid, _)) { 1e-7 } else { 1e-13 };
                let is_close = actual.is_within(tolerance * expected.abs().max(1.0), Value::Float(expected));
                assert!(
                    is_close,
                    "gradient {operand} of {term:?} of {a}, {b} ({scalar:?}) is {actual:?}, expected {expected}"
                );
            }
        }
    }
    Ok(())
}
