//! Weight gradients over sites that end with padding rows, which only a plan creates.

use fastrand::Rng;
use half::f16;
use ndarray::Array3;
use sparsevox::{
    BackwardMap, Context, DType, Geometry, KernelMap, Network, Result, Tensor,
    gpu::OwnedGpu,
    net::{Form, ForwardArguments, Frame, Mode, Trainer},
    ops,
};

use crate::support::{
    assertions::assert_close,
    sites::{make_random_coords, make_sites},
    tensors::{make_random_values, to_device, to_f64, upload},
};

trials! {
    gpu_only: large_weight_gradient_excludes_padding_rows;
}

/// On sm_90 the layer has enough rows for the kernel that reads the neighbor table. A larger frame first leaves NaN in
/// the rows that become padding.
fn large_weight_gradient_excludes_padding_rows(gpu: &OwnedGpu) -> Result<()> {
    const SHAPE: [usize; 3] = [1000; 3];
    let (context, rng, geometry) = (Context::from(gpu), &mut Rng::with_seed(0), Geometry::submanifold(&[3; 3])?);
    let mut network = Network::new(DType::F16, 64, &SHAPE)?;
    let declared = network.add_parameter("weight", Tensor::zeros(&Context::CPU, DType::F32, &[64, 3, 3, 3, 64])?)?;
    let weight = declared.erased().copy_to(context)?;
    let result = network.conv(network.input(), &geometry, declared, None)?;
    network.output("result", result, Form::Sparse)?;
    let mut trainer = Trainer::new(context.device(), &network, &Default::default())?;
    let mut run_step = |coords: &Tensor, [features, gradient]: [&Tensor; 2]| -> Result<Tensor> {
        let frame = Frame::Voxels { features: features.erased(), coords: coords.view()?, batch: 1 };
        let parameters = &[weight.erased()];
        let arguments =
            ForwardArguments { parameters, statistics: &mut [], mode: Mode::Train, records_tape: true, seed: 0 };
        let mut tape = trainer.forward(context, frame, arguments)?.1.unwrap();
        trainer
            .backward(context, &mut tape, parameters, &[Some(gradient.erased())])?
            .buffers
            .remove(0)
            .reshape(&[64, 27, 64])
    };

    let coords =
        [make_random_coords(rng, 1, &[12; 3], 500, false), make_random_coords(rng, 1, &[900; 3], 36_000, false)];
    let shifted = coords[1].iter().map(|site| vec![0, site[1] + 20, site[2], site[3]]);
    let coords: Vec<_> = coords[0].iter().cloned().chain(shifted).collect();
    let nans = upload(context, &vec![f16::NAN; coords.len() * 64], &[coords.len(), 64])?;
    run_step(make_sites(context, &coords, 1, &SHAPE)?.coords(), [&nans; 2])?;

    let sites = make_sites(context, &coords[..1001], 1, &SHAPE)?;
    let [features, gradient] =
        [(); 2].map(|()| to_device(context, DType::F16, &make_random_values(rng, DType::F16, (1001, 64))).unwrap());
    let backward = BackwardMap::new(context, &KernelMap::new(context, &sites, &sites, &geometry)?)?;
    let expected = ops::conv_weight_gradient_wide(context, gradient.erased(), features.erased(), &backward)?;
    let expected = Array3::from_shape_vec((64, 27, 64), to_f64(context, &expected)?).unwrap();
    assert_close(context, "weight gradient", &run_step(sites.coords(), [&features, &gradient])?, &expected, 1.0);
    Ok(())
}
