//! The C interface: loads a model file, and runs it on a caller's stream and buffers.

mod inputs;
mod types;

use std::{
    cell::RefCell,
    ffi::{CStr, CString, OsStr, c_char, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    panic::{self, AssertUnwindSafe},
    slice,
    sync::LazyLock,
};

pub use inputs::*;
use sparsevox::{
    Context, DType, Device, Engine, Error, HostPool, Layout, Network, Result, TensorView, TensorViewMut,
    gpu::Stream,
    net::{Frame, Inputs, OutputInfo, Target, run_in_thread_pool},
};
pub use types::*;

/// A model on a device. One thread at a time may use it.
pub struct SparsevoxEngine {
    engine: Engine,
    names: Vec<CString>,
    bindings: Vec<InputBinding>,
    /// The spatial shape of frames, and of each of their outputs.
    shape: Vec<usize>,
    output_shapes: Vec<Vec<usize>>,
}

impl SparsevoxEngine {
    fn new(engine: Engine) -> Self {
        let (network, outputs) = (engine.network(), engine.outputs());
        Self {
            names: outputs.iter().map(|info| CString::new(&*info.name).unwrap_or_default()).collect(),
            bindings: network.get_inputs().map(InputBinding::new).collect(),
            shape: network.shape().into(),
            output_shapes: outputs.iter().map(|info| info.shape.clone()).collect(),
            engine,
        }
    }

    fn get_output(&self, index: usize) -> Result<(&CString, &OutputInfo)> {
        let index = check_index(index, self.names.len())?;
        Ok((&self.names[index], &self.engine.outputs()[index]))
    }
}

thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());

/// The scratch memory of CPU engines. `sparsevox_load` initializes it, so a fork during a frame cannot interrupt that.
static HOST_POOL: LazyLock<HostPool> = LazyLock::new(|| HostPool::new(512 << 20));

/// Runs `function`, and converts an error or a panic to a result code and the thread's message.
fn catch_errors(function: impl FnOnce() -> Result<()>) -> SparsevoxResult {
    let panicked = |_| Err(Error::Framework("internal error: the library panicked".into()));
    let Err(error) = panic::catch_unwind(AssertUnwindSafe(function)).unwrap_or_else(panicked) else {
        return SparsevoxResult::SparsevoxOk;
    };
    MESSAGE.set(CString::new(error.to_string().replace('\0', " ")).unwrap_or_default());
    match error {
        Error::Argument { .. } => SparsevoxResult::SparsevoxBadArgument,
        Error::File { .. } => SparsevoxResult::SparsevoxBadFile,
        Error::Capacity { .. } => SparsevoxResult::SparsevoxBufferTooSmall,
        Error::OutOfMemory { .. } => SparsevoxResult::SparsevoxOutOfMemory,
        Error::Unavailable(_) => SparsevoxResult::SparsevoxUnavailable,
        _ => SparsevoxResult::SparsevoxFailed,
    }
}

fn check_index(index: usize, count: usize) -> Result<usize> {
    if index < count { Ok(index) } else { Err(Error::argument("index", format!("a value below {count}"), index)) }
}

fn require_non_null<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::argument(name, "a non-null pointer", "null"))
}

/// The arguments that `sparsevox_run`, `sparsevox_reserve` and `sparsevox_enqueue` share.
struct RunArguments<'a> {
    engine: &'a mut Engine,
    stream: Option<Stream>,
    frame: Frame<'a>,
    tensors: Vec<TensorView<'a>>,
    shape: &'a [usize],
    buffers: &'a mut [SparsevoxBuffer],
}

impl<'a> RunArguments<'a> {
    /// # Safety
    /// As for [`sparsevox_run`].
    unsafe fn new(
        engine: Option<&'a mut SparsevoxEngine>,
        stream: *mut c_void,
        frame: Option<&'a SparsevoxFrame>,
        buffers: *mut SparsevoxBuffer,
        count: usize,
    ) -> Result<Self> {
        let SparsevoxEngine { engine, bindings, shape, .. } = require_non_null("engine", engine)?;
        let (device, network, output_count) = (engine.device(), engine.network(), engine.outputs().len());
        if count != output_count {
            return Err(Error::argument("buffers", format!("one for each of the {output_count} outputs"), count));
        }
        // SAFETY: the caller guarantees that `stream` is valid, that `buffers` has `count` elements, and that the
        // pointers of the frame and of the bound inputs are valid for their rows.
        // The engine does not retain `stream`.
        unsafe {
            let frame = require_non_null("frame", frame)?.view(device, network)?;
            let tensors = view_bound_inputs(engine, bindings, &frame)?;
            let stream =
                if let Device::Cuda(ordinal) = device { Some(Stream::borrowed(ordinal, stream.cast())?) } else { None };
            let buffers = slice::from_raw_parts_mut(
                require_non_null("buffers", std::ptr::NonNull::new(buffers))?.as_ptr(),
                count,
            );
            Ok(Self { engine, stream, frame, tensors, shape, buffers })
        }
    }

    /// # Safety
    /// As for [`sparsevox_run`].
    unsafe fn make_targets(&self) -> Result<Vec<Target<'a>>> {
        let device = self.engine.device();
        // SAFETY: the caller guarantees that each buffer is valid for its capacity, and overlaps no other.
        let target = |(buffer, info): (&SparsevoxBuffer, _)| unsafe { buffer.to_target(device, info) };
        self.buffers.iter().zip(self.engine.outputs()).map(target).collect()
    }

    /// Runs `function` on the stream, or without one in the thread pool of this process.
    fn run_in_context<T: Send>(
        &mut self,
        function: impl FnOnce(&mut Engine, Context, Inputs) -> Result<T> + Send,
    ) -> Result<T> {
        let (engine, inputs) =
            (&mut *self.engine, Inputs { frame: self.frame, tensors: &self.tensors, shape: Some(self.shape) });
        match &self.stream {
            Some(stream) => function(engine, stream.into(), inputs),
            None => run_in_thread_pool(None, || function(engine, Context::Cpu(&*HOST_POOL), inputs)),
        }
    }

    fn write_row_counts(&mut self, rows: &[usize]) {
        self.buffers.iter_mut().zip(rows).for_each(|(buffer, &rows)| buffer.rows = rows);
    }
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn sparsevox_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The message of this thread's last failure. It is valid until the next failure.
#[unsafe(no_mangle)]
pub extern "C" fn sparsevox_last_error() -> *const c_char {
    MESSAGE.with_borrow(|message| message.as_ptr())
}

/// Loads a model file onto a GPU or `SPARSEVOX_CPU`. After a failure `*engine` is null.
///
/// # Safety
/// `path` must be a null-terminated string, and `engine` must be valid for a write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sparsevox_load(
    path: *const c_char,
    device: i32,
    engine: *mut *mut SparsevoxEngine,
) -> SparsevoxResult {
    // SAFETY: the caller guarantees `path` and `engine`, and there are no names.
    unsafe { sparsevox_load_outputs(path, device, std::ptr::null(), 0, engine) }
}

/// As `sparsevox_load`, for an engine that computes only the outputs with these `count` `names`, in that order. If
/// `names` is null, it computes all.
///
/// # Safety
/// As for `sparsevox_load`. `names` must be null, or point to `count` null-terminated strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sparsevox_load_outputs(
    path: *const c_char,
    device: i32,
    names: *const *const c_char,
    count: usize,
    engine: *mut *mut SparsevoxEngine,
) -> SparsevoxResult {
    catch_errors(|| {
        let out_pointer = require_non_null("engine", std::ptr::NonNull::new(engine))?;
        // SAFETY: the caller guarantees that `engine` is valid for a write and that `path` is null-terminated.
        let path = unsafe {
            out_pointer.write(std::ptr::null_mut());
            OsStr::from_bytes(
                CStr::from_ptr(require_non_null("path", Some(path).filter(|path| !path.is_null()))?).to_bytes(),
            )
        };
        let device = match device {
            SPARSEVOX_CPU => Device::Cpu,
            0.. => Device::Cuda(device as usize),
            _ => return Err(Error::argument("device", "SPARSEVOX_CPU or the ordinal of a GPU", device)),
        };
        LazyLock::force(&HOST_POOL);
        let mut network = run_in_thread_pool(None, || Network::load(path))?;
        if !names.is_null() {
            // SAFETY: the caller guarantees that `names` has `count` pointers, each to a null-terminated string.
            let names = unsafe {
                slice::from_raw_parts(names, count).iter().map(|&name| CStr::from_ptr(name).to_string_lossy())
            };
            network.select_outputs(&names.collect::<Vec<_>>())?;
        }
        let engine = run_in_thread_pool(None, || Engine::new(device, &network))?;
        // SAFETY: the caller guarantees that `engine` is valid for a write.
        unsafe { out_pointer.write(Box::into_raw(Box::new(SparsevoxEngine::new(engine)))) };
        Ok(())
    })
}

/// Waits for the engine's queued work, and frees the engine. A null `engine` is ignored.
///
/// # Safety
/// The engine must not be used again, nor any graph that has captured it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sparsevox_free(engine: Option<Box<SparsevoxEngine>>) {
    drop(engine);
}

/// Describes the input.
#[unsafe(no_mangle)]
pub extern "C" fn sparsevox_input(
    engine: Option<&SparsevoxEngine>,
    port: Option<&mut MaybeUninit<SparsevoxPort>>,
) -> SparsevoxResult {
    catch_errors(|| {
        let network = require_non_null("engine", engine)?.engine.network();
        require_non_null("port", port)?.write(SparsevoxPort::for_input(network));
        Ok(())
    })
}

/// The number of outputs.
#[unsafe(no_mangle)]
pub extern "C" fn sparsevox_output_count(engine: Option<&SparsevoxEngine>) -> usize {
    engine.map_or(0, |engine| engine.names.len())
}

/// Describes one output.
#[unsafe(no_mangle)]
pub extern "C" fn sparsevox_output(
    engine: Option<&SparsevoxEngine>,
    index: usize,
    port: Option<&mut MaybeUninit<SparsevoxPort>>,
) -> SparsevoxResult {
    catch_errors(|| {
        let engine = require_non_null("engine", engine)?;
        let (name, info) = engine.get_output(index)?;
        require_non_null("port", port)?.write(SparsevoxPort::for_output(name, info, &engine.output_shapes[index]));
        Ok(())
    })
}

/// Writes the shape of output `index`, given the `rows` that a call set in its buffer.
#[unsafe(no_mangle)]
pub extern "C" fn sparsevox_get_output_shape(
    engine: Option<&SparsevoxEngine>,
    index: usize,
    rows: usize,
    shape: Option<&mut MaybeUninit<SparsevoxShape>>,
) -> SparsevoxResult {
    catch_errors(|| {
        let sizes = require_non_null("engine", engine)?.get_output(index)?.1.features_shape(rows, rows);
        let padded_sizes = std::array::from_fn(|axis| *sizes.get(axis).unwrap_or(&1));
        require_non_null("shape", shape)?.write(SparsevoxShape { rank: sizes.len(), sizes: padded_sizes });
        Ok(())
    })
}

/// The bytes of weights and planned buffers that the engine holds on its device.
#[unsafe(no_mangle)]
pub extern "C" fn sparsevox_memory(engine: Option<&SparsevoxEngine>) -> usize {
    engine.map_or(0, |engine| engine.engine.memory())
}

/// Runs a frame into a buffer for each output, and sets their `rows`. Zero capacity queries the required rows.
///
/// On a GPU, `stream` is a `cudaStream_t` or a `CUstream` of the primary context. The call blocks until the row counts
/// are known, and the results are ready in stream order. On the CPU `stream` is unused.
///
/// # Safety
/// `buffers` must have `count` elements. Their pointers and those of `frame` must be valid for the sizes in their
/// fields, with no overlap, until the stream has run the frame.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sparsevox_run(
    engine: Option<&mut SparsevoxEngine>,
    stream: *mut c_void,
    frame: Option<&SparsevoxFrame>,
    buffers: *mut SparsevoxBuffer,
    count: usize,
) -> SparsevoxResult {
    catch_errors(|| {
        // SAFETY: the caller guarantees a valid `stream`, `count` buffers, and valid, disjoint memory behind them and
        // `frame`.
        let (mut targets, mut arguments) = unsafe {
            RunArguments::new(engine, stream, frame, buffers, count)
                .and_then(|arguments| Ok((arguments.make_targets()?, arguments)))
        }?;
        let result = arguments.run_in_context(|engine, context, inputs| engine.run_into(context, inputs, &mut targets));
        if let Ok(rows) | Err(Error::Capacity { rows, .. }) = &result {
            arguments.write_row_counts(rows);
        }
        result.map(drop)
    })
}

/// On a GPU, builds a new plan for frames with up to `factor` times the sites of `frame`. Each buffer's `rows` is set
/// to the capacity that `sparsevox_enqueue` then requires, and its memory is not used.
///
/// # Safety
/// As for `sparsevox_run`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sparsevox_reserve(
    engine: Option<&mut SparsevoxEngine>,
    stream: *mut c_void,
    frame: Option<&SparsevoxFrame>,
    factor: f64,
    buffers: *mut SparsevoxBuffer,
    count: usize,
) -> SparsevoxResult {
    catch_errors(|| {
        // SAFETY: the caller guarantees a valid `stream`, `count` buffers, and valid, disjoint memory behind them and
        // `frame`.
        let mut arguments = unsafe { RunArguments::new(engine, stream, frame, buffers, count) }?;
        arguments.run_in_context(|engine, context, inputs| engine.reserve(context, inputs, factor))?;
        arguments.write_row_counts(&arguments.engine.capacities().unwrap_or_default());
        Ok(())
    })
}

/// Enqueues a frame on a GPU without synchronizing, so a CUDA graph can capture it. Call `sparsevox_reserve` first.
///
/// `rows` is null, or a device pointer to the number of valid rows in `frame`. `status` points to `1 + count` elements
/// on the device, which receive a `SparsevoxStatus`, which must be checked, and then each output's site count.
///
/// # Safety
/// As for `sparsevox_run`. A graph that captures this must run only while the engine and the buffers are alive,
/// and not concurrently with a frame queued before the capture or with another graph that captured the engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sparsevox_enqueue(
    engine: Option<&mut SparsevoxEngine>,
    stream: *mut c_void,
    frame: Option<&SparsevoxFrame>,
    rows: *const i32,
    buffers: *mut SparsevoxBuffer,
    count: usize,
    status: *mut i32,
) -> SparsevoxResult {
    catch_errors(|| {
        // SAFETY: the caller guarantees a valid `stream`, `count` buffers, and valid, disjoint memory behind them and
        // `frame`. It also guarantees the sizes of `rows` and `status`, and the order of replays of a capturing graph.
        unsafe {
            let arguments = RunArguments::new(engine, stream, frame, buffers, count)?;
            let (device, rows_layout, status_layout) =
                (arguments.engine.device(), Layout::contiguous(&[1])?, Layout::contiguous(&[1 + count])?);
            let stream = arguments
                .stream
                .as_ref()
                .ok_or_else(|| Error::argument("engine", "an engine on a GPU", "an engine on the CPU"))?;
            let rows =
                (!rows.is_null()).then(|| TensorView::from_raw(rows.cast(), DType::I32, rows_layout, device)?.typed());
            let (mut targets, status) =
                (arguments.make_targets()?, TensorViewMut::from_raw(status.cast(), DType::I32, status_layout, device)?);
            arguments.engine.enqueue_capturable(
                stream,
                Inputs { frame: arguments.frame, tensors: &arguments.tensors, shape: Some(arguments.shape) },
                rows.transpose()?,
                &mut targets,
                status.typed()?,
            )
        }
    })
}
