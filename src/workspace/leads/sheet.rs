//! CSV import and export of leads. The import accepts the variations that spreadsheets really
//! produce.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::iter::once;

use csv::{ReaderBuilder, StringRecord};

use super::table::Lead;
use super::{MAX_LEADS, Update};
use crate::config::{FieldName, LeadList};
use crate::http::unescape_formula;
use crate::json::truncate;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The number of rows, such as a title, that may come before the header.
const MAX_ROWS_ABOVE_HEADER: usize = 50;
/// Appended to the text as a last row. If it is not read back as its own row, an unclosed quote has
/// swallowed it.
const END_MARKER: &str = "\0";

/// The rows that are not blank, each with the number of the line on which it starts.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = (u64, StringRecord)> {
    let reader = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    // Lines are counted here, because the reader's own count is wrong after empty lines and with CR
    // line endings.
    let mut line = 1;
    let mut counted = 0;
    let rows = reader.into_records().map_while(Result::ok).map(move |row| {
        let start = row.position().map_or(counted, |at| at.byte() as usize);
        let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
        line += count_line_breaks(&text[counted..start]);
        counted = start;
        (line, row)
    });
    // A file that was copied out of a chat has a code fence around it.
    rows.filter(|(_, row)| {
        row.iter()
            .any(|cell| !matches!(cell.trim(), "" | "```" | "```csv"))
    })
}

fn count_line_breaks(text: &str) -> u64 {
    (text.matches(['\r', '\n']).count() - text.matches("\r\n").count()) as u64
}

/// `E-Mail`, `EMAIL` and `e_mail` all name the field `email`.
fn normalize_name(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

/// Parses a CSV file into one update per lead. `stored` are the fields that the list's leads already
/// have.
pub fn read(list: &LeadList, stored: &[FieldName], text: &str) -> Result<Vec<Update>, String> {
    let text = format!("{}\n{END_MARKER}", text.trim_start_matches('\u{feff}'));
    let header = find_header(list, &text)?;
    let columns = column_names(list, stored, &header)?;

    // Each lead, with the line on which it first occurs.
    let mut leads: Vec<(u64, Update)> = Vec::new();
    let mut index_by_key = HashMap::new();
    for (line, row) in rows(&text, header.separator) {
        // The header may be repeated further down.
        if line <= header.line || row == header.cells {
            continue;
        }
        let last_cell = row.iter().next_back().unwrap_or_default();
        if last_cell == END_MARKER {
            return Ok(leads.into_iter().map(|(_, lead)| lead).collect());
        }
        if last_cell.ends_with(END_MARKER) {
            return Err(unclosed_quote(line));
        }
        if leads.len() >= MAX_LEADS {
            return Err(format!("a list holds at most {MAX_LEADS} leads"));
        }
        let lead = lead_of(list, &columns, &row).map_err(|error| format!("line {line} {error}"))?;
        match index_by_key.entry(lead.key.clone()) {
            Entry::Vacant(slot) => {
                slot.insert(leads.len());
                leads.push((line, lead));
            }
            Entry::Occupied(index) => {
                let (first_line, first) = &mut leads[*index.get()];
                let conflict = first.merge(lead);
                if let Some(name) = conflict {
                    return Err(format!(
                        "lines {first_line} and {line} have the same `{}` but differ in `{name}`",
                        list.key
                    ));
                }
            }
        }
    }
    Err(unclosed_quote(header.line))
}

fn unclosed_quote(line: u64) -> String {
    format!("line {line}: a quote is opened and never closed")
}

struct Header {
    separator: u8,
    line: u64,
    cells: StringRecord,
}

impl Header {
    /// The number of cells that are not blank.
    fn width(&self) -> usize {
        self.cells
            .iter()
            .filter(|cell| !cell.trim().is_empty())
            .count()
    }
}

/// The header is the widest early row that names the list's key, under any of the separators.
fn find_header(list: &LeadList, text: &str) -> Result<Header, String> {
    let key = normalize_name(list.key.as_str());
    let names_key = |header: &Header| header.cells.iter().any(|cell| normalize_name(cell) == key);
    let early_rows = SEPARATORS.into_iter().flat_map(|separator| {
        rows(text, separator)
            .take(MAX_ROWS_ABOVE_HEADER + 1)
            .map(move |(line, cells)| Header {
                separator,
                line,
                cells,
            })
    });
    let widest = early_rows
        .filter(names_key)
        .min_by_key(|header| (Reverse(header.width()), header.line));
    if let Some(header) = widest {
        return Ok(header);
    }

    let first_line = text
        .lines()
        .find(|line| !line.trim().is_empty() && *line != END_MARKER);
    let found = match first_line {
        Some(line) => format!("the file starts with `{}`", truncate(line, 120)),
        None => "the file is empty".into(),
    };
    Err(format!(
        "no header has the column `{}`, which is the list's key; {found}",
        list.key
    ))
}

/// The field that each column fills. A known field is matched exactly if possible, and otherwise
/// by its normalized name. Any other column becomes a new field, unless it has no usable name.
fn column_names(
    list: &LeadList,
    stored: &[FieldName],
    header: &Header,
) -> Result<Vec<Option<FieldName>>, String> {
    let reserved = ["status", "notes"].into_iter().filter_map(FieldName::of);
    let known = stored
        .iter()
        .chain(list.fields.keys())
        .chain([&list.key])
        .cloned()
        .chain(reserved);
    let known: HashMap<_, _> = known
        .map(|name| (normalize_name(name.as_str()), name))
        .collect();
    let name_of = |cell: &str| {
        let exact = FieldName::of(cell)
            .filter(|name| stored.contains(name) || list.fields.contains_key(name));
        exact
            .or_else(|| known.get(&normalize_name(cell)).cloned())
            .or_else(|| FieldName::of(cell))
    };
    let columns: Vec<_> = header.cells.iter().map(name_of).collect();

    let mut seen = BTreeSet::new();
    for name in columns.iter().flatten() {
        let is_new = seen.insert(name);
        if !is_new {
            return Err(format!(
                "line {}: two columns are named `{name}`",
                header.line
            ));
        }
    }
    Ok(columns)
}

fn lead_of(
    list: &LeadList,
    columns: &[Option<FieldName>],
    row: &StringRecord,
) -> Result<Update, String> {
    let mut cells = HashMap::new();
    for (index, cell) in row.iter().enumerate() {
        let cell = unescape_formula(cell.trim());
        if cell.is_empty() {
            continue;
        }
        let Some(Some(name)) = columns.get(index) else {
            return Err(format!(
                "has `{}` in column {}, which has no name; name it, or put quotes around a cell that holds the separator",
                truncate(cell, 60),
                index + 1
            ));
        };
        cells.insert(name, cell);
    }
    let key = cells
        .get(&list.key)
        .ok_or_else(|| format!("has no `{}`, which is the list's key", list.key))?;
    if matches!(
        normalize_name(key).as_str(),
        "total" | "totals" | "subtotal" | "grandtotal" | "sum"
    ) {
        return Err(format!(
            "starts with `{key}`, so it is a row of totals and no lead; delete it"
        ));
    }
    let cell_named = |wanted: &str| {
        cells
            .iter()
            .find(|(name, _)| name.as_str() == wanted)
            .map(|(_, cell)| *cell)
    };
    let fields = cells
        .iter()
        .filter(|(name, _)| !name.is_reserved())
        .map(|(name, cell)| ((*name).clone(), (*cell).to_owned()));
    Update::new(key, fields)?.marked(cell_named("status"), cell_named("notes"))
}

/// The columns of an export. The key is the first, and status and notes are the last.
pub struct Columns {
    key: FieldName,
    other_fields: BTreeSet<FieldName>,
}

impl Columns {
    pub fn new(list: &LeadList, stored: &[FieldName]) -> Self {
        let fields = list.fields.keys().chain(stored);
        Self {
            key: list.key.clone(),
            other_fields: fields.filter(|name| **name != list.key).cloned().collect(),
        }
    }

    pub fn header(&self) -> impl Iterator<Item = &str> {
        let fields = once(&self.key).chain(&self.other_fields);
        fields.map(FieldName::as_str).chain(["status", "notes"])
    }

    pub fn row<'a>(&'a self, lead: &'a Lead) -> impl Iterator<Item = &'a str> {
        let cell = |name| lead.fields.get(name).map_or("", String::as_str);
        once(lead.key.as_str())
            .chain(self.other_fields.iter().map(cell))
            .chain([lead.status.as_str(), lead.notes.as_str()])
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read_text(text: &str) -> Result<Vec<Update>, String> {
        let list =
            json!({"key_field": "email", "fields": {"email": "email", "first_name": "name"}});
        read(&serde_json::from_value(list).unwrap(), &[], text)
    }

    #[test]
    fn a_file_as_spreadsheets_save_it_reads_like_a_clean_one() {
        let clean =
            read_text("email,first_name,status\na@x.example,\"Lee, Jo\",won\nb@x.example,Zoë,\n")
                .unwrap();
        assert_eq!(
            json!(clean[0]),
            json!({"key": "a@x.example", "fields": {"email": "a@x.example", "first_name": "Lee, Jo"}, "status": "won", "notes": null})
        );
        for text in [
            "email;first_name;status\r\na@x.example;Lee, Jo;won\r\nb@x.example;Zoë;\r\n",
            "\u{feff}sep=;\nE-Mail;FIRSTNAME;Status\na@x.example;Lee, Jo;Won\nb@x.example;Zoë",
            "Leads, March;;\n;;\n\nEmail;First Name;Status;;\n\na@x.example;Lee, Jo;won;;\n;;;;\nb@x.example;Zoë;;;\n\n",
            "Email\n\temail\tfirstName\tstatus\r\t a@x.example \tLee, Jo\twon\r\tb@x.example\tZoë\t\r",
            "```csv\nemail;first_name;status\na@x.example;Lee, Jo;won\nb@x.example;Zoë\n```\n",
            "status|first name|email\nwon|Lee, Jo|a@x.example\nstatus|first name|email\n|Zoë|b@x.example\n|Zoë|B@X.example",
        ] {
            assert_eq!(read_text(text).as_ref(), Ok(&clean), "{text:?}");
        }
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_its_cause_and_line() {
        for (text, cause) in [
            (
                "",
                "no header has the column `email`, which is the list's key; the file is empty",
            ),
            (
                "name,phone\nJo,1",
                "no header has the column `email`, which is the list's key; the file starts with `name,phone`",
            ),
            (
                "email,first_name\r\n\r\na@x,Jo\r\n,Al",
                "line 4 has no `email`",
            ),
            (
                "email,first_name\na@x,Lee, Jo",
                "line 2 has `Jo` in column 3, which has no name",
            ),
            (
                "email,n\na@x,1\nTotal:,1",
                "line 3 starts with `Total:`, so it is a row of totals",
            ),
            (
                "email,Email\na@x,b@x",
                "line 1: two columns are named `email`",
            ),
            (
                "email,first_name\na@x,\"Jo\nb@x,Al",
                "line 2: a quote is opened and never closed",
            ),
            (
                "email,first_name\na@x,\"J\no\"\nA@x,Al",
                "lines 2 and 4 have the same `email` but differ in `first_name`",
            ),
        ] {
            let error = read_text(text).unwrap_err();
            assert!(error.starts_with(cause), "{text:?}: {error}");
        }
    }
}
