//! What a run of a skill has done so far. A suspended skill runs again from its start, and is given the same replies, clock
//! readings and random numbers, in the same order, until it gets to where it waited.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::config::Digest;
use crate::json::truncate;
use crate::mcp::{Delivery, Failure, Output};

/// Of its replies. A skill that has been given more cannot be suspended.
const MAX_LEN: usize = 16 << 20;
/// What a call counts besides its reply.
const ENTRY_LEN: usize = 512;
const MAX_SHOWN_ARGUMENTS_LEN: usize = 200;

/// Milliseconds since 1970, and how many readings in a row gave that.
pub type ClockReading = (i64, u64);

#[derive(Serialize, Deserialize)]
pub struct Journal {
    pub seed: [u32; 4],
    pub clock: Vec<ClockReading>,
    /// What its calls have used of its time limit. The time of its own code is spent again when it is resumed.
    pub time_in_calls: Duration,
    /// The call that waits for approval.
    pub held: Option<usize>,
    /// By number.
    calls: BTreeMap<usize, Entry>,
    /// The numbers of the calls that have ended, in that order.
    endings: Vec<usize>,
    len: usize,
    /// How many calls this run has begun.
    #[serde(skip)]
    begun: usize,
    /// How many of `endings` this run has been given.
    #[serde(skip)]
    delivered: usize,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    /// Of all that the skill said.
    digest: [u8; 32],
    tool: String,
    /// Shortened.
    arguments: String,
    effect: Effect,
    /// If it is a skill that has failed or is suspended, the writes that this has named.
    inner_writes: Option<Vec<Value>>,
    /// `None` while it runs or is held, and past the limit.
    reply: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Effect {
    None,
    Succeeded,
    /// It was sent, and may have acted.
    Failed,
    /// It was cut off.
    Unknown,
}

/// The skill, or what it reads, has changed since it was suspended.
pub struct Diverged;

impl Journal {
    pub fn new() -> Self {
        let random = Uuid::new_v4().as_u128();
        Self {
            seed: [0, 32, 64, 96].map(|shift| (random >> shift) as u32),
            clock: Vec::new(),
            time_in_calls: Duration::ZERO,
            held: None,
            calls: BTreeMap::new(),
            endings: Vec::new(),
            len: 0,
            begun: 0,
            delivered: 0,
        }
    }

    /// For the skill's next call. Returns its number if it has yet to be made.
    pub fn begin_call(&mut self, tool: &str, arguments: &str) -> Result<Option<usize>, Diverged> {
        let digest = Digest::of_parts([tool, arguments]).0;
        let number = self.begun;
        self.begun += 1;
        let entry = self.calls.entry(number).or_insert_with(|| Entry {
            digest,
            tool: truncate(tool, 128).into(),
            arguments: truncate(arguments, MAX_SHOWN_ARGUMENTS_LEN).into(),
            effect: Effect::None,
            inner_writes: None,
            reply: None,
        });
        if entry.digest != digest {
            return Err(Diverged);
        }
        Ok(entry.reply.is_none().then_some(number))
    }

    /// The next reply of an earlier run, with its call's number.
    pub fn replay(&mut self) -> Result<Option<(usize, &str)>, Diverged> {
        let Some(&number) = self.endings.get(self.delivered) else {
            return Ok(None);
        };
        self.delivered += 1;
        let reply = self
            .calls
            .get(&number)
            .and_then(|entry| entry.reply.as_deref());
        Ok(Some((
            number,
            reply.filter(|_| number < self.begun).ok_or(Diverged)?,
        )))
    }

    /// For a call that is about to be made.
    pub fn start_call(&mut self, number: usize) {
        self.calls
            .entry(number)
            .and_modify(|entry| entry.effect = Effect::Unknown);
    }

    pub fn end_call(&mut self, number: usize, outcome: &Result<Output, Failure>) {
        if let Some(entry) = self.calls.get_mut(&number) {
            let named = outcome
                .as_ref()
                .err()
                .and_then(|failure| failure.detail("writes"));
            entry.inner_writes = named.and_then(Value::as_array).cloned();
            entry.effect = match outcome {
                Ok(_) => Effect::Succeeded,
                Err(failure) if failure.delivery == Delivery::NotSent => Effect::None,
                Err(_) => Effect::Failed,
            };
        }
    }

    /// For a call that has ended.
    pub fn keep_reply(&mut self, number: usize, reply: &str) {
        self.len += ENTRY_LEN + reply.len();
        let is_complete = self.is_complete();
        match self.calls.get_mut(&number) {
            Some(entry) if is_complete => {
                entry.reply = Some(reply.into());
                self.endings.push(number);
                self.delivered = self.endings.len();
            }
            // From here on it serves only to name the writes, so a loop of refused calls does not make it grow.
            Some(entry) if entry.effect == Effect::None => drop(self.calls.remove(&number)),
            _ => {}
        }
    }

    pub fn is_complete(&self) -> bool {
        self.len <= MAX_LEN
    }

    /// The calls that may have changed something, in their order.
    pub fn writes(&self, is_write: impl Fn(&str) -> bool) -> Vec<Value> {
        let writes = self
            .calls
            .values()
            .filter(|entry| entry.effect != Effect::None && is_write(&entry.tool));
        let to_json = |entry: &Entry| match &entry.inner_writes {
            Some(inner_writes) => inner_writes.clone(),
            None => vec![
                json!({"tool": entry.tool, "arguments": entry.arguments, "outcome": entry.effect}),
            ],
        };
        writes.flat_map(to_json).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refused_calls_do_not_make_it_grow_past_its_limit() {
        let mut journal = Journal::new();
        for number in 0..2 * MAX_LEN / ENTRY_LEN {
            assert!(matches!(journal.begin_call("tool", "{}"), Ok(Some(_))));
            journal.end_call(number, &Err(Failure::not_found("")));
            journal.keep_reply(number, "");
        }
        assert_eq!(journal.calls.len(), MAX_LEN / ENTRY_LEN);
    }
}
