//! Finds a document's operations, and reads each alike whether it is Swagger 2.0 or OpenAPI 3.

use std::collections::HashMap;

use http::Method;
use serde_json::Value;

use super::description::plain;
use super::document::{Document, items, members};
use super::request::{Location, Style};

const MAX_TOOL_DESCRIPTION_LEN: usize = 2_000;
const PLACES: [&str; 6] = ["path", "query", "header", "cookie", "body", "formData"];
const MAX_PARAMETERS: usize = 2_000;

pub struct RawOperation<'d> {
    pub method: Method,
    pub path: &'d str,
    pub id: Option<&'d str>,
    pub item: &'d Value,
    pub operation: &'d Value,
}

pub struct Parameter<'d> {
    pub name: &'d str,
    /// `path`, `query`, `header` or `cookie`, and in Swagger also `body` or `formData`.
    pub place: &'d str,
    pub object: &'d Value,
}

/// The operations, and each path that could not be read with the reason.
pub fn operations<'d>(document: &Document<'d>) -> (Vec<RawOperation<'d>>, Vec<(String, String)>) {
    const METHODS: [&str; 9] = [
        "GET", "PUT", "POST", "DELETE", "OPTIONS", "HEAD", "PATCH", "TRACE", "QUERY",
    ];
    let (mut found, mut unreadable) = (Vec::new(), Vec::new());
    let paths = document
        .follow(&document.root["paths"])
        .unwrap_or(&document.root["paths"]);
    for (path, item) in members(paths).filter(|(path, _)| !path.starts_with("x-")) {
        let item = match document.follow(item) {
            Ok(item) if path != "$ref" => item,
            Ok(_) => {
                unreadable.push((
                    "paths".to_owned(),
                    "`paths` refers to a URL or a file, which is never opened".into(),
                ));
                continue;
            }
            Err(reason) => {
                unreadable.push((path.to_owned(), reason));
                continue;
            }
        };
        for (key, operation) in members(item) {
            let method = METHODS
                .iter()
                .find(|method| method.eq_ignore_ascii_case(key));
            let Some(method) = method.and_then(|method| method.parse::<Method>().ok()) else {
                continue;
            };
            match document.follow(operation) {
                Ok(operation) if operation.is_object() => {
                    found.push(RawOperation {
                        method,
                        path,
                        id: operation["operationId"].as_str(),
                        item,
                        operation,
                    });
                }
                Ok(_) => unreadable.push((
                    format!("{method} {path}"),
                    "the operation is not a mapping".into(),
                )),
                Err(reason) => unreadable.push((format!("{method} {path}"), reason)),
            }
        }
    }
    (found, unreadable)
}

impl<'d> RawOperation<'d> {
    pub fn route(&self) -> String {
        format!("{} {}", self.method, self.path)
    }

    /// Those of the path item too. Where both declare one, the operation's wins.
    pub fn parameters(&self, document: &Document<'d>) -> Result<Vec<Parameter<'d>>, String> {
        let mut parameters = Vec::new();
        let mut places = HashMap::new();
        for (index, object) in items(&self.item["parameters"])
            .iter()
            .chain(items(&self.operation["parameters"]))
            .enumerate()
        {
            if index == MAX_PARAMETERS {
                return Err(format!("it has more than {MAX_PARAMETERS} parameters"));
            }
            let object = document.follow(object)?;
            let place = object["in"]
                .as_str()
                .ok_or("a parameter has no `in`")?
                .trim();
            let place = PLACES
                .into_iter()
                .find(|known| known.eq_ignore_ascii_case(place))
                .unwrap_or(place);
            let name = object["name"]
                .as_str()
                .filter(|name| (1..=1_000).contains(&name.len()));
            let name = name
                .or((place == "body").then_some("body"))
                .ok_or("a parameter has no `name`")?;
            let key = (
                place,
                if place == "header" {
                    name.to_ascii_lowercase()
                } else {
                    name.to_owned()
                },
            );
            match *places.entry(key).or_insert(parameters.len()) {
                at if at < parameters.len() => {
                    parameters[at] = Parameter {
                        name,
                        place,
                        object,
                    }
                }
                _ => parameters.push(Parameter {
                    name,
                    place,
                    object,
                }),
            }
        }
        Ok(parameters)
    }

    pub fn summary(&self) -> String {
        plain(self.prose("summary"), 200)
    }

    pub fn description(&self) -> String {
        let summary = plain(self.prose("summary"), MAX_TOOL_DESCRIPTION_LEN / 2);
        let details = plain(
            self.prose("description"),
            MAX_TOOL_DESCRIPTION_LEN - summary.len(),
        );
        let text = match (summary.trim_end_matches('.'), details.is_empty()) {
            ("", true) => self.route(),
            (_, true) => summary,
            (lead, _) if details.starts_with(lead) => details,
            _ => format!("{summary}\n{details}"),
        };
        let notice = if self.operation["deprecated"] == true {
            "Deprecated. "
        } else {
            ""
        };
        crate::json::truncate(&format!("{notice}{text}"), MAX_TOOL_DESCRIPTION_LEN).into_owned()
    }

    fn prose(&self, key: &str) -> &'d str {
        self.operation[key]
            .as_str()
            .or_else(|| self.item[key].as_str())
            .unwrap_or_default()
    }

    /// Swagger's `consumes` or `produces`.
    pub fn media_list(&self, document: &Document<'d>, key: &str) -> Vec<&'d str> {
        items(self.operation.get(key).unwrap_or(&document.root[key]))
            .iter()
            .filter_map(Value::as_str)
            .collect()
    }

    /// The media types of its successful answers.
    pub fn produces(&self, document: &Document<'d>) -> Vec<&'d str> {
        let successes =
            members(&self.operation["responses"]).filter(|(status, _)| status.starts_with('2'));
        let successes = successes.filter_map(|(_, response)| document.follow(response).ok());
        let declared = successes
            .flat_map(|response| members(&response["content"]))
            .map(|(media_type, _)| media_type);
        declared
            .chain(self.media_list(document, "produces"))
            .collect()
    }
}

impl<'d> Parameter<'d> {
    /// In Swagger a parameter is its own schema.
    pub fn schema(&self) -> &'d Value {
        let in_content = members(&self.object["content"])
            .next()
            .map(|(_, media)| &media["schema"]);
        self.object
            .get("schema")
            .or(in_content)
            .unwrap_or(self.object)
    }

    pub fn is_required(&self) -> bool {
        super::document::is_true(&self.object["required"])
    }

    pub fn style(&self, location: Location, is_swagger: bool) -> Style {
        if members(&self.object["content"]).any(|(media_type, _)| media_type.contains("json")) {
            return Style::Json;
        }
        if !is_swagger {
            return Style::declared(self.object, location);
        }
        match self.object["collectionFormat"].as_str() {
            Some("multi") => Style::Form { explode: true },
            Some("ssv") => Style::Delimited(b' '),
            Some("tsv") => Style::Delimited(b'\t'),
            Some("pipes") => Style::Delimited(b'|'),
            _ => Style::Form { explode: false },
        }
    }
}
