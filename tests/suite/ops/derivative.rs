//! Derivatives of elementwise expressions against finite differences, dropout, and the gradients of broadcast operands.

use fastrand::Rng;
use ndarray::{Array2, Axis, Zip};
use sparsevox::{
    Context, DType, Result, Tensor,
    ops::{self, Activation, BinaryOp, Expression, Operand, Term, UnaryOp},
};

use crate::support::{
    assertions::{assert_close, assert_error_contains, assert_gradient_close},
    expression_reference::{Value, evaluate_element},
    gradients::{differentiate_scalar, upload_padded},
    tensors::{make_random_values, to_device, to_f64, upload},
};

trials! {
    with_seeds: derivatives_of_chains_match_finite_differences;
    cpu_and_gpu: dropout_masks_are_reproducible_and_independent, operand_gradients_exclude_padding;
    cpu_only: derivatives_read_only_the_required_operands;
}

fn evaluate_matrices(context: Context, expression: &Expression, operands: &[&Tensor]) -> Result<Tensor> {
    let mut output = Tensor::zeros(&context, expression.terms.last().unwrap().1, operands[0].shape())?;
    let operands: Vec<Operand> = operands.iter().map(|operand| operand.erased().into()).collect();
    ops::evaluate_into(context, expression, &operands, output.erased_mut()?).map(|()| output)
}

fn derivatives_of_chains_match_finite_differences(context: Context, rng: &mut Rng) -> Result<()> {
    let dtype = DType::FLOATS[rng.get_seed() as usize % 4];
    let mut terms = vec![
        Term::Operand(0),
        Term::Operand(1),
        Term::Scalar(0.75),
        Term::Operand(0),
        Term::Binary(BinaryOp::Multiply, 3, 1),
    ];
    while terms.len() < 14 {
        let (last, other) = (terms.len() - 1, rng.usize(..terms.len()));
        let activation = rng.choice([Activation::Gelu, Activation::Silu, Activation::Tanh, Activation::Mish]).unwrap();
        terms.push(match rng.u8(..4) {
            0 => Term::Unary(rng.choice([UnaryOp::Neg, UnaryOp::Sin, UnaryOp::Atan, UnaryOp::Erf]).unwrap(), last),
            1 => Term::Activation(activation, last),
            _ => {
                Term::Binary(rng.choice([BinaryOp::Add, BinaryOp::Subtract, BinaryOp::Multiply]).unwrap(), other, last)
            }
        });
    }
    let [expression, reference] =
        [dtype, DType::F64].map(|dtype| Expression { terms: terms.iter().map(|&term| (term, dtype)).collect() });
    let values = [(); 3].map(|()| make_random_values(rng, dtype, (9, 16)));
    let tensors = values.each_ref().map(|values| to_device(context, dtype, values).unwrap());
    for operand in 0..2 {
        let expected = Zip::from(&values[0]).and(&values[1]).and(&values[2]).map_collect(|&a, &b, &gradient| {
            let evaluate = |x| {
                evaluate_element(&reference, |index| Value::Float(if index == operand { x } else { [a, b][index] }))
                    .to_f64()
            };
            gradient * differentiate_scalar(evaluate, [a, b][operand])
        });
        let actual = evaluate_matrices(context, &expression.differentiate(2, operand)?.unwrap(), &tensors.each_ref())?;
        assert_gradient_close(context, &format!("{dtype} gradient {operand} of {terms:?}"), &actual, &expected, 1.0);
    }
    Ok(())
}

fn derivatives_read_only_the_required_operands() -> Result<()> {
    let terms = vec![
        (Term::Operand(0), DType::F16),
        (Term::Cast(0), DType::F32),
        (Term::Operand(1), DType::F32),
        (Term::Binary(BinaryOp::Multiply, 1, 2), DType::F32),
        (Term::Operand(2), DType::I32),
        (Term::Cast(4), DType::F32),
        (Term::Binary(BinaryOp::Add, 3, 5), DType::F32),
    ];
    let expression = Expression { terms };
    let mut derivative = expression.differentiate(4, 0)?.unwrap();
    assert_eq!([0, 1, 2, 3, 4].map(|index| derivative.reads_operand(index)), [false, true, false, false, true]);
    assert_eq!(derivative.compact_operands(), [1, 4]);
    assert_eq!(derivative.infer_dtype(&[DType::F32; 2])?, DType::F16);
    assert_eq!([expression.differentiate(4, 2)?, expression.differentiate(4, 3)?], [None, None]);
    assert_error_contains(expression.differentiate(4, 4), &["operand_index", "less than 4"]);
    assert_error_contains(expression.differentiate(2, 0), &["term 4", "an operand below 2"]);
    Ok(())
}

fn dropout_masks_are_reproducible_and_independent(context: Context) -> Result<()> {
    let shape = (200, 48);
    let run_dropout = |context, probability, seed: i64, stream, is_derivative| -> Result<Vec<f64>> {
        let (ones, seed) = (to_device(context, DType::F16, &Array2::ones(shape))?, upload(context, &[seed], &[1, 1])?);
        let dropout = Expression::make_dropout(DType::F16, probability, stream)?;
        let expression = if is_derivative { dropout.differentiate(2, 0)?.unwrap() } else { dropout };
        to_f64(context, &evaluate_matrices(context, &expression, &[&ones, &seed, &ones])?)
    };
    let mask = run_dropout(context, 0.75, 7, 1, false)?;
    assert!(mask.iter().all(|value| [0.0, 4.0].contains(value)));
    assert!(mask == run_dropout(Context::CPU, 0.75, 7, 1, false)? && mask == run_dropout(context, 0.75, 7, 1, true)?);

    // The mean product of independent masks is 1, with a standard deviation of 0.04.
    let others =
        [(8, 1), (7, 2), (8, 0)].map(|(seed, stream)| run_dropout(context, 0.75, seed, stream, false).unwrap());
    let ones = vec![1.0; mask.len()];
    for other in others.iter().map(Vec::as_slice).chain([&ones, &mask[1..], &mask[shape.1..]]) {
        let mean = mask.iter().zip(other).map(|(a, b)| a * b).sum::<f64>() / other.len() as f64;
        assert!((mean - 1.0).abs() < 0.15, "{mean}");
    }
    assert_eq!(run_dropout(context, 0.0, 7, 1, false)?, ones);
    assert!(run_dropout(context, 1.0, 7, 1, false)?.iter().all(|&value| value == 0.0));
    assert_error_contains(Expression::make_dropout(DType::F32, 1.5, 0), &["probability", "0 to 1", "1.5"]);
    Ok(())
}

fn operand_gradients_exclude_padding(context: Context) -> Result<()> {
    let (values, indices) = (make_random_values(&mut Rng::with_seed(0), DType::F16, (40, 6)), [4, 0, 4, 2, 0, 4]);
    let (gradient, row_count) = (upload_padded(context, DType::F16, &values, 3)?, upload(context, &[40], &[])?);
    let index_tensor = upload(context, &indices, &[6])?;
    let reduce = |shape, channel_indices| {
        ops::reduce_operand_gradient(
            context,
            gradient.erased(),
            shape,
            channel_indices,
            Some(row_count.erased()),
            DType::F32,
        )
    };
    for shape @ [operand_rows, operand_channels] in [[43, 6], [1, 6], [43, 1], [1, 1], [43, 5], [1, 5]] {
        let rows = if operand_rows == 1 { values.sum_axis(Axis(0)).insert_axis(Axis(0)) } else { values.clone() };
        let mut expected = Array2::zeros((rows.nrows(), operand_channels));
        for ((row, channel), value) in rows.indexed_iter() {
            expected
                [[row, if operand_channels == 5 { indices[channel] as usize } else { channel % operand_channels }]] +=
                value;
        }
        let actual = reduce(shape, (operand_channels == 5).then(|| index_tensor.view().unwrap()))?;
        assert_eq!((actual.dtype(), actual.shape()), (DType::F32, &shape[..]));
        // A sum over channels is rounded to f16.
        let rounding_count = if operand_rows > 1 && operand_channels < 6 { 8192.0 } else { 1.0 };
        assert_close(context, &format!("{shape:?}"), &actual.slice(0, 0..rows.nrows())?, &expected, rounding_count);
    }
    assert_error_contains(reduce([43, 5], None), &["operand_shape", "[43, 6]", "[43, 5]"]);
    Ok(())
}
