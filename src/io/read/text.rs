//! Lines and tokens of PLY and PCD files.

use super::{MAX_HEADER_SIZE, ReadResult, memory};

/// Consumes the next line of `text` that is not blank, and returns it trimmed. A line ends with LF, CRLF or CR.
fn read_line<'a>(text: &mut &'a [u8]) -> Option<&'a [u8]> {
    while !text.is_empty() {
        let end = text.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
        let length = end.map_or(text.len(), |end| end + 1 + usize::from(text[end..].starts_with(b"\r\n")));
        let line = text.split_off(..length)?.trim_ascii();
        if !line.is_empty() {
            return Some(line);
        }
    }
    None
}

/// As [`read_line`], but also skips comment lines.
pub(super) fn read_row<'a>(text: &mut &'a [u8]) -> Option<&'a [u8]> {
    std::iter::from_fn(|| read_line(text)).find(|line| !line.starts_with(b"#"))
}

/// Returns the whitespace-separated tokens of `line`, up to a comment.
pub(super) fn split_tokens(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty()).take_while(|token| token[0] != b'#')
}

/// Returns the start of `text` in quotes, for an error message.
pub(super) fn quote_excerpt(text: impl AsRef<[u8]>) -> String {
    const MAX_LENGTH: usize = 60;
    let text = text.as_ref();
    let excerpt = String::from_utf8_lossy(&text[..text.len().min(MAX_LENGTH)]).replace(char::is_control, " ");
    format!("\"{excerpt}{}\"", if text.len() > MAX_LENGTH { "..." } else { "" })
}

/// Splits a file after the first line whose first token is `last_keyword`. Returns the header's trimmed lines, without
/// blank lines or a byte order mark, and the body. Comments may be in any ASCII-compatible encoding.
pub(super) fn split_header<'a>(bytes: &'a [u8], last_keyword: &str) -> ReadResult<(Vec<String>, &'a [u8])> {
    /// An upper bound on the memory that a parsed header takes for each of its bytes.
    const MEMORY_PER_BYTE: usize = 128;
    if matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        return Err("the file is UTF-16 text: save it as UTF-8 or ASCII".into());
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let is_last = |line| split_tokens(line).next().is_some_and(|key| key.eq_ignore_ascii_case(last_keyword.as_bytes()));
    let mut body = bytes;
    if !std::iter::from_fn(|| read_line(&mut body)).any(is_last) {
        return Err(format!("the header has no {last_keyword} line").into());
    }
    let mut header = &bytes[..bytes.len() - body.len()];
    if header.len() > MAX_HEADER_SIZE {
        return Err(format!("the header has {} bytes, and the maximum is {MAX_HEADER_SIZE}", header.len()).into());
    }
    memory::check_available(MEMORY_PER_BYTE * header.len())?;
    let lines = std::iter::from_fn(|| read_line(&mut header)).map(|line| String::from_utf8_lossy(line).into_owned());
    Ok((lines.collect(), body))
}

/// Checks that no row remains in `body`, after the `declared_row_count` rows that were read from it.
pub(super) fn check_end(mut body: &[u8], declared_row_count: usize) -> ReadResult<()> {
    let Some(line) = read_row(&mut body) else { return Ok(()) };
    let excerpt = quote_excerpt(line);
    Err(format!("the file has more rows than the {declared_row_count} that its header declares: {excerpt}").into())
}
