//! The operators on features. docs/torch-ops.md describes each.

use sparsevox::{
    Error, Result, TensorView,
    ops::{self, Activation, Epilogue, Reduce, SampleNorm},
};

use crate::torch::{
    abi::{
        boxing::{SymInt, operators, to_usize, to_usize_vec},
        tensor::TorchTensor,
    },
    context::TorchContext,
    parts::TensorList,
};

/// The `reduce` of a pool whose gradient only the first of tied maxima receives.
const FIRST_MAX: &str = "first_max";

/// The view of an optional tensor.
pub fn view_optional(tensor: &Option<TorchTensor>) -> Result<Option<TensorView<'_>>> {
    tensor.as_ref().map(TorchTensor::view).transpose()
}

pub fn make_activation(negative_slope: f64) -> Activation {
    match negative_slope {
        1.0 => Activation::None,
        0.0 => Activation::Relu,
        slope => Activation::LeakyRelu(slope),
    }
}

/// `vectors` are the bias, and a batch norm's mean, variance, weight and bias.
pub fn make_epilogue(vectors: &[Option<TorchTensor>; 5], epsilon: f64, negative_slope: f64) -> Result<Epilogue<'_>> {
    let [bias, mean, variance, scale, shift] = vectors;
    Ok(Epilogue {
        bias: view_optional(bias)?,
        mean: view_optional(mean)?,
        variance: view_optional(variance)?,
        epsilon,
        scale: view_optional(scale)?,
        shift: view_optional(shift)?,
        residual: None,
        activation: make_activation(negative_slope),
    })
}

fn make_sample_norm(batch: SymInt, groups: i64, epsilon: f64) -> Result<SampleNorm> {
    Ok(SampleNorm { sample_count: to_usize("batch", batch)?, group_count: to_usize("groups", groups)?, epsilon })
}

fn convolve(
    features: &TorchTensor,
    weight: &TorchTensor,
    map: &TensorList,
    groups: i64,
    epilogue: &Epilogue,
) -> Result<TorchTensor> {
    let torch = TorchContext::for_list("map", map)?;
    let (map, groups) = (torch.import_map(map)?, to_usize("groups", groups)?);
    torch.export(ops::grouped_conv(torch.context(), features.view()?, weight.view()?, &map, groups, epilogue)?)
}

operators! {
    fn conv(
        features: TorchTensor,
        weight: TorchTensor,
        map: TensorList,
        bias: Option<TorchTensor> = "None",
        groups: i64 = "1",
    ) -> TorchTensor {
        convolve(&features, &weight, &map, groups, &Epilogue { bias: view_optional(&bias)?, ..Default::default() })
    }

    fn fused_conv(
        features: TorchTensor,
        weight: TorchTensor,
        map: TensorList,
        bias: Option<TorchTensor> = "None",
        mean: Option<TorchTensor> = "None",
        variance: Option<TorchTensor> = "None",
        scale: Option<TorchTensor> = "None",
        shift: Option<TorchTensor> = "None",
        epsilon: f64 = "0.",
        negative_slope: f64 = "1.",
        residual: Option<TorchTensor> = "None",
        groups: i64 = "1",
    ) -> TorchTensor {
        let vectors = [bias, mean, variance, scale, shift];
        let residual = view_optional(&residual)?;
        let epilogue = Epilogue { residual, ..make_epilogue(&vectors, epsilon, negative_slope)? };
        convolve(&features, &weight, &map, groups, &epilogue)
    }

    fn conv_input_gradient(
        gradient: TorchTensor,
        weight: TorchTensor,
        map: TensorList,
        backward: TensorList,
        groups: i64 = "1",
    ) -> TorchTensor {
        let torch = TorchContext::for_list("map", &map)?;
        let (backward, groups) = (torch.import_backward(&backward, &map)?, to_usize("groups", groups)?);
        let (gradient, weight) = (gradient.view()?, weight.view()?);
        torch.export(ops::grouped_conv_input_gradient(torch.context(), gradient, weight, &backward, groups)?)
    }

    fn conv_weight_gradient(
        gradient: TorchTensor,
        features: TorchTensor,
        map: TensorList,
        backward: TensorList,
        kernel: Vec<SymInt>,
        wide: bool = "False",
        groups: i64 = "1",
    ) -> TorchTensor {
        let (torch, kernel) = (TorchContext::for_list("map", &map)?, to_usize_vec("kernel", &kernel)?);
        let backward = torch.import_backward(&backward, &map)?;
        let (gradient, features, groups) = (gradient.view()?, features.view()?, to_usize("groups", groups)?);
        let dtype = if wide { gradient.dtype().accumulator() } else { gradient.dtype() };
        let flat = ops::grouped_conv_weight_gradient(torch.context(), gradient, features, &backward, groups, dtype)?;
        let shape = [&flat.shape()[..1], &kernel, &flat.shape()[2..]].concat();
        let kernel_error = |_| Error::argument("kernel", format!("{} taps", backward.taps()), format!("{kernel:?}"));
        torch.export(flat.reshape(&shape).map_err(kernel_error)?)
    }

    fn sum_rows(matrix: TorchTensor) -> TorchTensor {
        TorchContext::run_and_export(&matrix, |context| ops::sum_rows(context, matrix.view()?))
    }

    fn pool(features: TorchTensor, map: TensorList, reduce: String) -> TorchTensor {
        let torch = TorchContext::for_list("map", &map)?;
        let reduce = if reduce == FIRST_MAX { Reduce::Max } else { reduce.parse()? };
        torch.export(ops::pool(torch.context(), features.view()?, &torch.import_map(&map)?, reduce)?)
    }

    fn pool_gradient(
        gradient: TorchTensor,
        features: TorchTensor,
        pooled: TorchTensor,
        map: TensorList,
        backward: TensorList,
        reduce: String,
    ) -> TorchTensor {
        let torch = TorchContext::for_list("map", &map)?;
        let (gradient, features, pooled) = (gradient.view()?, features.view()?, pooled.view()?);
        let (backward, map) = (torch.import_backward(&backward, &map)?, torch.import_map(&map)?);
        torch.export(match reduce.as_str() {
            FIRST_MAX => ops::first_max_pool_gradient(torch.context(), gradient, features, &map, &backward),
            name => ops::pool_gradient(torch.context(), gradient, features, pooled, &map, &backward, name.parse()?),
        }?)
    }

    fn gather(source: TorchTensor, index: TorchTensor) -> TorchTensor {
        TorchContext::run_and_export(&source, |context| ops::gather(context, source.view()?, index.view()?))
    }

    fn scatter_add(target: TorchTensor, source: TorchTensor, index: TorchTensor) -> TorchTensor {
        TorchContext::run_and_export(&target, |context| {
            let mut output = target.view()?.copy_to(context)?;
            ops::scatter_add(context, source.view()?, index.view()?, output.erased_mut()?)?;
            Ok(output)
        })
    }

    fn scatter(source: TorchTensor, index: TorchTensor, rows: SymInt, reduce: String) -> TorchTensor {
        let (rows, reduce) = (to_usize("rows", rows)?, reduce.parse()?);
        TorchContext::run_and_export(&source, |context| {
            ops::scatter(context, source.view()?, index.view()?, rows, reduce)
        })
    }

    fn scatter_gradient(
        gradient: TorchTensor,
        source: TorchTensor,
        index: TorchTensor,
        reduced: TorchTensor,
        reduce: String,
    ) -> TorchTensor {
        let (source, index, reduced, reduce) = (source.view()?, index.view()?, reduced.view()?, reduce.parse()?);
        TorchContext::run_and_export(&gradient, |context| {
            ops::scatter_gradient(context, gradient.view()?, source, index, reduced, reduce)
        })
    }

    fn interpolate(features: TorchTensor, index: TorchTensor, weights: TorchTensor) -> TorchTensor {
        TorchContext::run_and_export(&features, |context| {
            ops::interpolate(context, features.view()?, index.view()?, weights.view()?)
        })
    }

    fn interpolate_gradient(
        gradient: TorchTensor,
        index: TorchTensor,
        weights: TorchTensor,
        rows: SymInt,
    ) -> TorchTensor {
        let rows = to_usize("rows", rows)?;
        TorchContext::run_and_export(&gradient, |context| {
            ops::interpolate_gradient(context, gradient.view()?, index.view()?, weights.view()?, rows)
        })
    }

    fn normalize_samples(
        features: TorchTensor,
        index: TorchTensor,
        batch: SymInt,
        groups: i64,
        epsilon: f64,
    ) -> TorchTensor {
        let norm = make_sample_norm(batch, groups, epsilon)?;
        TorchContext::run_and_export(&features, |context| {
            ops::normalize_samples(context, features.view()?, index.view()?, norm)
        })
    }

    fn normalize_samples_gradient(
        gradient: TorchTensor,
        features: TorchTensor,
        index: TorchTensor,
        batch: SymInt,
        groups: i64,
        epsilon: f64,
    ) -> TorchTensor {
        let norm = make_sample_norm(batch, groups, epsilon)?;
        TorchContext::run_and_export(&features, |context| {
            ops::normalize_samples_gradient(context, gradient.view()?, features.view()?, index.view()?, norm)
        })
    }

    fn to_dense(
        features: TorchTensor,
        sites: TensorList,
        batch: SymInt,
        shape: Vec<SymInt>,
        channels_first: bool,
    ) -> TorchTensor {
        let torch = TorchContext::for_list("sites", &sites)?;
        let (sites, batch, shape) =
            (torch.import_sites("sites", &sites)?, to_usize("batch", batch)?, to_usize_vec("shape", &shape)?);
        if batch != sites.batch() || shape != sites.shape() {
            let (expected, actual) = (format!("those of {sites:?}"), format!("{batch} and {shape:?}"));
            return Err(Error::argument("batch and shape", expected, actual));
        }
        torch.export(ops::to_dense(torch.context(), features.view()?, &sites, channels_first)?)
    }

    fn sample_dense(dense: TorchTensor, sites: TensorList) -> TorchTensor {
        let torch = TorchContext::for_list("sites", &sites)?;
        torch.export(ops::sample_dense(torch.context(), dense.view()?, &torch.import_sites("sites", &sites)?)?)
    }
}
