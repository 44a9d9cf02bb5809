//! The native calls of eager layers, which bypass the dispatcher and keep sites and maps unpacked.
//!
//! Every function returns `None` if torch must intercept the operators: see [`DispatcherBypass`]. The layer then falls
//! back to them, so new sites are returned with their tensor list, and a map exports its list on demand.

use std::borrow::Cow;

use pyo3::prelude::*;
use sparsevox::{BackwardMap, DType, KernelMap, Parts, Result, Sites, Tensor, TensorView, gpu::Stream, ops};

use super::{
    abi::{pyobject::DispatcherBypass, tensor::TorchTensor},
    bypass::{Object, run_detached, some_or_fallback},
    context::TorchContext,
    fence::PyFence,
    operators::{
        features::{make_activation, make_epilogue, view_optional},
        maps::{self, GeometryTuple},
        norm,
    },
    parts::TensorList,
};
use crate::error::to_exception;

/// Sites or a map, with the stream that they were created on.
struct StreamBound<T> {
    value: T,
    stream: Option<Stream>,
}

impl<T: Clone> StreamBound<T> {
    fn new(torch: &TorchContext, value: T) -> Self {
        Self { value, stream: torch.current_stream().cloned() }
    }

    /// The value for torch's current stream. The caller has ordered that stream after the value's [`PyFence`].
    fn bind_to_stream(
        &self,
        torch: &TorchContext,
        to_parts: fn(&T) -> Parts,
        from_parts: unsafe fn(Parts) -> Result<T>,
    ) -> Result<Cow<'_, T>> {
        if self.stream.as_ref() == torch.current_stream() {
            return Ok(Cow::Borrowed(&self.value));
        }
        let mut parts = to_parts(&self.value);
        for tensor in &mut parts.tensors {
            // SAFETY: the clone keeps the memory alive.
            *tensor = unsafe { torch.wrap_foreign(tensor.erased(), tensor.clone()) };
        }
        // SAFETY: these parts come from `to_parts`. Python may have altered their buffers, so results may be
        // uninitialized, which torch's tensors allow: see `TorchContext::unpack`.
        unsafe { from_parts(parts) }.map(Cow::Owned)
    }
}

/// Validated and indexed coordinates.
#[pyclass(frozen, name = "Sites", module = "sparsevox._native")]
struct PySites(StreamBound<Sites>);

impl PySites {
    fn bind_to_stream(&self, torch: &TorchContext) -> Result<Cow<'_, Sites>> {
        self.0.bind_to_stream(torch, Sites::to_parts, Sites::from_parts)
    }

    fn export(torch: &TorchContext, sites: Sites) -> Result<(TensorList, Self)> {
        Ok((torch.export_sites(&sites)?, Self(StreamBound::new(torch, sites))))
    }
}

fn extract_list(py: Python, parts: &[Bound<PyAny>]) -> Option<TensorList> {
    let bypass = DispatcherBypass::get_if_allowed(py)?;
    parts.iter().map(|part| bypass.extract_tensor(part)).collect()
}

#[pymethods]
impl PySites {
    /// The operator `sites`.
    #[staticmethod]
    fn build(indices: Object, batch: Object, shape: Object, strict: bool) -> PyResult<Option<(TensorList, Self)>> {
        let py = indices.py();
        let indices =
            some_or_fallback!(DispatcherBypass::get_if_allowed(py).and_then(|bypass| bypass.extract_tensor(indices)));
        let (batch, shape): (usize, Vec<usize>) = some_or_fallback!(batch.extract().ok().zip(shape.extract().ok()));
        run_detached(py, "sites", || {
            let torch = TorchContext::for_tensor(&indices)?;
            Self::export(&torch, maps::build_sites(&torch, &indices, batch, &shape, strict)?)
        })
    }

    /// The sites of an operator's list.
    #[staticmethod]
    fn from_parts(py: Python, parts: Vec<Bound<PyAny>>) -> PyResult<Option<Self>> {
        let parts = some_or_fallback!(extract_list(py, &parts));
        run_detached(py, "sites", || {
            let torch = TorchContext::for_list("sites", &parts)?;
            Ok(Self(StreamBound::new(&torch, torch.import_sites("sites", &parts)?)))
        })
    }

    /// The minimum and the maximum of each column of the int32 `coords`.
    #[staticmethod]
    fn compute_bounds(coords: Object) -> PyResult<Option<[Vec<i32>; 2]>> {
        let py = coords.py();
        let coords =
            some_or_fallback!(DispatcherBypass::get_if_allowed(py).and_then(|bypass| bypass.extract_tensor(coords)));
        run_detached(py, "sites", || {
            sparsevox::compute_bounds(TorchContext::for_tensor(&coords)?.context(), coords.view()?.typed()?)
        })
    }

    /// [`Self::compute_bounds`] of these sites.
    fn compute_own_bounds(&self, py: Python) -> PyResult<Option<[Vec<i32>; 2]>> {
        some_or_fallback!(DispatcherBypass::get_if_allowed(py));
        run_detached(py, "sites", || {
            let torch = TorchContext::new(self.0.value.device())?;
            sparsevox::compute_bounds(torch.context(), self.bind_to_stream(&torch)?.coords().view()?)
        })
    }

    /// Whether any two rows share a site.
    fn has_duplicates(&self) -> bool {
        self.0.value.has_duplicates()
    }

    /// Whether `indices` holds these coordinates. Only contiguous CPU tensors are compared here.
    fn has_coordinates(&self, indices: Object) -> Option<bool> {
        let indices = DispatcherBypass::get_if_allowed(indices.py())?.extract_tensor(indices)?;
        let (indices, coordinates) = (indices.view().ok()?.typed::<i32>().ok()?, self.0.value.coords());
        Some(indices.as_slice().ok()? == coordinates.as_slice::<i32>().ok()? && indices.shape() == coordinates.shape())
    }

    /// The map to the sites that `geometry` produces. Unless it is submanifold, also those sites and their shape.
    #[allow(clippy::type_complexity)]
    fn build_map(
        &self,
        geometry: Object,
        row_bytes: usize,
    ) -> PyResult<Option<(PyKernelMap, Option<((TensorList, Self), Vec<usize>)>)>> {
        let py = geometry.py();
        let geometry: GeometryTuple =
            some_or_fallback!(DispatcherBypass::get_if_allowed(py).and(geometry.extract().ok()));
        run_detached(py, "kernel_map", || {
            let (torch, geometry) =
                (TorchContext::new(self.0.value.device())?, maps::parse_geometry_tuple(geometry, false)?);
            let input = self.bind_to_stream(&torch)?;
            let output = input.convolved(torch.context(), &geometry)?;
            let map = KernelMap::tuned(torch.context(), &input, &output, &geometry, row_bytes)?;
            let shape = (!geometry.is_submanifold()).then(|| output.shape());
            let target = shape.map(|shape| Self::export(&torch, output).map(|sites| (sites, shape)));
            Ok((PyKernelMap::new(&torch, map), target.transpose()?))
        })
    }

    /// The map from these sites to `target`. If `is_inverse`, that is the input of a layer with this geometry.
    fn build_map_to(
        &self,
        target: &Self,
        geometry: Object,
        is_inverse: bool,
        row_bytes: usize,
    ) -> PyResult<Option<PyKernelMap>> {
        let py = geometry.py();
        let geometry: GeometryTuple =
            some_or_fallback!(DispatcherBypass::get_if_allowed(py).and(geometry.extract().ok()));
        some_or_fallback!((self.0.value.device() == target.0.value.device()).then_some(()));
        run_detached(py, "kernel_map", || {
            let (torch, geometry) =
                (TorchContext::new(self.0.value.device())?, maps::parse_geometry_tuple(geometry, is_inverse)?);
            let (input, output) = (self.bind_to_stream(&torch)?, target.bind_to_stream(&torch)?);
            Ok(PyKernelMap::new(&torch, KernelMap::tuned(torch.context(), &input, &output, &geometry, row_bytes)?))
        })
    }
}

/// Returns the torch tensors that own the memory of `parts`.
fn clone_owners(parts: &Parts) -> PyResult<TensorList> {
    let owners = parts.tensors.iter().filter_map(Tensor::owner::<TorchTensor>);
    owners.map(TorchTensor::try_clone).collect::<Result<_>>().map_err(to_exception)
}

/// A backward map.
#[pyclass(frozen, name = "BackwardMap", module = "sparsevox._native")]
struct PyBackwardMap(StreamBound<BackwardMap>);

#[pymethods]
impl PyBackwardMap {
    /// The tensors that own the memory which it does not share with its kernel map, and possibly others.
    fn get_buffers(&self) -> PyResult<TensorList> {
        clone_owners(&self.0.value.to_parts())
    }
}

/// A kernel map.
#[pyclass(frozen, name = "KernelMap", module = "sparsevox._native")]
struct PyKernelMap(StreamBound<KernelMap>);

impl PyKernelMap {
    fn new(torch: &TorchContext, map: KernelMap) -> Self {
        Self(StreamBound::new(torch, map))
    }

    fn get_context(&self) -> Result<TorchContext> {
        TorchContext::new(self.0.value.device())
    }

    fn bind_to_stream(&self, torch: &TorchContext) -> Result<Cow<'_, KernelMap>> {
        self.0.bind_to_stream(torch, KernelMap::to_parts, KernelMap::from_parts)
    }
}

/// Whether `weight` must be rounded to the dtype of `features`. `None` means that only torch can cast it.
fn needs_rounding(features: &TorchTensor, weight: &TorchTensor) -> Option<bool> {
    match [features, weight].map(|tensor| tensor.dtype().ok()) {
        [Some(DType::F16 | DType::BF16), Some(DType::F32)] => Some(true),
        [features, weight] => (features == weight).then_some(false),
    }
}

/// The layout of a `[taps, in, out]` kernel: the sizes that split its first axis, and the permutation that then gives
/// `[out, *kernel, in]`.
#[derive(FromPyObject)]
struct TapOrder(Vec<usize>, Vec<usize>);

impl TapOrder {
    /// Returns `weight` as `[out, *kernel, in]`, or `None` if its shape or strides do not allow that.
    fn view_weight<'a>(order: Option<&Self>, weight: &'a TorchTensor) -> Option<TensorView<'a>> {
        let weight = weight.view().ok()?;
        let Some(Self(sizes, axes)) = order else { return Some(weight) };
        weight.reshape(&[sizes, weight.shape().get(1..)?].concat()).ok()?.permute(axes).ok()
    }

    /// The inverse of the permutation.
    fn invert_axes(&self) -> Vec<usize> {
        let mut axes = Vec::from_iter(0..self.1.len());
        axes.sort_unstable_by_key(|&axis| self.1[axis]);
        axes
    }
}

/// A batch norm's mean, variance, weight, bias and epsilon, and a negative slope.
type EpilogueArgs<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyAny>, f64, f64);

#[pymethods]
impl PyKernelMap {
    /// The map of an operator's list.
    #[staticmethod]
    fn from_parts(py: Python, parts: Vec<Bound<PyAny>>) -> PyResult<Option<Self>> {
        let parts = some_or_fallback!(extract_list(py, &parts));
        run_detached(py, "kernel_map", || {
            let torch = TorchContext::for_list("map", &parts)?;
            Ok(Self::new(&torch, torch.import_map(&parts)?))
        })
    }

    /// The tensors that own its memory, if a native call built it.
    fn get_buffers(&self) -> PyResult<TensorList> {
        clone_owners(&self.0.value.to_parts())
    }

    /// The list that the operators take. It shares the memory of a map that a native call built.
    fn export_parts(&self) -> PyResult<TensorList> {
        self.get_context().and_then(|torch| torch.export_map(&self.0.value)).map_err(to_exception)
    }

    /// The operator `backward_map`.
    fn build_backward(&self, py: Python) -> PyResult<Option<PyBackwardMap>> {
        some_or_fallback!(DispatcherBypass::get_if_allowed(py));
        run_detached(py, "backward_map", || {
            let torch = self.get_context()?;
            Ok(PyBackwardMap(StreamBound::new(
                &torch,
                BackwardMap::new(torch.context(), &*self.bind_to_stream(&torch)?)?,
            )))
        })
    }

    /// The operator `conv`, or with `epilogue` `fused_conv`. If `is_autocast`, a float32 weight is rounded first.
    #[allow(clippy::too_many_arguments)]
    #[pyo3(signature = (features, weight, bias, groups, is_autocast, order, epilogue=None, /))]
    fn conv(
        &self,
        features: Object,
        weight: Object,
        bias: Object,
        groups: usize,
        is_autocast: bool,
        order: Option<TapOrder>,
        epilogue: Option<EpilogueArgs>,
    ) -> PyResult<Option<TorchTensor>> {
        let py = features.py();
        let bypass = some_or_fallback!(DispatcherBypass::get_if_allowed(py));
        let (features, weight) =
            (some_or_fallback!(bypass.extract_tensor(features)), some_or_fallback!(bypass.extract_strided(weight)));
        let rounds_weight = is_autocast && some_or_fallback!(needs_rounding(&features, &weight));
        let weight = some_or_fallback!(TapOrder::view_weight(order.as_ref(), &weight));
        let (mut vectors, mut scalars) =
            ([some_or_fallback!(bypass.extract_optional(bias)), None, None, None, None], (0.0, 1.0));
        if let Some((mean, variance, scale, shift, epsilon, slope)) = &epilogue {
            for (vector, object) in vectors[1..].iter_mut().zip([mean, variance, scale, shift]) {
                *vector = some_or_fallback!(bypass.extract_optional(object));
            }
            scalars = (*epsilon, *slope);
        }
        run_detached(py, if epilogue.is_some() { "fused_conv" } else { "conv" }, || {
            let torch = self.get_context()?;
            let (context, features) = (torch.context(), features.view()?);
            let rounded = rounds_weight.then(|| ops::round_weight(context, weight, features.dtype())).transpose()?;
            let (weight, map) = (rounded.as_ref().map_or(weight, Tensor::erased), self.bind_to_stream(&torch)?);
            let epilogue = make_epilogue(&vectors, scalars.0, scalars.1)?;
            torch.export(ops::grouped_conv(context, features, weight, &map, groups, &epilogue)?)
        })
    }

    /// The gradients of [`PyKernelMap::conv`]'s features, weight and bias, where `needs_grad` is true.
    #[allow(clippy::type_complexity, clippy::too_many_arguments)]
    #[pyo3(signature = (backward, gradient, features, weight, groups, order, needs_grad, /))]
    fn compute_conv_gradients(
        &self,
        backward: &PyBackwardMap,
        gradient: Object,
        features: Object,
        weight: Object,
        groups: usize,
        order: Option<TapOrder>,
        needs_grad: (bool, bool, bool),
    ) -> PyResult<Option<(Option<TorchTensor>, Option<TorchTensor>, Option<TorchTensor>)>> {
        let py = gradient.py();
        let bypass = some_or_fallback!(DispatcherBypass::get_if_allowed(py));
        let gradient = some_or_fallback!(bypass.extract_tensor(gradient));
        let [features, stored] = some_or_fallback!(bypass.extract_all_strided([features, weight]));
        let rounds_weight = some_or_fallback!(needs_rounding(&features, &stored));
        let weight = some_or_fallback!(TapOrder::view_weight(order.as_ref(), &stored));
        run_detached(py, "conv", || {
            let torch = self.get_context()?;
            let (context, backward) =
                (torch.context(), backward.0.bind_to_stream(&torch, BackwardMap::to_parts, BackwardMap::from_parts)?);
            let (gradient, features) = (gradient.view()?, features.view()?);
            let contiguous = (!gradient.layout().is_contiguous()).then(|| gradient.copy_to(context)).transpose()?;
            let gradient = contiguous.as_ref().map_or(gradient, Tensor::erased);
            let compute_grad_features = || {
                let op = if rounds_weight { ops::mixed_conv_input_gradient } else { ops::grouped_conv_input_gradient };
                torch.export(op(context, gradient, weight, &backward, groups)?)
            };
            let compute_grad_weight = || {
                let flat =
                    ops::grouped_conv_weight_gradient(context, gradient, features, &backward, groups, weight.dtype())?;
                let Some(order) = &order else { return torch.export(flat.reshape(weight.shape())?) };
                let permuted = flat.erased().reshape(weight.shape())?.permute(&order.invert_axes())?;
                torch.export(permuted.copy_to(context)?.reshape(stored.view()?.shape())?)
            };
            let compute_grad_bias = || torch.export(ops::sum_rows(context, gradient)?);
            // The weight gradient's partial sums are freed before the features' gradient is allocated.
            let grad_weight = needs_grad.1.then(compute_grad_weight).transpose()?;
            Ok((
                needs_grad.0.then(compute_grad_features).transpose()?,
                grad_weight,
                needs_grad.2.then(compute_grad_bias).transpose()?,
            ))
        })
    }
}

/// A batch norm's running mean, variance, count of batches and momentum.
type RunningArgs<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyAny>, Option<f64>);

/// The operator `batch_norm`, which also updates the running statistics if there are any.
#[pyfunction(signature = (features, scale, shift, settings, /))]
fn batch_norm(
    features: Object,
    scale: Object,
    shift: Object,
    settings: (f64, bool, Option<RunningArgs>),
) -> PyResult<Option<(TorchTensor, TorchTensor)>> {
    let (py, (epsilon, relu, running)) = (features.py(), settings);
    let bypass = some_or_fallback!(DispatcherBypass::get_if_allowed(py));
    let features = some_or_fallback!(bypass.extract_strided(features));
    let affine = [some_or_fallback!(bypass.extract_optional(scale)), some_or_fallback!(bypass.extract_optional(shift))];
    let running_tensors = match running {
        Some((mean, variance, batches, momentum)) => {
            Some((some_or_fallback!(bypass.extract_all_strided([&mean, &variance, &batches])), momentum))
        }
        None => None,
    };
    run_detached(py, "batch_norm", || norm::normalize(&features, &affine, epsilon, relu, running_tensors.as_ref()))
}

/// A batch norm in eval mode and a leaky ReLU, without a gradient.
#[pyfunction(signature = (features, epilogue, /))]
fn frozen_batch_norm(features: Object, epilogue: EpilogueArgs) -> PyResult<Option<TorchTensor>> {
    let (py, (mean, variance, scale, shift, epsilon, slope)) = (features.py(), epilogue);
    let bypass = some_or_fallback!(DispatcherBypass::get_if_allowed(py));
    let features = some_or_fallback!(bypass.extract_tensor(features));
    let [mean, variance] = some_or_fallback!(bypass.extract_all_strided([&mean, &variance]));
    let affine =
        [some_or_fallback!(bypass.extract_optional(&scale)), some_or_fallback!(bypass.extract_optional(&shift))];
    run_detached(py, "batch_norm", || {
        let (scale, shift) = (view_optional(&affine[0])?, view_optional(&affine[1])?);
        let (frozen, activation) = (Some([mean.view()?, variance.view()?]), make_activation(slope));
        let normalization = ops::FusedNormalization { scale, shift, epsilon, frozen, activation, ..Default::default() };
        let torch = TorchContext::for_tensor(&features)?;
        torch.export(ops::fused_batch_norm(torch.context(), features.view()?, &normalization)?.0)
    })
}

/// The operator `batch_norm_gradient`.
#[pyfunction(signature = (gradient, features, statistics, relu, /))]
fn batch_norm_gradient(
    gradient: Object,
    features: Object,
    statistics: Object,
    relu: bool,
) -> PyResult<Option<(TorchTensor, TorchTensor, TorchTensor)>> {
    let bypass = some_or_fallback!(DispatcherBypass::get_if_allowed(gradient.py()));
    let [features, statistics] = some_or_fallback!(bypass.extract_all_strided([features, statistics]));
    let tensors = [some_or_fallback!(bypass.extract_tensor(gradient)), features, statistics];
    run_detached(gradient.py(), "batch_norm_gradient", || norm::compute_gradients(&tensors, relu))
}

/// Adds the classes and functions to the module.
pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(batch_norm, module)?)?;
    module.add_function(wrap_pyfunction!(batch_norm_gradient, module)?)?;
    module.add_function(wrap_pyfunction!(frozen_batch_norm, module)?)?;
    module.add_class::<PyFence>()?;
    module.add_class::<PyBackwardMap>()?;
    module.add_class::<PySites>()?;
    module.add_class::<PyKernelMap>()
}
