//! The source directories form one-way layers.

use std::{fs, path::Path};

use sparsevox::Result;

trials! {
    cpu_only: modules_import_only_from_lower_layers;
}

/// From the lowest layer to the highest.
const LAYERS: [&str; 14] = [
    "base", "runtime", "tensor", "cpu", "launch", "copy", "interop", "map", "ops", "voxelize", "graph", "engine", "io",
    "cli",
];

/// Names that `lib.rs` exports from `tensor` although a higher layer defines them.
const REEXPORTED_BY_TENSOR: [&str; 7] = ["Allocator", "Host", "HostPool", "TensorMap", "clear", "copy", "dlpack"];

/// Expands the path or `use` tree at the start of `text`, and returns the rest of the text.
fn expand_paths<'a>(prefix: &[&'a str], text: &'a str, paths: &mut Vec<Vec<&'a str>>) -> &'a str {
    let mut rest = text.trim_start();
    if let Some(group) = rest.strip_prefix('{') {
        rest = group;
        while !rest.trim_start().starts_with('}') {
            rest = expand_paths(prefix, rest, paths);
            rest = &rest[rest.find([',', '}']).unwrap()..];
            rest = rest.strip_prefix(',').unwrap_or(rest);
        }
        return &rest.trim_start()[1..];
    }
    let (name, rest) = rest.split_at(rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len()));
    let path = [prefix, &[name]].concat();
    match rest.strip_prefix("::") {
        Some(rest) => expand_paths(&path, rest, paths),
        None => {
            paths.push(path);
            rest
        }
    }
}

fn find_violations(directory: &Path, layer_index: usize, violations: &mut Vec<String>) {
    for entry in fs::read_dir(directory).unwrap() {
        let file = entry.unwrap().path();
        if file.is_dir() {
            find_violations(&file, layer_index, violations);
            continue;
        }
        let source = fs::read_to_string(&file).unwrap();
        let code: String = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        let mut paths = Vec::new();
        for (offset, keyword) in code.match_indices("crate::") {
            expand_paths(&[], &code[offset + keyword.len()..], &mut paths);
        }
        for path in paths {
            let is_reexport = matches!(path[..], ["tensor", name, ..] if REEXPORTED_BY_TENSOR.contains(&name));
            if is_reexport || !LAYERS[..=layer_index].contains(&path[0]) {
                violations.push(format!("{} imports crate::{}", file.display(), path.join("::")));
            }
        }
    }
}

fn modules_import_only_from_lower_layers() -> Result<()> {
    let mut violations = Vec::new();
    for (index, layer) in LAYERS.iter().enumerate() {
        find_violations(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer), index, &mut violations);
    }
    assert!(violations.is_empty(), "{}", violations.join("\n"));
    Ok(())
}
