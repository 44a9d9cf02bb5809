//! Two consecutive linear layers on the rows of sites.

use super::{Epilogue, conv, gpu::mlp::MlpConfig};
use crate::{
    base::{DType, Result},
    copy::{CowTensor, make_contiguous_aligned},
    launch::{Context, LaunchContext},
    map::KernelMap,
    ops::Activation,
    tensor::{
        Tensor, TensorView,
        check::{arg, optional},
    },
};

/// `activation(features * weight * scale + shift)`.
#[derive(Clone, Copy)]
pub(crate) struct LinearLayer<'a> {
    /// `[out, 1, in]`.
    pub weight: TensorView<'a>,
    /// The scale and the shift, in f32.
    pub affine: [TensorView<'a>; 2],
    pub activation: Activation,
}

impl<'a> LinearLayer<'a> {
    fn make_epilogue(&self, residual: Option<TensorView<'a>>) -> Epilogue<'a> {
        let [scale, shift] = self.affine.map(Some);
        Epilogue { scale, shift, residual, activation: self.activation, ..Epilogue::default() }
    }

    /// Checks the layer against its `features`, of `c_in` channels, and returns its output channels.
    fn check(&self, features: TensorView, c_in: usize) -> Result<usize> {
        arg("weight", self.weight).like(features)?.shape(&[None, Some(1), Some(c_in)])?.contiguous()?;
        let c_out = self.weight.shape()[0];
        for (name, vector) in ["scale", "shift"].into_iter().zip(self.affine) {
            arg(name, vector).on(features.device())?.dtype(DType::F32)?.shape(&[c_out])?.contiguous()?;
        }
        Ok(c_out)
    }
}

/// Whether [`run_mlp`] is one kernel on some GPU, for these input, hidden and output channels.
pub(crate) fn is_fusable_mlp(dtype: DType, channel_counts: [usize; 3]) -> bool {
    MlpConfig::supports_shape(dtype, channel_counts)
}

/// Applies both `layers`, and adds `residual` before the last activation. `map` must have a submanifold kernel of size
/// 1, with which each row reads itself.
pub(crate) fn run_mlp(
    context: Context,
    features: TensorView,
    layers: &[LinearLayer; 2],
    map: &KernelMap,
    residual: Option<TensorView>,
) -> Result<Tensor> {
    let [hidden, last] = layers;
    arg("features", features).on(context.device())?.shape(&[Some(map.input_rows()), None])?;
    let [row_count, c_in] = features.shape_array();
    let c_hidden = hidden.check(features, c_in)?;
    let c_out = last.check(features, c_hidden)?;
    optional("residual", residual).like(features)?.shape(&[row_count, c_out])?;

    if let (Context::Gpu(gpu), 1..) = (context, row_count)
        && let launcher = LaunchContext::new(gpu)?
        && let Some(config) = MlpConfig::select(features.dtype(), [c_in, c_hidden, c_out], launcher.architecture())
    {
        let make_packed = |view| make_contiguous_aligned(context, view);
        let (features, residual) = (make_packed(features)?, residual.map(make_packed).transpose()?);
        // SAFETY: the tensors have been checked and packed above. The driver rejects a weight that is not aligned.
        return unsafe { config.launch(&launcher, features.view(), layers, residual.as_ref().map(CowTensor::view)) };
    }
    let hidden_features = conv(context, features, hidden.weight, map, &hidden.make_epilogue(None))?;
    conv(context, hidden_features.erased(), last.weight, map, &last.make_epilogue(residual))
}
