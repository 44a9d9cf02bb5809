//! Parameters and running statistics, and the layers that behave differently during training.

use std::sync::Arc;

use super::{Layer, Network, Node, Norm};
use crate::{
    base::{DType, Device, Result, require},
    tensor::{Tensor, check::arg},
};

/// A batch norm that a [`Trainer`](crate::net::Trainer) computes from the statistics of each batch.
#[derive(Clone, Debug, Default)]
pub struct BatchNorm {
    /// Its vectors. The mean and the variance are both [running statistics](Network::add_statistic), or both absent.
    pub norm: Norm,
    /// The weight of each batch in the running statistics, from 0 to 1. `None` selects a cumulative average, and
    /// requires `batch_count`.
    pub momentum: Option<f64>,
    /// A statistic of one int64, which each training pass increments. It requires running statistics.
    pub batch_count: Option<Tensor>,
}

impl Network {
    /// Declares a parameter with the host tensor `values`, and returns the tensor that layers must be passed in order
    /// to use it. Several layers may share it.
    ///
    /// An [`Engine`](crate::Engine) uses `values`. A [`Trainer`](crate::net::Trainer) instead reads a tensor of that
    /// shape and dtype from its caller, and returns its gradient. Every tensor that is not declared is a constant.
    pub fn add_parameter(&mut self, name: &str, values: Tensor) -> Result<Tensor> {
        let tensor = self.insert_named_tensor(name, values)?;
        self.declare_tensor(name, false).inspect_err(|_| drop(self.tensors.remove(name))).map(|()| tensor)
    }

    /// As [`Network::add_parameter`], for a tensor that a [batch norm](Self::batch_norm) updates: a running mean, a
    /// running variance or a batch count. It has no gradient.
    pub fn add_statistic(&mut self, name: &str, values: Tensor) -> Result<Tensor> {
        let tensor = self.insert_named_tensor(name, values)?;
        self.declare_tensor(name, true).inspect_err(|_| drop(self.tensors.remove(name))).map(|()| tensor)
    }

    /// The name and the values of each parameter, in the order in which they were added.
    pub fn get_parameters(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.graph.parameters.iter().map(|name| self.get_declared_tensor(name))
    }

    /// The name and the values of each statistic, in the order in which they were added.
    pub fn get_statistics(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.graph.statistics.iter().map(|name| self.get_declared_tensor(name))
    }

    /// Replaces the values of the parameter or statistic `name` by a host tensor of the same shape and dtype. Layers
    /// that are added afterwards must be passed the result in order to use it.
    pub fn set_values(&mut self, name: &str, values: Tensor) -> Result<Tensor> {
        require!(self.is_declared(name), "name", "the name of a parameter or a statistic", "{name:?}");
        let previous = self.tensors.get(name)?.erased();
        arg(name, values.erased()).like(previous)?.shape(previous.shape())?;
        self.tensors.insert(name, values);
        self.tensors.get(name).cloned()
    }

    /// A batch norm. In [`Mode::Train`](crate::net::Mode::Train) it normalizes by the statistics of all rows, and
    /// updates its running statistics. Otherwise it equals [`Network::norm`], if it has running statistics. An engine
    /// requires them.
    pub fn batch_norm(&mut self, input: Node, BatchNorm { norm, momentum, batch_count }: BatchNorm) -> Result<Node> {
        let Norm { mean, variance, epsilon, scale, shift } = norm;
        let tensors =
            [("mean", mean), ("variance", variance), ("scale", scale), ("shift", shift), ("batch_count", batch_count)];
        self.add_layer_with_tensors(tensors, |[mean, variance, scale, shift, batch_count]| Layer::BatchNorm {
            input,
            mean,
            variance,
            epsilon,
            scale,
            shift,
            momentum,
            batch_count,
        })
    }

    /// In [`Mode::Train`](crate::net::Mode::Train), replaces each value by zero with `probability`, and divides the
    /// others by `1 - probability`. Otherwise it is the identity.
    pub fn dropout(&mut self, input: Node, probability: f64) -> Result<Node> {
        self.add_layer(Layer::Dropout { input, probability })
    }

    /// The values of `input`, through which no gradient flows.
    pub fn detach(&mut self, input: Node) -> Result<Node> {
        self.add_layer(Layer::Detach { input })
    }

    fn get_declared_tensor<'a>(&'a self, name: &'a str) -> (&'a str, &'a Tensor) {
        (name, self.tensors.get(name).expect("a declared tensor is never removed"))
    }

    pub(super) fn is_declared(&self, name: &str) -> bool {
        self.graph.parameters.iter().chain(&self.graph.statistics).any(|declared| declared == name)
    }

    fn insert_named_tensor(&mut self, name: &str, values: Tensor) -> Result<Tensor> {
        let is_unique = self.tensors.iter().all(|(key, _)| key != name);
        require!(is_unique && !name.contains('\0'), "name", "a name that no other tensor has, without NUL", "{name:?}");
        self.tensors.insert(name, values);
        self.tensors.get(name).cloned()
    }

    /// Validates the existing tensor `name`, and appends it to the statistics or to the parameters.
    pub(super) fn declare_tensor(&mut self, name: &str, is_statistic: bool) -> Result<()> {
        require!(!self.is_declared(name), "name", "a tensor that is declared once", "{name:?}");
        let tensor = self.tensors.get(name)?;
        let (element_count, is_batch_count) = (tensor.layout().len(), is_statistic && tensor.dtype() == DType::I64);
        arg(name, tensor.erased()).on(Device::Cpu)?.dtype_in(if is_batch_count {
            &[DType::I64]
        } else {
            DType::FLOATS
        })?;
        require!(element_count > 0, "{name}", "at least one element", "shape {:?}", tensor.shape());
        require!(!is_batch_count || element_count == 1, "{name}", "one int64", "shape {:?}", tensor.shape());
        if is_statistic { &mut self.graph.statistics } else { &mut self.graph.parameters }.push(name.into());
        Ok(())
    }

    /// Returns the name of the parameter or statistic that `tensor` is, if any. A view of one is an error, since it
    /// would silently be a constant.
    pub(super) fn find_declared_name(&self, tensor: &Tensor) -> Result<Option<String>> {
        let Some(name) = tensor.name().filter(|name| self.is_declared(name)) else { return Ok(None) };
        let declared = self.tensors.get(name)?;
        let is_same = Arc::ptr_eq(&declared.storage, &tensor.storage)
            && declared.as_ptr() == tensor.as_ptr()
            && declared.layout() == tensor.layout();
        require!(is_same, "{name}", "the tensor that was returned for this name", "a view, or another one: {tensor}");
        Ok(Some(name.into()))
    }

    /// Checks the keys of a batch norm's running mean, running variance and batch count, for features of `dtype`.
    pub(super) fn check_running_statistics(
        &self,
        keys: [&Option<String>; 3],
        momentum: Option<f64>,
        dtype: DType,
    ) -> Result<()> {
        for key in keys.into_iter().flatten() {
            require!(self.graph.statistics.contains(key), "{key}", "a result of `add_statistic`", "another tensor");
        }
        let get_dtype = |key: &Option<String>| key.as_ref().map(|key| self.get_declared_tensor(key).1.dtype());
        let dtypes @ [mean, variance, batch_count] = keys.map(get_dtype);
        let is_valid = mean == variance
            && batch_count.is_none_or(|dtype| dtype == DType::I64 && mean.is_some())
            && (mean.is_none() || keys[0] != keys[1]);
        let expected = "a distinct mean and variance of one dtype with an optional int64 batch count, or none";
        require!(is_valid, "statistics", "{expected}", "{keys:?} of {dtypes:?}");
        let (expected, actual) = (dtype.accumulator(), mean.unwrap_or(dtype));
        require!(actual.accumulator() == expected, "statistics", "a dtype that accumulates in {expected}", "{actual}");
        require!(momentum.is_none_or(|momentum| (0.0..=1.0).contains(&momentum)), "momentum", "0 to 1", "{momentum:?}");
        let has_weight = mean.is_none() || momentum.is_some() || batch_count.is_some();
        require!(has_weight, "momentum", "a number, or a batch count", "neither");
        Ok(())
    }
}
