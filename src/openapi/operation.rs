//! Finds a document's operations, and hides the differences between Swagger 2.0 and OpenAPI 3.

use std::collections::HashMap;

use http::Method;
use serde_json::Value;

use super::description::to_plain_text;
use super::document::{Document, items, members};
use super::request::{Location, Style};

const MAX_TOOL_DESCRIPTION_LEN: usize = 2_000;
const LOCATIONS: [&str; 6] = ["path", "query", "header", "cookie", "body", "formData"];
const MAX_PARAMETERS: usize = 2_000;

pub struct RawOperation<'d> {
    pub method: Method,
    pub path: &'d str,
    pub id: Option<&'d str>,
    /// The path item, whose fields apply to all of its operations.
    pub item: &'d Value,
    pub operation: &'d Value,
}

pub struct Parameter<'d> {
    pub name: &'d str,
    /// `path`, `query`, `header` or `cookie`, and in Swagger also `body` or `formData`.
    pub location: &'d str,
    pub object: &'d Value,
}

/// Returns the operations, and each path or route that could not be read with the reason.
pub fn operations<'d>(document: &Document<'d>) -> (Vec<RawOperation<'d>>, Vec<(String, String)>) {
    const METHODS: [&str; 9] = [
        "GET", "PUT", "POST", "DELETE", "OPTIONS", "HEAD", "PATCH", "TRACE", "QUERY",
    ];
    let mut found = Vec::new();
    let mut unreadable = Vec::new();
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

    /// The parameters of the path item and of the operation. Where both declare one, the operation's wins.
    pub fn parameters(&self, document: &Document<'d>) -> Result<Vec<Parameter<'d>>, String> {
        let mut parameters = Vec::new();
        let mut indices = HashMap::new();
        let objects = items(&self.item["parameters"])
            .iter()
            .chain(items(&self.operation["parameters"]));
        for (count, object) in objects.enumerate() {
            if count == MAX_PARAMETERS {
                return Err(format!("it has more than {MAX_PARAMETERS} parameters"));
            }
            let parameter = Parameter::read(document.follow(object)?)?;
            let index = *indices
                .entry(parameter.identity())
                .or_insert(parameters.len());
            if index < parameters.len() {
                parameters[index] = parameter;
            } else {
                parameters.push(parameter);
            }
        }
        Ok(parameters)
    }

    pub fn summary(&self) -> String {
        to_plain_text(self.text_field("summary"), 200)
    }

    pub fn description(&self) -> String {
        let summary = to_plain_text(self.text_field("summary"), MAX_TOOL_DESCRIPTION_LEN / 2);
        let details = to_plain_text(
            self.text_field("description"),
            MAX_TOOL_DESCRIPTION_LEN - summary.len(),
        );
        let lead = summary.trim_end_matches('.');
        let text = if lead.is_empty() && details.is_empty() {
            self.route()
        } else if details.is_empty() {
            summary
        } else if details.starts_with(lead) {
            details
        } else {
            format!("{summary}\n{details}")
        };
        let notice = if self.operation["deprecated"] == true {
            "Deprecated. "
        } else {
            ""
        };
        crate::json::truncate(&format!("{notice}{text}"), MAX_TOOL_DESCRIPTION_LEN).into_owned()
    }

    fn text_field(&self, key: &str) -> &'d str {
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

    /// The media types of the operation's successful responses.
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
    fn read(object: &'d Value) -> Result<Self, String> {
        let location = object["in"]
            .as_str()
            .ok_or("a parameter has no `in`")?
            .trim();
        let location = LOCATIONS
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(location))
            .unwrap_or(location);
        let name = match object["name"].as_str() {
            Some(name) if (1..=1_000).contains(&name.len()) => name,
            _ if location == "body" => "body",
            _ => return Err("a parameter has no `name`".into()),
        };
        Ok(Self {
            name,
            location,
            object,
        })
    }

    /// Two declarations with the same identity are one parameter. Header names are case-insensitive.
    fn identity(&self) -> (&'d str, String) {
        if self.location == "header" {
            (self.location, self.name.to_ascii_lowercase())
        } else {
            (self.location, self.name.to_owned())
        }
    }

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
