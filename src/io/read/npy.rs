//! NumPy's NPY format.

use std::{
    io::{self, BufWriter},
    path::Path,
};

use npyz::{AutoSerialize, Endianness, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder};

use super::{
    Field, MAX_COLUMNS, MAX_HEADER_SIZE, PointCloud, ReadResult, Records, ScalarType, make_column_names,
    make_surplus_error, memory, records::Count, text::quote_excerpt,
};
use crate::{
    base::{DType, Device, Element, Error, Result},
    tensor::{TensorView, check::arg},
};

/// Returns the header's text, once it is safe to pass to npyz. That crate allocates the declared length infallibly, and
/// its parser's time is exponential in the nesting depth of brackets.
fn validate_header(bytes: &[u8]) -> ReadResult<&[u8]> {
    const MAX_DEPTH: usize = 6;
    /// An upper bound on the memory that the parser takes for each byte of the header.
    const MEMORY_PER_BYTE: usize = 1024;
    let (length, remainder) = match bytes.strip_prefix(b"\x93NUMPY") {
        Some(&[1, _, a, b, ref remainder @ ..]) => (u32::from_le_bytes([a, b, 0, 0]) as usize, remainder),
        Some(&[2 | 3, _, a, b, c, d, ref remainder @ ..]) => (u32::from_le_bytes([a, b, c, d]) as usize, remainder),
        _ => return Err("the file does not start with the signature of NPY version 1, 2 or 3".into()),
    };
    let header = remainder.get(..length).ok_or("the file ends within its header")?;
    if length > MAX_HEADER_SIZE {
        return Err(format!("the header has {length} bytes, and the maximum is {MAX_HEADER_SIZE}").into());
    }
    let (mut characters, mut depth, mut quote) = (header.iter().copied(), 0usize, None);
    while let Some(byte) = characters.next() {
        match (quote, byte) {
            // A character's name could contain a quote. NumPy never writes this escape.
            (Some(_), b'\\') if characters.next() == Some(b'N') => return Err("the header has a \\N escape".into()),
            (Some(opening), _) => quote = quote.filter(|_| byte != opening),
            (None, b'\'' | b'"') => quote = Some(byte),
            (None, b'{') if depth == 0 => depth = 1,
            (None, b'(' | b'[') if depth < MAX_DEPTH => depth += 1,
            (None, b'{' | b'(' | b'[') => return Err("the header's brackets are nested too deeply".into()),
            (None, b'}' | b')' | b']') => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    memory::check_available(MEMORY_PER_BYTE * length)?;
    Ok(header)
}

pub(super) fn read_npy(mut bytes: &[u8]) -> ReadResult<PointCloud> {
    let header_text = validate_header(bytes)?;
    let header = NpyHeader::from_reader(&mut bytes).map_err(|_| {
        let actual = quote_excerpt(header_text.trim_ascii());
        format!("expected a header with a numeric descr, fortran_order and shape, got {actual}")
    })?;
    let (dtype, shape, is_fortran) = (header.dtype(), header.shape(), header.order() == Order::Fortran);
    let (fields, row_shape): (ReadResult<Vec<Field>>, &[u64]) = match (&dtype, shape) {
        (npyz::DType::Record(fields), _) => {
            (fields.iter().map(|field| make_field(&field.name, &field.dtype)).collect(), shape)
        }
        (_, [row_shape @ .., width]) if !row_shape.is_empty() && (3..=MAX_COLUMNS as u64).contains(width) => {
            (make_column_names(*width as usize).iter().map(|name| make_field(name, &dtype)).collect(), row_shape)
        }
        _ => return Err(format!("expected shape [N, C] with C from 3 to {MAX_COLUMNS}, got {shape:?}").into()),
    };
    if is_fortran && row_shape.len() > 1 {
        return Err(format!("expected C order for an organized cloud, got shape {shape:?} in Fortran order").into());
    }
    let (fields, row_count) = (fields?, row_shape.iter().fold(1, |count, &size| size.saturating_mul(count)) as usize);
    let mut records = Records::read_binary(&fields, row_count, &mut bytes)?;
    // Repeated calls of `np.save` on one file append arrays, of which `np.load` returns the first.
    if !bytes.is_empty() && !bytes.starts_with(b"\x93NUMPY") {
        return Err(make_surplus_error(bytes.len(), row_count));
    }
    records.is_column_major = is_fortran && row_shape.len() < shape.len();
    records.into_cloud()
}

fn make_field(name: &str, dtype: &npyz::DType) -> ReadResult<Field> {
    use ScalarType::*;
    let make_error = || format!("expected a numeric dtype, got {}", dtype.descr()).into();
    let scalar = match dtype {
        npyz::DType::Plain(scalar) => scalar,
        npyz::DType::Array(count, inner) => {
            let npyz::DType::Plain(_) = **inner else { return Err(make_error()) };
            return Ok(Field { count: Count::Fixed(*count as usize), ..make_field(name, inner)? });
        }
        npyz::DType::Record(_) => return Err(make_error()),
    };
    let size = scalar.size_field() as usize;
    let candidates: &[ScalarType] = match scalar.type_char() {
        TypeChar::Float => &[F16, F32, F64],
        TypeChar::Int => &[I8, I16, I32, I64],
        TypeChar::Uint | TypeChar::Bool => &[U8, U16, U32, U64],
        TypeChar::RawData if name.is_empty() => return Ok(Field::new_padding(size)),
        _ => &[],
    };
    let scalar_type = *candidates.iter().find(|candidate| candidate.size() == size).ok_or_else(make_error)?;
    Ok(Field { is_big_endian: scalar.endianness() == Endianness::Big, ..Field::new(name, scalar_type) })
}

/// Saves a host tensor of float32, float64, int32, int64 or bool as a `.npy` file. On failure an existing file is
/// unchanged.
pub fn write_npy<T>(path: impl AsRef<Path>, tensor: TensorView<T>) -> Result<()> {
    let (path, tensor) = (path.as_ref(), tensor.erase());
    arg("tensor", tensor).on(Device::Cpu)?.dtype_in(&[DType::F32, DType::F64, DType::I32, DType::I64, DType::Bool])?;
    match tensor.dtype() {
        DType::F32 => write_typed::<f32>(path, tensor),
        DType::F64 => write_typed::<f64>(path, tensor),
        DType::I32 => write_typed::<i32>(path, tensor),
        DType::Bool => write_typed::<bool>(path, tensor),
        _ => write_typed::<i64>(path, tensor),
    }
}

fn write_typed<T: Element + AutoSerialize>(path: &Path, tensor: TensorView) -> Result<()> {
    let values = tensor.typed::<T>()?.to_ndarray()?;
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    let write_array = |file: &mut std::fs::File| -> io::Result<()> {
        let mut writer = WriteOptions::new().default_dtype().shape(&shape).writer(BufWriter::new(file)).begin_nd()?;
        writer.extend(values.iter().copied())?;
        writer.finish()
    };
    crate::base::atomic_file::write_atomically(path, write_array).map_err(|cause| Error::file(path, cause))
}
