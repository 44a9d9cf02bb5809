//! The engine with concurrent GPU work: under graph capture, and on several streams and threads.

use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys;
use sparsevox::{
    Context, DType, Device, Engine, Result, Tensor,
    gpu::{GpuContext, OwnedGpu},
    net::{Output, Status},
    tensor::copy,
};

use crate::support::{
    assertions::assert_error_contains,
    harness::{limit_iterations, run_on_threads},
    network_reference::{HostInput, ReferenceModel, build_network, download_features, download_status, trim_padding},
    tensors::upload,
};

trials! {
    gpu_only: captured_graph_writes_outputs_and_status, two_engines_run_concurrently,
        creating_and_dropping_engines_does_not_affect_another, planning_succeeds_during_device_synchronization,
        engine_alternates_between_streams;
}

/// Serializes stream capture and device-wide synchronization, which make each other fail.
static CAPTURE_LOCK: Mutex<()> = Mutex::new(());

fn captured_graph_writes_outputs_and_status(gpu: &OwnedGpu) -> Result<()> {
    let (context, network): (Context, _) = (gpu.into(), build_network(DType::F16, 32)?);
    let (mut engine, mut input) =
        (Engine::new(Device::Cuda(0), &network)?, HostInput::random(0, 5000).to_device(context, DType::F16)?);
    engine.reserve(context, HostInput::random(1, 1000).to_device(context, DType::F16)?.as_frame(), 1.5)?;
    let mut outputs = engine.buffers(context)?;
    let (mut device_row_count, mut status) = (upload(context, &[0], &[1])?, Tensor::zeros(&context, DType::I32, &[7])?);

    let (stream, mut graph, mut executable) = (gpu.stream()?.raw(), std::ptr::null_mut(), std::ptr::null_mut());
    gpu.cudarc().context().bind_to_thread()?;
    let _guard = CAPTURE_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: `stream` is a valid handle. This capture mode rejects any allocation or synchronization on this thread.
    unsafe { sys::cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) }
        .result()?;
    assert_error_contains(engine.run(context, input.as_frame()), &["under capture", "enqueue"]);
    let mut targets = outputs.iter_mut().map(Output::target).collect::<Result<Vec<_>>>()?;
    let uncapturable_result = engine.enqueue(gpu, input.as_frame(), None, &mut targets, status.view_mut()?);
    assert_error_contains(uncapturable_result, &["under capture", "enqueue_capturable"]);
    // SAFETY: the engine and the tensors outlive the graph, which is launched on this stream only.
    let enqueue_result = unsafe {
        engine.enqueue_capturable(
            gpu,
            input.as_frame(),
            Some(device_row_count.view()?),
            &mut targets,
            status.view_mut()?,
        )
    };
    // SAFETY: `stream` is valid and capturing, `graph` and `executable` are writable, and `graph` is used only if the
    // capture succeeded.
    unsafe {
        let capture_result = sys::cuStreamEndCapture(stream, &mut graph).result();
        enqueue_result.and(capture_result.map_err(Into::into))?;
        sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
    }

    let (mut out_of_range, mut with_duplicates) = (HostInput::random(2, 900), HostInput::random(3, 900));
    out_of_range.coords[5] = 21;
    with_duplicates.coords.copy_within(..4, 4);
    let cases = [(1200, Status::Done), (5000, Status::Outgrown), (0, Status::Done), (10, Status::Done)];
    let cases = cases.map(|(row_count, status)| (HostInput::random(4, row_count), status)).into_iter();
    for (host_input, expected) in
        [(out_of_range, Status::Invalid), (with_duplicates, Status::Outgrown)].into_iter().chain(cases)
    {
        let (device_input, row_count) = (host_input.to_device(context, DType::F16)?, host_input.features.nrows());
        copy(context, device_input.0.erased(), input.0.erased_mut()?.slice(0, 0..row_count)?)?;
        copy(context, device_input.1.erased(), input.1.erased_mut()?.slice(0, 0..row_count)?)?;
        copy(context, upload(context, &[row_count as i32], &[1])?.erased(), device_row_count.erased_mut()?)?;
        // SAFETY: the engine and all buffers of the graph are still allocated, and are used on this stream only.
        unsafe { sys::cuGraphLaunch(executable, stream) }.result()?;
        let status_values = download_status(context, &status)?;
        assert_eq!(status_values[0], expected as usize, "{row_count} rows: {status_values:?}");
        let model = || ReferenceModel::new(DType::F16, 32, &host_input);
        if expected == Status::Done {
            model()?.assert_outputs_match(
                context,
                &format!("{row_count} rows in the graph"),
                &trim_padding(context, &outputs, &status_values[1..])?,
            )?;
        } else if expected == Status::Outgrown {
            // This creates a new plan. The captured graph retains the previous one.
            model()?.assert_outputs_match(
                context,
                &format!("{row_count} rows outside the graph"),
                &engine.run(context, device_input.as_frame())?,
            )?;
        }
    }
    // SAFETY: both handles are valid, and are not used again.
    unsafe { Ok(sys::cuGraphExecDestroy(executable).result().and(sys::cuGraphDestroy(graph).result())?) }
}

fn two_engines_run_concurrently(_: &OwnedGpu) -> Result<()> {
    let work = |seed: u64| -> Result<()> {
        let (gpu, host_input) = (OwnedGpu::new(0)?, HostInput::random(1 + seed, 4000));
        let (context, model) = ((&gpu).into(), ReferenceModel::new(DType::F16, 32, &host_input)?);
        let (mut engine, device_input) =
            (Engine::new(Device::Cuda(0), &model.network)?, host_input.to_device(context, DType::F16)?);
        let frames = (0..limit_iterations(100))
            .map(|_| engine.run(context, device_input.as_frame()))
            .collect::<Result<Vec<_>>>()?;
        frames
            .iter()
            .rev()
            .step_by(9)
            .try_for_each(|outputs| model.assert_outputs_match(context, &format!("engine {seed}"), outputs))
    };
    run_on_threads(2, work, || Ok(())).map(drop)
}

fn creating_and_dropping_engines_does_not_affect_another(gpu: &OwnedGpu) -> Result<()> {
    let (context, host_input, network) = (gpu.into(), HostInput::random(0, 4000), build_network(DType::F16, 32)?);
    let (mut engine, device_input) =
        (Engine::new(Device::Cuda(0), &network)?, host_input.to_device(context, DType::F16)?);
    let expected = download_features(context, &engine.run(context, device_input.as_frame())?)?;
    let run_temporary_engine = |iteration| -> Result<()> {
        let thread_gpu = OwnedGpu::new(0)?;
        let outputs = Engine::new(Device::Cuda(0), &network)?.run((&thread_gpu).into(), device_input.as_frame())?;
        assert!(download_features((&thread_gpu).into(), &outputs)? == expected, "engine {iteration} differs");
        Ok(())
    };
    let run_long_lived_engine = || {
        assert!(
            download_features(context, &engine.run(context, device_input.as_frame())?)? == expected,
            "the long-lived engine differs"
        );
        Ok(())
    };
    run_on_threads(1, |_| (0..limit_iterations(10)).try_for_each(run_temporary_engine), run_long_lived_engine).map(drop)
}

fn planning_succeeds_during_device_synchronization(gpu: &OwnedGpu) -> Result<()> {
    let (context, host_input) = (gpu.into(), HostInput::random(0, 500));
    let (model, device_input) =
        (ReferenceModel::new(DType::F16, 32, &host_input)?, host_input.to_device(context, DType::F16)?);
    let create_plans = |_| {
        let mut engine = Engine::new(Device::Cuda(0), &model.network)?;
        (0..limit_iterations(20))
            .try_for_each(|_| engine.reserve(context, device_input.as_frame(), 1.5))
            .map(|()| engine)
    };
    let _guard = CAPTURE_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let mut engine = run_on_threads(1, create_plans, || Ok(gpu.cudarc().context().synchronize()?))?.remove(0);
    model.assert_outputs_match(context, "the last plan", &engine.run(context, device_input.as_frame())?)
}

fn engine_alternates_between_streams(gpu: &OwnedGpu) -> Result<()> {
    let (other_gpu, mut engine) = (OwnedGpu::new(0)?, Engine::new(Device::Cuda(0), &build_network(DType::F16, 96)?)?);
    let contexts: [Context; 2] = [gpu.into(), (&other_gpu).into()];
    let device_input =
        [0, 1].map(|index| HostInput::random(index as u64, 20_000).to_device(contexts[index], DType::F16).unwrap());
    let expected = [0, 1].map(|index| {
        download_features(contexts[index], &engine.run(contexts[index], device_input[index].as_frame()).unwrap())
            .unwrap()
    });
    let frames = (0..6)
        .map(|iteration| engine.run(contexts[iteration % 2], device_input[iteration % 2].as_frame()))
        .collect::<Result<Vec<_>>>()?;
    for (iteration, outputs) in frames.iter().enumerate() {
        assert!(download_features(contexts[0], outputs)? == expected[iteration % 2], "frame {iteration} differs");
    }
    assert_error_contains(engine.run(Context::CPU, device_input[0].as_frame()), &["context", "cuda:0", "cpu"]);
    Ok(())
}
