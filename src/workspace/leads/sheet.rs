//! Leads as CSV, read as spreadsheets really save it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use csv::{ReaderBuilder, StringRecord};

use super::table::Lead;
use super::{MAX_LEADS, Update};
use crate::config::{FieldName, LeadList};
use crate::http::unguarded;
use crate::json::truncate;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// Rows, such as a title, that may stand above the header.
const MAX_PREAMBLE: usize = 50;
/// Appended as a last row. If it is not read as one, a quote was never closed and has swallowed it.
const END: &str = "\0";

fn rows(text: &str, separator: u8) -> impl Iterator<Item = (u64, StringRecord)> {
    let reader = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    // Lines are counted here, because the reader's own count is off after empty lines and with CR.
    let (mut line, mut counted) = (1, 0);
    let rows = reader.into_records().map_while(Result::ok).map(move |row| {
        let start = row.position().map_or(counted, |at| at.byte() as usize);
        let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
        let passed = &text[counted..start];
        line += (passed.matches(['\r', '\n']).count() - passed.matches("\r\n").count()) as u64;
        counted = start;
        (line, row)
    });
    // A file that was copied out of a chat has a code fence around it.
    rows.filter(|(_, row)| {
        row.iter()
            .any(|cell| !matches!(cell.trim(), "" | "```" | "```csv"))
    })
}

/// `E-Mail`, `EMAIL` and `e_mail` all name the field `email`.
fn bare(name: &str) -> String {
    name.chars()
        .filter(|letter| letter.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

/// `stored` are the fields that the list's leads already have.
pub fn read(list: &LeadList, stored: &[FieldName], text: &str) -> Result<Vec<Update>, String> {
    let own = ["status", "notes"].into_iter().filter_map(FieldName::of);
    let known = stored
        .iter()
        .chain(list.fields.keys())
        .chain([&list.key])
        .cloned()
        .chain(own);
    let known: HashMap<_, _> = known.map(|name| (bare(name.as_str()), name)).collect();
    let name_of = |cell: &str| {
        let exact = FieldName::of(cell)
            .filter(|name| stored.contains(name) || list.fields.contains_key(name));
        exact
            .or_else(|| known.get(&bare(cell)).cloned())
            .or_else(|| FieldName::of(cell))
    };
    let text = format!("{}\n{END}", text.trim_start_matches('\u{feff}'));

    // The header is the widest early row that names the key, under any separator.
    let candidates = SEPARATORS.into_iter().flat_map(|separator| {
        let early = rows(&text, separator).take(MAX_PREAMBLE + 1);
        let headers =
            early.filter(|(_, row)| row.iter().any(|cell| bare(cell) == bare(list.key.as_str())));
        headers.map(move |(line, row)| (separator, line, row))
    });
    let width = |row: &StringRecord| row.iter().filter(|cell| !cell.trim().is_empty()).count();
    let Some((separator, header_line, header)) =
        candidates.min_by_key(|(_, line, row)| (usize::MAX - width(row), *line))
    else {
        let first = text
            .lines()
            .find(|line| !line.trim().is_empty() && *line != END);
        let found = first.map_or("the file is empty".into(), |line| {
            format!("the file starts with `{}`", truncate(line, 120))
        });
        return Err(format!(
            "no header has the column `{}`, which is the list's key; {found}",
            list.key
        ));
    };
    let columns: Vec<_> = header.iter().map(name_of).collect();
    let mut seen = BTreeSet::new();
    if let Some(name) = columns.iter().flatten().find(|name| !seen.insert(*name)) {
        return Err(format!(
            "line {header_line}: two columns are named `{name}`"
        ));
    }

    let (mut leads, mut places) = (Vec::<(u64, Update)>::new(), HashMap::new());
    for (line, row) in
        rows(&text, separator).filter(|(line, row)| *line > header_line && *row != header)
    {
        match row.iter().next_back() {
            Some(END) => return Ok(leads.into_iter().map(|(_, lead)| lead).collect()),
            Some(last) if last.ends_with(END) => {
                return Err(format!("line {line}: a quote is opened and never closed"));
            }
            _ if leads.len() >= MAX_LEADS => {
                return Err(format!("a list holds at most {MAX_LEADS} leads"));
            }
            _ => {}
        }
        let lead = lead_of(list, &columns, &row).map_err(|fault| format!("line {line} {fault}"))?;
        match places.entry(lead.key.clone()) {
            Entry::Vacant(place) => {
                place.insert(leads.len());
                leads.push((line, lead));
            }
            Entry::Occupied(place) => {
                let (first_line, first) = &mut leads[*place.get()];
                if let Some(name) = first.absorb(lead) {
                    return Err(format!(
                        "lines {first_line} and {line} have the same `{}` but differ in `{name}`",
                        list.key
                    ));
                }
            }
        }
    }
    Err(format!(
        "line {header_line}: a quote is opened and never closed"
    ))
}

fn lead_of(
    list: &LeadList,
    columns: &[Option<FieldName>],
    row: &StringRecord,
) -> Result<Update, String> {
    let mut cells = HashMap::new();
    for (place, cell) in row
        .iter()
        .map(|cell| unguarded(cell.trim()))
        .enumerate()
        .filter(|(_, cell)| !cell.is_empty())
    {
        let name = columns.get(place).and_then(Option::as_ref).ok_or_else(|| {
            format!("has `{}` in column {}, which has no name; name it, or put quotes around a cell that holds the separator", truncate(cell, 60), place + 1)
        })?;
        cells.insert(name, cell);
    }
    let key = cells
        .get(&list.key)
        .ok_or_else(|| format!("has no `{}`, which is the list's key", list.key))?;
    if matches!(
        bare(key).as_str(),
        "total" | "totals" | "subtotal" | "grandtotal" | "sum"
    ) {
        return Err(format!(
            "starts with `{key}`, so it is a row of totals and no lead; delete it"
        ));
    }
    let own = |wanted: &str| {
        cells
            .iter()
            .find(|(name, _)| name.as_str() == wanted)
            .map(|(_, cell)| *cell)
    };
    let fields = cells
        .iter()
        .filter(|(name, _)| !name.is_reserved())
        .map(|(name, cell)| ((*name).clone(), (*cell).to_owned()));
    Update::new(key, fields)?.marked(own("status"), own("notes"))
}

/// The header and the leads. The key comes first, and status and notes last.
pub fn rows_of<'a>(
    list: &'a LeadList,
    stored: &'a [FieldName],
    leads: &'a [Lead],
) -> impl Iterator<Item = Vec<&'a str>> {
    let others: BTreeSet<_> = list
        .fields
        .keys()
        .chain(stored)
        .filter(|name| **name != list.key)
        .collect();
    let names = [&list.key]
        .into_iter()
        .chain(others.iter().copied())
        .map(FieldName::as_str);
    std::iter::once(names.chain(["status", "notes"]).collect()).chain(leads.iter().map(
        move |Lead {
                  key,
                  fields,
                  status,
                  notes,
                  ..
              }| {
            let others = others
                .iter()
                .map(|name| fields.get(*name).map_or("", String::as_str));
            [key.as_str()]
                .into_iter()
                .chain(others)
                .chain([status.as_str(), notes])
                .collect()
        },
    ))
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
