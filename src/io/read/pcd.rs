//! The Point Cloud Library's PCD format.

use std::collections::HashMap;

use super::{
    Field, PointCloud, ReadResult, Records, ScalarType, lzf, make_surplus_error, memory,
    records::{Count, compute_row_size},
    text::{self, quote_excerpt},
};

/// The values of each header line, by its keyword in upper case.
struct Header<'a>(HashMap<String, Vec<&'a str>>);

pub(super) fn read_pcd(bytes: &[u8]) -> ReadResult<PointCloud> {
    let (lines, body) = text::split_header(bytes, "DATA")?;
    let header = Header::parse(&lines)?;
    let (fields, row_count) = (header.parse_fields()?, header.parse_row_count()?);
    match &*header.get_values("DATA")?.join(" ").to_ascii_lowercase() {
        "ascii" => read_text(fields, row_count, body),
        "binary" => read_binary(&fields, row_count, body, bytes.len() - body.len()),
        "binary_compressed" => read_compressed(fields, row_count, body),
        other => Err(format!("DATA: expected ascii, binary or binary_compressed, got {}", quote_excerpt(other)).into()),
    }
}

fn read_text(mut fields: Vec<Field>, row_count: usize, mut body: &[u8]) -> ReadResult<PointCloud> {
    compute_row_size(&fields)?;
    // Padding may be declared and yet have no values in the rows.
    let unpadded_count: usize = fields.iter().filter(|field| !field.is_skipped).map(Field::value_count).sum();
    if text::read_row(&mut &*body).is_some_and(|line| text::split_tokens(line).count() == unpadded_count) {
        fields.retain(|field| !field.is_skipped);
    }
    let records = Records::read_text(&fields, row_count, &mut body)?;
    text::check_end(body, row_count)?;
    records.into_cloud()
}

fn read_binary(fields: &[Field], row_count: usize, mut body: &[u8], header_size: usize) -> ReadResult<PointCloud> {
    const MIN_PAGE_SIZE: usize = 4096;
    let file_size = header_size + body.len();
    let records = Records::read_binary(fields, row_count, &mut body)?;
    // PCL appends zeros, so that the file has one page more than its rows, or a whole number of pages.
    let is_page_padding = [header_size + body.len(), file_size].iter().any(|size| size % MIN_PAGE_SIZE == 0);
    let could_be_rows = !is_page_padding && body.len().is_multiple_of(compute_row_size(fields)?);
    check_trailing_bytes(body, row_count, !could_be_rows)?;
    records.into_cloud()
}

fn read_compressed(mut fields: Vec<Field>, row_count: usize, mut body: &[u8]) -> ReadResult<PointCloud> {
    let sizes = body.split_off(..8).or((row_count == 0).then_some(&[0; 8]));
    let sizes = sizes.ok_or("the file ends before the sizes of its compressed data")?;
    let [compressed_size, size] =
        bytemuck::pod_read_unaligned::<[u32; 2]>(sizes).map(|size| u32::from_le(size) as usize);
    let body_size = body.len();
    let compressed = body.split_off(..compressed_size).ok_or_else(|| {
        format!("the header declares {compressed_size} compressed bytes, but the file ends after {body_size}")
    })?;
    check_trailing_bytes(body, row_count, true)?;
    // PCL does not compress padding, even if the header declares it. Other writers do.
    if row_count.checked_mul(compute_row_size(&fields)?) != Some(size) {
        fields.retain(|field| !field.is_skipped);
    }
    let row_size = compute_row_size(&fields)?;
    if row_count.checked_mul(row_size) != Some(size) || size > compressed_size * lzf::MAX_RATIO {
        let actual = format!("{compressed_size} bytes with a decompressed size of {size}");
        return Err(
            format!("the header declares {row_count} rows of {row_size} bytes, but the file has {actual}").into()
        );
    }
    let mut bytes = memory::allocate(size)?;
    lzf::decompress(compressed, &mut bytes, size).ok_or("the LZF-compressed data is corrupt")?;
    let mut records = Records::read_binary(&fields, row_count, &mut &bytes[..])?;
    records.is_column_major = true;
    records.into_cloud()
}

fn check_trailing_bytes(bytes: &[u8], row_count: usize, allows_zeros: bool) -> ReadResult<()> {
    let is_valid = matches!(bytes, b"" | b"\n" | b"\r\n") || (allows_zeros && bytes.iter().all(|&byte| byte == 0));
    if is_valid { Ok(()) } else { Err(make_surplus_error(bytes.len(), row_count)) }
}

impl<'a> Header<'a> {
    fn parse(lines: &'a [String]) -> ReadResult<Self> {
        const KEYWORDS: [&str; 8] = ["FIELDS", "SIZE", "TYPE", "COUNT", "WIDTH", "HEIGHT", "POINTS", "DATA"];
        let mut entries = HashMap::new();
        for line in lines {
            let mut tokens = line.split('#').next().unwrap_or_default().split_ascii_whitespace();
            let keyword = tokens.next().unwrap_or_default().to_ascii_uppercase().replace("COLUMNS", "FIELDS");
            let values: Vec<&str> = tokens.collect();
            if KEYWORDS.contains(&&*keyword)
                && *entries.entry(keyword.clone()).or_insert_with(|| values.clone()) != values
            {
                return Err(format!("the header has two different {keyword} lines").into());
            }
        }
        Ok(Self(entries))
    }

    fn get_values(&self, keyword: &str) -> ReadResult<&[&'a str]> {
        Ok(self.0.get(keyword).ok_or_else(|| format!("the header has no {keyword} line"))?)
    }

    /// Returns the values of a line that has one for each field.
    fn get_field_values(&self, keyword: &str) -> ReadResult<&[&'a str]> {
        let (values, field_count) = (self.get_values(keyword)?, self.get_values("FIELDS")?.len());
        if values.len() != field_count {
            return Err(format!("FIELDS has {field_count} names, but {keyword} has {} values", values.len()).into());
        }
        Ok(values)
    }

    fn parse_fields(&self) -> ReadResult<Vec<Field>> {
        let (names, sizes) = (self.get_values("FIELDS")?, self.get_field_values("SIZE")?);
        let types = self.get_field_values("TYPE")?;
        let counts = self.0.contains_key("COUNT").then(|| self.get_field_values("COUNT")).transpose()?;
        let mut fields = Vec::new();
        for (index, name) in names.iter().enumerate() {
            let count = counts.map_or(Ok(1), |counts| parse_count("COUNT", counts[index]))?;
            // A field with a count of 0 has no data.
            if count > 0 {
                let scalar_type = parse_type(types[index], sizes[index]).ok_or_else(|| {
                    let [name, kind, size] = [name, types[index], sizes[index]].map(quote_excerpt);
                    format!("field {name}: TYPE {kind} with SIZE {size} is not a numeric type")
                })?;
                fields.push(Field { count: Count::Fixed(count), ..Field::new(name, scalar_type) });
            }
        }
        Ok(fields)
    }

    fn parse_row_count(&self) -> ReadResult<usize> {
        let parse_line =
            |keyword| self.0.get(keyword).map(|values| parse_count(keyword, &values.join(" "))).transpose();
        let (width, height) = (parse_line("WIDTH")?, parse_line("HEIGHT")?.unwrap_or(1));
        match (parse_line("POINTS")?, width.map(|width| width.saturating_mul(height))) {
            // Some writers leave WIDTH or HEIGHT at 0 for an unorganized cloud.
            (Some(point_count), Some(area @ 1..)) if point_count != area => {
                Err(format!("the header declares POINTS {point_count}, but WIDTH times HEIGHT is {area}").into())
            }
            (point_count, area) => Ok(point_count.or(area).ok_or("the header has no POINTS line")?),
        }
    }
}

fn parse_count(keyword: &str, token: &str) -> ReadResult<usize> {
    token
        .parse()
        .map_err(|_| format!("{keyword}: expected a non-negative integer, got {}", quote_excerpt(token)).into())
}

fn parse_type(kind: &str, size: &str) -> Option<ScalarType> {
    use ScalarType::*;
    let candidates: &[ScalarType] = match kind {
        "F" | "f" => &[F16, F32, F64],
        "I" | "i" => &[I8, I16, I32, I64],
        "U" | "u" => &[U8, U16, U32, U64],
        _ => &[],
    };
    candidates.iter().copied().find(|candidate| size.parse() == Ok(candidate.size()))
}
