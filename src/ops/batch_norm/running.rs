//! Running statistics, and their update after a frame.

use std::collections::HashSet;

use super::{cpu, fused::FUSED_SAVED_ROWS};
use crate::{
    base::{DType, Device, Result, require},
    launch::{AsKernelArg, Context, DevicePtr, KernelSpec, LaunchContext, define_kernel},
    ops::{
        cpu::dispatch_accumulator,
        padding::{check_counter, read_row_count},
    },
    runtime::constants::{BATCH_NORM_SAVED_ROWS, MAX_RUNNING_UPDATES},
    tensor::{TensorView, TensorViewMut, check::arg},
};

/// The statistics that [`batch_norm`](super::batch_norm) updates in place.
#[derive(Debug)]
pub struct Running<'a> {
    /// `[channels]` and contiguous, in the features' dtype or its accumulator.
    pub mean: TensorViewMut<'a>,
    /// The unbiased variance, with the layout and the dtype of `mean`.
    pub variance: TensorViewMut<'a>,
    /// The weight of this batch, from 0 to 1. `None` selects a cumulative average, and requires `batches`.
    pub momentum: Option<f64>,
    /// An int64 batch counter, which each call increments.
    pub batches: Option<TensorViewMut<'a>>,
}

impl Running<'_> {
    pub(super) fn view_vectors(&self) -> [TensorView<'_>; 2] {
        [self.mean.view(), self.variance.view()]
    }

    /// Checks all but the dtypes, the devices and the shapes of the mean and the variance.
    pub(super) fn check_settings(&self, device: Device) -> Result<()> {
        arg("running mean", self.mean.view())
            .contiguous()
            .and(arg("running variance", self.variance.view()).contiguous())?;
        if let Some(batches) = &self.batches {
            arg("batches", batches.view()).on(device)?.dtype(DType::I64)?;
            require!(batches.layout().len() == 1, "batches", "one element", "shape {:?}", batches.shape());
        }
        let (momentum, has_momentum_or_counter) =
            (self.momentum.unwrap_or_default(), self.momentum.is_some() || self.batches.is_some());
        require!((0.0..=1.0).contains(&momentum), "momentum", "0 to 1", "{momentum}");
        require!(has_momentum_or_counter, "momentum", "a number, or a count of batches", "neither");
        Ok(())
    }
}

define_kernel! {
    path = "batch_norm/update_running.cu";
    test_constants = "DTYPE=1";
    struct UpdateRunningParams {
        updates: [UpdateEntry; MAX_RUNNING_UPDATES],
        skip: DevicePtr<u32>,
    }
    /// # Safety
    /// The grid must have a block for each of the leading entries, which must be from [`RunningUpdate::make_entry`] for
    /// live tensors of the kernel's dtype. No two may write the same memory. `skip` must be null or valid.
    unsafe fn launch_update_running;
}

/// `RunningUpdate` in `cuda/batch_norm/update_running.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct UpdateEntry {
    /// The batch's mean and variance, its row count, the running mean and variance, and the batch counter.
    pointers: [DevicePtr<u8>; 6],
    momentum: f64,
    row_capacity: u32,
    channel_count: u32,
}

/// One layer of [`update_running_statistics`].
#[derive(Debug)]
pub struct RunningUpdate<'a> {
    /// The second result of [`fused_batch_norm`](super::fused_batch_norm), for statistics that were not frozen.
    pub statistics: TensorView<'a>,
    /// The `row_count` of that call.
    pub row_count: Option<TensorView<'a>>,
    /// The rows of its features, including the padding.
    pub row_capacity: usize,
    /// The statistics to update.
    pub running: Running<'a>,
}

impl RunningUpdate<'_> {
    fn check(&self, context: Context) -> Result<()> {
        let [mean, variance] = self.running.view_vectors();
        arg("running mean", mean).on(context.device())?.dtype_in(DType::FLOATS)?.shape(&[None])?;
        let channel_count = mean.shape()[0];
        require!(channel_count <= i32::MAX as usize, "running mean", "fewer than 2^31 channels", "{channel_count}");
        arg("running variance", variance).like(mean)?.shape(mean.shape())?;
        arg("statistics", self.statistics)
            .on(context.device())?
            .dtype(mean.dtype().accumulator())?
            .shape(&[FUSED_SAVED_ROWS, channel_count])?
            .contiguous()?;
        check_counter(context, "row_count", self.row_count)?;
        self.running.check_settings(context.device())
    }

    /// Returns the addresses of the running mean, the running variance and the batch counter.
    fn get_written_addresses(&self) -> [Option<*const u8>; 3] {
        let Running { mean, variance, batches, .. } = &self.running;
        [Some(mean), Some(variance), batches.as_ref()].map(|view| view.map(TensorViewMut::as_ptr))
    }

    fn make_entry(&self) -> UpdateEntry {
        let ([mean, variance, counter], channel_count) = (self.get_written_addresses(), self.statistics.shape()[1]);
        let get_row =
            |row| Some(self.statistics.as_ptr().wrapping_add(row * channel_count * self.statistics.dtype().size()));
        let row_count = self.row_count.map(|view| view.as_ptr());
        let addresses = [get_row(0), get_row(BATCH_NORM_SAVED_ROWS), row_count, mean, variance, counter];
        UpdateEntry {
            pointers: addresses.map(|address| address.map_or(DevicePtr::NULL, DevicePtr::untracked)),
            momentum: self.running.momentum.unwrap_or(-1.0),
            row_capacity: self.row_capacity.try_into().unwrap_or(u32::MAX),
            channel_count: channel_count as u32,
        }
    }
}

/// Applies `updates` in order, unless the one int32 element of `skip` is nonzero. A batch of fewer than two rows
/// increments only its counter.
///
/// On the GPU, one launch updates up to 63 consecutive layers of one dtype that share no tensor.
pub fn update_running_statistics(
    context: Context,
    updates: Vec<RunningUpdate>,
    skip: Option<TensorView>,
) -> Result<()> {
    check_counter(context, "skip", skip)?;
    updates.iter().try_for_each(|update| update.check(context))?;
    let Context::Gpu(gpu) = context else {
        if skip.is_some() && read_row_count(skip, 1)? != 0 {
            return Ok(());
        }
        return updates.into_iter().try_for_each(|RunningUpdate { statistics, row_count, row_capacity, running }| {
            let has_variance = read_row_count(row_count, row_capacity)? >= 2;
            dispatch_accumulator!(statistics.dtype(), cpu::apply_saved_statistics(running, statistics, has_variance))
        });
    };
    let (launcher, mut remaining) = (LaunchContext::new(gpu)?, &updates[..]);
    while let Some(first) = remaining.first() {
        let (dtype, mut addresses) = (first.running.mean.dtype(), HashSet::new());
        let is_independent = |update: &&RunningUpdate| {
            let mut written = update.get_written_addresses().into_iter().flatten();
            update.running.mean.dtype() == dtype && written.all(|address| addresses.insert(address))
        };
        let batch;
        (batch, remaining) =
            remaining.split_at(remaining.iter().take_while(is_independent).count().clamp(1, MAX_RUNNING_UPDATES));
        let config = launcher.get_or_load_function(&KernelSpec::new().with_dtype(dtype))?.with_grid([batch.len(), 1]);
        let updates = std::array::from_fn(|index| batch[index.min(batch.len() - 1)].make_entry());
        let mut arguments = Vec::new();
        for RunningUpdate { statistics, row_count, running: Running { mean, variance, batches, .. }, .. } in batch {
            arguments.extend(
                [statistics as &dyn AsKernelArg, row_count, mean, variance, batches].map(AsKernelArg::as_kernel_arg),
            );
        }
        // SAFETY: the grid has a block for each checked update of `batch`, whose accesses `arguments` orders and whose
        // written tensors are distinct.
        launcher.enqueue_with_dependencies(&arguments, || unsafe {
            launch_update_running(&launcher, config, |tracker| UpdateRunningParams {
                updates,
                skip: tracker.track(&skip),
            })
        })?;
    }
    Ok(())
}
