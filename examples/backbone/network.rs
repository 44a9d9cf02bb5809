//! SECOND's sparse backbone, with seeded weights.

use sparsevox::{
    DType, Geometry, Network, Result, Tensor,
    net::{Form, Norm, Voxelizer},
    ops::Activation,
    points::Grid,
};

/// The features of a voxel: x, y, z and reflectance.
pub const CHANNELS: usize = 4;
/// SECOND's voxel size for KITTI, in metres.
pub const VOXEL_SIZE: [f64; 3] = [0.05, 0.05, 0.1];
pub const RANGE: [f64; 6] = [0.0, -40.0, -3.0, 70.4, 40.0, 1.0];

/// Builds the network from points to the `[1, 128, 2, y, x]` bird's-eye map. With `output_stages`, each stage's voxels
/// are also outputs.
pub fn build_backbone(dtype: DType, output_stages: bool) -> Result<Network> {
    let submanifold = Geometry::submanifold(&[3; 3])?;
    let make_stride_2 = |padding: [usize; 3]| Geometry::strided(&[3; 3], &[2; 3], &padding);
    let stages = [
        (16, vec![submanifold, submanifold]),
        (32, vec![make_stride_2([1, 1, 1])?, submanifold, submanifold]),
        (64, vec![make_stride_2([1, 1, 1])?, submanifold, submanifold]),
        (64, vec![make_stride_2([0, 1, 1])?, submanifold, submanifold]),
        (128, vec![Geometry::strided(&[3, 1, 1], &[2, 1, 1], &[0; 3])?]),
    ];
    let mut rng = fastrand::Rng::with_seed(0);
    let mut sample_uniform = |shape: &[usize], mean: f32, bound: f32| {
        let values = (0..shape.iter().product()).map(|_| mean + bound * (2.0 * rng.f32() - 1.0));
        Tensor::from_vec(values.collect(), shape)
    };

    // One extra cell along z makes the final height 2.
    let mut shape = Grid::new(&VOXEL_SIZE, &RANGE)?.shape();
    shape[0] += 1;
    let mut network = Network::new(dtype, CHANNELS, &shape)?;
    let (voxel_size, range) = (VOXEL_SIZE.into(), RANGE.into());
    network.set_voxelizer(Voxelizer { voxel_size, range, max_points: Some(5), max_voxels: Some(40_000) })?;
    let (mut x, mut c_in, mut stage_outputs) = (network.input(), CHANNELS, Vec::new());
    for (c_out, geometries) in stages {
        for geometry in geometries {
            let bound = (9.0 / (geometry.taps() * c_in) as f32).sqrt();
            let weight = sample_uniform(&[vec![c_out], geometry.kernel(), vec![c_in]].concat(), 0.0, bound)?;
            let (scale, shift) = (Some(sample_uniform(&[c_out], 1.0, 0.1)?), Some(sample_uniform(&[c_out], 0.0, 0.1)?));
            x = network.conv(x, &geometry, weight, None)?;
            x = network.norm(x, Norm { scale, shift, ..Norm::default() })?;
            (x, c_in) = (network.activation(x, Activation::Relu)?, c_out);
        }
        stage_outputs.push(x);
    }
    network.output("map", x, Form::ChannelsFirst)?;
    for (stage_number, node) in (1..).zip(stage_outputs).filter(|_| output_stages) {
        network.output(&format!("stage {stage_number}"), node, Form::Sparse)?;
    }
    Ok(network)
}
