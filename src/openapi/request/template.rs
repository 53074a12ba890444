//! Parses and expands a path key such as `/users/{id}`, which may also have a query or a fragment.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// Characters that must be percent-encoded in a URL. The spec's own `%` and `/` are kept.
const ILLEGAL: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');

#[derive(Debug, Default)]
pub struct Template {
    /// Literal text, and after it an index into `names`.
    pieces: Vec<(String, Option<usize>)>,
    /// The distinct placeholders of the path.
    pub names: Vec<String>,
    /// The query's literal pairs, encoded.
    pub query: String,
    /// Query pairs written as `name={placeholder}`.
    pub query_names: Vec<(String, String)>,
}

impl Template {
    pub fn parse(key: &str) -> Result<Self, String> {
        let literal = |text| utf8_percent_encode(text, ILLEGAL).to_string();
        // A fragment only tells two operations on one path apart.
        let key = key.split('#').next().unwrap_or_default().trim();
        let (path, query) = key.split_once('?').unwrap_or((key, ""));
        let mut template = Self::default();
        if !path.starts_with('/') {
            template.pieces.push(("/".to_owned(), None));
        }
        let mut rest = path;
        while let Some((before, after)) = rest.split_once('{') {
            let (name, after) = after
                .split_once('}')
                .ok_or("its path has a `{` that is not closed")?;
            let index = template.intern_name(name);
            template.pieces.push((literal(before), Some(index)));
            rest = after;
        }
        template.pieces.push((literal(rest), None));

        let mut fixed = Vec::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let with_placeholder = pair
                .strip_suffix('}')
                .and_then(|pair| pair.split_once("={"));
            match with_placeholder {
                Some((name, placeholder)) => template
                    .query_names
                    .push((name.to_owned(), placeholder.to_owned())),
                None => fixed.push(literal(pair)),
            }
        }
        Ok(Self {
            query: fixed.join("&"),
            ..template
        })
    }

    /// The index of `name` in `names`, to which it is added if it is new.
    fn intern_name(&mut self, name: &str) -> usize {
        if let Some(index) = self.names.iter().position(|known| known == name) {
            return index;
        }
        self.names.push(name.to_owned());
        self.names.len() - 1
    }

    /// Appends the path. `fill` appends the value of the placeholder with the given index in `names`.
    pub fn expand(
        &self,
        out: &mut String,
        mut fill: impl FnMut(usize, &mut String) -> Result<(), String>,
    ) -> Result<(), String> {
        for (literal, index) in &self.pieces {
            out.push_str(literal);
            if let Some(index) = index {
                fill(*index, out)?;
            }
        }
        Ok(())
    }
}
