//! A small ONNX model with each of libspconv's nodes.

use fastrand::Rng;
use half::f16;
use rten_onnx::onnx::{
    AttributeProto, DataType, Dimension, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto,
    TensorShapeProto, TypeProto, TypeProtoTensor, ValueInfoProto,
};
use sparsevox::{Result, Tensor};

pub const CHANNELS: usize = 4;
pub const SHAPE: [usize; 3] = [5, 6, 8];

fn make_attribute(name: &str) -> AttributeProto {
    AttributeProto { name: Some(name.into()), ..Default::default() }
}

fn make_flag(name: &str) -> AttributeProto {
    AttributeProto { i: Some(1), ..make_attribute(name) }
}

pub fn make_integers(name: &str, values: &[i64]) -> AttributeProto {
    AttributeProto { ints: values.into(), ..make_attribute(name) }
}

/// Returns the attributes of an int8 layer.
pub fn make_int8_attributes(input_range: f32, weight_ranges: &[f32]) -> [AttributeProto; 3] {
    [
        make_string("precision", "int8"),
        AttributeProto { f: Some(input_range), ..make_attribute("input_dynamic_range") },
        AttributeProto { floats: weight_ranges.into(), ..make_attribute("weight_dynamic_ranges") },
    ]
}

pub fn make_string(name: &str, value: &str) -> AttributeProto {
    AttributeProto { s: Some(value.into()), ..make_attribute(name) }
}

/// The node's output has the node's `name`.
fn make_node(op_type: &str, name: &str, inputs: &[&str], attribute: Vec<AttributeProto>) -> NodeProto {
    let (input, output) = (inputs.iter().map(|&name| name.into()).collect(), vec![name.into()]);
    NodeProto { op_type: Some(op_type.into()), name: Some(name.into()), input, output, attribute, domain: None }
}

fn make_initializer(rng: &mut Rng, name: &str, dims: &[i64]) -> TensorProto {
    let bytes = (0..dims.iter().product()).flat_map(|_| f16::from_f32(rng.f32() - 0.5).to_le_bytes());
    let (name, raw_data) = (Some(name.into()), Some(bytes.collect::<Vec<u8>>().into()));
    TensorProto { name, dims: dims.into(), data_type: Some(DataType::FLOAT16), raw_data, ..Default::default() }
}

fn make_value_info(name: &str, shape: &[usize]) -> ValueInfoProto {
    let dim = shape.iter().map(|&size| Dimension { dim_value: Some(size as i64), dim_param: None }).collect();
    let tensor_type =
        Some(TypeProtoTensor { elem_type: Some(DataType::FLOAT16), shape: Some(TensorShapeProto { dim }) });
    ValueInfoProto { name: Some(name.into()), r#type: Some(TypeProto { tensor_type, sequence: None }) }
}

pub fn make_model() -> ModelProto {
    let stem_attributes = vec![
        make_integers("input_spatial_shape", &SHAPE.map(|size| size as i64)),
        make_integers("kernel_size", &[3, 3, 3]),
        make_integers("dilation", &[1, 2, 1]),
        make_flag("subm"),
        make_string("activation", "ReLU"),
    ];
    let down_attributes = vec![
        make_integers("kernel_size", &[3, 2, 3]),
        make_integers("stride", &[2, 2, 1]),
        make_integers("padding", &[1, 0, 1]),
        make_string("rulebook", "level1"),
    ];
    let up_attributes =
        vec![make_flag("inverse"), make_string("rulebook", "level1"), make_string("activation", "Sigmoid")];
    let dense_attributes = vec![make_string("format", "xyz"), make_integers("output_shape", &[1, 32, 3, 3, 8])];
    let node = vec![
        make_node("SparseConvolution", "stem", &["features", "stem.weight", "stem.bias"], stem_attributes),
        make_node("SparseConvolution", "down", &["stem", "down.weight"], down_attributes),
        make_node("SparseConvolution", "up", &["down", "up.weight"], up_attributes),
        make_node("Add", "sum", &["up", "stem"], vec![]),
        make_node("ScatterDense", "dense", &["down"], dense_attributes),
        make_node("Transpose", "transposed", &["dense"], vec![make_integers("dims", &[0, 1, 4, 2, 3])]),
        make_node("Relu", "activated", &["transposed"], vec![]),
        make_node("Reshape", "map", &["activated"], vec![make_integers("dims", &[1, -1, 3, 3])]),
    ];
    let rng = &mut Rng::with_seed(0);
    let initializer = vec![
        make_initializer(rng, "stem.weight", &[32, 3, 3, 3, CHANNELS as i64]),
        make_initializer(rng, "stem.bias", &[32]),
        make_initializer(rng, "down.weight", &[32, 3, 2, 3, 32]),
        make_initializer(rng, "up.weight", &[32, 3, 2, 3, 32]),
    ];
    let input = vec![make_value_info("features", &[1, CHANNELS])];
    let output = vec![make_value_info("sum", &[1, 32]), make_value_info("map", &[1, 256, 3, 3])];
    let graph = GraphProto { node, initializer, input, output, value_info: Vec::new() };
    let opset_import = vec![OperatorSetIdProto { domain: None, version: Some(11) }];
    ModelProto { graph: Some(graph), opset_import, ..Default::default() }
}

/// Returns a model of one layer with a kernel size of 1, whose weight has the shape `[c_out, 1, 1, 1, CHANNELS]`.
pub fn make_pointwise_model(c_out: usize, stride: i64) -> ModelProto {
    let attributes = vec![
        make_integers("input_spatial_shape", &SHAPE.map(|size| size as i64)),
        make_integers("kernel_size", &[1; 3]),
        make_integers("stride", &[stride; 3]),
    ];
    let graph = GraphProto {
        node: vec![make_node("SparseConvolution", "projection", &["features", "weight"], attributes)],
        initializer: vec![make_initializer(
            &mut Rng::with_seed(0),
            "weight",
            &[c_out as i64, 1, 1, 1, CHANNELS as i64],
        )],
        input: vec![make_value_info("features", &[1, CHANNELS])],
        output: vec![make_value_info("projection", &[1, c_out])],
        value_info: Vec::new(),
    };
    ModelProto { graph: Some(graph), ..make_model() }
}

pub fn get_node<'a>(model: &'a mut ModelProto, name: &str) -> &'a mut NodeProto {
    model.graph.as_mut().unwrap().node.iter_mut().find(|node| node.name.as_deref() == Some(name)).unwrap()
}

pub fn get_initializer(model: &ModelProto, name: &str) -> Result<Tensor> {
    let initializers = &model.graph.as_ref().unwrap().initializer;
    let tensor = initializers.iter().find(|tensor| tensor.name.as_deref() == Some(name)).unwrap();
    let bytes = tensor.raw_data.as_ref().unwrap().borrow();
    let values = bytes.as_chunks().0.iter().copied().map(f16::from_le_bytes).collect();
    Tensor::from_vec(values, &tensor.dims.iter().map(|&size| size as usize).collect::<Vec<_>>())
}
