//! Elementwise expressions.

use fastrand::Rng;
use ndarray::Array2;
use sparsevox::{
    Context, DType, Result, Tensor,
    ops::{self, Activation, BinaryOp, Expression, MAX_OPERANDS, MAX_TERMS, Operand, Term, UnaryOp},
};

use crate::support::{
    assertions::assert_error_contains,
    conv_reference::ACTIVATIONS,
    expression_reference::{
        BINARY_OPS, DTYPES, UNARY_OPS, Value, download_values, evaluate_element, list_special_values,
        make_random_matrix, upload_values,
    },
    matrix_layouts::{MatrixLayout, StridedMatrix},
    tensors::upload,
};

trials! {
    cpu_and_gpu: unary_ops_match_reference, binary_ops_match_reference, activations_match_reference,
        casts_match_reference, scalar_powers_match_reference, only_discontinuous_terms_round_their_arguments,
        largest_expression_matches_reference, empty_outputs_are_accepted, invalid_arguments_are_rejected;
    with_seeds: random_expressions_match_reference;
}

/// The dtypes that have distinct arithmetic. The 16-bit floats compute in f32.
const REGISTER_DTYPES: [DType; 5] = [DType::F32, DType::F64, DType::I32, DType::I64, DType::Bool];

/// Returns the elements of the result for contiguous operands that have the same shape.
pub fn evaluate_values(context: Context, expression: &Expression, operands: &[&Array2<Value>]) -> Result<Vec<Value>> {
    let upload_operand = |(index, values)| {
        let dtype = expression.terms.iter().find(|&&(term, _)| term == Term::Operand(index)).unwrap().1;
        upload_values(context, dtype, values)
    };
    let tensors = operands.iter().copied().enumerate().map(upload_operand).collect::<Result<Vec<_>>>()?;
    let mut output = Tensor::zeros(&context, expression.terms.last().unwrap().1, operands[0].shape())?;
    let operands: Vec<Operand> = tensors.iter().map(|tensor| tensor.erased().into()).collect();
    ops::evaluate_into(context, expression, &operands, output.erased_mut()?)?;
    download_values(context, output.erased())
}

/// Checks `terms` on two operands of `dtype`, which are the terms 0 and 1: every pair of special values, and random
/// ones. The error may be `epsilon_count` times the dtype's epsilon, relative to the result or to `min_scale`.
fn check_terms(
    context: Context,
    dtype: DType,
    terms: &[(Term, DType)],
    [epsilon_count, min_scale]: [f64; 2],
) -> Result<()> {
    let expression = Expression { terms: [&[(Term::Operand(0), dtype), (Term::Operand(1), dtype)], terms].concat() };
    let (special_values, mut rng) = (list_special_values(dtype), Rng::with_seed(0));
    let count = special_values.len();
    let [mut a, mut b] = [(); 2].map(|()| make_random_matrix(&mut rng, dtype, [count + 8, count]));
    for (row, column) in ndarray::indices((count, count)) {
        (a[[row, column]], b[[row, column]]) = (special_values[column], special_values[row]);
    }
    let (epsilon, min_normal) = match dtype {
        DType::F64 => (f64::EPSILON, f64::MIN_POSITIVE),
        _ => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
    };
    for ((actual, &a), &b) in evaluate_values(context, &expression, &[&a, &b])?.into_iter().zip(&a).zip(&b) {
        let expected = evaluate_element(&expression, |operand| [a, b][operand]);
        let tolerance = epsilon_count * epsilon * expected.to_f64().abs().max(min_scale).max(min_normal);
        assert!(
            actual.is_within(tolerance, expected),
            "{terms:?} of {a:?}, {b:?} is {actual:?}, expected {expected:?}"
        );
    }
    Ok(())
}

/// Whether the result of `term` is correctly rounded, so that it equals the reference exactly.
fn is_correctly_rounded(term: Term, dtype: DType) -> bool {
    use {BinaryOp::*, UnaryOp::*};
    !DType::FLOATS.contains(&dtype)
        || match term {
            Term::Unary(op, _) => matches!(op, Neg | Abs | Sign | Sqrt | Reciprocal | Floor | Ceil | Round | Trunc),
            Term::Binary(op, ..) => !matches!(op, FloorDivide | Power | Atan2),
            _ => true,
        }
}

fn check_op(context: Context, term: Term, operand: DType, result: DType) -> Result<()> {
    check_terms(context, operand, &[(term, result)], [if is_correctly_rounded(term, result) { 0.0 } else { 4.0 }, 0.0])
}

fn unary_ops_match_reference(context: Context) -> Result<()> {
    for (op, dtype) in UNARY_OPS.into_iter().flat_map(|op| REGISTER_DTYPES.map(|dtype| (op, dtype))) {
        op.infer_dtype(dtype).map_or(Ok(()), |result| check_op(context, Term::Unary(op, 0), dtype, result))?;
    }
    Ok(())
}

fn binary_ops_match_reference(context: Context) -> Result<()> {
    for (op, dtype) in BINARY_OPS.into_iter().flat_map(|op| REGISTER_DTYPES.map(|dtype| (op, dtype))) {
        op.infer_dtype(dtype).map_or(Ok(()), |result| check_op(context, Term::Binary(op, 0, 1), dtype, result))?;
    }
    Ok(())
}

/// The errors are relative to at least 1, since the definitions themselves cancel for negative arguments.
fn activations_match_reference(context: Context) -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        for activation in ACTIVATIONS {
            check_terms(context, dtype, &[(Term::Activation(activation, 0), dtype)], [4.0, 1.0])?;
        }
    }
    Ok(())
}

fn casts_match_reference(context: Context) -> Result<()> {
    for source in DTYPES {
        DTYPES.into_iter().try_for_each(|target| check_op(context, Term::Cast(0), source, target))?;
    }
    Ok(())
}

fn scalar_powers_match_reference(context: Context) -> Result<()> {
    for exponent in [2.0, 3.0, 0.5, -0.5, -1.0, 1.25] {
        let power = [Term::Unary(UnaryOp::Abs, 0), Term::Scalar(exponent), Term::Binary(BinaryOp::Power, 2, 3)];
        check_terms(context, DType::F32, &power.map(|term| (term, DType::F32)), [4.0, 0.0])?;
    }
    Ok(())
}

/// The float16 values above 2048 are even, so 2049 rounds to 2048.
fn only_discontinuous_terms_round_their_arguments(context: Context) -> Result<()> {
    let evaluate_suffix = |suffix: &[(Term, DType)]| {
        let sum = [Term::Operand(0), Term::Scalar(1.0), Term::Binary(BinaryOp::Add, 0, 1)];
        let expression = Expression { terms: [&sum.map(|term| (term, DType::F16)), suffix].concat() };
        Result::<f64>::Ok(
            evaluate_values(context, &expression, &[&ndarray::array![[Value::Float(2048.0)]]])?[0].to_f64(),
        )
    };
    let subtract_operand = |index| (Term::Binary(BinaryOp::Subtract, index, 0), DType::F16);
    assert_eq!(evaluate_suffix(&[subtract_operand(2)])?, 1.0);
    assert_eq!(evaluate_suffix(&[(Term::Cast(2), DType::F16), subtract_operand(3)])?, 0.0);
    assert_eq!(evaluate_suffix(&[(Term::Binary(BinaryOp::Equal, 2, 0), DType::Bool)])?, 1.0);
    assert_eq!(evaluate_suffix(&[(Term::Cast(2), DType::I32)])?, 2048.0);
    Ok(())
}

/// Each of these terms needs another one that rounds its argument.
fn largest_expression_matches_reference(context: Context) -> Result<()> {
    let terms: Vec<_> = (1..MAX_TERMS - 1).map(|index| (Term::Unary(UnaryOp::Floor, index), DType::F16)).collect();
    check_terms(context, DType::F16, &terms, [0.0, 0.0])
}

/// Returns an expression of correctly rounded terms, each of which reads the previous one.
fn make_random_expression(rng: &mut Rng, operand_dtypes: &[DType]) -> Expression {
    let mut expression = Expression::default();
    expression.terms.extend(operand_dtypes.iter().enumerate().map(|(index, &dtype)| (Term::Operand(index), dtype)));
    let term_count = operand_dtypes.len() + rng.usize(..16);
    while expression.terms.len() < term_count {
        let (mut candidate, last) = (expression.clone(), expression.terms.len() - 1);
        // The second argument is a scalar or a random earlier term, with the dtype of the previous term.
        let other = if rng.u8(..4) == 0 { Term::Scalar(rng.f64() * 6.0 - 3.0) } else { Term::Cast(rng.usize(..=last)) };
        let dtype = expression.terms[last].1;
        candidate.terms.push((other, dtype));
        let (term, result) = match rng.u8(..10) {
            0 => (Term::Cast(last), rng.choice(DTYPES)),
            1 => (Term::Activation(Activation::LeakyRelu(0.25), last), Some(dtype)),
            2 => {
                candidate.terms.push((Term::Binary(BinaryOp::Less, last + 1, last), DType::Bool));
                (Term::Select([last + 2, last + 1, last]), Some(dtype))
            }
            3 => rng.choice(UNARY_OPS).map(|op| (Term::Unary(op, last), op.infer_dtype(dtype).ok())).unwrap(),
            kind => {
                // Most ops are arithmetic, since a comparison discards most of its arguments' bits.
                let op = BINARY_OPS[rng.usize(..if kind == 4 { BINARY_OPS.len() } else { 11 })];
                (Term::Binary(op, last, last + 1), op.infer_dtype(dtype).ok())
            }
        };
        if let Some(result) = result.filter(|&result| is_correctly_rounded(term, result)) {
            candidate.terms.push((term, result));
            expression = if candidate.infer_dtype(operand_dtypes).is_ok() { candidate } else { expression };
        }
    }
    expression
}

struct RandomOperand {
    values: Array2<Value>,
    matrix: StridedMatrix,
    channel_indices: Option<(Vec<i32>, Tensor)>,
}

impl RandomOperand {
    fn new(context: Context, rng: &mut Rng, dtype: DType, [row_count, channel_count]: [usize; 2]) -> Result<Self> {
        let mut shape = [row_count, channel_count].map(|size| if rng.u8(..4) == 0 { 1 } else { size });
        let mut channel_indices = None;
        if rng.u8(..5) == 0 {
            shape[1] = rng.usize(1..10);
            let indices: Vec<i32> = (0..channel_count).map(|_| rng.i32(-2..12)).collect();
            channel_indices = Some((indices.clone(), upload(context, &indices, &[channel_count])?));
        }
        let values = make_random_matrix(rng, dtype, shape);
        let matrix = StridedMatrix::new(context, dtype, &values, MatrixLayout::choose_random(rng))?;
        Ok(Self { values, matrix, channel_indices })
    }

    fn to_operand(&self) -> Result<Operand<'_>> {
        let channel_indices = self.channel_indices.as_ref().map(|(_, tensor)| tensor.view()).transpose()?;
        Ok(Operand { values: self.matrix.get_view()?, channel_indices })
    }

    fn get_value(&self, row: usize, channel: usize) -> Value {
        let channel = self.channel_indices.as_ref().map_or(channel, |(indices, _)| indices[channel].max(0) as usize);
        self.values[[row.min(self.values.nrows() - 1), channel.min(self.values.ncols() - 1)]]
    }
}

fn random_expressions_match_reference(context: Context, rng: &mut Rng) -> Result<()> {
    // A CPU compiles nothing, so it can run many more cases.
    for _ in 0..if matches!(context, Context::Cpu(_)) { 40 } else { 4 } {
        let shape = rng.choice([[1, 1], [1500, 1], [700, 3], [1, 8], [300, 12], [530, 64], [3, 2056]]).unwrap();
        let dtypes: Vec<_> = (0..rng.usize(1..=MAX_OPERANDS)).map(|_| rng.choice(DTYPES).unwrap()).collect();
        let expression = make_random_expression(rng, &dtypes);
        let inputs = dtypes.iter().map(|&dtype| RandomOperand::new(context, rng, dtype, shape));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let operands = inputs.iter().map(RandomOperand::to_operand).collect::<Result<Vec<_>>>()?;
        let (dtype, layout) = (expression.infer_dtype(&dtypes)?, MatrixLayout::choose_random(rng));
        let mut output = StridedMatrix::new(context, dtype, &make_random_matrix(rng, dtype, shape), layout)?;
        ops::evaluate_into(context, &expression, &operands, output.get_view_mut()?)?;

        let expected = Array2::from_shape_fn(shape, |(row, channel)| {
            evaluate_element(&expression, |operand| inputs[operand].get_value(row, channel))
        });
        // The comparison includes the elements outside the output, which must be unchanged.
        let expected = StridedMatrix::new(Context::CPU, dtype, &expected, layout)?.storage;
        let actual = download_values(context, output.storage.erased())?;
        for (actual, expected) in actual.into_iter().zip(download_values(Context::CPU, expected.erased())?) {
            assert!(actual.is_within(0.0, expected), "{expression:?} {operands:?}: {actual:?}, expected {expected:?}");
        }
    }
    Ok(())
}

fn empty_outputs_are_accepted(context: Context) -> Result<()> {
    let expression = Expression { terms: vec![(Term::Operand(0), DType::F32)] };
    for shape in [[0, 4], [4, 0]] {
        assert_eq!(evaluate_values(context, &expression, &[&Array2::from_elem(shape, Value::Float(0.0))])?, []);
    }
    Ok(())
}

fn invalid_arguments_are_rejected(context: Context) -> Result<()> {
    let (matrix, indices) = (Tensor::zeros(&context, DType::F32, &[2, 3])?, upload(context, &[0, 1], &[2])?);
    let (operand, load) = (Operand::from(matrix.erased()), (Term::Operand(0), DType::F32));
    let evaluate = |terms: &[(Term, DType)], operands: &[Operand], shape: &[usize]| {
        let mut output = Tensor::zeros(&context, DType::F32, shape)?;
        ops::evaluate_into(context, &Expression { terms: terms.to_vec() }, operands, output.erased_mut()?)
    };
    let invalid_terms = [
        (Term::Operand(1), DType::F32, "an operand below 1"),
        (Term::Operand(0), DType::F16, "dtype float32 for Operand(0), got float16"),
        (Term::Cast(2), DType::F32, "earlier terms"),
        (Term::Cast(0), DType::U8, "got uint8"),
        (Term::Cast(0), DType::F64, "output: expected dtype float64"),
        (Term::Unary(UnaryOp::Exp, 1), DType::I32, "Exp: expected dtype float16"),
        (Term::Binary(BinaryOp::Add, 0, 1), DType::F32, "float32 and int32"),
        (Term::Binary(BinaryOp::Less, 0, 0), DType::F32, "dtype bool"),
        (Term::Select([1, 0, 0]), DType::F32, "a condition of dtype bool, got int32"),
        (Term::Activation(Activation::Relu, 1), DType::I32, "Relu: expected dtype float16"),
        (Term::Activation(Activation::Elu(f64::NAN), 0), DType::F32, "alpha"),
    ];
    for (term, dtype, message) in invalid_terms {
        let terms = [load, (Term::Scalar(1.0), DType::I32), (term, dtype)];
        assert_error_contains(evaluate(&terms, &[operand], &[2, 3]), &[message]);
    }
    assert_error_contains(evaluate(&[], &[], &[2, 3]), &["terms, got 0"]);
    assert_error_contains(evaluate(&[load; MAX_TERMS + 1], &[operand], &[2, 3]), &["1 to 192 terms, got 193"]);
    assert_error_contains(evaluate(&[load], &[operand; MAX_OPERANDS + 1], &[2, 3]), &["at most 9 operands, got 10"]);
    assert_error_contains(evaluate(&[load], &[operand], &[4, 3]), &["operand 0", "[4, 3], got [2, 3]"]);
    assert_error_contains(evaluate(&[load], &[operand], &[2, 6]), &["operand 0", "[2, 6], got [2, 3]"]);
    assert_error_contains(evaluate(&[load], &[operand], &[6]), &["output", "got [6]"]);
    let indexed = Operand { channel_indices: Some(indices.view()?), ..operand };
    assert_error_contains(evaluate(&[load], &[indexed], &[2, 3]), &["channel_indices", "[3], got [2]"]);
    let without_channels = Operand { values: matrix.erased().slice(1, 0..0)?, ..indexed };
    assert_error_contains(evaluate(&[load], &[without_channels], &[2, 2]), &["operand 0", "got [2, 0]"]);
    evaluate(&[load], &[indexed], &[2, 2])
}
