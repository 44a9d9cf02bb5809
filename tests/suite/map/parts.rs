//! Serialization of sites and maps to `Parts`.

use fastrand::Rng;
use sparsevox::{BackwardMap, Context, DType, Geometry, KernelMap, Parts, Result, Sites, Tensor, ops};

use crate::support::{
    assertions::assert_error_contains,
    conv_reference::{Layer, LayerKind},
    gpu::PoisonedAllocator,
    sites::{make_random_coords, make_sites},
    tensors::{download, make_random_values, to_device, to_f64, upload},
};

trials! {
    cpu_and_gpu: parts_round_trip, corrupt_parts_cause_no_out_of_bounds_access;
}

/// Runs every op that reads sites or maps, after passing their parts through `modify`.
fn run_ops_on_parts(context: Context, mut modify: impl FnMut(Parts) -> Result<Parts>) -> Result<Vec<Vec<f64>>> {
    let rng = &mut Rng::with_seed(0);
    let layer =
        Layer::cubic(LayerKind::Submanifold, [3, 1, 0], [5, 6, 7], make_random_coords(rng, 2, &[5, 6, 7], 200, true));
    let (sites, _, map) = layer.build(context)?;
    let (backward, sites) = (modify(BackwardMap::new(context, &map)?.to_parts())?, modify(sites.to_parts())?);
    let map = modify(map.to_parts())?;
    // SAFETY: results are initialized. Unmodified parts write every row, and the test that modifies elements uses a GPU
    // context that initializes every allocation.
    let (backward, sites, map) =
        unsafe { (BackwardMap::from_parts(backward)?, Sites::from_parts(sites)?, KernelMap::from_parts(map)?) };
    let rebuilt_map = KernelMap::new(context, &sites, &sites, &layer.to_geometry()?)?;
    sites.convolved(context, &Geometry::strided(&[3; 3], &[2; 3], &[1; 3])?)?;
    BackwardMap::new(context, &map)?;
    let mut results = Vec::new();
    for channel_count in [16, 128] {
        let x = to_device(context, DType::F16, &make_random_values(rng, DType::F16, (200, channel_count)))?;
        let w =
            to_device(context, DType::F16, &make_random_values(rng, DType::F16, (channel_count, 27, channel_count)))?;
        let (x, w) = (x.erased(), w.erased());
        results.extend([
            ops::conv(context, x, w, &map, &Default::default())?,
            ops::conv(context, x, w, &rebuilt_map, &Default::default())?,
            ops::grouped_conv(context, x, w.slice(2, 0..1)?, &map, channel_count, &Default::default())?,
            ops::to_dense(context, x, &sites, true)?,
        ]);
        for groups in [1, channel_count] {
            let gradient = ops::grouped_conv_weight_gradient(context, x, x, &backward, groups, DType::F16)?;
            assert!(
                to_f64(context, &gradient)?.iter().all(|sum| sum.is_finite()),
                "the gradient includes uninitialized memory"
            );
            results.push(gradient);
        }
        results.extend(ops::conv_input_gradient(context, x, w, &backward));
        results.extend(ops::pool_gradient(context, x, x, x, &map, &backward, ops::Reduce::Max));
    }
    results.iter().map(|result| to_f64(context, result)).collect()
}

fn parts_round_trip(context: Context) -> Result<()> {
    let copy_parts = |Parts { header, tensors }| {
        Ok(Parts {
            header,
            tensors: tensors.iter().map(|tensor: &Tensor| tensor.erased().copy_to(context)).collect::<Result<_>>()?,
        })
    };
    assert!(run_ops_on_parts(context, copy_parts)? == run_ops_on_parts(context, Ok)?);
    assert_error_contains(
        run_ops_on_parts(context, |parts| Ok(Parts { header: parts.header[..3].to_vec(), ..parts })),
        &["parts"],
    );
    assert_error_contains(
        run_ops_on_parts(context, |parts| Ok(Parts { tensors: parts.tensors[1..].to_vec(), ..parts })),
        &["parts"],
    );

    // A weight gradient may read a symmetric map's table by the rows of its output.
    let site = make_sites(context, &[vec![0, 1]], 1, &[4])?;
    let map = KernelMap::new(context, &site, &site, &Geometry::submanifold(&[3])?)?;
    let mut parts = BackwardMap::new(context, &map)?.to_parts();
    parts.header[2] = 500;
    // SAFETY: no tensor is computed from the map, so no uninitialized row is observed.
    assert_error_contains(unsafe { BackwardMap::from_parts(parts) }, &["parts", "500 rows", "got 1"]);
    Ok(())
}

fn corrupt_parts_cause_no_out_of_bounds_access(context: Context) -> Result<()> {
    // A corrupt row permutation leaves some rows of a result unwritten.
    let poisoned = if let Context::Gpu(gpu) = context { Some(PoisonedAllocator(gpu)) } else { None };
    let context = poisoned.as_ref().map_or(context, |poisoned| Context::Gpu(poisoned));
    let (rng, expected) = (&mut Rng::with_seed(1), run_ops_on_parts(context, Ok)?);
    for _ in 0..3 {
        let corrupted = run_ops_on_parts(context, |mut parts| {
            for tensor in &mut parts.tensors {
                let mut values = download::<i32>(context, tensor.erased())?;
                for value in &mut values {
                    *value = [rng.i32(..), rng.i32(-2..400), i32::MAX].get(rng.usize(..12)).copied().unwrap_or(*value);
                }
                *tensor = upload(context, &values, tensor.shape())?;
            }
            Ok(parts)
        });
        assert!(corrupted.is_ok_and(|corrupted| corrupted != expected));
    }
    assert!(run_ops_on_parts(context, Ok)? == expected);
    Ok(())
}
