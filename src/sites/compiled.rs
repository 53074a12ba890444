//! The bodies of a site's config endpoint.
//!
//! Nothing is cached by path, because a visitor can send endless different paths. A response is the concatenation of
//! those fragments of the site's template whose patterns match. Its ETag is folded from the fragments' tags, so a 304
//! reads no byte of the body.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use super::hints::Labels;
use super::pattern::MatchSet;
use super::template::{Fragment, SiteTemplate, TOOL_START};
use crate::config::Digest;
use crate::http::gzip::{self, Gzipped};
use crate::http::{Body, Rope, Tag};
use crate::json::Tape;

/// The most gzipped responses that a site caches. The cache also stops growing at the size of the site's JSON. Other
/// responses are sent uncompressed.
const MAX_GZIPPED: usize = 64;
/// Sites keep their expanded JSON until all have this much. After that, a small one expands it for each 200.
const MAX_EXPANDED_BYTES: usize = 16 << 20;
const MAX_SMALL_SITE_LEN: usize = 16 << 10;

/// Compiles sites, and holds what they share.
#[derive(Default)]
pub struct SiteCompiler {
    /// By a digest of the stored config.
    templates: Mutex<HashMap<Digest, Weak<SiteTemplate>>>,
    labels: Labels,
    expanded_bytes: Arc<AtomicUsize>,
}

impl SiteCompiler {
    /// `stored` is the JSON of a [`crate::config::Site`].
    pub fn compile(&self, id: Uuid, stored: &str) -> serde_json::Result<CompiledSite> {
        Ok(CompiledSite {
            id,
            tags: OnceLock::new(),
            template: self.template(stored)?,
            expanded: OnceLock::new(),
            expanded_bytes: Arc::clone(&self.expanded_bytes),
            gzipped: ArcSwapOption::empty(),
        })
    }

    fn template(&self, stored: &str) -> serde_json::Result<Arc<SiteTemplate>> {
        let digest = Digest::of(stored);
        if let Some(template) = self.templates.lock().get(&digest).and_then(Weak::upgrade) {
            return Ok(template);
        }
        let template = Arc::new(SiteTemplate::compile(stored, &self.labels)?);
        let mut templates = self.templates.lock();
        if templates.len() == templates.capacity() {
            templates.retain(|_, template| template.strong_count() > 0);
            let live = templates.len();
            templates.reserve(live / 2);
        }
        templates.insert(digest, Arc::downgrade(&template));
        Ok(template)
    }
}

pub struct CompiledSite {
    pub id: Uuid,
    /// Of each fragment, with this site's ids. They are made at its first poll, so that start-up need not.
    tags: OnceLock<Box<[Tag]>>,
    pub template: Arc<SiteTemplate>,
    /// The template's JSON with this site's ids.
    expanded: OnceLock<Bytes>,
    /// Of all sites.
    expanded_bytes: Arc<AtomicUsize>,
    gzipped: ArcSwapOption<Vec<(Tag, Gzipped)>>,
}

impl Drop for CompiledSite {
    fn drop(&mut self) {
        let len = self.expanded.get().map_or(0, Bytes::len);
        self.expanded_bytes.fetch_sub(len, Relaxed);
    }
}

/// The config response for one path. Its body is assembled only on demand.
pub struct ConfigResponse<'a> {
    site: &'a CompiledSite,
    matching: MatchSet,
    pub tag: Tag,
    /// It counts a comma before the first tool of each list, which the body does not have.
    max_len: usize,
}

fn is_included(fragment: &Fragment, matching: &MatchSet) -> bool {
    fragment
        .pattern
        .is_none_or(|pattern| matching.contains(pattern))
}

impl CompiledSite {
    /// After the first time, it takes no lock and allocates nothing.
    pub fn at(&self, path: &[u8]) -> ConfigResponse<'_> {
        let matching = self.template.patterns.matching(path);
        let mut tag = Tag::default();
        let mut max_len = 0;
        for (fragment, fragment_tag) in self.template.fragments.iter().zip(self.tags()) {
            if is_included(fragment, &matching) {
                tag = tag.then(*fragment_tag);
                max_len += fragment.range().len();
            }
        }
        ConfigResponse {
            site: self,
            matching,
            tag,
            max_len,
        }
    }

    fn tags(&self) -> &[Tag] {
        self.tags.get_or_init(|| {
            let text = self.text(|_| true);
            let fragments = self.template.fragments.iter();
            fragments
                .map(|fragment| Tag::of(&text[fragment.range()]))
                .collect()
        })
    }

    /// The site's JSON, with the ids of at least the tools that are `wanted`.
    fn text(&self, wanted: impl Fn(&Fragment) -> bool) -> Cow<'_, Bytes> {
        let len = self.template.text_len();
        let has_room = || self.expanded_bytes.load(Relaxed) < MAX_EXPANDED_BYTES;
        if self.expanded.get().is_none() && len <= MAX_SMALL_SITE_LEN && !has_room() {
            return Cow::Owned(self.template.expand(self.id, wanted).into());
        }
        Cow::Borrowed(self.expanded.get_or_init(|| {
            self.expanded_bytes.fetch_add(len, Relaxed);
            self.template.expand(self.id, |_| true).into()
        }))
    }

    /// A tool's `executeJs`, parsed back out of its fragment. Browsers cache the script permanently, so it is requested
    /// too rarely to be worth a second copy in memory.
    pub fn script(&self, tool_id: Uuid) -> Option<String> {
        let start = format!("{TOOL_START}{tool_id}");
        let text = self.text(|_| true);
        let fragments = self.template.fragments.iter();
        let mut fragments = fragments.map(|fragment| &text[fragment.range()]);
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
        size < self.template.text_len()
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

impl ConfigResponse<'_> {
    fn includes(&self, fragment: &Fragment) -> bool {
        is_included(fragment, &self.matching)
    }

    /// The range of each fragment in this response.
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let fragments = self.site.template.fragments.iter();
        let fragments = fragments.filter(|fragment| self.includes(fragment));
        fragments.scan(false, |follows_tool, fragment| {
            let is_tool = fragment.pattern.is_some();
            let mut range = fragment.range();
            if is_tool && !*follows_tool {
                // The first tool of a list goes without its comma.
                range.start += 1;
            }
            *follows_tool = is_tool;
            Some(range)
        })
    }

    pub fn is_large(&self) -> bool {
        self.max_len >= gzip::MIN_LEN
    }

    pub fn pieces(&self) -> Vec<Bytes> {
        let text = self.site.text(|fragment| self.includes(fragment));
        Rope::slices(&text, self.ranges())
    }

    /// A small body is copied, which is cheaper than sharing slices.
    pub fn body(&self) -> Body {
        if self.is_large() {
            return Body::shared(&Rope::new(self.pieces()), Bytes::new());
        }
        let text = self.site.text(|fragment| self.includes(fragment));
        let mut body = Vec::with_capacity(self.max_len);
        for range in self.ranges() {
            body.extend_from_slice(&text[range]);
        }
        body.into()
    }

    pub fn gzipped(&self) -> Option<Body> {
        let cache = self.site.gzipped.load();
        let (_, gzipped) = cache.as_deref()?.iter().find(|(tag, _)| *tag == self.tag)?;
        Some(gzipped.followed_by(&[]))
    }
}

#[cfg(test)]
mod tests {
    use bytes::Buf;
    use serde_json::{Value, json};

    use super::*;
    use crate::config::{Reader, Site};

    fn stored(description: &str) -> String {
        let tool = |name, path| json!({"name": name, "description": description, "execute_js": "return \"é\"", "path": path});
        let form = json!({"name": "send", "description": "Send", "selector": "form"});
        let site = json!({"tools": [tool("getA", "/a"), tool("getB", "/b")], "form_tools": [form]});
        serde_json::to_string(&Reader::read::<Site>(&site, "").0.unwrap()).unwrap()
    }

    fn body(site: &CompiledSite, path: &str) -> Value {
        serde_json::from_reader(site.at(path.as_bytes()).body().reader()).unwrap()
    }

    #[test]
    fn sites_that_share_a_template_have_their_own_ids_and_tags() {
        let compiler = SiteCompiler::default();
        let ids = [1, 2].map(Uuid::from_u128);
        let sites = ids.map(|id| compiler.compile(id, &stored("a \"b\"")).unwrap());
        assert!(Arc::ptr_eq(&sites[0].template, &sites[1].template));
        assert_ne!(sites[0].at(b"/b").tag, sites[1].at(b"/b").tag);
        for (site, id) in sites.iter().zip(ids) {
            let body = body(site, "/b");
            let tool_id = Uuid::new_v5(&id, b"getB");
            assert_eq!(body["siteId"], json!(id));
            assert_eq!(body["tools"][0]["id"], json!(tool_id));
            assert_eq!(body["tools"][0]["description"], "a \"b\"");
            assert_eq!(
                body["formTools"][0]["id"],
                json!(Uuid::new_v5(&id, b"send"))
            );
            assert_eq!(site.script(tool_id).unwrap(), "return \"é\"");
        }
    }

    #[test]
    fn a_small_site_is_served_alike_when_there_is_no_room_to_keep_its_json() {
        let compiler = SiteCompiler::default();
        for description in ["short".to_owned(), "long".repeat(1_500)] {
            let compile = || {
                compiler
                    .compile(Uuid::max(), &stored(&description))
                    .unwrap()
            };
            let expected = body(&compile(), "/b");
            assert_eq!(compiler.expanded_bytes.swap(MAX_EXPANDED_BYTES, Relaxed), 0);
            let site = compile();
            assert_eq!(body(&site, "/b"), expected);
            assert!(site.expanded.get().is_none());
            compiler.expanded_bytes.store(0, Relaxed);
        }
    }

    #[test]
    fn the_templates_of_edited_sites_are_forgotten() {
        let compiler = SiteCompiler::default();
        for edit in 0..100 {
            compiler
                .compile(Uuid::nil(), &stored(&edit.to_string()))
                .unwrap();
        }
        assert!(compiler.templates.lock().len() < 10);
    }
}
