//! Ahead-of-time compilation of a network's kernels, without a GPU.

use std::fs;

use sparsevox::{DType, Result, net::precompile};

use crate::support::{
    assertions::assert_error_contains,
    network_reference::{build_converting_network, build_voxelizing_network},
    prune_union_reference::build_prune_union_network,
};

trials! {
    cpu_only: network_kernels_are_precompiled, prune_and_union_kernels_are_precompiled,
        conversion_kernels_are_precompiled;
}

fn network_kernels_are_precompiled() -> Result<()> {
    let (network, directory) = (build_voxelizing_network(DType::F16, 96)?, tempfile::tempdir().unwrap());
    assert_error_contains(precompile(&network, 70, &directory), &["arch", "75, 80, 86", "70"]);
    let count = precompile(&network, 90, &directory)?;
    let names: Vec<_> =
        fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    assert_eq!(names.len(), count);
    for kernel in [
        "conv_",
        "map_build_table_from_coords",
        "sort_",
        "pool",
        "dense_scatter_gather",
        "voxelize_write_voxels",
        "engine_copy_padded_rows",
        "engine_write_status",
        "elementwise_evaluate",
    ] {
        assert!(
            names.iter().any(|name| name.starts_with(&format!("sparsevox_{kernel}"))),
            "{kernel} is not in {names:?}"
        );
    }
    Ok(())
}

fn prune_and_union_kernels_are_precompiled() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    precompile(&build_prune_union_network(DType::F16)?, 80, &directory)?;
    let names = format!("{:?}", std::fs::read_dir(&directory).unwrap().collect::<Vec<_>>());
    for kernel in
        ["prune_compact_rows", "gather", "elementwise_evaluate", "scatter_write_sort_keys", "scatter_segment_reduce"]
    {
        assert!(names.contains(&format!("sparsevox_{kernel}")), "{kernel} is not in {names}");
    }
    Ok(())
}

fn conversion_kernels_are_precompiled() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    precompile(&build_converting_network()?, 90, &directory)?;
    let names: Vec<_> = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    for kernel in ["copy_", "elementwise_evaluate"] {
        assert!(names.iter().any(|name| name.to_string_lossy().contains(kernel)), "{kernel} is not in {names:?}");
    }
    Ok(())
}
