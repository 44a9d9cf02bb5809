//! ONNX files for libspconv.

use std::fs;

use fastrand::Rng;
use half::f16;
use rten_onnx::onnx::{ModelProto, NodeProto};
use sparsevox::{
    Context, DType, Device, Engine, Geometry, Network, Result, TensorView,
    net::{Form, Frame, OnnxOptions, PointwiseLayout, Precision, Quantization, View, Voxelizer},
    ops::Activation,
};

use crate::support::{
    assertions::assert_error_contains,
    frames::IntegerFrame,
    network_reference::download_features,
    onnx_files::{
        CHANNELS, SHAPE, get_initializer, get_node, make_int8_attributes, make_integers, make_model,
        make_pointwise_model, make_string,
    },
};

trials! {
    cpu_and_gpu: imported_graph_equals_the_built_network;
    cpu_only: reshape_across_the_batch_axis_fixes_the_batch_size, voxelizer_follows_the_dense_format,
        int8_ranges_can_be_ignored, pointwise_weights_need_a_layout,
        invalid_nodes_are_named, corrupt_files_are_errors, deep_nesting_is_an_error;
}

fn import_bytes(bytes: &[u8], options: &OnnxOptions) -> Result<Network> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Network::import_onnx(&file, options)
}

fn import_model(model: &ModelProto) -> Result<Network> {
    import_bytes(&model.write_buf().unwrap(), &OnnxOptions::default())
}

/// Builds the network that `make_model` describes, with the `quantization` of its strided layer.
fn build_expected_network(quantization: Option<Quantization>) -> Result<Network> {
    let (model, mut network) = (make_model(), Network::new(DType::F16, CHANNELS, &SHAPE)?);
    let get = |name| get_initializer(&model, name);
    let submanifold = Geometry::submanifold(&[3, 3, 3])?.with_dilation(&[1, 2, 1])?;
    let stem = network.conv(network.input(), &submanifold, get("stem.weight")?, Some(get("stem.bias")?))?;
    let stem = network.activation(stem, Activation::Relu)?;
    let strided = Geometry::strided(&[3, 2, 3], &[2, 2, 1], &[1, 0, 1])?;
    let down = network.conv(stem, &strided, get("down.weight")?, None)?;
    quantization.map(|quantization| network.set_quantization(down, quantization)).transpose()?;
    let up = network.inverse_conv(down, get("up.weight")?, None)?;
    let up = network.activation(up, Activation::Sigmoid)?;
    let sum = network.add(up, stem)?;
    let activated = network.activation(down, Activation::Relu)?;
    network.output("sum", sum, Form::Sparse)?;
    let views = [View::Permute(vec![0, 1, 4, 2, 3]), View::Reshape(vec![-1, 32 * 8, 3, 3])];
    network.add_output_with_views("map", activated, Form::ChannelsFirst, &views).map(|()| network)
}

fn make_int8_model() -> ModelProto {
    let mut model = make_model();
    get_node(&mut model, "down").attribute.extend(make_int8_attributes(6.0, &[0.4; 32]));
    model
}

fn imported_graph_equals_the_built_network(context: Context) -> Result<()> {
    let frame = IntegerFrame::new(context, &mut Rng::with_seed(0), &[2, 5, 6, 8], [150, CHANNELS])?;
    let run_network = |network: Network| {
        let outputs = Engine::new(context.device(), &network)?.run(context, frame.as_frame())?;
        assert_eq!(outputs[1].features.shape(), [2, 256, 3, 3]);
        download_features(context, &outputs)
    };
    let int8 = Quantization { precision: Precision::Int8, input_range: 6.0, weight_ranges: Some(vec![0.4; 32]) };
    for (model, quantization) in [(make_model(), None), (make_int8_model(), Some(int8))] {
        let expected = run_network(build_expected_network(quantization)?)?;
        assert!(expected.iter().all(|values| values.iter().any(|&value| value > 0.0)));
        assert_eq!(run_network(import_model(&model)?)?, expected);
    }
    Ok(())
}

fn int8_ranges_can_be_ignored() -> Result<()> {
    let (bytes, float_graph) = (make_int8_model().write_buf().unwrap(), import_model(&make_model())?.to_graph()?.0);
    for ignores_quantization in [false, true] {
        let network = import_bytes(&bytes, &OnnxOptions { ignores_quantization, ..Default::default() })?;
        assert_eq!(network.to_graph()?.0 == float_graph, ignores_quantization);
    }
    Ok(())
}

fn pointwise_weights_need_a_layout() -> Result<()> {
    assert_error_contains(import_model(&make_pointwise_model(3, 1)), &["node \"projection\"", "--pointwise-layout"]);
    let (in_out, out_in) = (Some(PointwiseLayout::InOut), Some(PointwiseLayout::OutIn));
    // The input selects channel 1, so the output is these values of the weight.
    let cases: [(i64, _, &[usize]); 5] = [
        (1, in_out, &[3, 4, 5]),
        (1, out_in, &[1, 5, 9]),
        (2, in_out, &[1, 5, 9]),
        (2, None, &[1, 5, 9]),
        (1, None, &[1]),
    ];
    let features = [0.0, 1.0, 0.0, 0.0].map(f16::from_f32);
    let (features, coords) = (TensorView::new(&features, &[1, CHANNELS])?.erase(), TensorView::new(&[0; 4], &[1, 4])?);
    for (stride, pointwise_layout, indices) in cases {
        let model = make_pointwise_model(indices.len(), stride);
        let options = OnnxOptions { pointwise_layout, ..Default::default() };
        let network = import_bytes(&model.write_buf().unwrap(), &options)?;
        let outputs =
            Engine::new(Device::Cpu, &network)?.run(Context::CPU, Frame::Voxels { features, coords, batch: 1 })?;
        let weight = get_initializer(&model, "weight")?;
        let values = weight.as_slice::<f16>()?;
        assert_eq!(outputs[0].features.as_slice::<f16>()?, Vec::from_iter(indices.iter().map(|&index| values[index])));
    }
    Ok(())
}

fn reshape_across_the_batch_axis_fixes_the_batch_size() -> Result<()> {
    let mut model = make_model();
    assert_eq!(import_model(&model)?.fixed_batch_size(), None);
    get_node(&mut model, "map").attribute = vec![make_integers("dims", &[256, -1])];
    let network = import_model(&model)?;
    assert_eq!((network.fixed_batch_size(), network.outputs()[1].features_shape(1, 0)), (Some(1), vec![256, 9]));
    Ok(())
}

fn voxelizer_follows_the_dense_format() -> Result<()> {
    let range = vec![0.0, 0.0, 0.0, 5.0, 5.0, 5.0];
    let voxelizer = Some(Voxelizer { voxel_size: vec![1.0; 3], range, max_points: None, max_voxels: None });
    for (is_x_first, expected) in [(None, [0, 1, 2, 3]), (Some(false), [0, 3, 2, 1])] {
        let options = OnnxOptions { voxelizer: voxelizer.clone(), is_x_first, ..Default::default() };
        let network = import_bytes(&make_model().write_buf().unwrap(), &options)?;
        let frame = Frame::Points(TensorView::new(&[1.5f32, 2.5, 3.5, 0.0], &[1, CHANNELS])?.erase());
        let outputs = Engine::new(Device::Cpu, &network)?.run(Context::CPU, frame)?;
        assert_eq!(outputs[0].coords.as_ref().unwrap().as_slice::<i32>()?, expected);
    }
    Ok(())
}

fn invalid_nodes_are_named() -> Result<()> {
    type NodeEdit = fn(&mut NodeProto);
    let cases: [(&str, NodeEdit, &str); 11] = [
        ("sum", |node| node.op_type = Some("Softmax".into()), "Softmax"),
        ("sum", |node| node.input[1] = "absent".into(), "absent"),
        ("sum", |node| node.input[1] = "down".into(), "sites"),
        ("down", |node| node.input[1] = "stem.weight".into(), "weight"),
        ("down", |node| node.attribute.insert(0, make_integers("stride", &[2, -2, 1])), "[2, -2, 1]"),
        ("down", |node| node.attribute.push(make_string("precision", "int8")), "input_dynamic_range"),
        ("down", |node| node.attribute.extend(make_int8_attributes(1.0, &[1.0; 3])), "32 values"),
        ("up", |node| node.attribute.insert(0, make_string("rulebook", "other")), "other"),
        ("stem", |node| node.attribute.insert(0, make_string("activation", "LeakyReLU")), "slope"),
        ("dense", |node| node.attribute.push(make_string("output_layout", "NCHW32")), "NCHW32"),
        ("map", |node| node.attribute = vec![make_integers("dims", &[1, 7, -1])], "[1, 7, -1]"),
    ];
    for (name, edit, expected) in cases {
        let mut model = make_model();
        edit(get_node(&mut model, name));
        assert_error_contains(import_model(&model), &[&format!("node {name:?}"), expected]);
    }
    Ok(())
}

fn corrupt_files_are_errors() -> Result<()> {
    let (bytes, options) = (make_model().write_buf().unwrap(), OnnxOptions::default());
    for length in (0..bytes.len()).step_by(997).chain(bytes.len() - 100..bytes.len() - 3) {
        assert!(import_bytes(&bytes[..length], &options).is_err(), "{length} bytes");
    }
    // A string, and then an unknown field, whose length is 2^62.
    for tag in [0x12, 0x7a] {
        let bytes = [tag, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x40];
        assert_error_contains(import_bytes(&bytes, &options), &["ONNX model"]);
    }
    Ok(())
}

fn deep_nesting_is_an_error() -> Result<()> {
    // Graphs in the attributes of their nodes, and sequence types of an input, as field numbers.
    for (prefix, cycle) in [(&[7][..], &[1, 5, 6][..]), (&[7, 11, 2], &[4, 1])] {
        let field_numbers: Vec<u8> = [prefix, &cycle.repeat(20_000)].concat();
        let mut bytes = Vec::new();
        for (index, field_number) in field_numbers.iter().enumerate() {
            // Each header has a tag, and a length that is padded to three bytes.
            let length = 4 * (field_numbers.len() - index - 1);
            bytes.extend([
                field_number << 3 | 2,
                length as u8 | 0x80,
                (length >> 7) as u8 | 0x80,
                (length >> 14) as u8,
            ]);
        }
        assert_error_contains(import_bytes(&bytes, &OnnxOptions::default()), &["100 levels"]);
    }
    Ok(())
}
