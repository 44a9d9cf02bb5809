//! `TensorMap` and safetensors files.

use std::fs;

use sparsevox::{Context, DType, Result, Tensor, TensorMap};

use crate::support::{
    assertions::assert_error_contains,
    tensors::{download, download_bytes, make_arange},
};

trials! {
    cpu_only: missing_key_error_lists_existing_keys, load_supports_every_dtype, invalid_files_are_rejected,
        failed_save_preserves_the_existing_file;
    cpu_and_gpu: save_and_load_round_trip;
}

fn load_from_parts(header: &str, data: &[u8]) -> Result<TensorMap> {
    let file = tempfile::NamedTempFile::with_suffix(".safetensors").unwrap();
    fs::write(&file, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()).unwrap();
    TensorMap::load(Context::CPU, &file)
}

fn make_header(dtype: &str, shape: &[usize], bytes: usize) -> String {
    format!(r#"{{"w":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":[0,{bytes}]}}}}"#)
}

fn missing_key_error_lists_existing_keys() -> Result<()> {
    let mut map = TensorMap::default();
    assert!(map.insert("b", make_arange(&[1])?).is_none() && map.insert("a", make_arange(&[2])?).is_none());
    assert_eq!(map.insert("b", make_arange(&[3])?).unwrap().shape(), [1]);
    assert_error_contains(map.get("c"), &[r#"["a", "b"]"#, r#""c""#]);
    assert_eq!(map.remove("a")?.name(), Some("a"));
    assert_error_contains(map.remove("a"), &[r#"["b"]"#, r#""a""#]);
    Ok(())
}

fn load_supports_every_dtype() -> Result<()> {
    let names = ["F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "I64", "I32", "I16", "I8", "U8", "BOOL"];
    for (name, &dtype) in names.into_iter().zip(DType::ALL) {
        let data: Vec<u8> = (0..3 * dtype.size()).map(|index| u8::from(index % 3 == 0)).collect();
        // Some of these header lengths leave the data unaligned in the file.
        let map = load_from_parts(&(make_header(name, &[3], data.len()) + &" ".repeat(dtype as usize)), &data)?;
        assert_eq!((map.get("w")?.dtype(), download_bytes(Context::CPU, map.get("w")?.erased())?), (dtype, data));
    }
    Ok(())
}

fn invalid_files_are_rejected() -> Result<()> {
    assert_error_contains(
        load_from_parts(&make_header("U16", &[1], 2), &[0; 2]),
        &[".safetensors", "w: expected float64", "U16"],
    );
    assert_error_contains(load_from_parts(&make_header("BOOL", &[1], 1), &[2]), &[".safetensors", "w: expected bools"]);
    assert_error_contains(load_from_parts(&make_header("U8", &[1; 9], 1), &[0]), &[".safetensors", "at most 8 axes"]);
    assert_error_contains(load_from_parts(&make_header("F32", &[2], 8), &[0; 7]), &[".safetensors", "incomplete"]);
    assert_error_contains(load_from_parts(&make_header("F32", &[1 << 62, 4], 0), &[]), &[".safetensors", "overflow"]);
    assert_error_contains(load_from_parts("not json", &[]), &[".safetensors", "header"]);
    assert_error_contains(TensorMap::load(Context::CPU, "absent.safetensors"), &["absent.safetensors"]);
    Ok(())
}

fn failed_save_preserves_the_existing_file() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.safetensors");
    let mut map = TensorMap::default();
    map.metadata.insert("only".into(), "metadata".into());
    map.save(Context::CPU, &path)?;
    assert_error_contains(map.save(Context::CPU, directory.path().join("absent/model")), &["absent/model"]);
    map.insert("__metadata__", make_arange(&[1])?);
    assert_error_contains(map.save(Context::CPU, &path), &["key", "__metadata__"]);
    let loaded = TensorMap::load(Context::CPU, &path)?;
    assert_eq!((loaded.iter().len(), &loaded.metadata), (0, &map.metadata));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    Ok(())
}

fn save_and_load_round_trip(context: Context) -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.safetensors");
    let mut map = TensorMap::default();
    map.metadata.insert("format".into(), "pt".into());
    map.insert("transposed", make_arange(&[2, 3])?.erased().copy_to(context)?.permute(&[1, 0])?);
    map.insert("scalar on the host", Tensor::from_vec(vec![0.5f64], &[])?);
    for &dtype in DType::ALL {
        map.insert(&dtype.to_string(), Tensor::zeros(&context, dtype, &[dtype as usize, 3])?);
    }
    map.save(context, &path)?;

    let loaded = TensorMap::load(context, &path)?;
    assert_eq!((loaded.iter().len(), &loaded.metadata), (14, &map.metadata));
    for ((key, saved), (_, restored)) in map.iter().zip(loaded.iter()) {
        assert_eq!((restored.name(), restored.dtype(), restored.shape()), (Some(key), saved.dtype(), saved.shape()));
        assert_eq!(
            (restored.device(), download_bytes(context, restored.erased())?),
            (context.device(), download_bytes(context, saved.erased())?)
        );
    }
    assert_eq!(download::<i32>(context, loaded.get("transposed")?.erased())?, [0, 3, 1, 4, 2, 5]);
    Ok(())
}
