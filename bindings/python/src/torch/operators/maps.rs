//! The operators on coordinates. docs/torch-ops.md describes each.

use sparsevox::{
    BackwardMap, DType, Error, Geometry, KernelMap, Result, Sites, TensorView, ops,
    points::{self, Features, Grid, Options},
    tensor::check::arg,
};

use crate::torch::{
    abi::{
        boxing::{SymInt, operators, to_usize, to_usize_vec},
        tensor::TorchTensor,
    },
    context::TorchContext,
    parts::{METADATA_TENSOR_COUNT, SITES_BUFFER_COUNT, TensorList},
};

/// `settings` are the stride, padding, dilation and output padding. An empty list selects the default. If `kind`
/// ends with `_onto_grid`, the last is the output shape.
fn make_geometry(kind: &str, kernel: &[i64], settings: [Vec<i64>; 4], inverse: bool) -> Result<Geometry> {
    let kernel = to_usize_vec("kernel", kernel)?;
    let get_setting = |index: usize, name, default| match &settings[index][..] {
        [] => Ok(vec![default; kernel.len()]),
        values => to_usize_vec(name, values),
    };
    let (get_stride, get_padding) = (|| get_setting(0, "stride", 1), || get_setting(1, "padding", 0));
    let (base_kind, has_output_shape) = match kind {
        "strided_onto_grid" => ("strided", true),
        "transposed_onto_grid" => ("transposed", true),
        _ => (kind, false),
    };
    let get_padding = || if has_output_shape { Ok(vec![0; kernel.len()]) } else { get_padding() };
    let geometry = match base_kind {
        "submanifold" => Geometry::submanifold(&kernel),
        "strided" => Geometry::strided(&kernel, &get_stride()?, &get_padding()?),
        "transposed" => Geometry::transposed(&kernel, &get_stride()?, &get_padding()?),
        "floor" => Geometry::floor(&kernel, &get_stride()?, &get_padding()?),
        _ => Err(Error::argument("kind", "submanifold, strided, transposed or floor", format!("{kind:?}"))),
    }?;
    let geometry = geometry.with_dilation(&get_setting(2, "dilation", 1)?)?;
    let geometry = match has_output_shape {
        true => geometry.with_output_grid(&to_usize_vec("output shape", &settings[3])?, &settings[1]),
        false => geometry.with_output_padding(&get_setting(3, "output_padding", 0)?),
    }?;
    Ok(if inverse { geometry.inverse() } else { geometry })
}

/// Python's `Geometry`: the kind, kernel, stride, padding, dilation and output padding.
#[cfg(feature = "python")]
pub type GeometryTuple = (String, Vec<i64>, Vec<i64>, Vec<i64>, Vec<i64>, Vec<i64>);

/// Converts Python's geometry to the crate's.
#[cfg(feature = "python")]
pub fn parse_geometry_tuple(
    (kind, kernel, stride, padding, dilation, output_padding): GeometryTuple,
    inverse: bool,
) -> Result<Geometry> {
    make_geometry(&kind, &kernel, [stride, padding, dilation, output_padding], inverse)
}

fn view_int32<'a>(name: &str, tensor: &'a TorchTensor) -> Result<TensorView<'a, i32>> {
    let view = tensor.view()?;
    arg(name, view).dtype(DType::I32)?;
    view.typed()
}

/// The sites at `indices`, which with `strict` must be distinct.
pub fn build_sites(
    torch: &TorchContext,
    indices: &TorchTensor,
    batch: usize,
    shape: &[usize],
    strict: bool,
) -> Result<Sites> {
    let sites = Sites::new(torch.context(), view_int32("indices", indices)?, batch, shape)?;
    if strict {
        sites.require_distinct(torch.context())?;
    }
    Ok(sites)
}

operators! {
    fn sites(indices: TorchTensor, batch: SymInt, shape: Vec<SymInt>, strict: bool = "False") -> TensorList {
        let (torch, batch, shape) =
            (TorchContext::for_tensor(&indices)?, to_usize("batch", batch)?, to_usize_vec("shape", &shape)?);
        torch.export_sites(&build_sites(&torch, &indices, batch, &shape, strict)?)
    }

    fn site_indices(sites: TensorList) -> TorchTensor {
        let torch = TorchContext::for_list("sites", &sites)?;
        torch.export(torch.import_sites("sites", &sites)?.coords().clone())
    }

    fn output_sites(
        sites: TensorList,
        kind: String,
        kernel: Vec<i64>,
        stride: Vec<i64> = "[]",
        padding: Vec<i64> = "[]",
        dilation: Vec<i64> = "[]",
        output_padding: Vec<i64> = "[]",
    ) -> TensorList {
        let torch = TorchContext::for_list("sites", &sites)?;
        let geometry = make_geometry(&kind, &kernel, [stride, padding, dilation, output_padding], false)?;
        if geometry.is_submanifold() {
            return Err(Error::argument("kind", "strided or transposed", "submanifold, whose output is its input"));
        }
        torch.export_sites(&torch.import_sites("sites", &sites)?.convolved(torch.context(), &geometry)?)
    }

    fn union_sites(sets: TensorList) -> TensorList {
        let torch = TorchContext::for_list("sets", &sets)?;
        let sets = sets.chunks(METADATA_TENSOR_COUNT + SITES_BUFFER_COUNT).map(|set| torch.import_sites("sets", set));
        let sets = sets.collect::<Result<Vec<_>>>()?;
        torch.export_sites(&Sites::union(torch.context(), &sets.iter().collect::<Vec<_>>())?)
    }

    fn rows_of(sites: TensorList, other: TensorList) -> TorchTensor {
        let torch = TorchContext::for_list("sites", &sites)?;
        let (sites, other) = (torch.import_sites("sites", &sites)?, torch.import_sites("other", &other)?);
        torch.export(sites.rows_of(torch.context(), &other)?)
    }

    fn kernel_map(
        input: TensorList,
        output: TensorList,
        kind: String,
        kernel: Vec<i64>,
        stride: Vec<i64> = "[]",
        padding: Vec<i64> = "[]",
        dilation: Vec<i64> = "[]",
        output_padding: Vec<i64> = "[]",
        inverse: bool = "False",
        row_bytes: i64 = "128",
    ) -> TensorList {
        let torch = TorchContext::for_list("input", &input)?;
        let geometry = make_geometry(&kind, &kernel, [stride, padding, dilation, output_padding], inverse)?;
        let (input, output) = (torch.import_sites("input", &input)?, torch.import_sites("output", &output)?);
        let row_bytes = to_usize("row_bytes", row_bytes)?;
        torch.export_map(&KernelMap::tuned(torch.context(), &input, &output, &geometry, row_bytes)?)
    }

    fn backward_map(map: TensorList) -> TensorList {
        let torch = TorchContext::for_list("map", &map)?;
        torch.export_backward(BackwardMap::new(torch.context(), &torch.import_map(&map)?)?, &map)
    }

    fn indice_pairs(
        input: TensorList,
        output: TensorList,
        kind: String,
        kernel: Vec<i64>,
        stride: Vec<i64> = "[]",
        padding: Vec<i64> = "[]",
        dilation: Vec<i64> = "[]",
        output_padding: Vec<i64> = "[]",
        inverse: bool = "False",
    ) -> (TorchTensor, TorchTensor) {
        let torch = TorchContext::for_list("input", &input)?;
        let geometry = make_geometry(&kind, &kernel, [stride, padding, dilation, output_padding], inverse)?;
        let (input, output) = (torch.import_sites("input", &input)?, torch.import_sites("output", &output)?);
        let (pairs, counts) = sparsevox::indice_pairs(torch.context(), &input, &output, &geometry)?;
        Ok((torch.export(pairs)?, torch.export(counts)?))
    }

    fn map_from_pairs(pairs: TorchTensor, counts: TorchTensor, input_rows: SymInt, output_rows: SymInt) -> TensorList {
        let torch = TorchContext::for_tensor(&pairs)?;
        let (pairs, counts) = (view_int32("pairs", &pairs)?, view_int32("counts", &counts)?);
        let (input_rows, output_rows) = (to_usize("input_rows", input_rows)?, to_usize("output_rows", output_rows)?);
        torch.export_map(&KernelMap::from_pairs(torch.context(), pairs, counts, input_rows, output_rows)?)
    }

    fn occupied(dense: TorchTensor) -> TorchTensor {
        TorchContext::run_and_export(&dense, |context| ops::occupied(context, dense.view()?))
    }

    fn voxelize(
        points: TorchTensor,
        voxel_size: Vec<f64>,
        bounds: Vec<f64>,
        max_points: i64,
        max_voxels: i64,
        pad_with_mean: bool = "False",
    ) -> (TorchTensor, TorchTensor, TorchTensor, TorchTensor) {
        let (torch, grid) = (TorchContext::for_tensor(&points)?, Grid::new(&voxel_size, &bounds)?);
        let options = Options {
            max_points: Some(to_usize("max_points", max_points)?),
            max_voxels: Some(to_usize("max_voxels", max_voxels)?),
            features: if pad_with_mean { Features::MeanPadded } else { Features::ZeroPadded },
            batch_index: None,
        };
        let voxels = points::voxelize(torch.context(), points.view()?, &grid, &options)?;
        let (features, coords) = (torch.export(voxels.features)?, torch.export(voxels.coords)?);
        Ok((features, coords, torch.export(voxels.counts)?, torch.export(voxels.point_voxels)?))
    }
}
