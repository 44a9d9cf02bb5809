//! Each limit in `docs/limits.md` is supported up to its value, and larger values are rejected before allocation.

use std::process::Command;

use sparsevox::{
    BackwardMap, Context, DType, Device, Engine, Geometry, KernelMap, Layout, Network, Result, Sites, Tensor,
    TensorView,
    map::{MAX_EXTENT, MAX_ROWS, MAX_SPAN, MAX_TAPS},
    net::{Form, Frame, MAX_LAYERS},
    ops::{self, Activation, MAX_CHANNELS, Reduce},
    points::{self, Grid},
};

use crate::support::{
    assertions::assert_error_contains,
    harness::assert_trial_passes,
    point_files::make_npy,
    sites::make_sites,
    tensors::{to_f64, upload},
};

trials! {
    cpu_and_gpu: maximum_values_are_supported, map_with_too_many_pairs_is_rejected;
    cpu_only: host_features_may_exceed_2_gib, sizes_above_a_limit_are_rejected, oversized_file_headers_are_rejected,
        rejections_use_bounded_memory_and_time;
}

fn maximum_values_are_supported(context: Context) -> Result<()> {
    let corner = make_sites(context, &[vec![0, MAX_EXTENT - 1, (1 << 29) - 1]], 1, &[MAX_EXTENT, 1 << 29])?;
    let ones = |shape: &[usize]| upload(context, &vec![1f32; shape.iter().product()], shape);
    for (kernel, [c_in, c_out, groups]) in
        [(64, [2, 2, 1]), (64, [8, 8, 8]), (1, [MAX_CHANNELS, 4, 1]), (1, [4, MAX_CHANNELS, 1])]
    {
        let map = KernelMap::new(context, &corner, &corner, &Geometry::submanifold(&[kernel; 2])?)?;
        let (features, weight) = (ones(&[1, c_in])?, ones(&[c_out, map.taps(), c_in / groups])?);
        let output = ops::grouped_conv(context, features.erased(), weight.erased(), &map, groups, &Default::default())?;
        assert!(to_f64(context, &output)? == vec![(c_in / groups) as f64; c_out], "{kernel}, {c_in} to {c_out}");
    }
    Ok(())
}

/// Runs on the CPU, where zero pages that are only read use no physical memory. `ops::conv` has the GPU test.
fn host_features_may_exceed_2_gib() -> Result<()> {
    let (cpu, row_count) = (Context::CPU, (1 << 21) + 1);
    let coords: Vec<i32> = (0..row_count as i32).flat_map(|x| [0, x]).collect();
    let sites = Sites::new(cpu, TensorView::new(&coords, &[row_count, 2])?, 1, &[row_count])?;
    let map = KernelMap::new(cpu, &sites, &sites, &Geometry::submanifold(&[1])?)?;
    let (backward, mut values) = (BackwardMap::new(cpu, &map)?, vec![0f32; row_count * 256]);
    values[(row_count - 1) * 256..].fill(2.0);
    let (features, weight) =
        (TensorView::new(&values, &[row_count, 256])?, TensorView::new(&[1f32; 256], &[1, 1, 256])?);
    let output = ops::conv(cpu, features, weight, &map, &Default::default())?;
    assert_eq!(output.as_slice::<f32>()?[row_count - 2..], [0.0, 512.0]);
    let gradient = ops::conv_input_gradient(cpu, output.view()?, weight, &backward)?;
    assert_eq!(gradient.as_slice::<f32>()?[(row_count - 2) * 256..], [[0.0; 256], [512.0; 256]].concat());
    assert_eq!(ops::conv_weight_gradient(cpu, output.view()?, features, &backward)?.as_slice::<f32>()?, [1024.0; 256]);
    Ok(())
}

/// Uses a table of 2^31 entries that are all row 0. On the CPU its zero pages use no physical memory.
fn map_with_too_many_pairs_is_rejected(context: Context) -> Result<()> {
    let (row_count, site) = (1 << 19, make_sites(context, &[vec![0; 3]], 1, &[1, 1])?);
    let small = KernelMap::new(context, &site, &site, &Geometry::submanifold(&[64, 64])?)?;
    let zeros = |shape: &[usize]| match context {
        Context::Cpu(_) => Tensor::from_vec(vec![0; shape.iter().product()], shape),
        Context::Gpu(_) => Tensor::zeros(&context, DType::I32, shape),
    };
    let mut parts = small.to_parts();
    // The header ends with the map's symmetry, its row count and the length of its schedule.
    parts.header.splice(parts.header.len() - 3.., [0, row_count as i64, 0]);
    parts.tensors = vec![zeros(&[MAX_TAPS, row_count])?];
    if let Context::Gpu(_) = context {
        parts.tensors.extend([
            zeros(&[row_count])?,
            upload(context, &vec![-1; row_count * 8], &[row_count / 16, MAX_TAPS / 32])?,
        ]);
    }
    // SAFETY: no tensor computed from the map is read, so no uninitialized row is observed.
    let large = unsafe { KernelMap::from_parts(parts) }?;
    assert_error_contains(BackwardMap::new(context, &large), &["map", "2147483647 pairs", "2147483648"]);
    assert_eq!(BackwardMap::new(context, &small)?.pairs(), 1);
    Ok(())
}

/// Broadcasts `value` to `shape` without allocating.
fn broadcast_scalar<T: sparsevox::Element>(value: &[T; 1], shape: [usize; 2]) -> Result<TensorView<'_, T>> {
    TensorView::with_layout(value, Layout::strided(&shape, &[0, 0])?, 0)
}

fn sizes_above_a_limit_are_rejected() -> Result<()> {
    let (cpu, site) = (Context::CPU, broadcast_scalar(&[0], [1, 2])?);
    assert_error_contains(
        Sites::new(cpu, broadcast_scalar(&[0], [MAX_ROWS + 1, 2])?, 1, &[4]),
        &["coords", "1073741823 rows"],
    );
    assert_error_contains(Sites::new(cpu, site, 1, &[MAX_EXTENT + 1]), &["shape", "1073741824"]);
    assert_error_contains(Sites::new(cpu, site, MAX_EXTENT + 1, &[4]), &["batch", "1073741824"]);
    assert_error_contains(Sites::new(cpu, site, MAX_EXTENT, &[MAX_EXTENT]), &["shape", "2^59"]);
    assert_error_contains(Sites::new(cpu, broadcast_scalar(&[0], [1, 6])?, 1, &[2; 5]), &["shape", "1 to 4"]);
    assert_error_contains(Geometry::submanifold(&[MAX_TAPS + 1]), &["kernel", "4096 taps"]);
    assert_error_contains(Geometry::strided(&[1], &[MAX_SPAN + 1], &[0]), &["stride", "1048576"]);
    assert_error_contains(Geometry::strided(&[1], &[1], &[MAX_SPAN + 1]), &["padding", "1048576"]);
    assert_error_contains(Geometry::submanifold(&[2])?.with_dilation(&[MAX_SPAN]), &["dilation", "1048576"]);
    assert_error_contains(
        Geometry::transposed(&[2], &[2], &[0])?.output_shape(&[MAX_EXTENT]),
        &["shape", "1073741824"],
    );

    let single_site = Sites::new(cpu, site, 1, &[4])?;
    let map = KernelMap::new(cpu, &single_site, &single_site, &Geometry::submanifold(&[1])?)?;
    for width in [MAX_CHANNELS + 1, 1 << 40] {
        let (long_row, scalar, long_column) = (
            broadcast_scalar(&[0f32], [1, width])?,
            broadcast_scalar(&[0f32], [1, 1])?,
            broadcast_scalar(&[0f32], [width, 1])?,
        );
        assert_error_contains(
            ops::conv(cpu, long_row, long_row, &map, &Default::default()),
            &["features", "65536 channels"],
        );
        assert_error_contains(
            ops::conv(cpu, scalar, long_column, &map, &Default::default()),
            &["weight", "65536 channels"],
        );
        let backward = BackwardMap::new(cpu, &map)?;
        assert_error_contains(
            ops::conv_input_gradient(cpu, long_row, long_column, &backward),
            &["gradient", "65536 channels"],
        );
        assert_error_contains(
            ops::conv_weight_gradient(cpu, scalar, long_row, &backward),
            &["features", "65536 channels"],
        );
    }
    let (index, value) = (TensorView::new(&[0], &[1])?, broadcast_scalar(&[0f32], [1, 1])?);
    assert_error_contains(ops::scatter(cpu, value, index, MAX_ROWS + 1, Reduce::Sum), &["rows", "1073741823"]);
    assert_error_contains(
        ops::gather(cpu, broadcast_scalar(&[0f32], [MAX_ROWS + 1, 1])?, index),
        &["source", "1073741823"],
    );
    let pairs = TensorView::with_layout(&[0], Layout::strided(&[2, 1, 1 << 31], &[0; 3])?, 0)?;
    assert_error_contains(KernelMap::from_pairs(cpu, pairs, index, 1, 1), &["2147483647 pairs"]);
    assert_error_contains(Layout::contiguous(&[1; 9]), &["shape", "8 axes"]);

    let (grid, cloud) = (Grid::new(&[1.0], &[0.0, 1.0])?, broadcast_scalar(&[0f32], [1 << 31, 1])?);
    assert_error_contains(points::voxelize(cpu, cloud, &grid, &Default::default()), &["points", "2^31 rows"]);
    assert_error_contains(Grid::new(&[1e-10], &[0.0, 1.0]), &["range", "2^31 - 1 cells"]);
    assert_error_contains(Grid::new(&[1e-7; 3], &[0.0, 0.0, 0.0, 1.0, 1.0, 1.0]), &["range", "2^63 cells"]);

    let mut network = Network::new(DType::F32, 1, &[4])?;
    let mut add_layer = || network.activation(network.input(), Activation::Relu);
    (0..MAX_LAYERS).try_for_each(|_| add_layer().map(drop))?;
    assert_error_contains(add_layer(), &["network", "4096 layers"]);
    let mut add_output = |name: usize| network.output(&name.to_string(), network.input(), Form::Sparse);
    (0..MAX_LAYERS).try_for_each(&mut add_output)?;
    assert_error_contains(add_output(MAX_LAYERS), &["network", "4096 outputs"]);
    let (features, coords) =
        (broadcast_scalar(&[0f32], [MAX_ROWS + 1, 1])?.erase(), broadcast_scalar(&[0], [MAX_ROWS + 1, 2])?);
    let frame = Frame::Voxels { features, coords, batch: 1 };
    assert_error_contains(Engine::new(Device::Cpu, &network)?.run(cpu, frame), &["features", "1073741823 rows"]);
    assert_error_contains(Tensor::zeros(&cpu, DType::U8, &[1 << 50]), &["memory", "1125899906842624"]);
    Ok(())
}

fn oversized_file_headers_are_rejected() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| {
        std::fs::write(directory.path().join(name), bytes).unwrap();
        directory.path().join(name)
    };
    let write_npy = |shape| write("a.npy", &make_npy("'<f4'", "False", shape, &[]));
    assert_error_contains(points::read_points(write_npy("(1, 4097)"), None), &["a.npy", "4096"]);
    assert_error_contains(points::read_points(write_npy("(1000000000000, 3)"), None), &["a.npy", "1000000000000 rows"]);
    assert_error_contains(points::read_points(write("a.bin", &[]), Some(4097)), &["columns", "4096"]);
    let ply = b"ply\nformat ascii 1.0\nelement vertex 1000000000000\nproperty float x\nend_header\n";
    assert_error_contains(points::read_points(write("a.ply", ply), None), &["a.ply", "1000000000000 rows"]);
    assert_error_contains(
        Network::load(write("a.safetensors", &100_000_001u64.to_le_bytes())),
        &["a.safetensors", "header"],
    );
    Ok(())
}

/// Returns the address space of the shared libraries in KiB, which is gigabytes with libtorch.
fn get_library_size_kib() -> u64 {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let ranges =
        maps.lines().filter(|line| line.contains(".so")).filter_map(|line| line.split(' ').next()?.split_once('-'));
    let parse_address = |hex| u64::from_str_radix(hex, 16).unwrap();
    ranges.map(|(start, end)| (parse_address(end) - parse_address(start)) >> 10).sum()
}

/// Runs the rejection tests again, limited to 512 MiB of address space beyond the libraries and to 5 s of CPU time.
fn rejections_use_bounded_memory_and_time() -> Result<()> {
    for test in [
        "limits::sizes_above_a_limit_are_rejected",
        "limits::oversized_file_headers_are_rejected",
        #[cfg(feature = "las")]
        "io::las::oversized_records_are_rejected",
    ] {
        let mut command = Command::new("sh");
        let script = format!("ulimit -v {} && ulimit -t 5 && exec \"$@\"", get_library_size_kib() + (512 << 10));
        command.args(["-c", &script, "sh"]).arg(std::env::current_exe().unwrap());
        command.arg("--test-threads=1").env("RAYON_NUM_THREADS", "1").env("CUDA_VISIBLE_DEVICES", "");
        assert_trial_passes(&mut command, test);
    }
    Ok(())
}
