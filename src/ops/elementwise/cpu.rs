//! The CPU interpreter of expressions. It computes one term at a time, over a block that stays in the cache.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use num_traits::AsPrimitive;

use super::{
    Operand, Term,
    arithmetic::{apply_float_binary, apply_float_unary, apply_integer_binary, apply_integer_unary, map_elements},
    lowering::{Program, encode_scalar},
    random::generate_uniform,
};
use crate::{
    base::{DType, Result, host_memory::try_resize},
    cpu::{CpuContext, simd::dispatch},
    ops::cpu::{
        Block, BlockReader, BlockWriter, dispatch_register, from_accumulator, get_register_size, get_rows_per_task,
        to_accumulator,
    },
    tensor::TensorViewMut,
};

/// The maximum number of elements of a block.
const BLOCK_LEN: usize = 1024;

/// The distance between two terms' buffers in `u64` elements. The padding spreads them over the cache sets.
const BUFFER_PITCH: usize = BLOCK_LEN + 24;

/// The state that a thread keeps from one block to the next.
#[derive(Default)]
struct Scratch {
    /// The staging buffer, and then the buffer of each term.
    buffers: Vec<u64>,
    /// The first channel and the element count of the previous block.
    previous_extent: Option<(usize, usize)>,
}

struct Interpreter<'a> {
    program: &'a Program,
    readers: Vec<BlockReader<'a>>,
    /// Whether each term is the same in every row, so that a block can reuse the previous one's values.
    is_row_invariant: Vec<bool>,
}

pub(super) fn evaluate_into(
    threads: &dyn CpuContext,
    program: &Program,
    operands: &[Operand],
    output: TensorViewMut,
) -> Result<()> {
    let [row_count, channel_count] = output.view().shape_array();
    if output.layout().is_empty() {
        return Ok(());
    }
    let (interpreter, writer) = (Interpreter::new(program, operands)?, BlockWriter::new(output)?);
    let rows_per_block = (BLOCK_LEN / channel_count).max(1);
    let rows_per_task = get_rows_per_task(channel_count).next_multiple_of(rows_per_block);
    threads.try_for_each((0..row_count).step_by(rows_per_task), |scratch: &mut Scratch, task_start| {
        // Vector accesses are fastest if they do not straddle cache lines.
        try_resize(&mut scratch.buffers, (1 + program.terms.len()) * BUFFER_PITCH + 8, 0)?;
        let alignment_offset = scratch.buffers.as_ptr().align_offset(64).min(8);
        let (staging, buffers) = scratch.buffers[alignment_offset..].split_at_mut(BUFFER_PITCH);
        let task_end = row_count.min(task_start + rows_per_task);
        for channel in (0..channel_count).step_by(BLOCK_LEN) {
            for row in (task_start..task_end).step_by(rows_per_block) {
                let rows = row..task_end.min(row + rows_per_block);
                let block = Block { rows, channels: channel..channel_count.min(channel + BLOCK_LEN) };
                let extent = Some((channel, block.element_count()));
                let has_invariants = std::mem::replace(&mut scratch.previous_extent, extent) == extent;
                let result = interpreter.evaluate_block(&block, has_invariants, buffers, staging);
                // SAFETY: tasks have disjoint rows.
                unsafe { writer.write_block(&block, result, staging) };
            }
        }
        Ok(())
    })
}

impl<'a> Interpreter<'a> {
    fn new(program: &'a Program, operands: &[Operand<'a>]) -> Result<Self> {
        let make_reader = |operand: &Operand<'a>| {
            BlockReader::new(operand.values, operand.channel_indices.map(|view| view.as_slice()).transpose()?)
        };
        let mut is_row_invariant = Vec::with_capacity(program.terms.len());
        for &(term, _) in &program.terms {
            is_row_invariant.push(match term {
                Term::Operand(operand) => operands[operand].values.shape()[0] == 1,
                Term::Uniform(_) => false,
                _ => term.get_arguments().all(|argument| is_row_invariant[argument]),
            });
        }
        Ok(Self { program, readers: operands.iter().map(make_reader).collect::<Result<_>>()?, is_row_invariant })
    }

    /// Returns the values of term `index` if it is an operand that can be read in place.
    fn borrow_operand(&self, index: usize, block: &Block) -> Option<&'a [u8]> {
        let Term::Operand(operand) = self.program.terms[index].0 else { return None };
        self.readers[operand].borrow_block(block)
    }

    fn get_values<'b>(&'b self, index: usize, block: &Block, buffers: &'b [u64]) -> &'b [u8] {
        let byte_count = block.element_count() * get_register_size(self.program.terms[index].1);
        self.borrow_operand(index, block).unwrap_or_else(|| &cast_slice(&buffers[index * BUFFER_PITCH..])[..byte_count])
    }

    /// Returns the result in its register type. `has_invariants` is whether `buffers` has the row-invariant terms.
    fn evaluate_block<'b>(
        &'b self,
        block: &Block,
        has_invariants: bool,
        buffers: &'b mut [u64],
        staging: &mut [u64],
    ) -> &'b [u8] {
        for (index, &(term, dtype)) in self.program.terms.iter().enumerate() {
            if (has_invariants && self.is_row_invariant[index]) || self.borrow_operand(index, block).is_some() {
                continue;
            }
            let (earlier, output) = buffers.split_at_mut(index * BUFFER_PITCH);
            let output = &mut cast_slice_mut::<u64, u8>(output)[..block.element_count() * get_register_size(dtype)];
            let get_values = |argument| self.get_values(argument, block, earlier);
            let get_dtype = |argument: usize| self.program.terms[argument].1;
            match term {
                Term::Operand(operand) => self.readers[operand].read_block(block, output, staging),
                Term::Scalar(value) => dispatch_register!(dtype, |T| {
                    cast_slice_mut::<u8, T>(output)
                        .fill(pod_read_unaligned(&encode_scalar(value, dtype)[..size_of::<T>()]))
                }),
                Term::Cast(x) => cast_values(get_dtype(x), get_values(x), dtype, output, staging),
                Term::Unary(op, x) => match get_dtype(x).accumulator() {
                    DType::F32 => apply_float_unary::<f32>(op, get_values(x), output),
                    DType::F64 => apply_float_unary::<f64>(op, get_values(x), output),
                    DType::I64 => apply_integer_unary::<i64>(op, get_values(x), output),
                    _ => apply_integer_unary::<i32>(op, get_values(x), output),
                },
                Term::Binary(op, a, b) => match get_dtype(a).accumulator() {
                    DType::F32 => apply_float_binary::<f32>(op, get_values(a), get_values(b), output),
                    DType::F64 => apply_float_binary::<f64>(op, get_values(a), get_values(b), output),
                    DType::I64 => apply_integer_binary::<i64>(op, get_values(a), get_values(b), output),
                    _ => apply_integer_binary::<i32>(op, get_values(a), get_values(b), output),
                },
                Term::Select([condition, a, b]) => dispatch_register!(dtype, |T| {
                    let (condition, a, b): (&[i32], &[T], &[T]) =
                        (cast_slice(get_values(condition)), cast_slice(get_values(a)), cast_slice(get_values(b)));
                    map_elements!(output, |condition, a, b| std::hint::select_unpredictable(condition != 0, a, b))
                }),
                Term::Activation(activation, x) => {
                    output.copy_from_slice(get_values(x));
                    match dtype {
                        DType::F64 => activation.apply::<f64>(cast_slice_mut(output)),
                        _ => activation.apply::<f32>(cast_slice_mut(output)),
                    }
                }
                Term::ActivationGradient(activation, x, gradient) => {
                    output.copy_from_slice(get_values(gradient));
                    match dtype {
                        DType::F64 => {
                            activation.apply_gradient::<f64>(cast_slice(get_values(x)), cast_slice_mut(output))
                        }
                        _ => activation.apply_gradient::<f32>(cast_slice(get_values(x)), cast_slice_mut(output)),
                    }
                }
                Term::Uniform(key) => {
                    let (keys, width) = (cast_slice::<u8, i64>(get_values(key)), block.channels.len());
                    let rows = cast_slice_mut::<u8, f32>(output).chunks_mut(width).zip(keys.chunks(width));
                    dispatch!(for ((values, keys), row) in rows.zip(block.rows.clone()) {
                        for ((value, &key), channel) in values.iter_mut().zip(keys).zip(block.channels.clone()) {
                            *value = generate_uniform(key, row, channel);
                        }
                    })
                }
            }
        }
        self.get_values(self.program.result, block, buffers)
    }
}

/// Converts between the register types of two dtypes, and rounds the result to `dtype`.
fn cast_values(source_dtype: DType, source: &[u8], dtype: DType, output: &mut [u8], staging: &mut [u64]) {
    dispatch_register!(source_dtype, |Source| {
        let x = cast_slice::<u8, Source>(source);
        match dtype {
            DType::Bool => map_elements!(output, |x| i32::from(x != Source::default())),
            _ => dispatch_register!(dtype, |Target| map_elements!(output, |x| AsPrimitive::<Target>::as_(x))),
        }
    });
    if dtype.size() == 2 {
        let values = cast_slice_mut::<u8, f32>(output);
        let rounded = &mut cast_slice_mut(staging)[..2 * values.len()];
        dispatch!({
            from_accumulator(dtype, values, rounded);
            to_accumulator(dtype, rounded, values);
        })
    }
}
