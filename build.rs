//! Embeds the kernel sources in `cuda/`.

use std::{env, error::Error, fmt::Write, fs, path::Path};

#[cfg(feature = "torch")]
#[path = "src/interop/torch/build.rs"]
mod torch;

fn main() -> Result<(), Box<dyn Error>> {
    #[cfg(feature = "torch")]
    torch::build();
    println!("cargo::rerun-if-changed=cuda");
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("cuda");
    let mut table = String::from("&[\n");
    for entry in walkdir::WalkDir::new(&root).sort_by_file_name() {
        let path = entry?.into_path();
        if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
            let name = path.strip_prefix(&root)?.to_string_lossy().replace('\\', "/");
            writeln!(table, "({name:?}, include_str!({path:?})),")?;
        }
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("sources.rs"), table + "]")?;
    Ok(())
}
