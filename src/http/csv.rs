//! CSV in which no cell is run as a formula.

use std::borrow::Cow;

use csv::{QuoteStyle, WriterBuilder};
use http::{HeaderValue, StatusCode};

use super::{ApiError, Response, typed_response};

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

/// The byte order mark is how Excel knows UTF-8.
pub fn csv_response<R: IntoIterator<Item: AsRef<str>>>(
    rows: impl IntoIterator<Item = R>,
) -> Result<Response, ApiError> {
    let mut writer = WriterBuilder::new()
        .quote_style(QuoteStyle::Always)
        .from_writer("\u{feff}".as_bytes().to_vec());
    for row in rows {
        writer
            .write_record(
                row.into_iter()
                    .map(|cell| escape_formula(cell.as_ref()).into_owned()),
            )
            .map_err(ApiError::internal)?;
    }
    let body = writer.into_inner().map_err(ApiError::internal)?;
    let mut response = typed_response(
        StatusCode::OK,
        HeaderValue::from_static("text/csv; charset=utf-8"),
        body,
    );
    response.headers_mut().insert(
        http::header::CONTENT_DISPOSITION,
        HeaderValue::from_static("attachment"),
    );
    Ok(response)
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
