//! Rows of typed fields, as text or binary: the body of every format but LAS.

use std::borrow::Cow;

use half::f16;

use super::{MAX_COLUMNS, PointCloud, ReadResult, make_truncation_error, memory, text};
use crate::{base::Result, tensor::Tensor, voxelize::grid::Real};

/// The name of a padding field.
const PADDING_NAME: &str = "_";

/// The maximum length in bytes of a field's name.
const MAX_NAME_LENGTH: usize = 255;

/// The bits that a packed color gets if the text has `nan` instead of its value.
const MISSING_COLOR: u32 = f32::NAN.to_bits();

macro_rules! scalar_types {
    (floats: $($float:ident $float_type:ty),+; integers: $($integer:ident $integer_type:ty),+) => {
        /// The type of a stored value.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(super) enum ScalarType { $($float,)+ $($integer),+ }

        impl ScalarType {
            pub fn size(self) -> usize {
                match self {
                    $(Self::$float => size_of::<$float_type>(),)+
                    $(Self::$integer => size_of::<$integer_type>()),+
                }
            }

            /// Returns NumPy's name for the type.
            fn name(self) -> String {
                let prefix = match self {
                    $(Self::$float)|+ => "float",
                    $(Self::$integer => if <$integer_type>::MIN == 0 { "uint" } else { "int" }),+
                };
                format!("{prefix}{}", 8 * self.size())
            }

            /// Returns the value at the start of `bytes`.
            #[inline]
            fn decode(self, bytes: &[u8], is_big_endian: bool) -> f64 {
                match self {
                    $(Self::$float => <$float_type>::from_le_bytes(to_little_endian(bytes, is_big_endian)).into(),)+
                    $(Self::$integer => <$integer_type>::from_le_bytes(to_little_endian(bytes, is_big_endian)) as f64),+
                }
            }

            /// Parses `token` and appends its value to `bytes`, little-endian.
            fn encode(self, token: &str, bytes: &mut Vec<u8>) -> Option<()> {
                match self {
                    $(Self::$float => bytes.extend(token.parse::<$float_type>().ok()?.to_le_bytes()),)+
                    $(Self::$integer => {
                        bytes.extend(<$integer_type>::try_from(parse_integer(token)?).ok()?.to_le_bytes());
                    })+
                }
                Some(())
            }
        }
    };
}
scalar_types!(
    floats: F16 f16, F32 f32, F64 f64;
    integers: I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64
);

fn to_little_endian<const N: usize>(bytes: &[u8], is_big_endian: bool) -> [u8; N] {
    std::array::from_fn(|index| bytes[..N][if is_big_endian { N - 1 - index } else { index }])
}

/// Parses an integer, which may be formatted as a float.
fn parse_integer(token: &str) -> Option<i128> {
    let parse_float = || token.parse::<f64>().ok().filter(|value| value.fract() == 0.0).map(|value| value as i128);
    token.parse().ok().or_else(parse_float)
}

/// Parses a packed color. Whichever type the header declares, writers print its 32 bits as an integer or as a float.
fn parse_packed_color(token: &str, scalar_type: ScalarType) -> Option<u32> {
    let integer = if scalar_type == ScalarType::F32 { token.parse().ok() } else { parse_integer(token) };
    match integer {
        Some(bits @ -0x8000_0000..=0xffff_ffff) => Some(bits as u32),
        _ => token.parse::<f32>().ok().map(|value| if value.is_nan() { MISSING_COLOR } else { value.to_bits() }),
    }
}

/// One field of a row.
#[derive(Clone)]
pub(super) struct Field {
    pub name: String,
    pub scalar_type: ScalarType,
    pub count: Count,
    pub is_big_endian: bool,
    /// Whether the values are neither parsed nor returned.
    pub is_skipped: bool,
}

/// The number of values in a field.
#[derive(Clone, Copy)]
pub(super) enum Count {
    Fixed(usize),
    /// A list, prefixed with its length in this type. Lists are skipped.
    Prefixed(ScalarType),
}

impl Field {
    /// Returns a field of one little-endian value, which is skipped if `name` is that of padding.
    pub fn new(name: &str, scalar_type: ScalarType) -> Self {
        let is_skipped = name == PADDING_NAME;
        Self { name: name.into(), scalar_type, count: Count::Fixed(1), is_big_endian: false, is_skipped }
    }

    pub fn new_padding(size: usize) -> Self {
        Self { count: Count::Fixed(size), ..Self::new(PADDING_NAME, ScalarType::U8) }
    }

    /// Returns the number of values, or 0 for a list.
    pub fn value_count(&self) -> usize {
        if let Count::Fixed(count) = self.count { count } else { 0 }
    }

    /// The Point Cloud Library packs a color into 32 bits, which it may declare as a float.
    fn is_packed_color(&self) -> bool {
        matches!(&*self.name, "rgb" | "rgba") && self.value_count() == 1 && self.scalar_type.size() == 4
    }
}

/// Returns the size in bytes of a row of `fields`, without its lists.
pub(super) fn compute_row_size(fields: &[Field]) -> ReadResult<usize> {
    let value_count = fields.iter().map(Field::value_count).fold(0, usize::saturating_add);
    if value_count > MAX_COLUMNS {
        return Err(format!("a point has {value_count} values, and the maximum is {MAX_COLUMNS}").into());
    }
    if let Some(Field { name, .. }) = fields.iter().find(|field| field.name.len() > MAX_NAME_LENGTH) {
        return Err(format!("the field name {} exceeds {MAX_NAME_LENGTH} bytes", text::quote_excerpt(name)).into());
    }
    Ok(fields.iter().map(|field| field.value_count() * field.scalar_type.size()).sum())
}

/// Binary rows of a fixed size.
pub(super) struct Records<'a> {
    fields: &'a [Field],
    row_count: usize,
    bytes: Cow<'a, [u8]>,
    is_from_text: bool,
    /// Whether each field's values are contiguous, rather than each row's.
    pub is_column_major: bool,
}

impl<'a> Records<'a> {
    /// Consumes `row_count` binary rows from `body`.
    pub fn read_binary<'b: 'a>(fields: &'a [Field], row_count: usize, body: &mut &'b [u8]) -> ReadResult<Self> {
        let (row_size, body_size) = (compute_row_size(fields)?, body.len());
        let total_size = row_count.saturating_mul(row_size);
        let bytes = if fields.iter().any(|field| matches!(field.count, Count::Prefixed(_))) {
            let mut bytes = Vec::new();
            for row in 0..row_count {
                memory::reserve(&mut bytes, row_size, total_size)?;
                copy_row_without_lists(fields, body, &mut bytes)
                    .ok_or_else(|| make_truncation_error(row, row_count))?;
            }
            Cow::Owned(bytes)
        } else {
            let rows = body.split_off(..total_size);
            Cow::Borrowed(rows.ok_or_else(|| make_truncation_error(body_size / row_size, row_count))?)
        };
        Ok(Self { fields, row_count, bytes, is_from_text: false, is_column_major: false })
    }

    /// Consumes `row_count` lines from `body`.
    pub fn read_text(fields: &'a [Field], row_count: usize, body: &mut &[u8]) -> ReadResult<Self> {
        let (row_size, mut bytes) = (compute_row_size(fields)?, Vec::new());
        // A row of no fields is a blank line.
        for row in 0..if fields.is_empty() { 0 } else { row_count } {
            let line = text::read_row(body).ok_or_else(|| make_truncation_error(row, row_count))?;
            memory::reserve(&mut bytes, row_size, row_count.saturating_mul(row_size))?;
            parse_row(fields, line, &mut bytes).map_err(|reason| format!("row {} of {row_count} {reason}", row + 1))?;
        }
        Ok(Self { fields, row_count, bytes: Cow::Owned(bytes), is_from_text: true, is_column_major: false })
    }

    pub fn into_cloud(self) -> ReadResult<PointCloud> {
        let mut columns = self.make_columns()?;
        for (index, axis) in ["x", "y", "z"].into_iter().enumerate() {
            let source_index = self.find_axis(&columns, axis)?;
            columns[index..=source_index].rotate_right(1);
            columns[index].name = axis.into();
        }
        let fits_f32 = columns.iter().all(|column| {
            column.scalar_type == ScalarType::F32 || column.scalar_type.size() < 4 || column.color_shift.is_some()
        });
        let points =
            if fits_f32 { self.decode_columns::<f32>(&columns) } else { self.decode_columns::<f64>(&columns) }?;
        Ok(PointCloud { points, fields: columns.into_iter().map(|column| column.name).collect() })
    }

    /// Returns the index of the only column named `axis` or, if there is none, `axis` in upper case.
    fn find_axis(&self, columns: &[Column], axis: &str) -> ReadResult<usize> {
        for name in [axis, &axis.to_uppercase()] {
            let mut indices = (0..columns.len()).filter(|&index| columns[index].name == name);
            match (indices.next(), indices.next()) {
                (Some(index), None) => return Ok(index),
                (Some(_), Some(_)) => return Err(format!("the header declares the coordinate {name} twice").into()),
                (None, _) => {}
            }
        }
        let names = self.fields.iter().map(|field| &*field.name).collect::<Vec<_>>().join(" ");
        Err(format!("expected fields x, y and z with one value each, got {}", text::quote_excerpt(names)).into())
    }

    fn make_columns(&self) -> ReadResult<Vec<Column>> {
        let (row_size, mut columns, mut field_offset) = (compute_row_size(self.fields)?, Vec::new(), 0);
        for field @ &Field { ref name, scalar_type, is_big_endian, .. } in self.fields {
            let (value_count, value_size) = (field.value_count(), scalar_type.size());
            let (start, stride) = match self.is_column_major {
                true => (field_offset * self.row_count, value_count * value_size),
                false => (field_offset, row_size),
            };
            let mut add_column = |name, index: usize, color_shift| {
                let offset = start + index * value_size;
                columns.push(Column { name, scalar_type, is_big_endian, offset, stride, color_shift });
            };
            match value_count {
                _ if field.is_skipped => {}
                _ if field.is_packed_color() => {
                    let channels = [("red", 16), ("green", 8), ("blue", 0), ("alpha", 24)];
                    channels[..name.len()].iter().for_each(|&(name, shift)| add_column(name.into(), 0, Some(shift)));
                }
                1 => add_column(name.clone(), 0, None),
                _ => (0..value_count).for_each(|index| add_column(format!("{name}_{index}"), index, None)),
            }
            field_offset += value_count * value_size;
        }
        Ok(columns)
    }

    fn decode_columns<T: Real>(&self, columns: &[Column]) -> Result<Tensor> {
        let mut values = memory::allocate(self.row_count * columns.len())?;
        for row in 0..self.row_count {
            values.extend(columns.iter().map(|column| {
                let bytes = &self.bytes[column.offset + row * column.stride..];
                T::from_f64(match column.color_shift {
                    None => column.scalar_type.decode(bytes, column.is_big_endian),
                    Some(shift) => match u32::from_le_bytes(to_little_endian(bytes, column.is_big_endian)) {
                        MISSING_COLOR if self.is_from_text && column.scalar_type == ScalarType::F32 => f64::NAN,
                        color => ((color >> shift) & 0xff).into(),
                    },
                })
            }));
        }
        Tensor::from_vec(values, &[self.row_count, columns.len()])
    }
}

/// A column of the result. Its value in row `i` starts at byte `offset + i * stride`.
struct Column {
    name: String,
    scalar_type: ScalarType,
    is_big_endian: bool,
    offset: usize,
    stride: usize,
    /// For a channel of a packed color, the index of its lowest bit.
    color_shift: Option<u32>,
}

/// Consumes one binary row from `body`, and appends its fixed-size fields to `bytes`.
fn copy_row_without_lists(fields: &[Field], body: &mut &[u8], bytes: &mut Vec<u8>) -> Option<()> {
    for field in fields {
        match field.count {
            Count::Fixed(count) => bytes.extend(body.split_off(..count * field.scalar_type.size())?),
            Count::Prefixed(length_type) => {
                let length = length_type.decode(body.split_off(..length_type.size())?, field.is_big_endian);
                let length = usize::try_from(length as i64).ok()?;
                body.split_off(..length.checked_mul(field.scalar_type.size())?)?;
            }
        }
    }
    Some(())
}

/// Parses `line` as one row, and appends its fixed-size fields to `bytes`.
fn parse_row(fields: &[Field], line: &[u8], bytes: &mut Vec<u8>) -> Result<(), String> {
    let mut tokens = text::split_tokens(line);
    for field @ &Field { ref name, scalar_type, .. } in fields {
        let mut read_token = || tokens.next().ok_or_else(|| format!("has no value for {name}"));
        let make_error =
            |token, expected: &str| format!("has {} for {name}, expected {expected}", text::quote_excerpt(token));
        if let Count::Prefixed(_) = field.count {
            let token = read_token()?;
            let length = str::from_utf8(token).ok().and_then(|token| usize::try_from(parse_integer(token)?).ok());
            (0..length.ok_or_else(|| make_error(token, "a list length"))?).try_for_each(|_| read_token().map(drop))?;
        }
        for _ in 0..field.value_count() {
            let token = read_token()?;
            let result = match str::from_utf8(token) {
                _ if field.is_skipped => scalar_type.encode("0", bytes),
                Ok(token) if field.is_packed_color() => {
                    parse_packed_color(token, scalar_type).map(|color| bytes.extend(color.to_le_bytes()))
                }
                Ok(token) => scalar_type.encode(token, bytes),
                Err(_) => None,
            };
            result.ok_or_else(|| make_error(token, &scalar_type.name()))?;
        }
    }
    tokens
        .next()
        .map_or(Ok(()), |_| Err(format!("has more values than the header declares: {}", text::quote_excerpt(line))))
}
