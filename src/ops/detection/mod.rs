//! 3D object detection: the IoU of rotated boxes, non-maximum suppression (NMS), and the decoding of a head's maps.
//!
//! A box is `[x, y, z, dx, dy, dz, yaw]`: its centre, its size, and its counterclockwise rotation about the z axis.
//! All arithmetic is in f32. No op synchronizes, because the shape of each result depends only on the arguments'
//! shapes and settings.

mod cpu;
mod decoder;
mod gpu;

pub use decoder::{AnchorDecoder, CenterDecoder, Decoder, DirectionBins, Nms, NmsKind};

use crate::{
    base::{DType, Result, require},
    launch::Context,
    map::MAX_ROWS,
    runtime::constants::MAX_NMS_BOXES,
    tensor::{Tensor, TensorView, check::arg},
};

const BOX_COLUMNS: usize = 7;

/// Checks a matrix of at most `max_count` boxes, and returns it with the axes of a map: `[1, 1, boxes, 7]`.
fn check_boxes<'a, T>(
    context: Context,
    name: &str,
    boxes: TensorView<'a, T>,
    max_count: usize,
) -> Result<TensorView<'a>> {
    arg(name, boxes).on(context.device())?.dtype_in(DType::FLOATS)?.shape(&[None, None])?;
    let [box_count, column_count] = boxes.erase().shape_array();
    require!(column_count >= BOX_COLUMNS, "{name}", "at least {BOX_COLUMNS} columns", "{column_count}");
    require!(box_count <= max_count, "{name}", "at most {max_count} boxes", "{box_count}");
    boxes.erase().slice(1, 0..BOX_COLUMNS)?.reshape(&[1, 1, box_count, BOX_COLUMNS])
}

fn compute_iou_matrix<T>(context: Context, first: TensorView<T>, second: TensorView<T>, is_3d: bool) -> Result<Tensor> {
    let first = check_boxes(context, "first", first, MAX_ROWS)?;
    let second = check_boxes(context, "second", second, MAX_ROWS)?;
    match context {
        Context::Cpu(threads) => cpu::compute_iou_matrix(threads, first, second, is_3d),
        Context::Gpu(gpu) => gpu::compute_iou_matrix(gpu, first, second, is_3d),
    }
}

/// Returns the f32 `[n, m]` bird's-eye-view IoU of `n` and `m` boxes. Columns after the seventh are ignored.
///
/// A box has an IoU of 0 with every box if its dx or dy is not positive, or if its x, y, yaw or area is not finite.
///
/// ```
/// use sparsevox::{Context, TensorView, ops};
/// let boxes = [0.0f32, 0.0, 0.0, 3.0, 2.0, 1.0, 0.0, 1.0, 0.0, 0.0, 3.0, 2.0, 1.0, 0.0];
/// let boxes = TensorView::new(&boxes, &[2, 7])?;
/// assert_eq!(ops::box_iou_bev(Context::CPU, boxes, boxes)?.as_slice::<f32>()?, [1.0, 0.5, 0.5, 1.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn box_iou_bev<T>(context: Context, first: TensorView<T>, second: TensorView<T>) -> Result<Tensor> {
    compute_iou_matrix(context, first, second, false)
}

/// [`box_iou_bev`] for volumes. The IoU is also 0 if a dz is not positive, or if a z or dz is not finite.
pub fn box_iou_3d<T>(context: Context, first: TensorView<T>, second: TensorView<T>) -> Result<Tensor> {
    compute_iou_matrix(context, first, second, true)
}

fn suppress_boxes<T, S>(
    context: Context,
    boxes: TensorView<T>,
    scores: TensorView<S>,
    (kind, threshold): (NmsKind, f32),
    max_boxes: usize,
) -> Result<Tensor> {
    let boxes = check_boxes(context, "boxes", boxes, MAX_NMS_BOXES)?;
    let box_count = boxes.shape()[2];
    arg("scores", scores).on(context.device())?.dtype_in(DType::FLOATS)?.shape(&[box_count])?;
    require!(max_boxes <= MAX_NMS_BOXES, "max_boxes", "at most {MAX_NMS_BOXES}", "{max_boxes}");
    let scores = scores.erase().reshape(&[1, 1, box_count, 1])?;
    let nms = Nms { kind, thresholds: vec![threshold], per_class: false, max_candidates: box_count, max_boxes };
    match context {
        Context::Cpu(threads) => cpu::suppress_boxes(threads, boxes, scores, &nms),
        Context::Gpu(gpu) => gpu::suppress_boxes(gpu, boxes, scores, &nms),
    }
}

/// Greedy NMS of at most 65,536 boxes, in which a box suppresses those whose [`box_iou_bev`] with it exceeds
/// `iou_threshold`.
///
/// Returns the int32 `[max_boxes]` indices of the remaining boxes in descending order of score, padded with -1. Of two
/// equal scores, that with the lower index is first. A box with a NaN score is ignored.
pub fn rotated_nms<T, S>(
    context: Context,
    boxes: TensorView<T>,
    scores: TensorView<S>,
    iou_threshold: f32,
    max_boxes: usize,
) -> Result<Tensor> {
    NmsKind::Rotated.check_threshold("iou_threshold", iou_threshold)?;
    suppress_boxes(context, boxes, scores, (NmsKind::Rotated, iou_threshold), max_boxes)
}

/// [`rotated_nms`] in which a box suppresses those whose centre is at most `radius` from its own, in x and y.
pub fn circle_nms<T, S>(
    context: Context,
    boxes: TensorView<T>,
    scores: TensorView<S>,
    radius: f32,
    max_boxes: usize,
) -> Result<Tensor> {
    NmsKind::Circle.check_threshold("radius", radius)?;
    suppress_boxes(context, boxes, scores, (NmsKind::Circle, radius), max_boxes)
}

/// Selects the highest scores of a detection head, decodes their boxes, and applies NMS.
///
/// Each map is `[batch, height, width, channels]`, with any strides and float dtype. [`CenterDecoder`] and
/// [`AnchorDecoder`] give their order.
///
/// Returns f32 `[batch, max_boxes, columns]`. A row is a box, its velocity if the head has one, its score and its
/// label. A sample's boxes are ordered by task, or by class for a per-class anchor head, and then by descending score.
/// Equal logits are ordered by their index in the map, and NaN scores are ignored. The remaining rows are zeros with
/// the label -1.
pub fn decode_boxes(context: Context, maps: &[TensorView], decoder: &Decoder) -> Result<Tensor> {
    let mut expected_shape = [None; 4];
    for (index, &map) in maps.iter().enumerate() {
        arg(&format!("maps[{index}]"), map).on(context.device())?.dtype_in(DType::FLOATS)?.shape(&expected_shape)?;
        expected_shape = std::array::from_fn(|axis| (axis < 3).then(|| map.shape()[axis]));
    }
    let [batch_size, height, width, _] = expected_shape.map(Option::unwrap_or_default);
    let channel_counts: Vec<usize> = maps.iter().map(|map| map.shape()[3]).collect();
    let [max_boxes, column_count] = decoder.infer_output_shape([height, width], &channel_counts)?;
    let output_shape = [batch_size, max_boxes, column_count];
    match context {
        Context::Cpu(threads) => cpu::decode_boxes(threads, maps, decoder, output_shape),
        Context::Gpu(gpu) => gpu::decode_boxes(gpu, maps, decoder, output_shape),
    }
}
