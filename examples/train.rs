//! Trains a small sparse network, without Python, to tell the sites of horizontal lines from those of vertical ones.

use sparsevox::{
    Backend, Context, DType, Engine, Geometry, Network, Result, Tensor, TensorView,
    net::{BatchNorm, Form, ForwardArguments, Frame, Mode, Norm, Trainer},
    ops::Activation,
};

const GRID_SIZE: i32 = 16;
const CHANNELS: usize = 8;
const LEARNING_RATE: f32 = 0.5;

fn build_network(rng: &mut fastrand::Rng) -> Result<Network> {
    let mut network = Network::new(DType::F32, 1, &[GRID_SIZE as usize; 2])?;
    let mut make_weight =
        |shape: &[usize]| Tensor::from_vec((0..shape.iter().product()).map(|_| rng.f32() - 0.5).collect(), shape);
    let make_vector = |value: f32| Tensor::from_vec(vec![value; CHANNELS], &[CHANNELS]);

    let weight = network.add_parameter("conv.weight", make_weight(&[CHANNELS, 3, 3, 1])?)?;
    let x = network.conv(network.input(), &Geometry::submanifold(&[3, 3])?, weight, None)?;
    let norm = Norm {
        mean: Some(network.add_statistic("norm.mean", make_vector(0.0)?)?),
        variance: Some(network.add_statistic("norm.variance", make_vector(1.0)?)?),
        epsilon: 1e-5,
        scale: Some(network.add_parameter("norm.scale", make_vector(1.0)?)?),
        shift: Some(network.add_parameter("norm.shift", make_vector(0.0)?)?),
    };
    let x = network.batch_norm(x, BatchNorm { norm, momentum: Some(0.2), batch_count: None })?;
    let x = network.activation(x, Activation::Relu)?;
    let weight = network.add_parameter("head.weight", make_weight(&[1, CHANNELS])?)?;
    let logits = network.linear(x, weight, None)?;
    network.output("logits", logits, Form::Sparse).map(|()| network)
}

/// A batch of images with one line each. The label of a site is whether its line is horizontal.
struct Batch {
    features: Tensor,
    coords: Tensor,
    labels: Vec<bool>,
}

impl Batch {
    const SIZE: usize = 8;

    fn generate(context: Context, rng: &mut fastrand::Rng) -> Result<Self> {
        let (mut coords, mut labels) = (Vec::new(), Vec::new());
        for sample in 0..Self::SIZE as i32 {
            let (is_horizontal, offset) = (sample % 2 == 0, rng.i32(0..GRID_SIZE));
            for position in rng.i32(0..6)..rng.i32(10..GRID_SIZE) {
                coords.extend(if is_horizontal { [sample, offset, position] } else { [sample, position, offset] });
                labels.push(is_horizontal);
            }
        }
        let features = TensorView::new(&vec![1.0f32; labels.len()], &[labels.len(), 1])?.copy_to(context)?;
        Ok(Self { features, coords: TensorView::new(&coords, &[labels.len(), 3])?.copy_to(context)?, labels })
    }

    fn as_frame(&self) -> Result<Frame<'_>> {
        Ok(Frame::Voxels { features: self.features.erased(), coords: self.coords.view()?, batch: Self::SIZE })
    }
}

fn download(context: Context, tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.erased().to_host(context)?.view()?.to_vec()
}

pub(crate) fn run(context: Context) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut network = build_network(&mut rng)?;
    let mut trainer = Trainer::new(context.device(), &network, &Default::default())?;
    let upload = |(_, values): (&str, &Tensor)| values.erased().copy_to(context);
    let mut parameters = network.get_parameters().map(upload).collect::<Result<Vec<_>>>()?;
    let mut statistics = network.get_statistics().map(upload).collect::<Result<Vec<_>>>()?;

    for step in 0..30 {
        let batch = Batch::generate(context, &mut rng)?;
        let views = &Vec::from_iter(parameters.iter().map(Tensor::erased));
        let arguments = ForwardArguments {
            parameters: views,
            statistics: &mut statistics.iter_mut().map(Tensor::erased_mut).collect::<Result<Vec<_>>>()?,
            mode: Mode::Train,
            records_tape: true,
            seed: step,
        };
        let (outputs, tape) = trainer.forward(context, batch.as_frame()?, arguments)?;

        // The loss and the optimizer are the caller's. Here they are the mean cross entropy and SGD, on the host.
        let (mut loss, mut logit_gradients, row_count) = (0.0, Vec::new(), batch.labels.len());
        for (logit, &label) in download(context, &outputs[0].features)?.into_iter().zip(&batch.labels) {
            let probability = 1.0 / (1.0 + (-logit).exp());
            loss -= if label { probability } else { 1.0 - probability }.ln() / row_count as f32;
            logit_gradients.push((probability - f32::from(label)) / row_count as f32);
        }
        let logit_gradients = TensorView::new(&logit_gradients, &[row_count, 1])?.copy_to(context)?;
        let gradients = trainer.backward(
            context,
            &mut tape.expect("it was requested"),
            views,
            &[Some(logit_gradients.erased())],
        )?;
        for (parameter, gradient) in parameters.iter_mut().zip(gradients.parameters) {
            let pairs =
                download(context, parameter)?.into_iter().zip(download(context, &gradient.expect("it is used"))?);
            let values: Vec<_> = pairs.map(|(value, gradient)| value - LEARNING_RATE * gradient).collect();
            *parameter = TensorView::new(&values, parameter.shape())?.copy_to(context)?;
        }
        if step % 10 == 0 {
            println!("step {step}: loss {loss:.3}");
        }
    }

    // An engine of the trained values classifies a new batch.
    let declared = trainer.network().get_parameters().chain(trainer.network().get_statistics());
    for ((name, _), values) in declared.zip(parameters.iter().chain(&statistics)) {
        network.set_values(name, values.erased().to_host(context)?)?;
    }
    let batch = Batch::generate(context, &mut rng)?;
    let logits =
        download(context, &Engine::new(context.device(), &network)?.run(context, batch.as_frame()?)?[0].features)?;
    let correct_count = logits.iter().zip(&batch.labels).filter(|&(&logit, &label)| (logit > 0.0) == label).count();
    println!("{correct_count} of {} sites are classified correctly", logits.len());
    assert_eq!(correct_count, logits.len());
    Ok(())
}

fn main() -> Result<()> {
    let backend = Backend::auto();
    println!("on {backend}");
    run(backend.context())
}
