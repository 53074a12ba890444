//! The bodies of a site's config endpoint.
//!
//! Nothing is kept for a path, which a visitor can vary without end. An answer is those entries of one buffer whose
//! patterns match, and its ETag is folded from theirs, so a 304 reads no byte of the body.

use std::ops::Range;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use serde::Serialize;
use serde_json::{Map, Value};
use uuid::Uuid;

use super::hints::{annotations, title};
use super::pattern::{Matching, PathPattern, Patterns};
use crate::config::Site;
use crate::http::gzip::{self, Gzipped};
use crate::http::{Body, Rope, Tag};
use crate::json::{self, Tape};

/// Together they are also no larger than the site's buffer. Further answers are sent plain.
const MAX_GZIPPED: usize = 64;

pub struct CompiledSite {
    /// The head, each tool, the middle, each form tool and the end.
    buffer: Bytes,
    entries: Box<[Entry]>,
    patterns: Patterns,
    gzipped: ArcSwapOption<Vec<(Tag, Gzipped)>>,
}

struct Entry {
    tag: Tag,
    /// A tool's or a form tool's start with a comma.
    bytes: Range<u32>,
    /// `None` for the text around the lists, which is in every answer.
    pattern: Option<u16>,
}

pub struct Answer<'a> {
    answers: &'a CompiledSite,
    matching: Matching,
    pub tag: Tag,
    len: usize,
}

/// `id` comes first, which is how [`CompiledSite::script`] finds a tool.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ServedTool<'a> {
    id: Uuid,
    name: &'a str,
    description: &'a str,
    input_schema: &'a Value,
    execute_js: &'a str,
    exposed_to: &'a [String],
    title: String,
    annotations: Map<String, Value>,
}

#[derive(Serialize)]
struct ServedForm<'a> {
    id: Uuid,
    name: &'a str,
    description: &'a str,
    selector: &'a str,
    autosubmit: bool,
    #[serde(rename = "allowSensitive", skip_serializing_if = "std::ops::Not::not")]
    allow_sensitive: bool,
}

#[derive(Default)]
struct Builder {
    buffer: Vec<u8>,
    entries: Vec<Entry>,
    patterns: Vec<PathPattern>,
}

impl Builder {
    fn push(&mut self, text: &[u8], pattern: Option<u16>) {
        let start = self.buffer.len() as u32;
        self.buffer.extend_from_slice(text);
        self.entries.push(Entry {
            tag: Tag::of(text),
            bytes: start..self.buffer.len() as u32,
            pattern,
        });
    }

    fn push_tool(&mut self, path: &str, served: &impl Serialize) {
        let Ok(parsed) = PathPattern::parse(path) else {
            return;
        };
        let pattern = self
            .patterns
            .iter()
            .position(|known| *known == parsed)
            .unwrap_or_else(|| {
                self.patterns.push(parsed);
                self.patterns.len() - 1
            });
        let mut text = vec![b','];
        json::write(&mut text, served);
        self.push(&text, Some(pattern as u16));
    }
}

impl CompiledSite {
    pub fn compile(site_id: Uuid, site: &Site) -> Self {
        // A tool keeps its id while it keeps its name.
        let id_of = |name: &str| Uuid::new_v5(&site_id, name.as_bytes());
        let mut builder = Builder::default();
        builder.push(
            format!(r#"{{"siteId":"{site_id}","tools":["#).as_bytes(),
            None,
        );
        for tool in site.tools.iter().filter(|tool| tool.enabled) {
            let served = ServedTool {
                id: id_of(&tool.name),
                name: &tool.name,
                description: &tool.description,
                input_schema: &tool.input_schema,
                execute_js: &tool.execute_js,
                exposed_to: &tool.exposed_to,
                title: title(&tool.name),
                annotations: annotations(&tool.name, tool.hints),
            };
            builder.push_tool(&tool.path, &served);
        }
        builder.push(br#"],"formTools":["#, None);
        for form in site.form_tools.iter().filter(|form| form.enabled) {
            let served = ServedForm {
                id: id_of(&form.name),
                name: &form.name,
                description: &form.description,
                selector: &form.selector,
                autosubmit: form.autosubmit,
                allow_sensitive: form.allow_sensitive,
            };
            builder.push_tool(&form.path, &served);
        }
        builder.push(
            format!(r#"],"pollInterval":{}}}"#, site.poll_interval).as_bytes(),
            None,
        );
        Self {
            buffer: Bytes::copy_from_slice(&builder.buffer),
            entries: builder.entries.into(),
            patterns: Patterns::new(&builder.patterns),
            gzipped: ArcSwapOption::empty(),
        }
    }

    /// Takes no lock, and allocates nothing.
    pub fn at(&self, path: &[u8]) -> Answer<'_> {
        let mut answer = Answer {
            answers: self,
            matching: self.patterns.matching(path),
            tag: Tag::default(),
            len: 0,
        };
        let sums = (answer.tag, 0);
        (answer.tag, answer.len) = answer.parts().fold(sums, |(tag, len), (part, bytes)| {
            (tag.then(part), len + bytes.len())
        });
        answer
    }

    /// A tool's `executeJs`, read back from its entry: browsers cache it for good, so it is not worth a second copy.
    pub fn script(&self, tool_id: Uuid) -> Option<String> {
        let start = format!(r#",{{"id":"{tool_id}""#);
        let mut entries = self.entries.iter().map(|entry| &self.buffer[entry.range()]);
        let (entry, mut scratch) = (
            entries.find(|entry| entry.starts_with(start.as_bytes()))?,
            Vec::new(),
        );
        Tape::parse(&entry[1..], &mut scratch)
            .ok()?
            .root()
            .get("executeJs")?
            .as_str()
            .map(str::to_owned)
    }

    /// Whether another answer may be kept compressed.
    pub fn has_room(&self) -> bool {
        let size = |kept: &[(Tag, Gzipped)]| {
            kept.iter()
                .map(|(_, gzipped)| gzipped.size())
                .sum::<usize>()
        };
        self.gzipped
            .load()
            .as_deref()
            .is_none_or(|kept| kept.len() < MAX_GZIPPED && size(kept) < self.buffer.len())
    }

    pub fn keep(&self, tag: Tag, gzipped: &Gzipped) {
        self.gzipped.rcu(|kept| {
            let others = kept
                .as_deref()
                .into_iter()
                .flatten()
                .filter(|(other, _)| *other != tag)
                .cloned();
            Some(Arc::new(others.chain([(tag, gzipped.clone())]).collect()))
        });
    }
}

impl Entry {
    fn range(&self) -> Range<usize> {
        self.bytes.start as usize..self.bytes.end as usize
    }
}

impl Answer<'_> {
    fn parts(&self) -> impl Iterator<Item = (Tag, Range<usize>)> {
        let entries = self.answers.entries.iter();
        let entries = entries.filter(|entry| {
            entry
                .pattern
                .is_none_or(|pattern| self.matching.has(pattern))
        });
        entries.scan(false, |follows_tool, entry| {
            let (is_tool, Range { start, end }) = (entry.pattern.is_some(), entry.range());
            let opens_list = !std::mem::replace(follows_tool, is_tool) && is_tool;
            Some((entry.tag, start + usize::from(opens_list)..end))
        })
    }

    pub fn is_large(&self) -> bool {
        self.len >= gzip::MIN_LEN
    }

    pub fn pieces(&self) -> Vec<Bytes> {
        Rope::slices(&self.answers.buffer, self.parts().map(|(_, bytes)| bytes))
    }

    /// To copy a small one is cheaper than to share it.
    pub fn body(&self) -> Body {
        if self.is_large() {
            return Body::shared(&Rope::new(self.pieces()), Bytes::new());
        }
        let mut body = Vec::with_capacity(self.len);
        self.parts()
            .for_each(|(_, bytes)| body.extend_from_slice(&self.answers.buffer[bytes]));
        body.into()
    }

    pub fn gzipped(&self) -> Option<Body> {
        let kept = self.answers.gzipped.load();
        kept.as_deref()?
            .iter()
            .find(|(tag, _)| *tag == self.tag)
            .map(|(_, gzipped)| gzipped.followed_by(&[]))
    }
}
