//! Fuses chains of elementwise layers into expressions.

use super::{Lowering, Op, Step, cast, lowering::PendingStep, make_index_vector};
use crate::{
    base::{DType, Result},
    graph::NodeType,
    ops::{BinaryOp, Expression, MAX_FUSED_OPERANDS, MAX_FUSED_TERMS, Term},
    tensor::Tensor,
};

/// The terms and the operands that one layer adds to the expressions of its inputs, at most.
const LAYER_TERM_COUNT: usize = 8;
const LAYER_OPERAND_COUNT: usize = 2;

#[derive(Default)]
struct ExpressionBuilder {
    terms: Vec<(Term, DType)>,
    inputs: Vec<usize>,
    channel_indices: Vec<Option<Tensor>>,
}

impl ExpressionBuilder {
    fn add_term(&mut self, term: Term, dtype: DType) -> usize {
        self.terms.push((term, dtype));
        self.terms.len() - 1
    }

    fn add_operand(&mut self, node: usize, channel_indices: Option<Tensor>, dtype: DType) -> usize {
        let is_same = |&operand: &usize| {
            self.inputs[operand] == node && self.channel_indices[operand].is_none() && channel_indices.is_none()
        };
        let operand = (0..self.inputs.len()).find(is_same).unwrap_or(self.inputs.len());
        if operand == self.inputs.len() {
            self.inputs.push(node);
            self.channel_indices.push(channel_indices);
        }
        let existing = self.terms.iter().position(|&(term, _)| term == Term::Operand(operand));
        existing.unwrap_or_else(|| self.add_term(Term::Operand(operand), dtype))
    }

    /// Appends the terms of `expression`, and returns the index of its result.
    fn inline_expression(&mut self, expression: &Expression, inputs: &[usize], indices: &[Option<Tensor>]) -> usize {
        let mut new_indices: Vec<usize> = Vec::new();
        for &(term, dtype) in &expression.terms {
            new_indices.push(match term {
                Term::Operand(operand) => self.add_operand(inputs[operand], indices[operand].clone(), dtype),
                _ => self.add_term(term.map_arguments(|argument| new_indices[argument]), dtype),
            });
        }
        new_indices[new_indices.len() - 1]
    }

    /// Returns `term` in `dtype`.
    fn convert_term(&mut self, term: usize, dtype: DType) -> usize {
        if self.terms[term].1 == dtype { term } else { self.add_term(Term::Cast(term), dtype) }
    }

    /// The last term is the result.
    fn into_step(self) -> PendingStep {
        Step::new(Op::Elementwise(Expression { terms: self.terms }, self.channel_indices), self.inputs, 0)
    }
}

impl Lowering<'_> {
    /// Starts an expression of `nodes`, and returns the term of each. It inlines the expression that produces a node if
    /// nothing else uses that node, or if it has no operands.
    fn start_expression(&self, nodes: &[usize]) -> (ExpressionBuilder, Vec<usize>) {
        let (mut builder, mut terms) = (ExpressionBuilder::default(), Vec::new());
        for (index, &node) in nodes.iter().enumerate() {
            let is_last_use = self.use_counts[node] == nodes.iter().filter(|&&other| other == node).count();
            let term = if let Some(earlier) = nodes[..index].iter().position(|&other| other == node) {
                terms[earlier]
            } else if let Some(Step { op: Op::Elementwise(expression, indices), inputs, .. }) = self.find_producer(node)
                && (is_last_use || inputs.is_empty())
                && builder.terms.len() + expression.terms.len() + LAYER_TERM_COUNT <= MAX_FUSED_TERMS
                && builder.inputs.len() + inputs.len() + LAYER_OPERAND_COUNT <= MAX_FUSED_OPERANDS
            {
                builder.inline_expression(expression, inputs, indices)
            } else {
                builder.add_operand(node, None, self.node_types[node].dtype)
            };
            terms.push(term);
        }
        (builder, terms)
    }

    /// Returns the step of the node `output`, whose term `make_term` builds from the terms of `inputs`.
    pub(super) fn lower_term(
        &self,
        inputs: &[usize],
        output: usize,
        make_term: impl FnOnce(&[usize]) -> Term,
    ) -> PendingStep {
        let (mut builder, terms) = self.start_expression(inputs);
        builder.add_term(make_term(&terms), self.node_types[output].dtype);
        builder.into_step()
    }

    /// Returns the step of `input * scale + shift`, which is computed in the accumulator dtype.
    pub(super) fn lower_affine(&mut self, input: usize, vectors: [Vec<f64>; 2]) -> Result<PendingStep> {
        let (NodeType { channels, dtype, .. }, level) = (self.node_types[input], self.constant_level);
        let (mut builder, terms) = self.start_expression(&[input]);
        let accumulator = dtype.accumulator();
        let mut result = builder.convert_term(terms[0], accumulator);
        for (values, function) in vectors.into_iter().zip([BinaryOp::Multiply, BinaryOp::Add]) {
            let node = self.add_node(NodeType { level, channels, dtype: accumulator });
            let values = cast(&Tensor::from_vec(values, &[1, channels])?, accumulator)?;
            self.steps.push(Step::new(Op::Constant(values), Vec::new(), node));
            let vector = builder.add_operand(node, None, accumulator);
            result = builder.add_term(Term::Binary(function, result, vector), accumulator);
        }
        builder.convert_term(result, dtype);
        Ok(builder.into_step())
    }

    /// Returns the step that is one where `input` exceeds `threshold`, and zero elsewhere.
    pub(super) fn lower_threshold(&self, input: usize, threshold: f64) -> PendingStep {
        let (dtype, (mut builder, terms)) = (self.node_types[input].dtype, self.start_expression(&[input]));
        let accumulator = dtype.accumulator();
        // An f32 exceeds `threshold` if and only if it exceeds the largest f32 that is not above it.
        let rounded = threshold as f32;
        let floor = if f64::from(rounded) > threshold { rounded.next_down() } else { rounded };
        let value = builder.convert_term(terms[0], accumulator);
        let limit =
            builder.add_term(Term::Scalar(if dtype == DType::F64 { threshold } else { floor.into() }), accumulator);
        let is_above = builder.add_term(Term::Binary(BinaryOp::Greater, value, limit), DType::Bool);
        builder.convert_term(is_above, dtype);
        builder.into_step()
    }

    pub(super) fn lower_channel_selection(&self, input: usize, indices: &[usize]) -> Result<PendingStep> {
        if indices.array_windows().all(|&[a, b]| b == a + 1) {
            return Ok(Step::new(Op::Slice(indices[0]), vec![input], 0));
        }
        let mut builder = ExpressionBuilder::default();
        builder.add_operand(input, Some(make_index_vector(indices.iter().copied())?), self.node_types[input].dtype);
        Ok(builder.into_step())
    }
}
