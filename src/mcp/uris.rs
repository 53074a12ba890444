//! Marks a server's resource URIs with its slug, so that those of two servers cannot collide.
//!
//! The mark is a literal prefix, so a URI template stays valid, and a client that fills one in gets a marked URI.

use std::sync::Arc;

use serde_json::Value;

const MARK: &str = "toolgate://";
/// Hosts know an App's page by its scheme.
const PAGE_SCHEME: &str = "ui://";
const PAGE_MARK: &str = "ui://toolgate/";

#[derive(Debug, Clone)]
pub struct Uris {
    pub slug: Arc<str>,
    /// A server with no prefix keeps its URIs too, except those that look marked.
    pub is_prefixed: bool,
}

impl Uris {
    pub fn for_client(&self, uri: &str) -> String {
        if !self.is_prefixed && Self::unmark(uri).is_none() {
            return uri.to_owned();
        }
        match uri.strip_prefix(PAGE_SCHEME) {
            Some(rest) => format!("{PAGE_MARK}{}/{rest}", self.slug),
            None => format!("{MARK}{}/{uri}", self.slug),
        }
    }

    /// The server's own URI, or `None` if `uri` is not one of this server's.
    pub fn for_server(&self, uri: &str) -> Option<String> {
        match Self::unmark(uri) {
            Some((slug, own)) => (slug == &*self.slug).then_some(own),
            None => (!self.is_prefixed).then(|| uri.to_owned()),
        }
    }

    fn unmark(uri: &str) -> Option<(&str, String)> {
        if let Some(rest) = uri.strip_prefix(PAGE_MARK) {
            let (slug, own) = rest.split_once('/')?;
            return Some((slug, format!("{PAGE_SCHEME}{own}")));
        }
        let (slug, own) = uri.strip_prefix(MARK)?.split_once('/')?;
        Some((slug, own.to_owned()))
    }

    pub fn mark(&self, owner: &mut Value, key: &str) {
        if let Some(Value::String(uri)) = owner.get_mut(key) {
            *uri = self.for_client(uri);
        }
    }

    /// In the result of a call, a prompt or a read. A link to the web stays, because a client can fetch that by itself.
    pub fn mark_result(&self, result: &mut Value) {
        for contents in items(result, "contents") {
            self.mark(contents, "uri");
        }
        for block in items(result, "content") {
            self.mark_block(block);
        }
        for block in items(result, "messages").filter_map(|message| message.get_mut("content")) {
            self.mark_block(block);
        }
    }

    fn mark_block(&self, block: &mut Value) {
        let uri = block["uri"].as_str().unwrap_or_default();
        if !uri.starts_with("https://") && !uri.starts_with("http://") {
            self.mark(block, "uri");
        }
        if let Some(resource) = block.get_mut("resource") {
            self.mark(resource, "uri");
        }
    }
}

fn items<'a>(owner: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    owner
        .get_mut(key)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
}
