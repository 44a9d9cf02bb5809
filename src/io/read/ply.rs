//! The PLY format.

use super::{
    Field, PointCloud, ReadError, ReadResult, Records, ScalarType, make_surplus_error,
    records::Count,
    text::{self, quote_excerpt},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Encoding {
    Ascii,
    LittleEndian,
    BigEndian,
}

struct Element {
    name: String,
    row_count: usize,
    fields: Vec<Field>,
}

struct Header {
    encoding: Encoding,
    elements: Vec<Element>,
    vertex_index: usize,
    is_from_pcl: bool,
}

/// Reads the `vertex` element, and checks the size of every other element against the header.
pub(super) fn read_ply(bytes: &[u8]) -> ReadResult<PointCloud> {
    let (lines, body) = text::split_header(bytes, "end_header")?;
    let mut header = parse_header(&lines)?;
    let declared_result = read_body(&header, body);
    if !header.is_from_pcl || !matches!(declared_result, Err(ReadError::Invalid(_))) {
        return declared_result;
    }
    // The Point Cloud Library's writer departs from its own header in two ways. The body must match one layout exactly.
    let declared_fields = header.elements[header.vertex_index].fields.clone();
    for (omits_padding, packs_color) in [(true, false), (false, true), (true, true)] {
        let mut fields = declared_fields.clone();
        if (omits_padding && !omit_pcl_padding(&mut fields, header.encoding))
            || (packs_color && !pack_pcl_color(&mut fields))
        {
            continue;
        }
        header.elements[header.vertex_index].fields = fields;
        match read_body(&header, body) {
            Err(ReadError::Invalid(_)) => {}
            Ok(cloud) if omits_padding => return check_pcl_padding(&declared_fields).map(|()| cloud),
            result => return result,
        }
    }
    declared_result
}

fn read_body(header: &Header, mut body: &[u8]) -> ReadResult<PointCloud> {
    let (mut vertices, mut last_element) = (None, &header.elements[header.vertex_index]);
    for (index, element @ Element { name, row_count, fields }) in header.elements.iter().enumerate() {
        let records = match header.encoding {
            Encoding::Ascii => Records::read_text(fields, *row_count, &mut body),
            _ => Records::read_binary(fields, *row_count, &mut body),
        };
        let records = records.map_err(|error| error.add_context(&format!("element {name}")))?;
        if index == header.vertex_index {
            vertices = Some(records);
        }
        if *row_count > 0 {
            last_element = element;
        }
    }
    let end_result = match (header.encoding, body) {
        (Encoding::Ascii, _) => text::check_end(body, last_element.row_count),
        // Some writers end a binary file with a newline.
        (_, b"" | b"\n" | b"\r\n") => Ok(()),
        _ => Err(make_surplus_error(body.len(), last_element.row_count)),
    };
    end_result.map_err(|error| error.add_context(&format!("element {}", last_element.name)))?;
    vertices.expect("`vertex_index` is the index of an element").into_cloud()
}

/// In a binary file, PCL writes the length of a padding list but no padding. Returns whether `fields` changed.
fn omit_pcl_padding(fields: &mut [Field], encoding: Encoding) -> bool {
    let has_padding = encoding != Encoding::Ascii && fields.iter().any(|field| field.is_skipped);
    for field in fields.iter_mut().filter(|field| field.is_skipped) {
        *field =
            Field::new_padding(if let Count::Prefixed(length_type) = field.count { length_type.size() } else { 0 });
    }
    has_padding
}

/// When PCL omits padding, it also reads every subsequent field from the wrong offset, so those values are lost.
fn check_pcl_padding(fields: &[Field]) -> ReadResult<()> {
    let Some(Field { name, .. }) = fields.iter().skip_while(|field| !field.is_skipped).find(|field| !field.is_skipped)
    else {
        return Ok(());
    };
    let reason = format!("PCL's binary PLY writer corrupts the properties after padding (\"_\"), here from {name} on");
    Err(format!("{reason}: read the PCD file instead, or write the PLY file as ASCII").into())
}

/// For an `rgb` field of type uint32, PCL declares three channels but writes the packed value. Returns whether `fields`
/// changed.
fn pack_pcl_color(fields: &mut Vec<Field>) -> bool {
    let is_color = |window: &[Field]| window.iter().map(|field| &field.name).eq(["red", "green", "blue"]);
    let Some(index) = fields.windows(3).position(is_color) else { return false };
    let packed = Field { is_big_endian: fields[index].is_big_endian, ..Field::new("rgb", ScalarType::U32) };
    fields.splice(index..index + 3, [packed]);
    true
}

fn parse_header(lines: &[String]) -> ReadResult<Header> {
    if !lines[0].eq_ignore_ascii_case("ply") {
        return Err(format!("expected \"ply\" on the first line, got {}", quote_excerpt(&lines[0])).into());
    }
    let (mut encoding, mut elements) = (None, Vec::<Element>::new());
    for line in &lines[1..lines.len() - 1] {
        let make_error = |expected: &str| format!("header line {}: expected {expected}", quote_excerpt(line));
        let tokens: Vec<&str> = line.split_ascii_whitespace().collect();
        match (&*tokens[0].to_ascii_lowercase(), &tokens[1..]) {
            ("format", ["ascii", ..]) => encoding = Some(Encoding::Ascii),
            ("format", ["binary_little_endian", ..]) => encoding = Some(Encoding::LittleEndian),
            ("format", ["binary_big_endian", ..]) => encoding = Some(Encoding::BigEndian),
            ("format", _) => return Err(make_error("ascii, binary_little_endian or binary_big_endian").into()),
            ("element", arguments) => {
                let [name, row_count] = arguments else { return Err(make_error("a name and a row count").into()) };
                let row_count = row_count.parse().map_err(|_| make_error("a non-negative integer row count"))?;
                elements.push(Element { name: name.to_string(), row_count, fields: Vec::new() });
            }
            ("property", arguments) => {
                let element = elements.last_mut().ok_or_else(|| make_error("an element line before it"))?;
                let mut field = parse_property(arguments).map_err(make_error)?;
                field.is_skipped |= element.name != "vertex";
                element.fields.push(field);
            }
            (keyword, _) if ["comment", "obj_info", "#"].iter().any(|prefix| keyword.starts_with(prefix)) => {}
            _ => return Err(make_error("format, element, property, comment, obj_info or end_header").into()),
        }
    }
    let encoding = encoding.ok_or("the header has no format line")?;
    for field in elements.iter_mut().flat_map(|element| &mut element.fields) {
        field.is_big_endian = encoding == Encoding::BigEndian;
    }
    let vertex_indices: Vec<usize> = (0..elements.len()).filter(|&index| elements[index].name == "vertex").collect();
    let [vertex_index] = vertex_indices[..] else {
        let names = elements.iter().map(|element| &*element.name).collect::<Vec<_>>().join(" ");
        return Err(format!("expected one element named vertex, got {}", quote_excerpt(names)).into());
    };
    let is_from_pcl = lines.iter().any(|line| line == "comment PCL generated");
    Ok(Header { encoding, elements, vertex_index, is_from_pcl })
}

/// Parses the tokens after `property`. The error is the expected syntax. A name may contain any character.
fn parse_property(tokens: &[&str]) -> Result<Field, &'static str> {
    let (count, tokens) = match tokens {
        ["list", length_type, tokens @ ..] => (Count::Prefixed(parse_type(length_type)?), tokens),
        _ => (Count::Fixed(1), tokens),
    };
    match tokens {
        [scalar_type, name @ ..] if !name.is_empty() => {
            Ok(Field { count, ..Field::new(&name.join(" "), parse_type(scalar_type)?) })
        }
        _ => Err("a type and a name"),
    }
}

fn parse_type(name: &str) -> Result<ScalarType, &'static str> {
    Ok(match &*name.to_ascii_lowercase() {
        "char" | "int8" => ScalarType::I8,
        "uchar" | "uint8" => ScalarType::U8,
        "short" | "int16" => ScalarType::I16,
        "ushort" | "uint16" => ScalarType::U16,
        "int" | "int32" => ScalarType::I32,
        "uint" | "uint32" => ScalarType::U32,
        "long" | "int64" => ScalarType::I64,
        "ulong" | "uint64" => ScalarType::U64,
        "half" | "float16" => ScalarType::F16,
        "float" | "float32" => ScalarType::F32,
        "double" | "float64" => ScalarType::F64,
        _ => return Err("a numeric type, such as uchar, int, int64, float or double"),
    })
}
