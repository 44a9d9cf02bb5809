//! The precision and the error of each convolution of a quantized network.

use std::fmt;

use crate::{
    base::{DType, Result},
    graph::{Node, Quantization},
    launch::Context,
    ops::{QuantizedFormat, decode_on_cpu},
    tensor::{Layout, TensorView},
};

/// The maximum number of a layer's output values that are compared, unless one row has more.
const MAX_SAMPLE_VALUES: usize = 1 << 18;

/// One convolution or linear layer of a [`QuantizationReport`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerReport {
    /// The node that the layer produces.
    pub node: Node,
    /// Its input and output channel counts.
    pub channels: [usize; 2],
    /// The product of its kernel sizes.
    pub tap_count: usize,
    /// The dtype in which it computes without `quantization`.
    pub dtype: DType,
    /// How it computes in 8 bits, if it does.
    pub quantization: Option<Quantization>,
    /// The root mean square of the difference from the unquantized network, relative to that of the values, after the
    /// layer's fused norm, residual and activation. It includes the errors of earlier layers. It is `None` if the two
    /// networks have different row counts there, or if all values are zero.
    pub relative_error: Option<f64>,
}

impl LayerReport {
    /// Returns `int8`, `fp8`, or the name of its dtype.
    pub fn get_precision_name(&self) -> String {
        self.quantization.as_ref().map_or(self.dtype.to_string(), |quantization| quantization.precision.to_string())
    }
}

/// The result of [`Calibration::measure_errors`](super::Calibration::measure_errors). `Display` writes a table.
#[derive(Clone, Debug)]
pub struct QuantizationReport {
    /// The layers, in the order in which they run.
    pub layers: Vec<LayerReport>,
}

impl fmt::Display for QuantizationReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " node     in    out  taps  precision  input range    error")?;
        for layer in &self.layers {
            let LayerReport { node, channels: [c_in, c_out], tap_count, quantization, relative_error, .. } = layer;
            let range =
                quantization.as_ref().map_or("-".into(), |quantization| format!("{:.3e}", quantization.input_range));
            let error = relative_error.map_or("-".into(), |error| format!("{:.2}%", 100.0 * error));
            let (index, precision) = (node.index(), layer.get_precision_name());
            write!(f, "\n{index:>5} {c_in:>6} {c_out:>6} {tap_count:>5} {precision:>10} {range:>12} {error:>8}")?;
        }
        Ok(())
    }
}

/// Evenly spaced rows of a node, on the host.
pub(super) struct RowSample {
    row_count: usize,
    values: Vec<f32>,
}

impl RowSample {
    /// `format` is that of `matrix`, if it has 8 bits.
    pub fn new(context: Context, mut matrix: TensorView, format: Option<QuantizedFormat>) -> Result<Self> {
        let ([row_count, channel_count], strides) = (matrix.shape_array(), matrix.layout().strides());
        // An odd interval does not repeat one column of a dense map whose width is even.
        let interval = (row_count * channel_count).div_ceil(MAX_SAMPLE_VALUES) | 1;
        let shape = [row_count.div_ceil(interval), channel_count];
        matrix.raw.layout = Layout::strided(&shape, &[strides[0] * interval as isize, strides[1]])?;
        let (decoded, scale) =
            (decode_on_cpu(matrix.to_host(context)?.erased())?, format.map_or(1.0, QuantizedFormat::get_scale));
        Ok(Self { row_count, values: decoded.as_slice::<f64>()?.iter().map(|&value| value as f32 * scale).collect() })
    }

    /// Returns [`LayerReport::relative_error`].
    pub fn compute_relative_error(&self, reference: &Self) -> Option<f64> {
        let (mut error_sum, mut reference_sum) = (0.0, 0.0);
        for (&value, &expected) in self.values.iter().zip(&reference.values) {
            error_sum += f64::from(value - expected).powi(2);
            reference_sum += f64::from(expected).powi(2);
        }
        (self.row_count == reference.row_count && reference_sum > 0.0).then(|| (error_sum / reference_sum).sqrt())
    }
}
