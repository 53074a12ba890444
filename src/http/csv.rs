//! CSV in which no cell is run as a formula.

use std::borrow::Cow;
use std::io;

use bytes::Bytes;
use csv::{QuoteStyle, WriterBuilder};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::header::CONTENT_DISPOSITION;
use http::{HeaderValue, StatusCode};

use super::{ApiError, Body, Response, typed_response};

/// Whether a spreadsheet could take it for a formula, or would once the apostrophes before it are gone.
fn looks_like_formula(cell: &str) -> bool {
    cell.trim_start_matches('\'')
        .trim_start()
        .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
}

fn escape_formula(cell: &str) -> Cow<'_, [u8]> {
    if looks_like_formula(cell) {
        format!("'{cell}").into_bytes().into()
    } else {
        cell.as_bytes().into()
    }
}

pub fn unescape_formula(cell: &str) -> &str {
    cell.strip_prefix('\'')
        .filter(|rest| looks_like_formula(rest))
        .unwrap_or(cell)
}

pub fn csv_lines<R: IntoIterator<Item: AsRef<str>>>(
    rows: impl IntoIterator<Item = R>,
) -> Result<Vec<u8>, ApiError> {
    let mut writer = WriterBuilder::new()
        .quote_style(QuoteStyle::Always)
        .from_writer(Vec::new());
    for row in rows {
        let cells = row
            .into_iter()
            .map(|cell| escape_formula(cell.as_ref()).into_owned());
        writer.write_record(cells).map_err(ApiError::internal)?;
    }
    writer.into_inner().map_err(ApiError::internal)
}

pub fn csv_response(lines: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Response {
    // The byte order mark is how Excel knows UTF-8.
    let frames = stream::iter([Ok(Body::from("\u{feff}"))]).chain(lines.map_ok(Body::from));
    let content_type = HeaderValue::from_static("text/csv; charset=utf-8");
    let mut response = typed_response(StatusCode::OK, content_type, Body::streamed(frames.boxed()));
    response
        .headers_mut()
        .insert(CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guarded_cell_is_no_formula_and_comes_back_whole() {
        for cell in ["=1+1", "+1 555", "-2", "@x", "'=1", "''@", "＝1"] {
            let written = String::from_utf8(escape_formula(cell).into_owned()).unwrap();
            assert!(
                written.starts_with('\'') && unescape_formula(&written) == cell,
                "{cell}"
            );
        }
        assert_eq!(
            (&*escape_formula("'t Hooft"), unescape_formula("'t Hooft")),
            (&b"'t Hooft"[..], "'t Hooft")
        );
    }
}
