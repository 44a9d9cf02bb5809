//! Symbolic reverse-mode differentiation of an expression. Ties and boundaries follow torch.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

use super::{BinaryOp, Expression, MAX_TERMS, Term, UnaryOp};
use crate::base::{DType, Result, require};

impl Expression {
    /// Returns the expression of the gradient of the operand at `operand_index`, or `None` if no gradient reaches it.
    ///
    /// It reads some of the `operand_count` operands of `self`, and the gradient of the result as operand
    /// `operand_count`. It has the operand's dtype, and a value for each element of the result.
    ///
    /// At a tie, a `Minimum` or a `Maximum` divides the gradient between its arguments. If one is a `Scalar`, it is a
    /// clamp, and the other receives the complete gradient.
    pub fn differentiate(&self, operand_count: usize, operand_index: usize) -> Result<Option<Self>> {
        let find_dtype = |index| self.terms.iter().find(|entry| entry.0 == Term::Operand(index)).map(|entry| entry.1);
        let dtypes: Vec<_> = (0..operand_count).map(|index| find_dtype(index).unwrap_or(DType::F32)).collect();
        let result_dtype = self.infer_dtype(&dtypes)?;
        require!(operand_index < operand_count, "operand_index", "less than {operand_count}", "{operand_index}");
        let is_derivative = self.terms.iter().any(|entry| matches!(entry.0, Term::ActivationGradient(..)));
        require!(!is_derivative, "expression", "one without a second derivative of an activation", "{self:?}");

        // A term is active if it is a float that depends on the operand through floats.
        let mut is_active = Vec::<bool>::new();
        for &(term, dtype) in &self.terms {
            let is_dependent =
                term == Term::Operand(operand_index) || term.get_arguments().any(|index| is_active[index]);
            is_active.push(is_dependent && DType::FLOATS.contains(&dtype));
        }

        let mut builder = DerivativeBuilder { terms: self.terms.clone(), original_count: self.terms.len() };
        let (mut gradients, mut operand_gradient) = (vec![None; self.terms.len()], None);
        gradients[self.terms.len() - 1] = Some(builder.push(Term::Operand(operand_count), result_dtype));
        for (index, &(term, _)) in self.terms.iter().enumerate().rev() {
            let Some(gradient) = gradients[index].filter(|_| is_active[index]) else { continue };
            if let Term::Operand(_) = term {
                builder.accumulate(&mut operand_gradient, gradient);
            }
            for (position, argument) in term.get_arguments().enumerate().filter(|&(_, argument)| is_active[argument]) {
                if let Some(contribution) = builder.differentiate_term(index, position, gradient) {
                    builder.accumulate(&mut gradients[argument], contribution);
                }
            }
        }
        operand_gradient.map(|result| builder.extract_expression(result)).transpose()
    }
}

/// The terms of an expression, followed by those of its derivative. Its methods take and return term indices.
struct DerivativeBuilder {
    terms: Vec<(Term, DType)>,
    original_count: usize,
}

impl DerivativeBuilder {
    /// It never returns an original term, so that the value of the expression's scalars selects no kernel.
    fn push(&mut self, term: Term, dtype: DType) -> usize {
        (self.original_count..self.terms.len()).find(|&index| self.terms[index] == (term, dtype)).unwrap_or_else(|| {
            self.terms.push((term, dtype));
            self.terms.len() - 1
        })
    }

    fn get_scalar(&self, index: usize) -> Option<f64> {
        if let Term::Scalar(value) = self.terms[index].0 { Some(value) } else { None }
    }

    fn push_unary(&mut self, op: UnaryOp, x: usize) -> usize {
        self.push(Term::Unary(op, x), self.terms[x].1)
    }

    fn push_binary(&mut self, op: BinaryOp, a: usize, b: usize) -> usize {
        self.push(Term::Binary(op, a, b), if op.is_comparison() { DType::Bool } else { self.terms[a].1 })
    }

    fn push_with_scalar(&mut self, op: BinaryOp, a: usize, value: f64) -> usize {
        let b = self.push(Term::Scalar(value), self.terms[a].1);
        self.push_binary(op, a, b)
    }

    /// Returns `value` where `condition` equals `is_selected`, and zero elsewhere.
    fn push_masked(&mut self, value: usize, condition: usize, is_selected: bool) -> usize {
        let dtype = self.terms[value].1;
        let zero = self.push(Term::Scalar(0.0), dtype);
        self.push(Term::Select(if is_selected { [condition, value, zero] } else { [condition, zero, value] }), dtype)
    }

    fn accumulate(&mut self, total: &mut Option<usize>, addend: usize) {
        *total = Some(total.map_or(addend, |total| self.push_binary(BinaryOp::Add, total, addend)));
    }

    /// Returns the gradient of the argument at `position` of the term `result`, or `None` if it is zero.
    fn differentiate_term(&mut self, result: usize, position: usize, gradient: usize) -> Option<usize> {
        let (term, dtype) = self.terms[result];
        match term {
            Term::Cast(x) => Some(self.push(Term::Cast(gradient), self.terms[x].1)),
            Term::Unary(op, x) => self.differentiate_unary(op, x, result, gradient),
            Term::Binary(op, a, b) => self.differentiate_binary(op, [a, b], position == 0, result, gradient),
            Term::Select([condition, ..]) => Some(self.push_masked(gradient, condition, position == 1)),
            Term::Activation(activation, x) => {
                Some(self.push(Term::ActivationGradient(activation, x, gradient), dtype))
            }
            Term::Operand(_) | Term::Scalar(_) | Term::Uniform(_) => None,
            Term::ActivationGradient(..) => unreachable!("`differentiate` rejects {term:?}"),
        }
    }

    fn differentiate_unary(&mut self, op: UnaryOp, x: usize, result: usize, gradient: usize) -> Option<usize> {
        use {
            BinaryOp::{Add, Divide, Multiply},
            UnaryOp::*,
        };
        // The gradient is combined with a term, and multiplied by a constant.
        let (combination, term, constant) = match op {
            Neg => return Some(self.push_unary(Neg, gradient)),
            Abs => (Multiply, self.push_unary(Sign, x), 1.0),
            Exp => (Multiply, result, 1.0),
            Exp2 => (Multiply, result, LN_2),
            Expm1 => (Multiply, self.push_with_scalar(Add, result, 1.0), 1.0),
            Log => (Divide, x, 1.0),
            Log2 => (Divide, x, LN_2.recip()),
            Log10 => (Divide, x, LN_10.recip()),
            Log1p => (Divide, self.push_with_scalar(Add, x, 1.0), 1.0),
            Sqrt => (Divide, result, 0.5),
            Rsqrt => (Multiply, self.push_with_scalar(BinaryOp::Power, result, 3.0), -0.5),
            Reciprocal => (Multiply, self.push_binary(Multiply, result, result), -1.0),
            Sin => (Multiply, self.push_unary(Cos, x), 1.0),
            Cos => (Multiply, self.push_unary(Sin, x), -1.0),
            Tan => (Multiply, self.push_square_plus(result, 1.0), 1.0),
            Atan => (Divide, self.push_square_plus(x, 1.0), 1.0),
            Asin | Acos => {
                let (one, square) = (self.push(Term::Scalar(1.0), self.terms[x].1), self.push_binary(Multiply, x, x));
                let radicand = self.push_binary(BinaryOp::Subtract, one, square);
                (Multiply, self.push_unary(Rsqrt, radicand), if op == Asin { 1.0 } else { -1.0 })
            }
            Erf => {
                let negated = self.push_unary(Neg, x);
                let exponent = self.push_binary(Multiply, negated, x);
                (Multiply, self.push_unary(Exp, exponent), FRAC_2_SQRT_PI)
            }
            Sign | Floor | Ceil | Round | Trunc | Not | IsNan | IsInf | IsFinite => return None,
        };
        let combined = self.push_binary(combination, gradient, term);
        Some(if constant == 1.0 { combined } else { self.push_with_scalar(Multiply, combined, constant) })
    }

    fn push_square_plus(&mut self, x: usize, addend: f64) -> usize {
        let square = self.push_binary(BinaryOp::Multiply, x, x);
        self.push_with_scalar(BinaryOp::Add, square, addend)
    }

    /// Returns the gradient of `a` if `is_first`, and otherwise that of `b`.
    fn differentiate_binary(
        &mut self,
        op: BinaryOp,
        [a, b]: [usize; 2],
        is_first: bool,
        result: usize,
        gradient: usize,
    ) -> Option<usize> {
        use BinaryOp::*;
        let (argument, other) = if is_first { (a, b) } else { (b, a) };
        // These ops multiply the gradient by a factor, which is negated for the second argument.
        let factor = match op {
            Add => return Some(gradient),
            Subtract | Remainder | Fmod if is_first => return Some(gradient),
            Subtract => return Some(self.push_unary(UnaryOp::Neg, gradient)),
            Multiply => return Some(self.push_binary(Multiply, gradient, other)),
            Divide if is_first => return Some(self.push_binary(Divide, gradient, b)),
            Power if is_first => return Some(self.differentiate_base(a, b, gradient)),
            Power => return Some(self.differentiate_exponent([a, b], result, gradient)),
            Minimum | Maximum => return Some(self.differentiate_extremum(op, argument, other, gradient)),
            Divide => self.push_binary(Divide, result, b),
            Remainder => self.push_binary(FloorDivide, a, b),
            Fmod => self.push_binary(TruncDivide, a, b),
            Atan2 => {
                let [first, second] = [a, b].map(|x| self.push_binary(Multiply, x, x));
                let squared_norm = self.push_binary(Add, first, second);
                let [first, second] = [a, b].map(|x| self.push_with_scalar(Equal, x, 0.0));
                let (quotient, is_origin) =
                    (self.push_binary(Divide, other, squared_norm), self.push_binary(And, first, second));
                self.push_masked(quotient, is_origin, false)
            }
            FloorDivide | TruncDivide | Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual | And | Or
            | Xor => return None,
        };
        let product = self.push_binary(Multiply, gradient, factor);
        Some(if is_first { product } else { self.push_unary(UnaryOp::Neg, product) })
    }

    fn differentiate_base(&mut self, base: usize, exponent: usize, gradient: usize) -> usize {
        use BinaryOp::*;
        let power = match self.get_scalar(exponent) {
            Some(0.0) => return self.push(Term::Scalar(0.0), self.terms[base].1),
            Some(2.0) => base,
            Some(value) => self.push_with_scalar(Power, base, value - 1.0),
            None => {
                let decremented = self.push_with_scalar(Subtract, exponent, 1.0);
                let (power, is_zero) =
                    (self.push_binary(Power, base, decremented), self.push_with_scalar(Equal, exponent, 0.0));
                self.push_masked(power, is_zero, false)
            }
        };
        let factor = self.push_binary(Multiply, exponent, power);
        self.push_binary(Multiply, gradient, factor)
    }

    /// The gradient is zero where the base is 0 and the exponent is not negative.
    fn differentiate_exponent(&mut self, [base, exponent]: [usize; 2], result: usize, gradient: usize) -> usize {
        use BinaryOp::*;
        let (is_zero, is_nonnegative) =
            (self.push_with_scalar(Equal, base, 0.0), self.push_with_scalar(GreaterEqual, exponent, 0.0));
        let (is_constant, logarithm) =
            (self.push_binary(And, is_zero, is_nonnegative), self.push_unary(UnaryOp::Log, base));
        let product = self.push_binary(Multiply, result, logarithm);
        let factor = self.push_masked(product, is_constant, false);
        self.push_binary(Multiply, gradient, factor)
    }

    fn differentiate_extremum(&mut self, op: BinaryOp, argument: usize, other: usize, gradient: usize) -> usize {
        use BinaryOp::*;
        let [a, b] = if op == Maximum { [argument, other] } else { [other, argument] };
        if self.get_scalar(other).is_some() {
            let is_selected = self.push_binary(GreaterEqual, a, b);
            return self.push_masked(gradient, is_selected, true);
        }
        let (is_tie, half) = (self.push_binary(Equal, argument, other), self.push_with_scalar(Multiply, gradient, 0.5));
        let (divided, is_excluded) =
            (self.push(Term::Select([is_tie, half, gradient]), self.terms[gradient].1), self.push_binary(Less, a, b));
        self.push_masked(divided, is_excluded, false)
    }

    /// Returns the terms that `result` depends on.
    fn extract_expression(&self, result: usize) -> Result<Expression> {
        let mut is_live = vec![false; result + 1];
        is_live[result] = true;
        for index in (0..=result).rev() {
            if is_live[index] {
                self.terms[index].0.get_arguments().for_each(|argument| is_live[argument] = true);
            }
        }
        let (mut terms, mut new_indices) = (Vec::new(), Vec::new());
        for (&(term, dtype), is_live) in self.terms.iter().zip(is_live) {
            new_indices.push(terms.len());
            terms.extend(is_live.then(|| (term.map_arguments(|argument| new_indices[argument]), dtype)));
        }
        require!(
            terms.len() <= MAX_TERMS,
            "expression",
            "a derivative of at most {MAX_TERMS} terms",
            "{}",
            terms.len()
        );
        Ok(Expression { terms })
    }
}
