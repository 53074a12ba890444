//! The prospector's leads: records with a key, fields of text, a status and notes.

pub mod mapping;
pub mod sheet;
mod table;

use std::collections::BTreeMap;

use serde::Serialize;

pub use table::{Filter, Lead, Leads, MergeCounts, MergeError};

use crate::config::{FieldName, LeadList};
use crate::json::replace_nul;

pub const MAX_LEADS: usize = 250_000;
const MAX_KEY_LEN: usize = 1_000;
const MAX_STATUS_LEN: usize = 100;
/// The limit for all of a lead's fields together, and separately for its notes.
const MAX_TEXT_LEN: usize = 64 << 10;

/// Changes to merge into one lead. Whatever an update leaves out keeps its stored value.
#[derive(Debug, Default, Clone, PartialEq, Serialize)]
pub struct Update {
    key: String,
    fields: BTreeMap<FieldName, String>,
    status: Option<String>,
    notes: Option<String>,
}

impl Update {
    /// Empty fields are left out. The error message has no subject, so that the caller can put one
    /// before it, such as "line 3".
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
        // Email addresses are case-insensitive. Ids and URLs may not be.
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

    /// Sets the status and the notes. The error message has no subject, as in [`Update::new`].
    pub fn marked(self, status: Option<&str>, notes: Option<&str>) -> Result<Self, String> {
        let status = status.map(normalize_status);
        let notes = notes.map(|notes| replace_nul(notes.trim()).into_owned());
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

    /// Merges in a second update of the same lead. Where the two disagree, this one wins. Returns the
    /// name of the first field on which they disagree.
    fn merge(&mut self, other: Self) -> Option<String> {
        let mut first_conflict = None;
        for (name, theirs) in other.fields {
            let Some(ours) = self.fields.get(&name) else {
                self.fields.insert(name, theirs);
                continue;
            };
            if first_conflict.is_none() && ours.to_lowercase() != theirs.to_lowercase() {
                first_conflict = Some(name.to_string());
            }
        }
        for (name, ours, theirs) in [
            ("status", &mut self.status, other.status),
            ("notes", &mut self.notes, other.notes),
        ] {
            if ours.is_none() {
                *ours = theirs;
            } else if first_conflict.is_none() && theirs.is_some() && *ours != theirs {
                first_conflict = Some(name.to_owned());
            }
        }
        first_conflict
    }
}

fn normalize_status(text: &str) -> String {
    replace_nul(text.trim()).to_lowercase()
}
