//! The inputs that a caller sets before it runs frames: further tensors, and the spatial shape.

use std::{
    ffi::{CString, c_void},
    mem::MaybeUninit,
    slice,
};

use sparsevox::{
    Engine, Layout, Result, TensorView,
    net::{Frame, InputInfo},
};

use crate::{SparsevoxEngine, SparsevoxPort, SparsevoxResult, catch_errors, check_index, require_non_null};

/// The memory that a caller has bound to one input.
pub(crate) struct InputBinding {
    name: CString,
    address: usize,
    row_count: usize,
}

impl InputBinding {
    pub fn new(info: &InputInfo) -> Self {
        Self { name: CString::new(&*info.name).unwrap_or_default(), address: 0, row_count: 0 }
    }
}

/// Returns a view of each bound input that `frame` needs.
///
/// # Safety
/// The memory of each binding must be valid for its rows on the engine's device, while the views are used.
pub(crate) unsafe fn view_bound_inputs<'a>(
    engine: &Engine,
    bindings: &[InputBinding],
    frame: &Frame,
) -> Result<Vec<TensorView<'a>>> {
    let is_points = matches!(frame, Frame::Points(_));
    let inputs =
        engine.network().get_inputs().zip(bindings).filter(|(info, _)| !(is_points && info.voxel_field.is_some()));
    let view_input = |(info, binding): (&InputInfo, &InputBinding)| {
        let layout = Layout::contiguous(&[&[binding.row_count], &info.shape[..], &[info.channels]].concat())?;
        // SAFETY: the caller guarantees that the memory is valid for these rows. An unbound input has none.
        unsafe {
            TensorView::from_raw(
                std::ptr::with_exposed_provenance(binding.address),
                info.dtype,
                layout,
                engine.device(),
            )
        }
    };
    inputs.map(view_input).collect()
}

/// The number of inputs other than the frame.
#[unsafe(no_mangle)]
pub extern "C" fn sparsevox_get_bound_input_count(engine: Option<&SparsevoxEngine>) -> usize {
    engine.map_or(0, |engine| engine.bindings.len())
}

/// Describes one input other than the frame.
#[unsafe(no_mangle)]
pub extern "C" fn sparsevox_get_bound_input(
    engine: Option<&SparsevoxEngine>,
    index: usize,
    port: Option<&mut MaybeUninit<SparsevoxPort>>,
) -> SparsevoxResult {
    catch_errors(|| {
        let engine = require_non_null("engine", engine)?;
        let name = &engine.bindings[check_index(index, engine.bindings.len())?].name;
        let info = engine.engine.network().get_inputs().nth(index).expect("each binding has an input");
        require_non_null("port", port)?.write(SparsevoxPort::for_bound_input(name, info));
        Ok(())
    })
}

/// Sets the memory from which subsequent frames read input `index`: `rows` times its `bytes`, where `rows` is the batch
/// size for a dense input. A frame of points needs no memory for the inputs that the voxelizer supplies.
///
/// # Safety
/// `data` must be valid for that size on the engine's device whenever a frame runs, until another call replaces it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sparsevox_bind_input(
    engine: Option<&mut SparsevoxEngine>,
    index: usize,
    data: *const c_void,
    rows: usize,
) -> SparsevoxResult {
    catch_errors(|| {
        let engine = require_non_null("engine", engine)?;
        let index = check_index(index, engine.bindings.len())?;
        (engine.bindings[index].address, engine.bindings[index].row_count) = (data.expose_provenance(), rows);
        Ok(())
    })
}

/// Sets the spatial shape of subsequent frames, for a model that accepts any. `sparsevox_output` then describes their
/// outputs.
///
/// # Safety
/// `sizes` must have `dims` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sparsevox_set_shape(
    engine: Option<&mut SparsevoxEngine>,
    sizes: *const usize,
    dims: usize,
) -> SparsevoxResult {
    catch_errors(|| {
        let engine = require_non_null("engine", engine)?;
        let sizes = require_non_null("sizes", Some(sizes).filter(|sizes| !sizes.is_null()))?;
        // SAFETY: the caller guarantees that `sizes` has `dims` elements.
        let shape = unsafe { slice::from_raw_parts(sizes, dims) };
        engine.output_shapes = engine.engine.infer_output_shapes(shape)?;
        engine.shape = shape.into();
        Ok(())
    })
}
