//! The examples, which check their own results.

use std::path::PathBuf;

use clap::Parser;
use sparsevox::{Context, DType, Result, gpu::OwnedGpu};

use crate::support::gpu::select_conv_dtype;

#[path = "../../examples/backbone/main.rs"]
#[expect(dead_code, reason = "the tests do not call its `main`")]
mod backbone;
#[path = "../../examples/by_hand.rs"]
#[expect(dead_code, reason = "the tests do not call its `main`")]
mod by_hand;
#[path = "../../examples/own_context.rs"]
#[expect(dead_code, reason = "the tests do not call its `main`")]
mod own_context;
#[path = "../../examples/train.rs"]
#[expect(dead_code, reason = "the tests do not call its `main`")]
mod train;

trials! {
    cpu_and_gpu: backbone_runs_on_the_simulated_scan, backbone_fits_survey_coordinates, by_hand_example_passes,
        train_example_learns;
    with_test_data: backbone_runs_on_kitti;
    gpu_only: own_context_example_passes;
}

fn run_backbone(arguments: &[&str]) -> Result<(), String> {
    let arguments = backbone::Arguments::parse_from([&["backbone", "--check"], arguments].concat());
    backbone::run(&arguments).map_err(|error| error.to_string())
}

fn backbone_runs_on_the_simulated_scan(context: Context) -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let picture = directory.path().join("street.png");
    assert_eq!(
        run_backbone(&[
            "--device",
            &context.device().to_string(),
            "--runs",
            "0",
            "--picture",
            picture.to_str().unwrap()
        ]),
        Ok(())
    );
    assert!(std::fs::read(picture).unwrap().starts_with(b"\x89PNG"));
    Ok(())
}

fn backbone_fits_survey_coordinates(context: Context) -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let (path, device) = (directory.path().join("survey.npy"), context.device().to_string());
    let mut rng = fastrand::Rng::with_seed(2);
    let points: Vec<f64> = (0..600).map(|_| 5e6 + rng.f64()).collect();
    sparsevox::points::write_npy(&path, sparsevox::TensorView::new(&points, &[200, 3])?)?;
    let run = |options: &[&str]| run_backbone(&[&[path.to_str().unwrap(), "--device", &device], options].concat());
    assert!(run(&[]).unwrap_err().contains("--fit"));
    let supported_bf16 = if select_conv_dtype(context, DType::BF16) == DType::BF16 { "bf16" } else { "f16" };
    for (dtype, timed_runs) in [("f16", "1"), (supported_bf16, "0"), ("f32", "0"), ("f64", "0")] {
        assert_eq!(run(&["--fit", "--dtype", dtype, "--runs", timed_runs]), Ok(()), "{dtype}");
    }
    Ok(())
}

fn backbone_runs_on_kitti(data_directory: PathBuf) -> Result<()> {
    for scan in ["scans/kitti_fov.bin", "scans/kitti_360.bin"] {
        assert_eq!(
            run_backbone(&[data_directory.join(scan).to_str().unwrap(), "--columns", "4", "--runs", "0"]),
            Ok(())
        );
    }
    Ok(())
}

fn by_hand_example_passes(context: Context) -> Result<()> {
    by_hand::run(context)
}

fn train_example_learns(context: Context) -> Result<()> {
    train::run(context)
}

fn own_context_example_passes(_: &OwnedGpu) -> Result<()> {
    own_context::run()
}
