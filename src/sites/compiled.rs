//! The bodies of a site's config endpoint.
//!
//! Nothing is cached by path, because a visitor can send endless different paths. A response is the concatenation of
//! those fragments of one buffer whose patterns match. Its ETag is folded from the fragments' tags, so a 304 reads no
//! byte of the body.

use std::ops::Range;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use serde::Serialize;
use serde_json::{Map, Value};
use uuid::Uuid;

use super::hints::{annotations, title};
use super::pattern::{MatchSet, PathPattern, Patterns};
use crate::config::Site;
use crate::http::gzip::{self, Gzipped};
use crate::http::{Body, Rope, Tag};
use crate::json::{self, Tape};

/// The most gzipped responses that a site caches. The cache also stops growing at the size of the site's buffer. Other
/// responses are sent uncompressed.
const MAX_GZIPPED: usize = 64;

pub struct CompiledSite {
    /// The JSON of the response with all tools: the opening, each tool, the text between the two lists, each form tool
    /// and the closing.
    buffer: Bytes,
    fragments: Box<[Fragment]>,
    patterns: Patterns,
    gzipped: ArcSwapOption<Vec<(Tag, Gzipped)>>,
}

struct Fragment {
    tag: Tag,
    /// The range in the site's buffer. The bytes of a tool or form tool start with a comma.
    bytes: Range<u32>,
    /// `None` for the text around the lists, which is in every response.
    pattern: Option<u16>,
}

/// The config response for one path. Its body is assembled only on demand.
pub struct ConfigResponse<'a> {
    site: &'a CompiledSite,
    matching: MatchSet,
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
struct SiteBuilder {
    buffer: Vec<u8>,
    fragments: Vec<Fragment>,
    patterns: Vec<PathPattern>,
}

impl SiteBuilder {
    fn push(&mut self, text: &[u8], pattern: Option<u16>) {
        let start = self.buffer.len() as u32;
        self.buffer.extend_from_slice(text);
        self.fragments.push(Fragment {
            tag: Tag::of(text),
            bytes: start..self.buffer.len() as u32,
            pattern,
        });
    }

    fn push_tool(&mut self, path: &str, served: &impl Serialize) {
        let Ok(parsed) = PathPattern::parse(path) else {
            return;
        };
        let pattern = self.pattern_index(parsed);
        let mut text = vec![b','];
        json::write(&mut text, served);
        self.push(&text, Some(pattern as u16));
    }

    /// Adds `pattern` unless an earlier tool has the same one.
    fn pattern_index(&mut self, pattern: PathPattern) -> usize {
        if let Some(index) = self.patterns.iter().position(|known| *known == pattern) {
            return index;
        }
        self.patterns.push(pattern);
        self.patterns.len() - 1
    }
}

impl CompiledSite {
    pub fn compile(site_id: Uuid, site: &Site) -> Self {
        // A tool keeps its id while it keeps its name.
        let id_of = |name: &str| Uuid::new_v5(&site_id, name.as_bytes());
        let mut builder = SiteBuilder::default();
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
            fragments: builder.fragments.into(),
            patterns: Patterns::new(&builder.patterns),
            gzipped: ArcSwapOption::empty(),
        }
    }

    /// Takes no lock, and allocates nothing.
    pub fn at(&self, path: &[u8]) -> ConfigResponse<'_> {
        let mut response = ConfigResponse {
            site: self,
            matching: self.patterns.matching(path),
            tag: Tag::default(),
            len: 0,
        };
        let mut tag = Tag::default();
        let mut len = 0;
        for (fragment_tag, bytes) in response.fragments() {
            tag = tag.then(fragment_tag);
            len += bytes.len();
        }
        response.tag = tag;
        response.len = len;
        response
    }

    /// A tool's `executeJs`, parsed back out of its fragment. Browsers cache the script permanently, so it is requested
    /// too rarely to be worth a second copy in memory.
    pub fn script(&self, tool_id: Uuid) -> Option<String> {
        let start = format!(r#",{{"id":"{tool_id}""#);
        let mut fragments = self
            .fragments
            .iter()
            .map(|fragment| &self.buffer[fragment.range()]);
        let fragment = fragments.find(|fragment| fragment.starts_with(start.as_bytes()))?;
        let mut scratch = Vec::new();
        let tool = Tape::parse(&fragment[1..], &mut scratch).ok()?;
        tool.root().get("executeJs")?.as_str().map(str::to_owned)
    }

    /// Whether another gzipped response may be cached.
    pub fn has_room(&self) -> bool {
        let cache = self.gzipped.load();
        let Some(cached) = cache.as_deref() else {
            return true;
        };
        if cached.len() >= MAX_GZIPPED {
            return false;
        }
        let size: usize = cached.iter().map(|(_, gzipped)| gzipped.size()).sum();
        size < self.buffer.len()
    }

    /// Caches the gzipped response whose ETag is `tag`.
    pub fn keep(&self, tag: Tag, gzipped: &Gzipped) {
        self.gzipped.rcu(|cache| {
            let cached = cache.as_deref().into_iter().flatten();
            let others = cached.filter(|(other, _)| *other != tag).cloned();
            Some(Arc::new(others.chain([(tag, gzipped.clone())]).collect()))
        });
    }
}

impl Fragment {
    fn range(&self) -> Range<usize> {
        self.bytes.start as usize..self.bytes.end as usize
    }
}

impl ConfigResponse<'_> {
    /// The tag and the range of each fragment in this response.
    fn fragments(&self) -> impl Iterator<Item = (Tag, Range<usize>)> {
        let fragments = self.site.fragments.iter();
        let fragments = fragments.filter(|fragment| {
            fragment
                .pattern
                .is_none_or(|pattern| self.matching.contains(pattern))
        });
        fragments.scan(false, |follows_tool, fragment| {
            let is_tool = fragment.pattern.is_some();
            let mut range = fragment.range();
            if is_tool && !*follows_tool {
                // The first tool of a list goes without its comma.
                range.start += 1;
            }
            *follows_tool = is_tool;
            Some((fragment.tag, range))
        })
    }

    pub fn is_large(&self) -> bool {
        self.len >= gzip::MIN_LEN
    }

    pub fn pieces(&self) -> Vec<Bytes> {
        Rope::slices(&self.site.buffer, self.fragments().map(|(_, bytes)| bytes))
    }

    /// A small body is copied, which is cheaper than sharing slices of the buffer.
    pub fn body(&self) -> Body {
        if self.is_large() {
            return Body::shared(&Rope::new(self.pieces()), Bytes::new());
        }
        let mut body = Vec::with_capacity(self.len);
        for (_, bytes) in self.fragments() {
            body.extend_from_slice(&self.site.buffer[bytes]);
        }
        body.into()
    }

    pub fn gzipped(&self) -> Option<Body> {
        let cache = self.site.gzipped.load();
        let (_, gzipped) = cache.as_deref()?.iter().find(|(tag, _)| *tag == self.tag)?;
        Some(gzipped.followed_by(&[]))
    }
}
