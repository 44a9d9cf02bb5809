//! Point-cloud file readers.

#[cfg(feature = "las")]
mod las;
mod lzf;
mod memory;
mod npy;
mod pcd;
mod ply;
mod records;
mod text;

use std::{fs, io, panic, path::Path};

pub use npy::write_npy;
use records::{Field, Records, ScalarType};

use crate::{
    base::{Error, Result, require},
    tensor::Tensor,
};

/// The maximum number of values in a point.
const MAX_COLUMNS: usize = 4096;

/// The maximum size in bytes of an NPY, PLY or PCD header.
const MAX_HEADER_SIZE: usize = 1 << 20;

/// The points of a file.
#[derive(Clone, Debug)]
pub struct PointCloud {
    /// A host `[N, C]` tensor with x, y and z first. It is float32 if that represents every field's type exactly, and
    /// float64 otherwise. Points that are not finite keep their rows.
    pub points: Tensor,
    /// The name of each column.
    pub fields: Vec<String>,
}

/// The error of a reader, which does not know the file's path.
enum ReadError {
    /// The contents are invalid, for this reason.
    Invalid(String),
    /// An error that is returned unchanged, such as [`Error::OutOfMemory`].
    Other(Error),
}

type ReadResult<T> = Result<T, ReadError>;

impl ReadError {
    /// Prefixes the reason with the part of the file that was being read.
    fn add_context(self, context: &str) -> Self {
        match self {
            Self::Invalid(reason) => Self::Invalid(format!("{context}: {reason}")),
            other => other,
        }
    }
}

impl From<String> for ReadError {
    fn from(reason: String) -> Self {
        Self::Invalid(reason)
    }
}

impl From<&str> for ReadError {
    fn from(reason: &str) -> Self {
        Self::Invalid(reason.into())
    }
}

impl From<Error> for ReadError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Reads a `.bin`, `.npy`, `.ply`, `.pcd`, `.las` or `.laz` file. The last two need the feature `las`.
///
/// A `.bin` file is float32 rows with no header, so it needs `columns`, the number of values in a row: 4 for KITTI.
/// Only nuScenes' extension `.pcd.bin` implies a number, 5. The other formats ignore `columns`.
///
/// Returns [`Error::File`] if the file is unreadable or invalid, and [`Error::OutOfMemory`] if an allocation fails.
///
/// ```
/// # let directory = tempfile::tempdir()?;
/// let path = directory.path().join("scan.bin");
/// std::fs::write(&path, [0u8; 80])?;
/// assert_eq!(sparsevox::points::read_points(&path, Some(4))?.points.shape(), [5, 4]);
/// assert!(sparsevox::points::read_points(&path, None).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn read_points(path: impl AsRef<Path>, columns: Option<usize>) -> Result<PointCloud> {
    let path = path.as_ref();
    if let Some(columns) = columns {
        require!((3..=MAX_COLUMNS).contains(&columns), "columns", "3 to {MAX_COLUMNS}", "{columns}");
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let read_cloud = || match name.rsplit_once('.').map_or("", |(_, extension)| extension) {
        "bin" => read_bin(&read_file(path)?, columns, name.ends_with(".pcd.bin")),
        "npy" => npy::read_npy(&read_file(path)?),
        "ply" => ply::read_ply(&read_file(path)?),
        "pcd" => pcd::read_pcd(&read_file(path)?),
        #[cfg(feature = "las")]
        "las" | "laz" => las::read_las(&read_file(path)?),
        #[cfg(not(feature = "las"))]
        "las" | "laz" => Err("this build has no LAS reader: build with `--features las`".into()),
        _ => Err("expected the extension .bin, .npy, .ply, .pcd, .las or .laz".into()),
    };
    // The laz and npyz crates panic on some corrupt files.
    let result = panic::catch_unwind(read_cloud).unwrap_or_else(|_| Err("the file is corrupt".into()));
    result.map_err(|error| match error {
        ReadError::Invalid(reason) => Error::file(path, reason),
        ReadError::Other(error) => error,
    })
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(path).map_err(|error| match (error.kind(), fs::metadata(path)) {
        (io::ErrorKind::OutOfMemory, Ok(metadata)) => memory::make_allocation_error(metadata.len() as usize),
        _ => Error::file(path, error),
    })?;
    memory::check_available(0).map(|()| bytes)
}

fn read_bin(bytes: &[u8], columns: Option<usize>, is_nuscenes: bool) -> ReadResult<PointCloud> {
    let names = match columns {
        None | Some(5) if is_nuscenes => ["x", "y", "z", "intensity", "ring"].map(String::from).to_vec(),
        Some(column_count) => make_column_names(column_count),
        None => return Err("a .bin file has no header: set `columns` to the values per point (4 for KITTI)".into()),
    };
    let (file_size, column_count, row_size) = (bytes.len(), names.len(), 4 * names.len());
    if file_size % row_size != 0 {
        let row = format!("{row_size} bytes ({column_count} float32 columns)");
        return Err(format!("the file size, {file_size} bytes, is not a multiple of the row size, {row}").into());
    }
    let fields: Vec<Field> = names.iter().map(|name| Field::new(name, ScalarType::F32)).collect();
    Records::read_binary(&fields, file_size / row_size, &mut &*bytes)?.into_cloud()
}

/// Returns the default names for a file that does not name its columns.
fn make_column_names(column_count: usize) -> Vec<String> {
    let axes = ["x", "y", "z"].map(String::from);
    axes.into_iter().chain((3..).map(|column| format!("column_{column}"))).take(column_count).collect()
}

fn make_truncation_error(actual_row_count: usize, declared_row_count: usize) -> ReadError {
    format!("the header declares {declared_row_count} rows, but the file ends after {actual_row_count}").into()
}

fn make_surplus_error(surplus_size: usize, declared_row_count: usize) -> ReadError {
    format!("the header declares {declared_row_count} rows, but {surplus_size} more bytes follow them").into()
}
