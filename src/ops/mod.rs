//! Convolution, pooling, batch norm, gather, scatter and dense conversion, with their gradients.
//!
//! Every op accepts views with any strides, validates them, and returns a contiguous tensor from the context's
//! allocator. Arithmetic ops accept f16, bf16, f32 and f64, and accumulate the 16-bit dtypes in at least f32. Results
//! are bitwise deterministic, and independent of the thread count.

mod activation;
mod batch_norm;
mod channels;
mod conv;
mod conv2d;
mod cpu;
mod dense;
mod detection;
mod elementwise;
mod gather;
mod gpu;
mod grid2d;
mod interpolate;
mod padding;
mod pool;
mod prepare;
mod prune;
mod quantize;
mod reduce;
mod sample_norm;
mod scatter;
mod union;
mod validate;
mod window2d;

pub use activation::Activation;
pub use batch_norm::{Normalization, Running, batch_norm, batch_norm_gradient};
pub use channels::{ChannelGroups, ChannelNorm, ChannelReduce, normalize_channels, reduce_channels};
pub use conv::{
    Epilogue, MAX_CHANNELS, conv, conv_input_gradient, conv_weight_gradient, conv_weight_gradient_wide, grouped_conv,
    grouped_conv_input_gradient, grouped_conv_weight_gradient, mixed_conv_input_gradient,
};
pub(crate) use conv::{
    check_channel_count,
    mlp::{LinearLayer, is_fusable_mlp, run_mlp},
    quantized::{quantized_conv, quantized_conv_into},
    requires_pair_lists,
};
pub(crate) use conv2d::quantized::quantized_conv2d_into;
pub use conv2d::{Conv2dWeight, conv2d, conv2d_into};
pub(crate) use dense::{get_dense_shape, sample_folded_dense, to_folded_dense, write_dense};
pub use dense::{occupied, sample_dense, to_dense};
pub use detection::{
    AnchorDecoder, CenterDecoder, Decoder, DirectionBins, Nms, NmsKind, box_iou_3d, box_iou_bev, circle_nms,
    decode_boxes, rotated_nms,
};
pub use elementwise::cast::round_weight;
pub use elementwise::{BinaryOp, Expression, MAX_OPERANDS, MAX_TERMS, Term, UnaryOp};
pub(crate) use elementwise::{
    MAX_FUSED_OPERANDS, MAX_FUSED_TERMS, RelativePair, convert_dtype, convert_relative_tensors,
};
// These are for the engine. They are exported only for the integration tests and the benchmarks.
#[doc(hidden)]
pub use elementwise::{Operand, evaluate_into};
pub use gather::gather;
pub(crate) use gather::{IndexValidation, gather_rows};
pub use grid2d::{Interpolation, Padding2d, PaddingMode, Pool2d, Resize2d, pad2d, pool2d, resize2d};
pub use interpolate::{interpolate, interpolate_gradient};
pub use pool::{first_max_pool_gradient, pool, pool_gradient};
pub use prepare::{Upcoming, prepare};
pub(crate) use prune::prune_sites;
pub use prune::{prune, prune_gradient};
pub use quantize::Precision;
pub(crate) use quantize::{
    QuantizedEpilogue, QuantizedFormat, Requantization, decode_on_cpu, quantize_features, quantize_weight,
};
pub use reduce::Reduce;
pub use sample_norm::{SampleNorm, normalize_samples, normalize_samples_gradient};
pub use scatter::{scatter, scatter_add, scatter_gradient, sum_rows};
pub(crate) use scatter::{scatter_rows, scatter_rows_gradient};
pub use union::{
    AtSites, concat, merge_duplicates, merge_duplicates_gradient, multiply, multiply_gradient, resample,
    resample_gradient,
};
pub use window2d::Window2d;
// These are for compiled training. They are exported only for the integration tests and the benchmarks.
#[doc(hidden)]
pub use {
    batch_norm::{
        FusedNormalization, NormGradients, RunningUpdate, fused_batch_norm, fused_batch_norm_gradient,
        fused_batch_norm_into, recompute_batch_norm, sum_valid_rows, update_running_statistics,
    },
    channels::{normalize_channels_gradient, reduce_channels_gradient},
    conv::{transpose_weight, transposed_conv_input_gradient},
    conv2d::{Conv2dLayer, conv2d_input_gradient, conv2d_weight_gradient},
    elementwise::{convert_tensors, reduce_operand_gradient},
    grid2d::{pad2d_gradient, pool2d_gradient, resize2d_gradient},
};
