//! Outputs with views, casts, or only features or indices.

use std::fs;

use sparsevox::{
    Context, Engine, Result,
    net::{Frame, Output},
};

use crate::support::{
    network_reference::build_converting_network,
    tensors::{download, upload},
};

trials! {
    cpu_and_gpu: converted_outputs_match_after_save_and_load;
}

fn converted_outputs_match_after_save_and_load(context: Context) -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    build_converting_network()?.save(&file)?;
    assert!(String::from_utf8_lossy(&fs::read(&file).unwrap()).contains(r#""version":"2""#));
    let mut engine = Engine::load(context.device(), &file)?;
    let features = upload(context, &[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
    let coords = upload(context, &[0, 1, 1, 2], &[2, 2])?;
    let frame = Frame::Voxels { features: features.erased(), coords: coords.view()?, batch: 2 };
    let check_outputs = |outputs: &[Output]| -> Result<()> {
        let expected = [0.0, 0.0, 1.0, 2.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 3.0, 4.0];
        assert_eq!(outputs[0].features.shape(), [12]);
        assert_eq!(download::<f64>(context, outputs[0].features.erased())?, expected);
        assert_eq!(download::<f32>(context, outputs[1].features.erased())?, [1.0, 2.0, 3.0, 4.0]);
        assert_eq!(download::<i32>(context, outputs[2].features.erased())?, [0, 1, 1, 2]);
        assert!(outputs.iter().all(|output| output.coords.is_none()));
        Ok(())
    };
    let mut outputs = engine.run(context, frame)?;
    check_outputs(&outputs)?;
    outputs.iter_mut().try_for_each(|output| sparsevox::tensor::clear(context, output.features.erased_mut()?))?;
    let mut targets = outputs.iter_mut().map(Output::target).collect::<Result<Vec<_>>>()?;
    assert_eq!(engine.run_into(context, frame, &mut targets)?, [2, 2, 2]);
    check_outputs(&outputs)
}
