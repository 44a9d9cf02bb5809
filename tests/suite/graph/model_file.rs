//! Saving, loading and validation of model files.

use std::fs;

use sparsevox::{Context, DType, Device, Engine, Network, Result, TensorMap};

use crate::support::{
    assertions::assert_error_contains,
    network_reference::{HostInput, ReferenceModel, build_voxelizing_network},
};

trials! {
    cpu_and_gpu: version_1_file_loads_and_runs;
    cpu_only: save_and_load_round_trip, corrupt_files_are_rejected, inconsistent_graphs_are_rejected;
}

/// `build_voxelizing_network(DType::F32, 4)`, saved in version 1 of the format. The file is never regenerated.
const VERSION_1: &[u8] = include_bytes!("../../data/version1.safetensors");

fn load_from_bytes(bytes: &[u8]) -> Result<Network> {
    let file = tempfile::NamedTempFile::with_suffix("modèle.safetensors").unwrap();
    fs::write(&file, bytes).unwrap();
    Network::load(&file)
}

/// Loads the tensors and the metadata of the version 1 file.
fn load_version_1_contents() -> Result<TensorMap> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, VERSION_1).unwrap();
    TensorMap::load(Context::CPU, &file)
}

fn version_1_file_loads_and_runs(context: Context) -> Result<()> {
    let (network, host_input) = (load_from_bytes(VERSION_1)?, HostInput::random(0, 2000));
    assert_eq!(network.voxelizer(), build_voxelizing_network(DType::F32, 4)?.voxelizer());
    let outputs =
        Engine::new(context.device(), &network)?.run(context, host_input.to_device(context, DType::F32)?.as_frame())?;
    ReferenceModel::new(DType::F32, 4, &host_input)?.assert_outputs_match(context, "version 1", &outputs)
}

fn save_and_load_round_trip() -> Result<()> {
    let (host_input, directory) = (HostInput::random(0, 300), tempfile::tempdir().unwrap());
    let (model, path) = (ReferenceModel::new(DType::BF16, 8, &host_input)?, directory.path().join("model.safetensors"));
    Engine::new(Device::Cpu, &model.network)?.save(&path)?;
    let mut engine = Engine::load(Device::Cpu, &path)?;
    assert_eq!(engine.outputs(), model.network.outputs());
    model.assert_outputs_match(
        Context::CPU,
        "loaded",
        &engine.run(Context::CPU, host_input.to_device(Context::CPU, DType::BF16)?.as_frame())?,
    )
}

fn corrupt_files_are_rejected() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..100 {
        assert_error_contains(load_from_bytes(&VERSION_1[..rng.usize(..VERSION_1.len())]), &["modèle.safetensors"]);
        let mut flipped = VERSION_1.to_vec();
        flipped[rng.usize(..VERSION_1.len())] ^= 1 << rng.u8(..8);
        assert_error_contains(load_from_bytes(&flipped), &["modèle.safetensors"]);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let cases =
        [("version", "3", "upgrade sparsevox"), ("format", "pt", "without its graph"), ("graph", "{}", "corrupt")];
    for (key, text, message) in cases {
        let mut changed = load_version_1_contents()?;
        changed.metadata.insert(key.into(), text.into());
        changed.save(Context::CPU, &file)?;
        assert_error_contains(Network::load(&file), &[message]);
    }
    Ok(())
}

fn inconsistent_graphs_are_rejected() -> Result<()> {
    let cases = [
        (r#""op":"relu""#, r#""op":"attention""#, "unknown variant `attention`"),
        (r#""input":1,"#, r#""input":9,"#, "node 2, input: expected one of the 2 earlier nodes"),
        (r#""2.weight""#, r#""lost""#, "node 2, lost: expected a tensor"),
        (r#""channels":5"#, r#""channels":6"#, "1.mean: expected shape [6]"),
        (r#""stride":[2,2,2]"#, r#""stride":[2,0,2]"#, "stride"),
        (r#""stride":[1,1,1]"#, r#""stride":[1,2,1]"#, "submanifold"),
        (r#""shape":[21,64,60]"#, r#""shape":[21,64]"#, "voxelizer"),
        (r#""slope""#, r#""slop""#, "unknown field `slop`"),
        ("float32", "int32", "dtype"),
    ];
    let contents = load_version_1_contents()?;
    for (original, replacement, message) in cases {
        let graph = contents.metadata["graph"].replacen(original, replacement, 1);
        assert_error_contains(Network::from_graph(&graph, contents.clone()), &[message]);
    }
    Ok(())
}
