//! Compiling the kernels of every plan of a network ahead of time.

use std::path::Path;

use super::{Capacities, InputSignature, arena::Arena, recorder::Recorder};
use crate::{
    base::{DType, Device, Result},
    graph::{Network, NodeKind, Program},
    runtime::KernelCollector,
    tensor::RawTensor,
};

/// Compiles every kernel that engines of `network` need on GPUs of compute capability `arch` (such as 87 or 90) into
/// `output_directory`, and returns their number. It requires NVRTC, but no GPU and no driver.
///
/// A machine with that directory as its [kernel cache](crate::gpu::cache_folder) requires only a driver of NVRTC's
/// major version or later, provided that frames are contiguous, and are points or features in float32 or the network's
/// dtype. For a network with dense nodes, that covers the batch sizes 1, 2, 3, 4 and 8.
pub fn precompile(network: &Network, arch: u32, output_directory: impl AsRef<Path>) -> Result<usize> {
    let collector = KernelCollector::for_arch(arch)?;
    let program = Program::new(network, true, |mut tensor| {
        // Only its shape and its alignment matter.
        tensor.raw =
            RawTensor { data_ptr: std::ptr::without_provenance_mut(256), device: Device::Cuda(0), ..tensor.raw };
        Ok(tensor)
    })?;
    // The kernels of dense nodes and of permuted outputs depend on the batch size.
    let depends_on_batch = network.outputs().iter().any(|info| !info.views.is_empty())
        || program.site_sets().iter().any(|site_set| matches!(site_set.get_kind(), NodeKind::Dense | NodeKind::Sample));
    let default_batch_sizes = if depends_on_batch { vec![1, 2, 3, 4, 8] } else { vec![1] };
    let batch_sizes = network.fixed_batch_size().map_or(default_batch_sizes, |batch_size| vec![batch_size]);
    let input_kinds =
        [(false, program.node_types[0].dtype), (false, DType::F32), (true, DType::F32), (true, DType::F64)];
    for (is_points, dtype) in
        input_kinds.into_iter().filter(|(is_points, _)| !is_points || network.voxelizer().is_some())
    {
        // Kernel selection depends on the row count, and on whether the input has duplicates.
        for (row_count, has_duplicates) in
            (0..=22).flat_map(|exponent| [(1 << exponent, false), (1 << exponent, !is_points)])
        {
            for &batch_size in if is_points { &[1][..] } else { &batch_sizes } {
                let (signature, arena) =
                    (InputSignature { is_points, dtype, batch_size, allows_tf32: false }, Arena::default());
                let capacities = Capacities {
                    signature,
                    input_rows: row_count,
                    levels: vec![row_count; program.site_sets().len()],
                    has_duplicates,
                    shape: network.shape().into(),
                    has_variable_shape: network.accepts_any_shape(),
                };
                let stream_count = Recorder::count_streams(&program);
                Recorder::for_dry_run(&program, &capacities, &arena, &collector, stream_count).record(true)?;
            }
        }
    }
    collector.export_kernels(output_directory.as_ref())
}
