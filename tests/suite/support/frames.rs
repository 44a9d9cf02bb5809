//! Random frames of small integers, on which sums are exact in every dtype.

use fastrand::Rng;
use ndarray::Array2;
use sparsevox::{Context, DType, Engine, Network, Result, Tensor, net::Frame};

use crate::support::{
    sites::make_random_coords,
    tensors::{to_device, upload},
};

pub struct IntegerFrame {
    pub values: Array2<f64>,
    pub sites: Vec<Vec<usize>>,
    pub batch_size: usize,
    features: Tensor,
    coords: Tensor,
}

impl IntegerFrame {
    /// Returns float32 features at up to `row_count` distinct sites. `sizes` are the batch size and the spatial shape.
    pub fn new(context: Context, rng: &mut Rng, sizes: &[usize], [row_count, channels]: [usize; 2]) -> Result<Self> {
        let sites = make_random_coords(rng, sizes[0], &sizes[1..], row_count, false);
        let values = Array2::from_shape_simple_fn([sites.len(), channels], || rng.i8(-4..=4).into());
        let positions: Vec<_> = sites.iter().flatten().map(|&position| position as i32).collect();
        let coords = upload(context, &positions, &[sites.len(), sizes.len()])?;
        Ok(Self { features: to_device(context, DType::F32, &values)?, values, sites, batch_size: sizes[0], coords })
    }

    pub fn as_frame(&self) -> Frame<'_> {
        Frame::Voxels { features: self.features.erased(), coords: self.coords.view().unwrap(), batch: self.batch_size }
    }
}

/// Saves `network`, and loads the file as an engine.
pub fn reload_engine(context: Context, network: &Network) -> Result<Engine> {
    let file = tempfile::NamedTempFile::new().unwrap();
    network.save(&file)?;
    Engine::load(context.device(), &file)
}
