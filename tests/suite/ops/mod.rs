//! The ops and their gradients.

mod batch_norm;
mod cast;
mod channel_gradients;
mod channels;
mod conv;
mod conv2d;
mod conv2d_gradients;
mod conversion;
mod dense;
mod derivative;
mod detection;
mod elementwise;
#[cfg(feature = "torch")]
mod elementwise_torch;
mod fused_batch_norm;
mod gather_scatter;
mod grid2d;
mod interpolate_sample_norm;
mod pool;
mod prune_union;

child_trials!(
    batch_norm,
    cast,
    channel_gradients,
    channels,
    conv,
    conv2d,
    conv2d_gradients,
    conversion,
    dense,
    derivative,
    detection,
    elementwise,
    #[cfg(feature = "torch")]
    elementwise_torch,
    fused_batch_norm,
    gather_scatter,
    grid2d,
    interpolate_sample_norm,
    pool,
    prune_union
);
