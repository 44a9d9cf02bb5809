//! Conversion between coordinate lists and `Sites`.

use fastrand::Rng;
use sparsevox::{Context, Result, Sites};

use crate::support::tensors::{download, upload};

pub fn make_random_coords(
    rng: &mut Rng,
    batch: usize,
    shape: &[usize],
    row_count: usize,
    allow_duplicates: bool,
) -> Vec<Vec<usize>> {
    let mut make_site = || [batch].iter().chain(shape).map(|&size| rng.usize(..size)).collect::<Vec<_>>();
    let mut seen = std::collections::HashSet::new();
    (0..row_count).map(|_| make_site()).filter(|site| allow_duplicates || seen.insert(site.clone())).collect()
}

pub fn make_sites(context: Context, coords: &[Vec<usize>], batch: usize, shape: &[usize]) -> Result<Sites> {
    let flat_coords: Vec<i32> = coords.iter().flatten().map(|&position| position as i32).collect();
    Sites::new(context, upload(context, &flat_coords, &[coords.len(), 1 + shape.len()])?.view()?, batch, shape)
}

/// Returns sites at `positions` in a single 1D grid of `size` cells.
pub fn make_1d_sites(context: Context, positions: &[usize], size: usize) -> Result<Sites> {
    make_sites(context, &positions.iter().map(|&x| vec![0, x]).collect::<Vec<_>>(), 1, &[size])
}

pub fn download_coords(context: Context, sites: &Sites) -> Result<Vec<Vec<usize>>> {
    let flat_coords = download::<i32>(context, sites.coords().erased())?;
    Ok(flat_coords
        .chunks(1 + sites.dims())
        .map(|site| site.iter().map(|&position| position as usize).collect())
        .collect())
}
