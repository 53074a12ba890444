//! The path and query parameters that the admin API's routes share.

use serde_json::{Value, json};

use crate::admin::query::{DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE};
use crate::admin::route::RouteSpec;
use crate::usage::sites::RETENTION_DAYS;

pub fn of(path: &str, route: RouteSpec) -> Vec<Value> {
    let in_path = path
        .split('/')
        .filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let in_query = route.parameters().map(query_parameter);
    in_path.map(path_parameter).chain(in_query).collect()
}

fn path_parameter(name: &str) -> Value {
    let description = match name {
        "ws" => "The workspace's slug or id",
        "name" => "Its slug or id",
        "path" => "The file's name",
        "user" => "A user's id or name. `member:` or `app:` before a name says which kind of user",
        _ => unreachable!("the path parameter `{name}` needs a description"),
    };
    json!({"name": name, "in": "path", "required": true, "description": description, "schema": {"type": "string"}})
}

fn query_parameter(name: &str) -> Value {
    let schema = match name {
        "limit" => {
            json!({"type": "integer", "minimum": 1, "maximum": MAX_PAGE_SIZE, "default": DEFAULT_PAGE_SIZE})
        }
        "dry_run" | "prune" | "purge" | "force" | "reset" | "refresh" | "total" | "brief"
        | "update_agents" => json!({"type": "boolean"}),
        "days" => json!({"type": "integer", "minimum": 1, "maximum": RETENTION_DAYS}),
        "depth" => json!({"type": "integer", "minimum": 1}),
        "since" | "until" | "as_of" => json!({"type": "string", "format": "date-time"}),
        "by" => json!({"enum": ["tool", "user", "hour", "day"]}),
        "path" => json!({"type": "string", "default": "/"}),
        _ => json!({"type": "string"}),
    };
    json!({"name": name, "in": "query", "required": name == "key", "description": query_description(name), "schema": schema})
}

fn query_description(name: &str) -> &'static str {
    match name {
        "limit" => "The size of a page",
        "days" => "How many days are shown, including today; 30 by default",
        "cursor" => "The `next_cursor` of the page before",
        "dry_run" => "Say what would change and change nothing",
        "prune" => "Delete what the body does not name",
        "purge" => "Erase what is deleted now, with its data, so that it cannot be restored",
        "force" => "Let the file win where it and a person have changed the same thing",
        "reset" => "Let the file win everywhere, also over what only a person has changed",
        "refresh" => "Fetch specs from their URLs again",
        "if_version" => {
            "The `version` that it must still have, or `none` for a new one; for a correction, the `corrected_cents` of its top-up"
        }
        "schema" => "A tool whose `input_schema` is wanted",
        "path" => "A page's path",
        "status" => {
            "Such as `pending`; for calls `success`, `error`, a failure's code or an upstream's HTTP status"
        }
        "search" => "Text that an item holds, in any letter case",
        "total" => "Also count the items on all pages",
        "brief" => "Leave out the text of a spec",
        "depth" => {
            "How many levels of the patch are merged; a deeper value replaces the stored one whole"
        }
        "update_agents" => "Let agents keep a renamed tool, with its guards, under the new name",
        "as_of" => "Also list the cases that were decided or have expired since this time",
        "key" => "The lead's key",
        "prefix" => "The start of the names",
        "agent" => "An agent's slug or id; for calls also a pattern with `*`",
        "tool" => "A tool's full name, or a pattern with `*`",
        "user" => "A user's id or name. `member:` or `app:` before a name says which kind of user",
        "session" => "A session's id",
        "request_id" => "A response's `X-Request-Id`",
        "since" => "The start of the time span",
        "until" => "The end of the time span, which is not part of it",
        "by" => "What to group the calls by",
        _ => unreachable!("the query parameter `{name}` needs a description"),
    }
}
