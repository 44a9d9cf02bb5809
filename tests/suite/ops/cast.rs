//! Casts of float32 weights to 16 bits.

use half::f16;
use sparsevox::{Context, DType, Result, TensorView, ops};

trials! {
    cpu_only: rounding_matches_half_at_every_row_width;
}

/// Rows are converted in groups of eight, and the remainder element by element.
fn rounding_matches_half_at_every_row_width() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    for width in 1..=17 {
        let values: Vec<f32> = (0..512 * width).map(|_| f32::from_bits(rng.u32(..))).collect();
        let rounded = ops::round_weight(Context::CPU, TensorView::new(&values, &[512, width])?, DType::F16)?;
        let expected = values.iter().map(|&value| f16::from_f32(value).to_bits());
        assert!(rounded.as_slice::<f16>()?.iter().map(|value| value.to_bits()).eq(expected), "width {width}");
    }
    Ok(())
}
