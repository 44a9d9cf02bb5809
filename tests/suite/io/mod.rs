//! Point-cloud files, images and ONNX files.

mod all_formats;
mod bin;
#[cfg(feature = "las")]
mod las;
mod npy;
mod onnx;
mod pcd;
mod picture;
mod ply;

child_trials!(
    all_formats,
    bin,
    #[cfg(feature = "las")]
    las,
    npy,
    onnx,
    pcd,
    picture,
    ply
);
