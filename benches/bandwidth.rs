//! Copies, gathers and scatters of 256 MB, compared with torch's and with a memcpy. Results must equal torch's.
//!
//! Run it with `cargo bench --features torch --bench bandwidth`. Without a GPU it measures 16 MB on the CPU.

use std::time::Instant;

use half::f16;
use sparsevox::{
    Context, Device, Element, Result, Tensor, TensorViewMut,
    ops::{gather, scatter_add},
    tensor::copy,
    torch::TorchGpu,
};
use tch::Kind;

struct Bench<'a> {
    context: Context<'a>,
    bytes: i64,
    /// The duration of a memcpy of `bytes` bytes.
    memcpy_seconds: f64,
}

fn main() -> Result<()> {
    let gpu = TorchGpu::new(0);
    let (context, bytes, device_name) = match &gpu {
        Ok(gpu) => (gpu.into(), 256 << 20, sparsevox::gpu::OwnedGpu::new(0)?.properties().name.clone()),
        Err(reason) => (Context::CPU, 16 << 20, format!("the CPU, because {reason}")),
    };
    tch::manual_seed(0);
    let mut bench = Bench { context, bytes, memcpy_seconds: 0.0 };
    let (source, mut target) = (bench.make_values::<f32>(&[-1]), bench.make_values::<f32>(&[-1]));
    bench.memcpy_seconds = bench.measure_seconds(|| Ok(target.f_copy_(&source)?))?;
    println!("{} MB on {device_name}", bytes >> 20);
    println!(
        "memcpy: {:.0} µs, {:.0} GB/s read and written\n",
        bench.memcpy_seconds * 1e6,
        2e-9 * bytes as f64 / bench.memcpy_seconds
    );
    println!("{:<48}{:>10}{:>10}{:>10}{:>11}", "", "ours, µs", "torch, µs", "speed-up", "of memcpy");

    bench.measure_copy::<f32>("contiguous", &[-1], |x| x.alias())?;
    bench.measure_copy::<f32>("transpose", &[-1, 4096], |x| x.tr())?;
    bench.measure_copy::<f16>("transpose", &[-1, 4096], |x| x.tr())?;
    bench.measure_copy::<f16>("channels first to last", &[2, 64, -1], |x| x.permute([0, 2, 1]))?;
    bench.measure_copy::<f32>("4 columns to 4 rows", &[-1, 4], |x| x.tr())?;
    bench.measure_copy::<f32>("4 rows to 4 columns", &[4, -1], |x| x.tr())?;
    bench.measure_copy::<f32>("swap outer axes", &[256, -1, 32], |x| x.permute([1, 0, 2]))?;
    bench.measure_copy::<f16>("64 of 128 columns", &[-1, 128], |x| x.narrow(1, 64, 64))?;
    bench.measure_copy::<f32>("3 of 4 columns", &[-1, 4], |x| x.narrow(1, 1, 3))?;
    bench.measure_copy::<f32>("every second element", &[-1], |x| x.slice(0, None, None, 2))?;
    for channel_count in [16, 64, 128, 512] {
        bench.measure_gather::<f16>(channel_count)?;
    }
    for (channel_count, rows_per_target) in [(32, 1), (32, 8), (128, 1), (128, 8), (128, 4096)] {
        bench.measure_scatter_add::<f32>(channel_count, rows_per_target)?;
    }
    bench.measure_scatter_add::<f16>(64, 1)?;
    bench.measure_scatter_add::<f16>(64, 8)
}

impl Bench<'_> {
    /// Returns the time of one call: the median of five batches, after a warm-up call that compiles the kernels.
    fn measure_seconds<R>(&self, mut call: impl FnMut() -> Result<R>) -> Result<f64> {
        let call_count = if self.context.device() == Device::Cpu { 1 } else { 10 };
        call()?;
        let mut times = [0.0; 5];
        for time in &mut times {
            self.context.synchronize()?;
            let start = Instant::now();
            (0..call_count).try_for_each(|_| call().map(drop))?;
            self.context.synchronize()?;
            *time = start.elapsed().as_secs_f64() / f64::from(call_count);
        }
        times.sort_by(f64::total_cmp);
        Ok(times[2])
    }

    /// Returns small integers, whose sums are exact in any order.
    fn make_values<T: Element>(&self, shape: &[i64]) -> tch::Tensor {
        let options = (T::DTYPE.into(), self.context.device().into());
        tch::Tensor::randint(16, [self.bytes / size_of::<T>() as i64], options).reshape(shape)
    }

    /// `traffic_ratio` is the case's minimum memory traffic divided by the memcpy's.
    fn print_row<T: Element>(&self, name: &str, seconds: f64, torch_seconds: f64, traffic_ratio: f64) {
        let (name, percent) = (format!("{name}, {}", T::DTYPE), 100.0 * traffic_ratio * self.memcpy_seconds / seconds);
        println!(
            "{name:<48}{:>10.0}{:>10.0}{:>10.2}{percent:>10.0}%",
            seconds * 1e6,
            torch_seconds * 1e6,
            torch_seconds / seconds
        );
    }

    fn measure_copy<T: Element>(
        &self,
        name: &str,
        shape: &[i64],
        make_view: fn(&tch::Tensor) -> tch::Tensor,
    ) -> Result<()> {
        let source = make_view(&self.make_values::<T>(shape));
        let mut target = tch::Tensor::zeros(source.size(), (source.kind(), source.device()));
        let imported = Tensor::from_tch(&source)?;
        // SAFETY: `target` has no alias, is not accessed during the lifetime of `view`, and is used on torch's stream.
        let mut view = unsafe { TensorViewMut::<T>::from_tch(&mut target) }?;
        let seconds = self.measure_seconds(|| copy(self.context, imported.view()?, view.reborrow()))?;
        assert!(target.equal(&source), "{name} differs from torch's");
        let torch_seconds = self.measure_seconds(|| Ok(target.f_copy_(&source)?))?;
        let traffic_ratio = (source.numel() * size_of::<T>()) as f64 / self.bytes as f64;
        self.print_row::<T>(&format!("copy, {name}"), seconds, torch_seconds, traffic_ratio);
        Ok(())
    }

    /// Gathers every row once, in random order.
    fn measure_gather<T: Element>(&self, channel_count: i64) -> Result<()> {
        let source = self.make_values::<T>(&[-1, channel_count]);
        let index = tch::Tensor::randperm(source.size()[0], (Kind::Int64, source.device()));
        let imported = (Tensor::from_tch(&source)?, Tensor::from_tch(&index)?);
        let call = || gather(self.context, imported.0.erased(), imported.1.erased());
        assert!(call()?.into_tch()?.equal(&source.index_select(0, &index)), "gather differs from torch's");
        let (seconds, torch_seconds) =
            (self.measure_seconds(call)?, self.measure_seconds(|| Ok(source.f_index_select(0, &index)?))?);
        self.print_row::<T>(
            &format!("gather, rows of {} B", channel_count as usize * size_of::<T>()),
            seconds,
            torch_seconds,
            1.0,
        );
        Ok(())
    }

    /// Adds each row to a random target row, with `rows_per_target` rows per target on average. torch's time is the
    /// lower of `index_add_` and `scatter_add_`, whose atomic additions are not bitwise deterministic.
    fn measure_scatter_add<T: Element>(&self, channel_count: i64, rows_per_target: i64) -> Result<()> {
        let source = self.make_values::<T>(&[-1, channel_count]);
        let (source_count, target_count) = (source.size()[0], source.size()[0] / rows_per_target);
        let index = tch::Tensor::randint(target_count, [source_count], (Kind::Int64, source.device()));
        let imported = (Tensor::from_tch(&source)?, Tensor::from_tch(&index)?);
        let zeros = || Tensor::zeros(&self.context, T::DTYPE, &[target_count as usize, channel_count as usize]);
        let call =
            |sums: &mut Tensor| scatter_add(self.context, imported.0.erased(), imported.1.erased(), sums.erased_mut()?);
        let mut sums = zeros()?;
        call(&mut sums)?;
        let mut target = zeros()?.into_tch()?;
        assert!(sums.into_tch()?.equal(&target.index_add_(0, &index, &source)), "scatter_add differs from torch's");

        let (mut sums, expanded_index) = (zeros()?, index.unsqueeze(1).expand_as(&source));
        let seconds = self.measure_seconds(|| call(&mut sums))?;
        let index_add_seconds = self.measure_seconds(|| Ok(target.f_index_add_(0, &index, &source)?))?;
        let torch_seconds =
            index_add_seconds.min(self.measure_seconds(|| Ok(target.f_scatter_add_(0, &expanded_index, &source)?))?);
        let name =
            format!("scatter_add, rows of {} B, {rows_per_target} to 1", channel_count as usize * size_of::<T>());
        let written_fraction = 1.0 - (-rows_per_target as f64).exp();
        self.print_row::<T>(&name, seconds, torch_seconds, 0.5 + written_fraction / rows_per_target as f64);
        Ok(())
    }
}
