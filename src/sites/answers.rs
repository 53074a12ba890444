//! The bodies of a site's config endpoint.
//!
//! An answer is keyed by the set of patterns that match, never by the path, which a visitor can vary without end.
//! Every answer is a rope over one buffer, so a tool's bytes exist once however many answers hold them.

use std::ops::Range;
use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::HeaderValue;
use serde_json::{Value, json};
use smallvec::SmallVec;
use uuid::Uuid;

use super::hints::{annotations, title};
use super::pattern::{PathPattern, pathname};
use crate::config::Site;
use crate::http::{Rope, etag_of};
use crate::json::{self, Tape};

/// Patterns can overlap in more ways than is worth remembering. Past this, an answer is put together each time.
const MAX_REMEMBERED: usize = 2_048;

pub struct Answer {
    patterns: Box<[u16]>,
    pub etag: HeaderValue,
    pub body: Rope,
}

pub struct Answers {
    /// The head, each tool, the middle, each form tool and the end. Every entry starts with a comma.
    buffer: Bytes,
    frame: [Range<usize>; 3],
    tools: Box<[Entry]>,
    forms: Box<[Entry]>,
    patterns: Box<[PathPattern]>,
    /// Sorted by `patterns`.
    remembered: ArcSwap<Vec<Arc<Answer>>>,
}

struct Entry {
    id: Uuid,
    pattern: u16,
    bytes: Range<usize>,
}

#[derive(Default)]
struct Builder {
    buffer: Vec<u8>,
    patterns: Vec<PathPattern>,
}

impl Builder {
    fn text(&mut self, text: &str) -> Range<usize> {
        self.buffer.extend_from_slice(text.as_bytes());
        self.buffer.len() - text.len()..self.buffer.len()
    }

    fn entry(&mut self, id: Uuid, path: &str, value: &Value) -> Option<Entry> {
        let parsed = PathPattern::parse(path).ok()?;
        let pattern = self.patterns.iter().position(|known| *known == parsed).unwrap_or_else(|| {
            self.patterns.push(parsed);
            self.patterns.len() - 1
        });
        let start = self.text(",").start;
        json::write(&mut self.buffer, value);
        Some(Entry { id, pattern: pattern.try_into().ok()?, bytes: start..self.buffer.len() })
    }
}

impl Answers {
    pub fn compile(site_id: Uuid, site: &Site) -> Self {
        // A tool keeps its id while it keeps its name.
        let id_of = |name: &str| Uuid::new_v5(&site_id, name.as_bytes());
        let mut builder = Builder::default();
        let head = builder.text(&format!(r#"{{"siteId":"{site_id}","tools":["#));
        let tools = site.tools.iter().filter(|tool| tool.enabled).filter_map(|tool| {
            let id = id_of(&tool.name);
            let value = json!({
                "id": id, "name": tool.name, "description": tool.description, "inputSchema": tool.input_schema,
                "executeJs": tool.execute_js, "exposedTo": tool.exposed_to, "title": title(&tool.name),
                "annotations": annotations(&tool.name, tool.hints),
            });
            builder.entry(id, &tool.path, &value)
        });
        let tools = tools.collect();
        let middle = builder.text(r#"],"formTools":["#);
        let forms = site.form_tools.iter().filter(|form| form.enabled).filter_map(|form| {
            let id = id_of(&form.name);
            let value = json!({
                "id": id, "name": form.name, "description": form.description, "selector": form.selector,
                "autosubmit": form.autosubmit,
            });
            builder.entry(id, &form.path, &value)
        });
        let forms = forms.collect();
        let end = builder.text(&format!(r#"],"pollInterval":{}}}"#, site.poll_interval));
        let answers = Self {
            buffer: builder.buffer.into_boxed_slice().into(),
            frame: [head, middle, end],
            tools,
            forms,
            patterns: builder.patterns.into(),
            remembered: ArcSwap::default(),
        };
        answers.with_answer(b"/", |_| ());
        answers
    }

    /// Lends the answer for `path`. Once a set of patterns has been seen, this takes no lock and allocates nothing.
    pub fn with_answer<T>(&self, path: &[u8], read: impl FnOnce(&Answer) -> T) -> T {
        let path = pathname(path);
        let matching: SmallVec<[u16; 32]> =
            (0..).zip(&self.patterns).filter(|(_, pattern)| pattern.matches(path)).map(|(index, _)| index).collect();
        let place = |known: &[Arc<Answer>]| known.binary_search_by(|answer| answer.patterns[..].cmp(&matching));
        let known = self.remembered.load();
        if let Ok(found) = place(&known) {
            return read(&known[found]);
        }
        let answer = Arc::new(self.assemble(&matching));
        if known.len() < MAX_REMEMBERED {
            self.remembered.rcu(|known| {
                let mut known = Vec::clone(known);
                if let Err(at) = place(&known) {
                    known.insert(at, Arc::clone(&answer));
                }
                known
            });
        }
        read(&answer)
    }

    fn assemble(&self, patterns: &[u16]) -> Answer {
        let listed = |entries: &[Entry]| -> Vec<Range<usize>> {
            let entries = entries.iter().filter(|entry| patterns.contains(&entry.pattern)).enumerate();
            entries.map(|(index, entry)| entry.bytes.start + usize::from(index == 0)..entry.bytes.end).collect()
        };
        let [head, middle, end] = self.frame.clone();
        let ranges = [head].into_iter().chain(listed(&self.tools)).chain([middle]).chain(listed(&self.forms));
        let body = Rope::new(Rope::slices(&self.buffer, ranges.chain([end])));
        Answer { patterns: patterns.into(), etag: etag_of(body.pieces()), body }
    }

    /// A tool's `executeJs`, read back from its entry: browsers cache it for good, so it is not worth a second copy.
    pub fn script(&self, tool_id: Uuid) -> Option<String> {
        let entry = &self.tools.iter().find(|tool| tool.id == tool_id)?.bytes;
        let mut scratch = Vec::new();
        let tape = Tape::parse(&self.buffer[entry.start + 1..entry.end], &mut scratch).ok()?;
        tape.root().get("executeJs")?.as_str().map(str::to_owned)
    }
}
