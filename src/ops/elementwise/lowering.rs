//! Rewrites an expression to the subset that both devices execute.

use super::{BinaryOp, Expression, Term, UnaryOp};
use crate::base::DType;

/// Terms in which only a `Cast` rounds, and only its result. The operands come first, so that a GPU issues all loads
/// before any arithmetic. No term is unary on a bool, adds bools, or rounds or classifies an integer.
pub(super) struct Program {
    pub terms: Vec<(Term, DType)>,
    /// The index of the term that is the result.
    pub result: usize,
}

impl Program {
    /// `expression` must have passed [`Expression::infer_dtype`]. Each of its terms adds at most three.
    pub fn new(expression: &Expression) -> Self {
        let mut program = Self { terms: Vec::new(), result: 0 };
        for &(term, dtype) in expression.terms.iter().filter(|(term, _)| matches!(term, Term::Operand(_))) {
            program.find_or_push(term, dtype);
        }
        let mut indices = Vec::with_capacity(expression.terms.len());
        for &(term, dtype) in &expression.terms {
            let rounds_arguments = match term {
                Term::Cast(_) => true,
                Term::Unary(op, _) => op.is_discontinuous(),
                Term::Binary(op, ..) => op.is_discontinuous(),
                _ => false,
            };
            let term =
                term.map_arguments(|x| if rounds_arguments { program.round_term(indices[x]) } else { indices[x] });
            program.result = program.lower_term(term, dtype);
            indices.push(program.result);
        }
        program
    }

    /// Returns the index of `term`. Scalars and activations are never shared, so that their values select no kernel.
    fn find_or_push(&mut self, term: Term, dtype: DType) -> usize {
        let is_shareable = !matches!(term, Term::Scalar(_) | Term::Activation(..) | Term::ActivationGradient(..));
        self.terms.iter().position(|&other| is_shareable && other == (term, dtype)).unwrap_or_else(|| {
            self.terms.push((term, dtype));
            self.terms.len() - 1
        })
    }

    /// Returns the index of a term with the value of term `index`, rounded to its dtype.
    fn round_term(&mut self, index: usize) -> usize {
        match self.terms[index] {
            (Term::Operand(_) | Term::Cast(_), _) => index,
            (_, dtype @ (DType::F16 | DType::BF16)) => self.find_or_push(Term::Cast(index), dtype),
            _ => index,
        }
    }

    /// Returns the index of a term with the value of `term`, whose arguments are already lowered.
    fn lower_term(&mut self, term: Term, dtype: DType) -> usize {
        let is_float = term.get_arguments().all(|x| DType::FLOATS.contains(&self.terms[x].1));
        let term = match term {
            Term::Cast(x) if self.terms[x].1 == dtype => return x,
            Term::Unary(UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round | UnaryOp::Trunc, x) if !is_float => return x,
            Term::Unary(UnaryOp::IsNan | UnaryOp::IsInf, _) if !is_float => Term::Scalar(0.0),
            Term::Unary(UnaryOp::IsFinite, _) if !is_float => Term::Scalar(1.0),
            Term::Unary(UnaryOp::Not, x) if dtype == DType::Bool => {
                Term::Binary(BinaryOp::Xor, x, self.find_or_push(Term::Scalar(1.0), dtype))
            }
            Term::Binary(BinaryOp::Add, a, b) if dtype == DType::Bool => Term::Binary(BinaryOp::Or, a, b),
            // torch has the same special cases, which are faster and more accurate than the general power.
            Term::Binary(BinaryOp::Power, x, exponent) if is_float => match self.terms[exponent].0 {
                Term::Scalar(2.0) => Term::Binary(BinaryOp::Multiply, x, x),
                Term::Scalar(3.0) => {
                    let square = self.find_or_push(Term::Binary(BinaryOp::Multiply, x, x), dtype);
                    Term::Binary(BinaryOp::Multiply, square, x)
                }
                Term::Scalar(0.5) => Term::Unary(UnaryOp::Sqrt, x),
                Term::Scalar(-0.5) => Term::Unary(UnaryOp::Rsqrt, x),
                Term::Scalar(-1.0) => Term::Unary(UnaryOp::Reciprocal, x),
                _ => term,
            },
            _ => term,
        };
        self.find_or_push(term, dtype)
    }
}

/// Returns the bytes of `value` in the register type of `dtype`, followed by zeros.
pub(super) fn encode_scalar(value: f64, dtype: DType) -> [u8; 8] {
    match dtype {
        DType::F64 => value.to_ne_bytes(),
        DType::I64 => (value as i64).to_ne_bytes(),
        DType::I32 => bytemuck::cast([value as i32, 0]),
        DType::Bool => bytemuck::cast([i32::from(value != 0.0), 0]),
        _ => bytemuck::cast([value as f32, 0.0]),
    }
}
