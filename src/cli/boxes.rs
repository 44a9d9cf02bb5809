//! The detected boxes that `sparsevox run` prints. A row is a box, an optional velocity, a score and a label.

use std::io::Write;

use super::CommandResult;
use crate::{base::Result, tensor::Tensor};

const COLUMN_NAMES: [&str; 9] = ["x", "y", "z", "dx", "dy", "dz", "yaw", "vx", "vy"];

/// Returns the rows of a host `[max_boxes, columns]` tensor that precede its padding.
pub(super) fn remove_padding(boxes: Tensor) -> Result<Tensor> {
    let rows = boxes.as_slice::<f32>()?.chunks(boxes.shape()[1]);
    let box_count = rows.take_while(|row| row[row.len() - 1] >= 0.0).count();
    boxes.slice(0, 0..box_count)
}

/// Writes a table of the host tensor `boxes`, unless it is empty.
pub(super) fn write_box_table(stdout: &mut dyn Write, boxes: &Tensor) -> CommandResult {
    let [box_count, column_count] = boxes.erased().shape_array();
    if box_count == 0 {
        return Ok(());
    }
    write!(stdout, "  label  score")?;
    COLUMN_NAMES[..column_count - 2].iter().try_for_each(|name| write!(stdout, " {name:>7}"))?;
    for row in boxes.as_slice::<f32>()?.chunks(column_count) {
        write!(stdout, "\n  {:5}  {:5.3}", row[column_count - 1], row[column_count - 2])?;
        row[..column_count - 2].iter().try_for_each(|value| write!(stdout, " {value:7.2}"))?;
    }
    Ok(writeln!(stdout)?)
}
