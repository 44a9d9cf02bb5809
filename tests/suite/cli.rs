//! The `sparsevox` command, and the files that it writes.

use std::{fs, path::Path, process::Command};

use sparsevox::{
    DType, Network, Result, Tensor,
    net::{Form, VoxelLayout, Voxelizer},
};

use crate::support::{onnx_files, point_files::load_png};

trials! {
    cpu_only: info_lists_every_component, voxelize_saves_arrays_and_a_picture,
        run_saves_outputs_and_reports_dropped_points, run_prints_saves_and_draws_boxes,
        run_draws_either_axis_order, quantize_saves_an_8_bit_model, precompile_writes_kernels,
        import_writes_a_model_that_runs,
        errors_report_their_cause;
}

/// Returns the exit status, and the standard output followed by the standard error.
fn run_command(directory: &Path, arguments: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sparsevox"));
    let output = command.current_dir(directory).args(arguments.split(' ')).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn make_scan_directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let points = [[-0.5f32, 0.5, 0.5, 1.0], [1.5, 0.5, 0.5, 2.0], [-0.25, 0.5, 0.5, 3.0], [f32::NAN; 4], [9.0; 4]];
    fs::write(directory.path().join("scan.bin"), bytemuck::bytes_of(&points)).unwrap();
    directory
}

fn load_npy<T: npyz::Deserialize>(path: &Path) -> (Vec<u64>, Vec<T>) {
    let file = npyz::NpyFile::new(fs::File::open(path).unwrap()).unwrap();
    (file.shape().to_vec(), file.into_vec().unwrap())
}

fn info_lists_every_component() -> Result<()> {
    let (status, text) = run_command(Path::new("."), "info");
    assert_eq!(status, 0, "{text}");
    assert!(["default", "driver", "NVRTC", "cache", ".ply"].iter().all(|substring| text.contains(substring)), "{text}");
    assert_eq!(text.contains("cuda:0"), sparsevox::gpu::device_count().is_ok_and(|count| count > 0), "{text}");
    Ok(())
}

fn voxelize_saves_arrays_and_a_picture() -> Result<()> {
    let directory = make_scan_directory();
    let arguments = "voxelize scan.bin --columns 4 --voxel-size 1 --range -1,0,0,3,1,1 --output out --picture top.png";
    let (status, text) = run_command(directory.path(), arguments);
    assert!(status == 0 && text.contains("2, holding 3 points") && text.contains("2 out of range"), "{text}");
    let path = |name| directory.path().join(name);
    assert_eq!(load_npy::<i32>(&path("out/coords.npy")), (vec![2, 3], vec![0, 0, 0, 0, 0, 2]));
    assert_eq!(load_npy::<f32>(&path("out/features.npy")).1, [-0.375, 0.5, 0.5, 2.0, 1.5, 0.5, 0.5, 2.0]);
    assert_eq!(load_npy::<i32>(&path("out/point_voxels.npy")).1, [0, 1, 0, -1, -1]);
    assert_eq!(load_png(&path("top.png")).0, 1601);
    let (status, text) = run_command(directory.path(), "voxelize scan.bin --columns 4 --max-voxels 1");
    assert!(status == 0 && text.contains("1 out of range or not finite, 3 over a limit"), "{text}");
    Ok(())
}

/// Creates a directory with the scan, and a model that doubles the reflectance of each voxel.
fn make_model_directory(has_voxelizer: bool) -> Result<tempfile::TempDir> {
    let (directory, mut network) = (make_scan_directory(), Network::new(DType::F16, 4, &[1, 1, 4])?);
    let doubled = network.linear(network.input(), Tensor::from_vec(vec![0.0f32, 0.0, 0.0, 2.0], &[1, 4])?, None)?;
    network.output("../rows", doubled, Form::Sparse).and(network.output("map", doubled, Form::ChannelsFirst))?;
    if has_voxelizer {
        network.set_voxelizer(make_voxelizer())?;
    }
    network.save(directory.path().join("model")).map(|()| directory)
}

fn run_saves_outputs_and_reports_dropped_points() -> Result<()> {
    let directory = make_model_directory(true)?;
    let path = |name| directory.path().join(name);
    fs::write(path("empty.bin"), []).unwrap();
    let (status, text) =
        run_command(directory.path(), "run model scan.bin empty.bin --columns 4 --output out --picture top.png");
    assert!(status == 0 && text.contains("scan.bin: 5 points") && text.contains("../rows [0, 1]"), "{text}");
    assert_eq!(load_npy::<f32>(&path("out/scan/.._rows.npy")), (vec![2, 1], vec![2.0, 4.0]));
    assert_eq!(load_npy::<i32>(&path("out/scan/.._rows-coords.npy")).1, [0, 0, 0, 0, 0, 0, 0, 2]);
    assert_eq!(load_npy::<f32>(&path("out/scan/map.npy")), (vec![1, 1, 1, 1, 4], vec![2.0, 0.0, 4.0, 0.0]));
    assert_eq!(load_png(&path("top.png")).0, 2402);
    assert!(
        text.contains("dropped 2 out of range or not finite, 1 over a limit") && !text.contains("warning"),
        "{text}"
    );

    fs::write(path("far.bin"), bytemuck::bytes_of(&[500f32; 8])).unwrap();
    for command in ["run model", "voxelize --voxel-size 1 --range -1,0,0,3,1,1"] {
        let (status, text) = run_command(directory.path(), &format!("{command} far.bin --columns 4"));
        let warning = "far.bin: all 2 points are outside the range [-1.000, 0.000, 0.000] to [3.000, 1.000, 1.000]";
        assert!(status == 0 && text.contains(warning), "{text}");
    }

    fs::write(path("three.bin"), [0; 12]).unwrap();
    for (arguments, substring) in [
        ("run model three.bin --columns 3", "three.bin: the model takes 4 values"),
        ("run model scan.bin ./scan.bin --columns 4 --output out", "two of \"scan\""),
        ("run scan.bin scan.bin", "scan.bin"),
    ] {
        let (status, text) = run_command(directory.path(), arguments);
        assert!(status == 1 && text.contains(substring), "{arguments}: {status}, {text}");
    }
    assert!(
        run_command(make_model_directory(false)?.path(), "run model scan.bin --columns 4")
            .1
            .contains("with a voxelizer")
    );
    Ok(())
}

fn make_voxelizer() -> Voxelizer {
    let (voxel_size, range) = (vec![1.0; 3], vec![-1.0, 0.0, 0.0, 3.0, 1.0, 1.0]);
    Voxelizer { voxel_size, range, max_points: Some(1), max_voxels: None }
}

fn run_prints_saves_and_draws_boxes() -> Result<()> {
    // The class logit is the reflectance, and the residuals are zero, so each voxel gives its anchor.
    let (directory, mut network) = (make_scan_directory(), Network::new(DType::F16, 4, &[1, 1, 4])?);
    let map = network.to_dense(network.input(), Some(0))?;
    let (classes, residuals) =
        (network.slice(map, 3..4)?, network.linear(map, Tensor::from_vec(vec![0f32; 28], &[7, 4])?, None)?);
    let decoder = r#"{"anchor": {
        "anchors": [[0.5, 0.75, 0.5, 1, 0]], "class_count": 1, "origin": [-0.5, 0.5], "cell_size": [1, 1],
        "score_threshold": 0.6, "nms": {"kind": "rotated", "thresholds": [0.1], "max_candidates": 4, "max_boxes": 3}
    }}"#;
    let boxes = network.decode_boxes(&[classes, residuals], decoder.parse()?)?;
    network.output("boxes", boxes, Form::ChannelsLast).and(network.output("map", map, Form::ChannelsFirst))?;
    network.set_voxelizer(make_voxelizer())?;
    let path = |name| directory.path().join(name);
    network.save(path("model"))?;

    fs::write(path("empty.bin"), []).unwrap();
    let (status, text) =
        run_command(directory.path(), "run model scan.bin empty.bin --columns 4 --output out --picture top.png");
    let table = "  label  score       x       y       z      dx      dy      dz     yaw
      0  0.881    1.50    0.50    0.50    0.75    0.50    1.00    0.00
      0  0.731   -0.50    0.50    0.50    0.75    0.50    1.00    0.00
empty.bin";
    assert!(status == 0 && [table, "boxes [2, 9]", "boxes [0, 9]"].iter().all(|part| text.contains(part)), "{text}");
    let (shape, values) = load_npy::<f32>(&path("out/scan/boxes.npy"));
    assert_eq!((shape, &values[9..16]), (vec![2, 9], &[-0.5, 0.5, 0.5, 0.75, 0.5, 1.0, 0.0][..]));
    assert_eq!(load_npy::<f32>(&path("out/empty/boxes.npy")).0, [0, 9]);
    let (width, pixels) = load_png(&path("top.png"));
    let outline_columns: Vec<_> = (0..800).filter(|column| pixels[60 * 800 + column] == 16).collect();
    assert_eq!((width, outline_columns), (800, vec![24, 175, 424, 575]));
    Ok(())
}

fn run_draws_either_axis_order() -> Result<()> {
    let directory = make_scan_directory();
    let draw_picture = |shape: &[usize], is_x_first| -> Result<_> {
        let mut network = Network::new(DType::F32, 4, shape)?;
        network.output("voxels", network.input(), Form::Sparse)?;
        network.set_voxelizer_with_layout(make_voxelizer(), VoxelLayout { is_x_first, ..VoxelLayout::default() })?;
        network.save(directory.path().join("model"))?;
        let (status, text) = run_command(directory.path(), "run model scan.bin --columns 4 --picture top.png");
        assert_eq!(status, 0, "{text}");
        Ok(load_png(&directory.path().join("top.png")))
    };
    assert!(draw_picture(&[4, 1, 1], true)? == draw_picture(&[1, 1, 4], false)?);
    Ok(())
}

fn quantize_saves_an_8_bit_model() -> Result<()> {
    let (directory, mut network) = (make_scan_directory(), Network::new(DType::F32, 4, &[1, 1, 4])?);
    let path = |name| directory.path().join(name);
    let mut nodes = vec![network.input()];
    for [c_out, c_in] in [[32, 4], [32, 32], [1, 32]] {
        let weight = Tensor::from_vec(vec![1.0 / c_in as f32; c_out * c_in], &[c_out, c_in])?;
        nodes.push(network.linear(nodes[nodes.len() - 1], weight, None)?);
    }
    network.output("mean", nodes[3], Form::Features).and(network.set_voxelizer(make_voxelizer()))?;
    network.save(path("model.st"))?;
    fs::write(path("empty.bin"), []).unwrap();
    fs::write(path("infinite.bin"), bytemuck::bytes_of(&[0.5, 0.5, 0.5, f32::INFINITY])).unwrap();
    let run_quantize = |arguments| run_command(directory.path(), &format!("quantize model.st --columns 4 {arguments}"));

    for (arguments, expected) in [
        ("empty.bin", "at least one frame with a site"),
        ("scan.bin infinite.bin", "infinite.bin: calibration frame 1: expected finite values"),
        ("scan.bin --float-layers 9", "an index below 4"),
        ("scan.bin --precision int4", "int8 or fp8"),
    ] {
        let (status, text) = run_quantize(arguments);
        assert!(status != 0 && text.contains(expected) && !path("model-int8.st").exists(), "{text}");
    }
    let (status, text) = run_quantize("scan.bin empty.bin");
    assert!(status == 0 && text.contains("model-int8.st: 2 of 3 layers in int8"), "{text}");
    let (status, text) = run_command(directory.path(), "run model-int8.st scan.bin --columns 4 --output out");
    assert_eq!(status, 0, "{text}");
    let means = load_npy::<f32>(&path("out/scan/mean.npy")).1;
    assert!((means[0] - 0.375).abs() < 0.01 && (means[1] - 1.125).abs() < 0.01, "{means:?}");

    let (status, text) = run_quantize("scan.bin --precision fp8 --float-layers 3 --device cpu --output other");
    assert!(status == 0 && text.contains("other: 1 of 3 layers in fp8"), "{text}");
    assert!(Network::load(path("other"))?.get_quantization(nodes[2]).is_some());
    Ok(())
}

fn precompile_writes_kernels() -> Result<()> {
    let directory = make_model_directory(false)?;
    let (status, text) = run_command(directory.path(), "precompile model --arch 8.7 --output kernels");
    let count = fs::read_dir(directory.path().join("kernels")).map_or(0, Iterator::count);
    assert!(status == 0 && count > 0 && text.contains(&format!("sm_87: {count} kernels")), "{text}");
    assert_eq!(run_command(directory.path(), "precompile model --arch sm_70").0, 1);
    assert_eq!(run_command(directory.path(), "precompile model --arch hopper").0, 2);
    Ok(())
}

fn import_writes_a_model_that_runs() -> Result<()> {
    let directory = make_scan_directory();
    fs::write(directory.path().join("model.onnx"), onnx_files::make_model().write_buf().unwrap()).unwrap();
    let (status, text) = run_command(directory.path(), "import model.onnx --voxel-size 1 --range -1,0,0,3,1,1");
    assert!(status == 0 && text.contains("[5, 6, 8]") && text.contains("\"map\": [1, 256, 3, 3]"), "{text}");
    let (status, text) = run_command(directory.path(), "run model.safetensors scan.bin --columns 4 --output out");
    assert_eq!(status, 0, "{text}");
    assert_eq!(load_npy::<f32>(&directory.path().join("out/scan/map.npy")).0, [1, 256, 3, 3]);
    let (status, text) = run_command(directory.path(), "import model.onnx --output ./model.onnx");
    assert!(status == 1 && text.contains("--output"), "{text}");
    Ok(())
}

fn errors_report_their_cause() -> Result<()> {
    let directory = make_scan_directory();
    for (arguments, expected, substring) in [
        ("voxelize scan.bin", 1, "columns"),
        ("voxelize absent.ply", 1, "absent.ply"),
        ("voxelize scan.bin --columns 4 --voxel-size 1,2", 1, "1 or 3"),
        ("voxelize scan.bin --columns 4 --range 0,1", 1, "3 minima"),
        ("voxelize scan.bin --columns 4 --picture absent/top.png", 1, "absent/top.png"),
        ("voxelize scan.bin --device tpu", 2, "cuda:N"),
        ("frobnicate", 2, "Usage"),
    ] {
        let (status, text) = run_command(directory.path(), arguments);
        assert!(status == expected && text.contains(substring), "{arguments}: {status}, {text}");
    }
    assert_eq!(run_command(directory.path(), "voxelize scan.bin --columns 4 --device cuda:999").0, 1);
    Ok(())
}
