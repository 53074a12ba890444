//! The encoding of a usage row in the spool.
//!
//! A record is its payload's length (u16) and CRC-32 (u32), then the payload: three UUIDs, the time in microseconds
//! (i64), the cost (i64), the latency (u32), and three texts, each after its length (u8). Up to six more follow,
//! and then two UUIDs, a byte of flags, a rule's name, its debit and a site's slug, each after its length (u16). Numbers are little-endian.

use bytes::{Buf, BufMut};
use chrono::{DateTime, NaiveDate};
use foldhash::HashMap;
use uuid::Uuid;

use crate::config::{AgentId, Money, UserId, WorkspaceId, is_reserved};
use crate::json::truncate;
use crate::mcp::FailureCode;

const HEADER_LEN: usize = 6;
const FIXED_LEN: usize = 3 * 16 + 8 + 8 + 4;
const MAX_TEXT_LEN: usize = 128;
/// The limit on recorded arguments, and on a recorded result.
pub const MAX_PAYLOAD_LEN: usize = 8 << 10;
const MAX_RECORD_LEN: usize = HEADER_LEN
    + FIXED_LEN
    + 3 * (1 + MAX_TEXT_LEN)
    + 6 * (2 + MAX_PAYLOAD_LEN)
    + 2 * (2 + 16)
    + (2 + 1)
    + 2 * (2 + MAX_TEXT_LEN)
    + (2 + RULE_DEBIT_LEN);
const RULE_DEBIT_LEN: usize = 16 + 8;
const IS_COUNTED: u8 = 1;
const IS_REPLAY: u8 = 2;
/// These end the `error_message` of failures that say nothing of the agent's budget, or of the source's health.
pub const CALLER_BUDGET_SPENT: &str = "the user's or the token's budget is used up";
pub const NO_USER_ACCOUNT: &str = "the caller has no working account of their own at the source";

/// The kinds of source that a row's provider can be.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ProviderKind {
    Connection,
    DataApi,
    McpServer,
}

impl ProviderKind {
    pub const ALL: [Self; 3] = [Self::Connection, Self::DataApi, Self::McpServer];

    /// As in the `kind` of the source's config row.
    pub fn name(self) -> &'static str {
        match self {
            Self::Connection => "connection",
            Self::DataApi => "data_api",
            Self::McpServer => "mcp_server",
        }
    }
}

/// What a call adds to the account of a rule's `up_to`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RuleDebit {
    pub payer: Uuid,
    pub amount: Money,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row<'a> {
    pub id: Uuid,
    pub workspace: WorkspaceId,
    pub agent: AgentId,
    /// Microseconds since 1970.
    pub created_at: i64,
    pub cost: Money,
    pub latency_ms: u32,
    pub provider: &'a str,
    /// As the caller wrote it, so it can contain anything.
    pub tool: &'a str,
    /// Empty for a success.
    pub error_code: &'a str,
    /// Empty if the call named none.
    pub session: &'a str,
    /// These two are empty unless the agent has its payloads recorded.
    pub arguments: &'a str,
    pub result: &'a str,
    pub request_id: &'a str,
    /// The digits of the HTTP status with which an upstream refused the call, or empty.
    pub upstream_status: &'a str,
    /// Empty for a success.
    pub error_message: &'a str,
    pub user: Option<UserId>,
    /// The id of the caller's token, if that has a budget.
    pub token: Option<Uuid>,
    /// It counts against a budget of calls.
    pub is_counted: bool,
    /// It got the outcome of an earlier call.
    pub is_replay: bool,
    /// The rule that decided it, or empty.
    pub rule: &'a str,
    pub rule_debit: Option<RuleDebit>,
    /// The slug of the site whose visitor made it, or empty.
    pub site: &'a str,
}

impl<'a> Row<'a> {
    /// `None` for a built-in tool.
    pub fn provider_kind(&self) -> Option<ProviderKind> {
        let is_builder = self.agent.0 == self.workspace.0;
        if self.tool.starts_with("connection_") {
            Some(ProviderKind::Connection)
        } else if self.tool.starts_with("data_") {
            Some(ProviderKind::DataApi)
        } else if is_builder || is_reserved(self.tool) {
            None
        } else {
            Some(ProviderKind::McpServer)
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut start = [0; HEADER_LEN + FIXED_LEN];
        let mut fixed = &mut start[HEADER_LEN..];
        for id in [self.id, self.workspace.0, self.agent.0] {
            fixed.put_u128(id.as_u128());
        }
        fixed.put_i64_le(self.created_at);
        fixed.put_i64_le(self.cost.0);
        fixed.put_u32_le(self.latency_ms);
        let mut record = Vec::with_capacity(256);
        record.extend_from_slice(&start);
        for text in [self.provider, self.tool, self.error_code] {
            let text = &text[..text.floor_char_boundary(MAX_TEXT_LEN)];
            record.push(text.len() as u8);
            record.extend_from_slice(text.as_bytes());
        }
        let optional_texts = [
            self.session,
            self.arguments,
            self.result,
            self.request_id,
            self.upstream_status,
            self.error_message,
        ];
        // Empty texts at the end are omitted.
        let last_used = optional_texts.iter().rposition(|text| !text.is_empty());
        let flags = u8::from(self.is_counted) * IS_COUNTED + u8::from(self.is_replay) * IS_REPLAY;
        let has_rule = !self.rule.is_empty() || !self.site.is_empty();
        let has_flags = flags != 0 || has_rule;
        let has_ids = self.user.is_some() || self.token.is_some() || has_flags;
        let count = if has_ids {
            optional_texts.len()
        } else {
            last_used.map_or(0, |last| last + 1)
        };
        for text in &optional_texts[..count] {
            let text = truncate(text, MAX_PAYLOAD_LEN);
            record.extend_from_slice(&(text.len() as u16).to_le_bytes());
            record.extend_from_slice(text.as_bytes());
        }
        if has_ids {
            for id in [self.user.map(|user| user.0), self.token] {
                let bytes = id.as_ref().map_or(&[][..], |id| id.as_bytes());
                record.put_u16_le(bytes.len() as u16);
                record.extend_from_slice(bytes);
            }
        }
        if has_flags {
            record.put_u16_le(1);
            record.push(flags);
        }
        if has_rule {
            let rule = truncate(self.rule, MAX_TEXT_LEN);
            record.put_u16_le(rule.len() as u16);
            record.extend_from_slice(rule.as_bytes());
            if let Some(debit) = self.rule_debit {
                record.put_u16_le(RULE_DEBIT_LEN as u16);
                record.put_u128(debit.payer.as_u128());
                record.put_i64_le(debit.amount.0);
            } else if !self.site.is_empty() {
                record.put_u16_le(0);
            }
        }
        if !self.site.is_empty() {
            record.put_u16_le(self.site.len() as u16);
            record.extend_from_slice(self.site.as_bytes());
        }
        let (mut header, payload) = record.split_at_mut(HEADER_LEN);
        header.put_u16_le(payload.len() as u16);
        header.put_u32_le(crc32fast::hash(payload));
        record
    }

    /// Makes the call free. Its result is withheld, because its row could not be written in time.
    pub fn waive(&mut self) {
        self.cost = Money::ZERO;
        self.is_counted = false;
        if self.error_code.is_empty() {
            self.error_code = FailureCode::InternalError.as_str();
            self.error_message = "the call ran, and its result was withheld because its row could not be written in time";
        }
    }

    /// In UTC.
    pub fn day(&self) -> NaiveDate {
        DateTime::from_timestamp_micros(self.created_at)
            .unwrap_or_default()
            .date_naive()
    }

    /// The row that `bytes` starts with and its length, if a whole, undamaged record is there.
    pub fn decode(mut bytes: &'a [u8]) -> Option<(Self, usize)> {
        let len = usize::from(bytes.try_get_u16_le().ok()?);
        let checksum = bytes.try_get_u32_le().ok()?;
        if !(FIXED_LEN..=MAX_RECORD_LEN - HEADER_LEN).contains(&len) {
            return None;
        }
        let mut payload = bytes.get(..len)?;
        if crc32fast::hash(payload) != checksum {
            return None;
        }
        let id = Uuid::from_u128(payload.get_u128());
        let workspace = WorkspaceId(Uuid::from_u128(payload.get_u128()));
        let agent = AgentId(Uuid::from_u128(payload.get_u128()));
        let created_at = payload.get_i64_le();
        let cost = Money(payload.get_i64_le());
        let latency_ms = payload.get_u32_le();
        let mut text = |width| std::str::from_utf8(next_field(&mut payload, width)?).ok();
        let mut row = Self {
            id,
            workspace,
            agent,
            created_at,
            cost,
            latency_ms,
            provider: text(1)?,
            tool: text(1)?,
            error_code: text(1)?,
            session: text(2)?,
            arguments: text(2)?,
            result: text(2)?,
            request_id: text(2)?,
            upstream_status: text(2)?,
            error_message: text(2)?,
            user: Uuid::from_slice(next_field(&mut payload, 2)?)
                .ok()
                .map(UserId),
            token: Uuid::from_slice(next_field(&mut payload, 2)?).ok(),
            is_counted: false,
            is_replay: false,
            rule: "",
            rule_debit: None,
            site: "",
        };
        if let [flags] = next_field(&mut payload, 2)? {
            row.is_counted = flags & IS_COUNTED != 0;
            row.is_replay = flags & IS_REPLAY != 0;
        }
        row.rule = std::str::from_utf8(next_field(&mut payload, 2)?).ok()?;
        let mut debit = next_field(&mut payload, 2)?;
        if debit.len() == RULE_DEBIT_LEN {
            let payer = Uuid::from_u128(debit.get_u128());
            let amount = Money(debit.get_i64_le());
            row.rule_debit = Some(RuleDebit { payer, amount });
        }
        row.site = std::str::from_utf8(next_field(&mut payload, 2)?).ok()?;
        Some((row, HEADER_LEN + len))
    }
}

/// Splits off the bytes after a length of `width` bytes. Those that a record leaves out at its end are empty.
fn next_field<'a>(payload: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    if payload.is_empty() {
        return Some(&[]);
    }
    let len = payload.try_get_uint_le(width).ok()?;
    payload.split_off(..len as usize)
}

/// How many bytes of `records` belong to each workspace. It reads only each record's start.
pub fn lengths_by_workspace(mut records: &[u8]) -> HashMap<WorkspaceId, u64> {
    const WORKSPACE_OFFSET: usize = HEADER_LEN + 16;
    let mut lengths = HashMap::default();
    while let Some(payload_len) = records.first_chunk().copied().map(u16::from_le_bytes)
        && let Some(record) = records.split_off(..HEADER_LEN + usize::from(payload_len))
        && let Some(id) = record.get(WORKSPACE_OFFSET..).and_then(<[u8]>::first_chunk)
    {
        let workspace = WorkspaceId(Uuid::from_bytes(*id));
        *lengths.entry(workspace).or_default() += record.len() as u64;
    }
    lengths
}

/// The rows decoded from a range of the spool.
pub struct Decoded<'a> {
    pub rows: Vec<Row<'a>>,
    pub consumed: usize,
    /// The number of bytes that belong to no valid record, as after a power cut or a full disk.
    /// Decoding continues after them.
    pub damaged: usize,
}

/// Unless `is_last`, a record that the end of `bytes` may have truncated is left for the next call.
pub fn decode_all(bytes: &[u8], is_last: bool) -> Decoded<'_> {
    let mut decoded = Decoded {
        rows: Vec::new(),
        consumed: 0,
        damaged: 0,
    };
    // A segment ends with the zeros that were written ahead of its records. They do not count as damage.
    let zeros_from = bytes
        .iter()
        .rposition(|byte| *byte != 0)
        .map_or(0, |last| last + 1);
    while decoded.consumed < bytes.len() {
        match Row::decode(&bytes[decoded.consumed..]) {
            Some((row, len)) => {
                decoded.rows.push(row);
                decoded.consumed += len;
            }
            None if !is_last && bytes.len() - decoded.consumed < MAX_RECORD_LEN => break,
            None => {
                decoded.damaged += usize::from(decoded.consumed < zeros_from);
                decoded.consumed += 1;
            }
        }
    }
    decoded
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn row(tool: &str) -> Row<'_> {
        Row {
            id: Uuid::from_u128(1),
            workspace: WorkspaceId(Uuid::from_u128(2)),
            agent: AgentId(Uuid::from_u128(3)),
            created_at: 4,
            cost: Money(5),
            latency_ms: 6,
            provider: "p",
            tool,
            error_code: "",
            session: "",
            arguments: "",
            result: "",
            request_id: "",
            upstream_status: "",
            error_message: "",
            user: None,
            token: None,
            is_counted: false,
            is_replay: false,
            rule: "",
            rule_debit: None,
            site: "",
        }
    }

    fn spool(tools: &[&str]) -> Vec<u8> {
        tools.iter().flat_map(|tool| row(tool).encode()).collect()
    }

    #[test]
    fn damage_anywhere_loses_only_its_own_record() {
        let whole = spool(&["a", "b", "c"]);
        let len = whole.len() / 3;
        for at in 0..whole.len() {
            let mut bytes = whole.clone();
            bytes[at] ^= 0x40;
            let mut expected = vec![row("a"), row("b"), row("c")];
            expected.remove(at / len);
            let decoded = decode_all(&bytes, true);
            assert_eq!(decoded.rows, expected);
            // A record may end with a zero, which at the end of a segment does not count.
            assert!((len - 1..=len).contains(&decoded.damaged));
        }
    }

    #[test]
    fn zero_padding_at_the_end_of_a_segment_is_not_damage() {
        let bytes = [spool(&["a"]), vec![0; 1_000]].concat();
        let decoded = decode_all(&bytes, true);
        assert_eq!(
            (decoded.rows.len(), decoded.consumed, decoded.damaged),
            (1, bytes.len(), 0)
        );
    }

    #[test]
    fn a_partial_record_is_left_unread_unless_the_segment_ends_there() {
        let bytes = spool(&["a", "b"]);
        let cut = &bytes[..bytes.len() - 1];
        assert_eq!(
            (
                decode_all(cut, false).consumed,
                decode_all(cut, false).damaged
            ),
            (bytes.len() / 2, 0)
        );
        assert_eq!(
            (
                decode_all(cut, true).consumed,
                decode_all(cut, true).rows.len()
            ),
            (cut.len(), 1)
        );
    }

    #[test]
    fn a_session_and_payloads_are_kept_up_to_their_cap() {
        let long = "x".repeat(MAX_PAYLOAD_LEN + 1);
        for (session, arguments, result) in [
            ("s", "", ""),
            ("", "{}", ""),
            ("", "", "r"),
            ("s", &long[1..], &long[1..]),
        ] {
            let row = Row {
                session,
                arguments,
                result,
                ..row("a")
            };
            assert_eq!(Row::decode(&row.encode()).unwrap().0, row);
        }
        let record = Row {
            result: &long,
            ..row("a")
        }
        .encode();
        assert_eq!(
            Row::decode(&record).unwrap().0.result,
            long[4..].to_owned() + "…"
        );
    }

    #[test]
    fn each_flag_is_kept_without_the_other() {
        for (is_counted, is_replay) in [(true, false), (false, true), (true, true)] {
            let row = Row {
                is_counted,
                is_replay,
                ..row("tool")
            };
            assert_eq!(Row::decode(&row.encode()).unwrap().0, row);
        }
    }

    #[test]
    fn a_rule_is_kept_with_or_without_its_debit() {
        let debit = RuleDebit {
            payer: Uuid::max(),
            amount: Money(7),
        };
        for rule_debit in [None, Some(debit)] {
            let row = Row {
                rule: "small",
                rule_debit,
                ..row("tool")
            };
            assert_eq!(Row::decode(&row.encode()).unwrap().0, row);
        }
    }

    #[test]
    fn a_user_and_a_token_are_each_kept_without_the_other() {
        let id = Uuid::from_u128(7);
        for (user, token) in [
            (Some(UserId(id)), None),
            (None, Some(id)),
            (Some(UserId(id)), Some(Uuid::max())),
        ] {
            let row = Row {
                user,
                token,
                ..row("a")
            };
            assert_eq!(Row::decode(&row.encode()).unwrap().0, row);
        }
    }

    #[test]
    fn a_long_name_is_cut_between_characters() {
        assert_eq!(
            decode_all(&spool(&[&"€".repeat(100)]), true).rows[0].tool,
            "€".repeat(42)
        );
    }
}
