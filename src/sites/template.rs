//! A site's config as ready-made JSON, with blanks for the ids. Sites that have the same config share one template.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use super::hints::Labels;
use super::pattern::{PathPattern, Patterns};
use crate::config::{FormTool, Hints, RateLimit, Site};
use crate::json;

const OPENING: &str = r#"{"siteId":""#;
pub(super) const TOOL_START: &str = r#",{"id":""#;
const BEFORE_NAME: &str = r#"","name":""#;

pub struct SiteTemplate {
    /// The JSON of the response with all tools, in LZ4: the opening, each tool, the text between the two lists, each form
    /// tool and the closing.
    compressed: Box<[u8]>,
    pub(super) fragments: Box<[Fragment]>,
    pub(super) patterns: Patterns,
    pub rate: RateLimit,
    pub origins: Box<[Box<str>]>,
    pub has_analytics: bool,
    /// Of the tools and form tools. It is made when the first report arrives.
    names: OnceLock<HashSet<Box<[u8]>>>,
}

#[derive(Clone)]
pub(super) struct Fragment {
    /// The range in the JSON. The bytes of a tool or form tool start with a comma.
    bytes: Range<u32>,
    /// `None` for the text around the lists, which is in every response.
    pub pattern: Option<u16>,
}

impl Fragment {
    pub fn range(&self) -> Range<usize> {
        self.bytes.start as usize..self.bytes.end as usize
    }
}

/// A stored [`Site`]. What is served as it is stays unparsed, because start-up reads every site.
#[derive(Deserialize)]
struct StoredSite<'a> {
    poll_interval: u32,
    rate_limit: Option<RateLimit>,
    #[serde(default)]
    origins: Box<[Box<str>]>,
    analytics: Option<bool>,
    #[serde(borrow, default)]
    tools: Vec<StoredTool<'a>>,
    #[serde(default)]
    form_tools: Vec<FormTool>,
}

#[derive(Deserialize)]
struct StoredTool<'a> {
    name: &'a str,
    description: &'a RawValue,
    #[serde(borrow)]
    path: Cow<'a, str>,
    input_schema: &'a RawValue,
    #[serde(borrow)]
    execute_js: Option<&'a RawValue>,
    exposed_to: &'a RawValue,
    hints: Hints,
    enabled: bool,
}

/// `id` and `name` come first, which is how [`SiteTemplate::expand`] finds them.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ServedTool<'a> {
    id: Uuid,
    name: &'a str,
    description: &'a RawValue,
    input_schema: &'a RawValue,
    /// Without it, the snippet calls the gateway.
    #[serde(skip_serializing_if = "Option::is_none")]
    execute_js: Option<&'a RawValue>,
    exposed_to: &'a RawValue,
    title: &'a str,
    annotations: &'a RawValue,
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
    text: Vec<u8>,
    fragments: Vec<Fragment>,
    patterns: Vec<PathPattern>,
}

impl Builder {
    fn push(&mut self, pattern: Option<u16>, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.text.len();
        write(&mut self.text);
        self.fragments.push(Fragment {
            bytes: start as u32..self.text.len() as u32,
            pattern,
        });
    }

    fn push_text(&mut self, text: &str) {
        self.push(None, |out| out.extend_from_slice(text.as_bytes()));
    }

    fn push_tool(&mut self, path: &str, served: &impl Serialize) {
        let Ok(parsed) = PathPattern::parse(path) else {
            return;
        };
        let pattern = self.pattern_index(parsed);
        self.push(Some(pattern as u16), |out| {
            out.push(b',');
            json::write(out, served);
        });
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

impl SiteTemplate {
    /// `stored` is the JSON of a [`Site`] whose tools all have a description and a schema.
    pub(super) fn compile(stored: &str, labels: &Labels) -> serde_json::Result<Self> {
        let site: StoredSite<'_> = serde_json::from_str(stored)?;
        let blank = Uuid::nil();
        let mut builder = Builder::default();
        builder.text.reserve(2 * stored.len());
        builder.push_text(&format!(r#"{OPENING}{blank}","tools":["#));
        for tool in site.tools.iter().filter(|tool| tool.enabled) {
            let label = labels.of(tool.name, tool.hints)?;
            let served = ServedTool {
                id: blank,
                name: tool.name,
                description: tool.description,
                input_schema: tool.input_schema,
                execute_js: tool.execute_js,
                exposed_to: tool.exposed_to,
                title: &label.title,
                annotations: &label.annotations,
            };
            builder.push_tool(&tool.path, &served);
        }
        builder.push_text(r#"],"formTools":["#);
        for form in site.form_tools.iter().filter(|form| form.enabled) {
            let served = ServedForm {
                id: blank,
                name: &form.name,
                description: &form.description,
                selector: &form.selector,
                autosubmit: form.autosubmit,
                allow_sensitive: form.allow_sensitive,
            };
            builder.push_tool(&form.path, &served);
        }
        let has_analytics = site.analytics != Some(false);
        let analytics = if has_analytics {
            ""
        } else {
            r#","analytics":false"#
        };
        builder.push_text(&format!(
            r#"],"pollInterval":{}{analytics}}}"#,
            site.poll_interval
        ));
        Ok(Self {
            // Copied, because shrinking a buffer need not free its end.
            compressed: lz4_flex::block::compress(&builder.text).as_slice().into(),
            fragments: builder.fragments.as_slice().into(),
            patterns: Patterns::new(&builder.patterns),
            rate: Site::rate(site.rate_limit),
            origins: site.origins,
            has_analytics,
            names: OnceLock::new(),
        })
    }

    /// Whether it serves a tool or a form tool of that name, on any page.
    pub fn has_tool(&self, name: &str) -> bool {
        let names = self.names.get_or_init(|| {
            let text = self.expand(Uuid::nil(), |_| false);
            let tools = self
                .fragments
                .iter()
                .filter(|fragment| fragment.pattern.is_some());
            tools
                .map(|fragment| name_in(&text[fragment.range()]).into())
                .collect()
        });
        names.contains(name.as_bytes())
    }

    pub(super) fn text_len(&self) -> usize {
        self.fragments.last().map_or(0, |last| last.range().end)
    }

    /// The JSON for one site. Only the tools that are `wanted` get their ids.
    pub(super) fn expand(&self, site_id: Uuid, wanted: impl Fn(&Fragment) -> bool) -> Vec<u8> {
        #[expect(clippy::expect_used, reason = "`compile` has compressed it")]
        let mut text =
            lz4_flex::block::decompress(&self.compressed, self.text_len()).expect("a template");
        site_id
            .hyphenated()
            .encode_lower(&mut text[OPENING.len()..]);
        for fragment in &self.fragments {
            if fragment.pattern.is_none() || !wanted(fragment) {
                continue;
            }
            let tool = &mut text[fragment.range()];
            // A tool keeps its id while it keeps its name.
            let id = Uuid::new_v5(&site_id, name_in(tool));
            id.hyphenated().encode_lower(&mut tool[TOOL_START.len()..]);
        }
        text
    }
}

/// A name has no character that JSON escapes.
fn name_in(tool: &[u8]) -> &[u8] {
    let rest = &tool[TOOL_START.len() + Hyphenated::LENGTH + BEFORE_NAME.len()..];
    rest.split(|byte| *byte == b'"').next().unwrap_or_default()
}
