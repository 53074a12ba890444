//! The prospector's leads: records with a key, fields of text, a status and notes.

pub mod mapping;
pub mod sheet;
mod table;

use std::collections::BTreeMap;

use serde::Serialize;

pub use table::{Filter, Leads, MergeError};

use crate::config::{FieldName, LeadList};
use crate::json::replace_nul;

pub const MAX_LEADS: usize = 250_000;
const MAX_KEY_LEN: usize = 1_000;
const MAX_STATUS_LEN: usize = 100;
/// Of a lead's fields together, and of its notes.
const MAX_TEXT_LEN: usize = 64 << 10;

/// What is to be merged into one lead. What it leaves out stays as it is.
#[derive(Debug, Default, Clone, PartialEq, Serialize)]
pub struct Update {
    key: String,
    fields: BTreeMap<FieldName, String>,
    status: Option<String>,
    notes: Option<String>,
}

impl Update {
    /// Empty fields are left out. The error completes a sentence about the lead.
    pub fn new(
        key: &str,
        fields: impl IntoIterator<Item = (FieldName, String)>,
    ) -> Result<Self, String> {
        let fields = fields
            .into_iter()
            .map(|(name, text)| (name, replace_nul(text.trim()).into_owned()));
        let fields: BTreeMap<_, _> = fields.filter(|(_, text)| !text.is_empty()).collect();
        let len: usize = fields
            .iter()
            .map(|(name, text)| name.as_str().len() + text.len())
            .sum();
        if len > MAX_TEXT_LEN || fields.len() > LeadList::MAX_FIELDS {
            return Err(format!(
                "has more than {} fields or {} KB of them",
                LeadList::MAX_FIELDS,
                MAX_TEXT_LEN >> 10
            ));
        }
        let key = key.trim();
        if key.len() > MAX_KEY_LEN || key.contains(char::is_control) {
            return Err(format!(
                "has a key that is not one line of at most {MAX_KEY_LEN} bytes"
            ));
        }
        // An email address is the same in any letter case. An id or a URL need not be.
        let key = if key.contains('@') && !key.contains('/') {
            key.to_lowercase()
        } else {
            key.to_owned()
        };
        Ok(Self {
            key,
            fields,
            status: None,
            notes: None,
        })
    }

    pub fn marked(self, status: Option<&str>, notes: Option<&str>) -> Result<Self, String> {
        let (status, notes) = (
            status.map(status_of),
            notes.map(|notes| replace_nul(notes.trim()).into_owned()),
        );
        if status
            .as_ref()
            .is_some_and(|status| status.len() > MAX_STATUS_LEN)
        {
            return Err(format!("has a status of more than {MAX_STATUS_LEN} bytes"));
        }
        if notes
            .as_ref()
            .is_some_and(|notes| notes.len() > MAX_TEXT_LEN)
        {
            return Err(format!("has more than {} KB of notes", MAX_TEXT_LEN >> 10));
        }
        Ok(Self {
            status: status.filter(|status| !status.is_empty()),
            notes,
            ..self
        })
    }

    /// Takes in a second update of the same lead. Gives the name of something on which the two disagree; the first wins.
    fn absorb(&mut self, other: Self) -> Option<String> {
        let mut clash = None;
        for (name, text) in other.fields {
            let ours = self
                .fields
                .entry(name.clone())
                .or_insert_with(|| text.clone());
            clash =
                clash.or((ours.to_lowercase() != text.to_lowercase()).then(|| name.to_string()));
        }
        for (name, ours, theirs) in [
            ("status", &mut self.status, other.status),
            ("notes", &mut self.notes, other.notes),
        ] {
            if let Some(theirs) = theirs {
                clash = clash.or((*ours.get_or_insert_with(|| theirs.clone()) != theirs)
                    .then(|| name.to_owned()));
            }
        }
        clash
    }
}

fn status_of(text: &str) -> String {
    replace_nul(text.trim()).to_lowercase()
}
