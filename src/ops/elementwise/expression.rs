//! Elementwise expressions and their type checking.

use serde::{Deserialize, Serialize};

use super::{
    operators::{BinaryOp, UnaryOp},
    random::COUNTER_INCREMENT,
};
use crate::{
    base::{DType, Result, require},
    ops::{
        Activation,
        validate::{ALL_DTYPES, check_operand_dtype},
    },
    runtime::constants,
};

/// The maximum number of terms of an [`Expression`].
pub const MAX_TERMS: usize = constants::MAX_TERMS;

/// The maximum number of operands of an [`Expression`].
pub const MAX_OPERANDS: usize = constants::MAX_OPERANDS;

/// The terms up to which a graph fuses layers. The other terms are reserved for the derivative.
pub(crate) const MAX_FUSED_TERMS: usize = MAX_TERMS / 4;

/// The operands up to which a graph fuses layers. A derivative also reads the gradient.
pub(crate) const MAX_FUSED_OPERANDS: usize = MAX_OPERANDS - 1;

/// One value of an [`Expression`]. Except in `Operand`, each index is that of an earlier term.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Term {
    /// An element of the operand at this index.
    Operand(usize),
    /// A constant. For an integer dtype it is truncated and saturated.
    Scalar(f64),
    /// A conversion to the term's dtype. From a float to an integer it truncates and saturates, and NaN becomes 0. From
    /// int64 to int32 it wraps. A bool is whether the value is nonzero.
    Cast(usize),
    /// A function of one term.
    Unary(UnaryOp, usize),
    /// A function of two terms of the same dtype.
    Binary(BinaryOp, usize, usize),
    /// A bool condition, the value if it is true, and the value if it is false.
    Select([usize; 3]),
    /// An activation of a float.
    Activation(Activation, usize),
    /// The gradient of an activation's input, from that input and the gradient of the result.
    ActivationGradient(Activation, usize, usize),
    /// A pseudorandom float32 in `[0, 1)`. It depends only on an int64 key, and on the element's row and channel.
    Uniform(usize),
}

impl Term {
    /// Returns the indices of the terms that it reads.
    pub fn get_arguments(self) -> impl Iterator<Item = usize> {
        let (indices, count) = match self {
            Self::Operand(_) | Self::Scalar(_) => ([0; 3], 0),
            Self::Cast(x) | Self::Unary(_, x) | Self::Activation(_, x) | Self::Uniform(x) => ([x, 0, 0], 1),
            Self::Binary(_, a, b) | Self::ActivationGradient(_, a, b) => ([a, b, 0], 2),
            Self::Select(indices) => (indices, 3),
        };
        indices.into_iter().take(count)
    }

    /// Replaces the index of each term that it reads with `map(index)`.
    pub fn map_arguments(self, mut map: impl FnMut(usize) -> usize) -> Self {
        match self {
            Self::Operand(_) | Self::Scalar(_) => self,
            Self::Cast(x) => Self::Cast(map(x)),
            Self::Unary(op, x) => Self::Unary(op, map(x)),
            Self::Binary(op, a, b) => Self::Binary(op, map(a), map(b)),
            Self::Select(indices) => Self::Select(indices.map(map)),
            Self::Activation(activation, x) => Self::Activation(activation, map(x)),
            Self::ActivationGradient(activation, x, gradient) => {
                Self::ActivationGradient(activation, map(x), map(gradient))
            }
            Self::Uniform(key) => Self::Uniform(map(key)),
        }
    }
}

/// An elementwise computation in static single assignment form.
///
/// Terms of a 16-bit dtype, including scalars, are held in f32 without rounding. A cast and a discontinuous op, such as
/// a comparison or `Floor`, read their arguments rounded to 16 bits, and a cast also rounds its result.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Expression {
    /// The terms with their dtypes. The last one is the result.
    pub terms: Vec<(Term, DType)>,
}

impl Expression {
    /// Returns dropout of the first operand, which has the float `dtype`. The second operand is an int64 seed.
    /// Expressions with different values of `stream` have independent masks.
    pub fn make_dropout(dtype: DType, probability: f64, stream: u32) -> Result<Self> {
        require!((0.0..=1.0).contains(&probability), "probability", "0 to 1", "{probability}");
        // The offsets are far apart, so that consecutive seeds share no key.
        let key_offset = u64::from(stream).wrapping_mul(COUNTER_INCREMENT) as i64;
        let terms = vec![
            (Term::Operand(0), dtype),
            (Term::Operand(1), DType::I64),
            (Term::Scalar(key_offset as f64), DType::I64),
            (Term::Binary(BinaryOp::Add, 1, 2), DType::I64),
            (Term::Uniform(3), DType::F32),
            (Term::Scalar(probability), DType::F32),
            (Term::Binary(BinaryOp::Less, 4, 5), DType::Bool),
            (Term::Scalar(0.0), dtype),
            (Term::Scalar((1.0 - probability).recip()), dtype),
            (Term::Select([6, 7, 8]), dtype),
            (Term::Binary(BinaryOp::Multiply, 0, 9), dtype),
        ];
        let expression = Self { terms };
        check_operand_dtype("dropout", dtype, DType::FLOATS).map(|()| expression)
    }

    /// Whether a term reads the operand at `index`.
    pub fn reads_operand(&self, index: usize) -> bool {
        self.terms.iter().any(|&(term, _)| term == Term::Operand(index))
    }

    /// Renumbers the operands that the terms read consecutively, and returns their previous indices.
    pub fn compact_operands(&mut self) -> Vec<usize> {
        let mut indices = Vec::new();
        for (term, _) in &mut self.terms {
            if let Term::Operand(index) = term {
                if !indices.contains(index) {
                    indices.push(*index);
                }
                *index = indices.iter().take_while(|&other| other != index).count();
            }
        }
        indices
    }

    /// Checks the terms for operands of `operand_dtypes`, and returns the dtype of the result.
    pub fn infer_dtype(&self, operand_dtypes: &[DType]) -> Result<DType> {
        let (term_count, operand_count) = (self.terms.len(), operand_dtypes.len());
        require!((1..=MAX_TERMS).contains(&term_count), "expression", "1 to {MAX_TERMS} terms", "{term_count}");
        require!(operand_count <= MAX_OPERANDS, "operands", "at most {MAX_OPERANDS} operands", "{operand_count}");
        for (index, &(term, dtype)) in self.terms.iter().enumerate() {
            let is_ordered = term.get_arguments().all(|argument| argument < index);
            require!(is_ordered, "term {index}", "the indices of earlier terms", "{term:?}");
            let get_dtype = |argument: usize| self.terms[argument].1;
            let get_common_dtype = |a, b| {
                let (a, b) = (get_dtype(a), get_dtype(b));
                require!(a == b, "term {index}", "two values of the same dtype", "{a} and {b}");
                Ok(a)
            };
            let expected = match term {
                Term::Operand(operand) => {
                    require!(operand < operand_count, "term {index}", "an operand below {operand_count}", "{operand}");
                    operand_dtypes[operand]
                }
                Term::Scalar(_) | Term::Cast(_) => dtype,
                Term::Unary(op, x) => op.infer_dtype(get_dtype(x))?,
                Term::Binary(op, a, b) => op.infer_dtype(get_common_dtype(a, b)?)?,
                Term::Select([condition, a, b]) => {
                    let actual = get_dtype(condition);
                    require!(actual == DType::Bool, "term {index}", "a condition of dtype bool", "{actual}");
                    get_common_dtype(a, b)?
                }
                Term::Activation(activation, x) => {
                    activation.check_parameters()?;
                    check_operand_dtype(activation, get_dtype(x), DType::FLOATS)?;
                    get_dtype(x)
                }
                Term::ActivationGradient(activation, x, gradient) => {
                    activation.check_parameters()?;
                    check_operand_dtype(activation, get_dtype(x), DType::FLOATS)?;
                    get_common_dtype(x, gradient)?
                }
                Term::Uniform(key) => check_operand_dtype(term, get_dtype(key), &[DType::I64]).map(|()| DType::F32)?,
            };
            require!(dtype == expected, "term {index}", "dtype {expected} for {term:?}", "{dtype}");
            check_operand_dtype(term, dtype, ALL_DTYPES)?;
        }
        Ok(self.terms[term_count - 1].1)
    }
}
