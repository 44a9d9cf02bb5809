//! The dense 2D layers of a detector's neck and head: in f32 on the CPU, and in f16 on a GPU if there is one.
//!
//! `cargo bench --bench conv2d` runs them. An item is a floating-point operation of a direct convolution.

use std::fmt;

use divan::{Bencher, Divan, counter::ItemsCount};
use half::f16;
use sparsevox::{
    Backend, Context, Device, Result, Tensor,
    ops::{self, Activation, Conv2dWeight, Epilogue, Window2d},
};

fn main() {
    Divan::default().max_time(std::time::Duration::from_secs(1)).config_with_args().main();
}

struct Layer {
    device: Device,
    /// The height and width of the input.
    size: usize,
    window: Window2d,
    group_c_in: usize,
    group_widths: Vec<usize>,
}

fn list_layers() -> impl Iterator<Item = Layer> {
    let (pointwise, same) = (Window2d::new([1, 1]), Window2d { padding: [[1; 2]; 2], ..Window2d::new([3, 3]) });
    let upsampling = Window2d { stride: [2, 2], transposed: true, ..Window2d::new([2, 2]) };
    let layers = [
        (180, same, 256, vec![128]),
        (180, same, 128, vec![128]),
        (180, Window2d { stride: [2, 2], ..same }, 128, vec![256]),
        (90, same, 256, vec![256]),
        (180, pointwise, 128, vec![256]),
        (90, upsampling, 256, vec![256]),
        (180, pointwise, 512, vec![72]),
        (180, same, 512, vec![64]),
        (180, same, 64, vec![36 * 64]),
        (180, same, 64, [2, 2, 1, 3, 2, 2].repeat(6)),
        (180, same, 1, vec![1; 128]),
    ];
    let gpu = Some(Backend::auto().context().device()).filter(|&device| device != Device::Cpu);
    [Device::Cpu].into_iter().chain(gpu).flat_map(move |device| {
        layers.clone().map(|(size, window, group_c_in, group_widths)| Layer {
            device,
            size,
            window,
            group_c_in,
            group_widths,
        })
    })
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, size, window: Window2d { kernel, stride, transposed, .. }, group_c_in, group_widths } = self;
        let (group_count, c_out) = (group_widths.len(), group_widths.iter().sum::<usize>());
        write!(f, "{device}, {size}x{size}, {group_count}x{group_c_in} to {c_out}, kernel {}, ", kernel[0])?;
        write!(f, "stride {}{}", stride[0], if *transposed { ", transposed" } else { "" })
    }
}

fn make_random_tensor(context: Context, shape: &[usize]) -> Result<Tensor> {
    let mut rng = fastrand::Rng::with_seed(0);
    let values = (0..shape.iter().product()).map(|_| rng.f32() - 0.5);
    match context {
        Context::Cpu(_) => Tensor::from_vec(values.collect(), shape),
        Context::Gpu(_) => Tensor::from_vec(values.map(f16::from_f32).collect(), shape)?.erased().copy_to(context),
    }
}

fn measure_layer(bencher: Bencher, layer: &Layer) -> Result<()> {
    let Layer { device, size, window, group_c_in, ref group_widths } = *layer;
    let (backend, c_out) = (Backend::new(device)?, group_widths.iter().sum());
    let context = backend.context();
    let weight = make_random_tensor(context, &[c_out, window.kernel[0], window.kernel[1], group_c_in])?;
    let packed = Conv2dWeight::pack(context, weight.erased(), window, group_widths)?;
    let input = make_random_tensor(context, &[1, size, size, packed.channels()[0]])?;
    let bias = make_random_tensor(context, &[c_out])?;
    let epilogue = Epilogue { bias: Some(bias.erased()), activation: Activation::Relu, ..Epilogue::default() };
    // The first call compiles the kernel.
    let mut output = ops::conv2d(context, input.erased(), &packed, &epilogue)?;

    // Consecutive launches hide the latency of a synchronization.
    let launch_count = if device == Device::Cpu { 1 } else { 100 };
    let position_count = if window.transposed { size * size } else { output.layout().len() / c_out };
    let mut run = || {
        for _ in 0..launch_count {
            ops::conv2d_into(context, input.erased(), &packed, &epilogue, output.erased_mut()?)?;
        }
        context.synchronize()
    };
    let operation_count = 2 * position_count * weight.layout().len() * launch_count;
    bencher.counter(ItemsCount::new(operation_count)).bench_local(|| run().unwrap());
    Ok(())
}

/// A GPU sample is 100 launches.
#[divan::bench(args = list_layers())]
fn conv2d(bencher: Bencher, layer: &Layer) {
    measure_layer(bencher, layer).unwrap();
}
