//! For any bytes, `read_points` returns an error, or points with a name for each column.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;

static DIRECTORY: LazyLock<tempfile::TempDir> = LazyLock::new(|| {
    // The reader converts a panic in a dependency to an error. A panic in sparsevox fails the run.
    let fuzzer_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panic.location().is_some_and(|location| location.file().contains("registry")) {
            fuzzer_hook(panic);
        }
    }));
    tempfile::tempdir().unwrap()
});

fuzz_target!(|bytes: &[u8]| {
    let extension = match bytes {
        [0x93, ..] => "npy",
        [b'p', ..] => "ply",
        [b'L', ..] => "las",
        _ => "pcd",
    };
    let path = DIRECTORY.path().join("scan").with_extension(extension);
    std::fs::write(&path, bytes).unwrap();
    if let Ok(cloud) = sparsevox::points::read_points(&path, None) {
        assert_eq!(cloud.points.shape()[1], cloud.fields.len());
    }
});
