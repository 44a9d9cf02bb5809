//! The translation of each of libspconv's ONNX nodes into layers.

use rten_onnx::onnx::{NodeProto, TensorProto};
use rustc_hash::FxHashMap;

use super::{
    OnnxOptions, PointwiseLayout,
    decode::{Attributes, decode_initializer},
};
use crate::{
    base::{Error, Result, require},
    graph::{Form, Network, Node, Quantization, View},
    launch::Context,
    map::Geometry,
    ops::{Activation, Precision},
    tensor::Tensor,
};

/// The value of an ONNX edge.
#[derive(Clone)]
pub(super) struct Value {
    node: Node,
    /// `None` for a sparse tensor.
    dense_layout: Option<DenseLayout>,
}

#[derive(Clone)]
struct DenseLayout {
    /// The shape after `views`, for `batch_size`.
    shape: Vec<usize>,
    views: Vec<View>,
    /// The batch size of the export.
    batch_size: usize,
    /// The axis that is the batch axis of the scattered tensor, unless a reshape has moved elements across it.
    batch_axis: Option<usize>,
}

pub(super) struct Importer<'a> {
    pub network: Network,
    options: &'a OnnxOptions,
    initializers: FxHashMap<&'a str, &'a TensorProto>,
    values: FxHashMap<&'a str, Value>,
    /// The input and the geometry of the last regular or transposed convolution with each `rulebook`.
    rulebooks: FxHashMap<&'a str, (Node, Geometry)>,
}

fn parse_activation(name: &str) -> Result<Activation> {
    match name {
        "" | "None" => Ok(Activation::None),
        "ReLU" => Ok(Activation::Relu),
        "Sigmoid" => Ok(Activation::Sigmoid),
        "LeakyReLU" => {
            Err(Error::argument("activation", "None, ReLU or Sigmoid", "LeakyReLU, whose slope is not stored"))
        }
        _ => Err(Error::argument("activation", "None, ReLU or Sigmoid", format!("{name:?}"))),
    }
}

fn parse_geometry(attributes: Attributes) -> Result<Geometry> {
    let kernel = attributes.get_sizes("kernel_size")?;
    let get_sizes_or = |name, default| {
        attributes.get_sizes(name).map(|sizes| if sizes.is_empty() { vec![default; kernel.len()] } else { sizes })
    };
    let (stride, padding) = (get_sizes_or("stride", 1)?, get_sizes_or("padding", 0)?);
    let geometry = if attributes.is_set("subm") {
        Geometry::submanifold(&kernel)?
    } else if attributes.is_set("transposed") {
        Geometry::transposed(&kernel, &stride, &padding)?.with_output_padding(&get_sizes_or("output_padding", 0)?)?
    } else {
        Geometry::strided(&kernel, &stride, &padding)?
    };
    geometry.with_dilation(&get_sizes_or("dilation", 1)?)
}

fn parse_quantization(attributes: Attributes) -> Result<Option<Quantization>> {
    match attributes.get_string("precision") {
        "" | "fp16" => Ok(None),
        "int8" => {
            let make_error = || Error::argument("input_dynamic_range", "a float for an int8 layer", "none");
            let input_range = attributes.get_float("input_dynamic_range").ok_or_else(make_error)?;
            let weight_ranges = attributes.get_floats("weight_dynamic_ranges").map(Vec::from);
            Ok(Some(Quantization { precision: Precision::Int8, input_range, weight_ranges }))
        }
        precision => Err(Error::argument("precision", "fp16 or int8", format!("{precision:?}"))),
    }
}

/// Returns a tensor with the shape of `weight`, `[out, .., in]`, from values in the order `[in, out]`.
fn transpose_pointwise_weight(weight: &Tensor) -> Result<Tensor> {
    let (shape, c_out) = (weight.shape(), weight.shape()[0]);
    let matrix = weight.erased().reshape(&[shape[shape.len() - 1], c_out])?;
    matrix.permute(&[1, 0])?.copy_to(Context::CPU)?.reshape(shape)
}

impl DenseLayout {
    fn reshape(&mut self, sizes: &[i64]) -> Result<()> {
        let shape = View::Reshape(sizes.into()).infer_shape(&self.shape);
        let count_elements = |shape: &[usize]| shape.iter().copied().fold(1, usize::saturating_mul);
        let is_valid = sizes.iter().all(|&size| size >= -1) && count_elements(&shape) == count_elements(&self.shape);
        require!(is_valid, "dims", "sizes for the elements of its input", "{sizes:?} for {:?}", self.shape);
        let mut sizes: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        self.batch_axis = self.batch_axis.filter(|&axis| axis == 0 && shape.first() == Some(&self.batch_size));
        if self.batch_axis.is_some() {
            sizes[0] = -1;
        }
        self.shape = shape;
        self.views.push(View::Reshape(sizes));
        Ok(())
    }

    fn permute(&mut self, axes: Vec<usize>) -> Result<()> {
        let rank = self.shape.len();
        let is_valid = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
        require!(is_valid, "dims", "a permutation of {rank} axes", "{axes:?}");
        self.batch_axis = axes.iter().position(|&axis| Some(axis) == self.batch_axis);
        let view = View::Permute(axes);
        self.shape = view.infer_shape(&self.shape);
        self.views.push(view);
        Ok(())
    }
}

impl<'a> Importer<'a> {
    pub fn new(
        network: Network,
        input_name: &'a str,
        initializers: FxHashMap<&'a str, &'a TensorProto>,
        options: &'a OnnxOptions,
    ) -> Self {
        let values = [(input_name, Value { node: network.input(), dense_layout: None })].into_iter().collect();
        Self { network, options, initializers, values, rulebooks: FxHashMap::default() }
    }

    fn get_value(&self, name: &str) -> Result<Value> {
        let make_error =
            || Error::argument("input", "the graph's input or an earlier node's output", format!("{name:?}"));
        self.values.get(name).cloned().ok_or_else(make_error)
    }

    fn get_input(&self, node: &NodeProto, index: usize) -> Result<Value> {
        require!(index < node.input.len(), "inputs", "more than {index}", "{:?}", node.input);
        self.get_value(&node.input[index])
    }

    fn get_sparse_input(&self, node: &NodeProto, index: usize) -> Result<Node> {
        let value = self.get_input(node, index)?;
        require!(value.dense_layout.is_none(), "input", "a sparse tensor", "the dense tensor {:?}", node.input[index]);
        Ok(value.node)
    }

    /// Returns `None` if `node` omits the input.
    fn get_initializer(&self, node: &NodeProto, index: usize) -> Result<Option<Tensor>> {
        let Some(name) = node.input.get(index).filter(|name| !name.is_empty()) else { return Ok(None) };
        let make_error = || Error::argument("input", "an initializer", format!("{name:?}"));
        decode_initializer(name, self.initializers.get(name.as_str()).ok_or_else(make_error)?).map(Some)
    }

    /// Whether the values of an ungrouped layer's `weight` are in the order `[in, out]`.
    fn is_stored_transposed(&self, attributes: Attributes, weight: &Tensor) -> Result<bool> {
        let &[c_out, ref kernel @ .., c_in] = weight.shape() else { return Ok(false) };
        let are_all = |sizes: &[usize], expected| sizes.iter().all(|&size| size == expected);
        let keeps_sites = attributes.is_set("subm")
            || (are_all(&attributes.get_sizes("stride")?, 1) && are_all(&attributes.get_sizes("padding")?, 0));
        if !(are_all(kernel, 1) && keeps_sites && c_out.min(c_in) > 1) {
            return Ok(false);
        }
        let expected = "in-out if the exporter wrote spconv 2's parameter unchanged, or out-in if it permuted a \
                        [*kernel, in, out] parameter, since the file does not record the order of a pointwise weight";
        let make_error = || Error::argument("pointwise_layout (--pointwise-layout)", expected, "none");
        Ok(self.options.pointwise_layout.ok_or_else(make_error)? == PointwiseLayout::InOut)
    }

    fn add_convolution(&mut self, node: &'a NodeProto) -> Result<Node> {
        let (attributes, input) = (Attributes(node), self.get_sparse_input(node, 0)?);
        let weight = self.get_initializer(node, 1)?.ok_or_else(|| Error::argument("inputs", "a weight", "none"))?;
        let (bias, rulebook) = (self.get_initializer(node, 2)?, attributes.get_string("rulebook"));
        let groups = attributes.get_integer("groups").map_or(1, |count| usize::try_from(count).unwrap_or(0));
        let is_transposed = groups == 1 && self.is_stored_transposed(attributes, &weight)?;
        let weight = if is_transposed { transpose_pointwise_weight(&weight)? } else { weight };
        let output = if attributes.is_set("inverse") {
            let make_error =
                || Error::argument("rulebook", "that of an earlier strided layer", format!("{rulebook:?}"));
            let &(onto, geometry) = self.rulebooks.get(rulebook).ok_or_else(make_error)?;
            self.network.conv_onto(input, onto, &geometry.inverse(), groups, weight, bias)?
        } else {
            let geometry = parse_geometry(attributes)?;
            if !(rulebook.is_empty() || geometry.is_submanifold()) {
                self.rulebooks.insert(rulebook, (input, geometry));
            }
            self.network.grouped_conv(input, &geometry, groups, weight, bias)?
        };
        if !self.options.ignores_quantization
            && let Some(mut quantization) = parse_quantization(attributes)?
        {
            // The file's ranges are those of the stored weight's first axis.
            quantization.weight_ranges.take_if(|_| is_transposed);
            self.network.set_quantization(output, quantization)?;
        }
        self.network.activation(output, parse_activation(attributes.get_string("activation"))?)
    }

    fn scatter_to_dense(&self, node: &NodeProto) -> Result<Value> {
        let (attributes, input) = (Attributes(node), self.get_sparse_input(node, 0)?);
        let layout = attributes.get_string("output_layout");
        require!(matches!(layout, "" | "NCHW"), "output_layout", "NCHW", "{layout:?}");
        let batch_size = attributes.get_sizes("output_shape")?.first().map_or(1, |&size| size.max(1));
        let shape = [&[batch_size, self.network.get_channel_count(input)?], self.network.get_shape(input)?].concat();
        let dense_layout = Some(DenseLayout { shape, views: Vec::new(), batch_size, batch_axis: Some(0) });
        Ok(Value { node: input, dense_layout })
    }

    fn add_view(&self, node: &NodeProto, apply: impl FnOnce(&mut DenseLayout) -> Result<()>) -> Result<Value> {
        let mut value = self.get_input(node, 0)?;
        let make_error =
            || Error::argument("input", "a dense tensor", format!("the sparse tensor {:?}", node.input[0]));
        apply(value.dense_layout.as_mut().ok_or_else(make_error)?).map(|()| value)
    }

    pub fn add_node(&mut self, node: &'a NodeProto) -> Result<()> {
        let (attributes, make_sparse) = (Attributes(node), |node| Value { node, dense_layout: None });
        let value = match node.op_type.as_deref().unwrap_or_default() {
            "SparseConvolution" => make_sparse(self.add_convolution(node)?),
            "Add" | "QuantAdd" => {
                make_sparse(self.network.add(self.get_sparse_input(node, 0)?, self.get_sparse_input(node, 1)?)?)
            }
            "Relu" => {
                // ReLU preserves zeros, so it commutes with scattering.
                let input = self.get_input(node, 0)?;
                Value { node: self.network.activation(input.node, Activation::Relu)?, ..input }
            }
            "ScatterDense" => self.scatter_to_dense(node)?,
            "Reshape" => self.add_view(node, |layout| layout.reshape(attributes.get_integers("dims")))?,
            "Transpose" => self.add_view(node, |layout| layout.permute(attributes.get_sizes("dims")?))?,
            op_type => {
                let expected = "SparseConvolution, Add, QuantAdd, Relu, ScatterDense, Reshape or Transpose";
                return Err(Error::argument("operator", expected, format!("{op_type:?}")));
            }
        };
        require!(node.output.len() == 1, "outputs", "one name", "{:?}", node.output);
        self.values.insert(&node.output[0], value);
        Ok(())
    }

    pub fn add_output(&mut self, name: &str) -> Result<()> {
        let Value { node, dense_layout } = self.get_value(name)?;
        let Some(layout) = dense_layout else { return self.network.output(name, node, Form::Sparse) };
        if layout.batch_axis.is_none() {
            self.network.set_fixed_batch_size(layout.batch_size)?;
        }
        self.network.add_output_with_views(name, node, Form::ChannelsFirst, &layout.views)
    }
}
