//! A request for every admin route. The test fails if a route is missing here.

use std::collections::BTreeMap;

use super::other_workspace::{MARKER, skill};
use crate::support::*;

pub struct RouteCase {
    /// The kind of resource that `{name}` stands for, as a key of `OtherWorkspace::ids`. Empty if there is no `{name}`.
    pub kind: &'static str,
    /// A body that the route accepts.
    pub body: Value,
}

/// The cases, by method and path.
#[derive(Default)]
pub struct RouteCases(pub BTreeMap<String, RouteCase>);

fn override_draft() -> Value {
    json!({"overrides": {"GET /items/{id}": {}}})
}

impl RouteCases {
    pub fn all() -> Self {
        let mut cases = Self::default();
        cases.add_top_level_routes();
        cases.add_resource_routes();
        cases.add_account_routes();
        cases.add_approval_routes();
        cases.add_user_routes();
        cases
    }

    fn add(&mut self, route: &str, kind: &'static str, body: Value) {
        self.0.insert(route.to_owned(), RouteCase { kind, body });
    }

    /// Adds a route whose path is relative to `workspaces/{ws}/`.
    fn add_nested(&mut self, route: &str, kind: &'static str, body: Value) {
        self.add(&route.replacen(' ', " workspaces/{ws}/", 1), kind, body);
    }

    fn add_top_level_routes(&mut self) {
        self.add("POST apply", "", json!({"workspaces": { MARKER: {} }}));
        for route in [
            "GET export",
            "GET audit",
            "POST rekey",
            "POST doctor",
            "GET replicas",
            "GET data-apis",
            "GET workspaces",
            "GET deleted",
        ] {
            self.add(route, "", Value::Null);
        }

        self.add(
            "PUT data-apis/{name}",
            "data-api",
            source("http://127.0.0.1:9"),
        );
        self.add("DELETE replicas/{name}", "workspace", Value::Null);
        self.add("PATCH data-apis/{name}", "data-api", json!({}));
        self.add(
            "POST data-apis/{name}/preview",
            "data-api",
            override_draft(),
        );
        for route in [
            "GET data-apis/{name}",
            "GET data-apis/{name}/tools",
            "DELETE data-apis/{name}",
            "POST data-apis/{name}/refresh",
            "POST data-apis/{name}/connect",
            "DELETE data-apis/{name}/connect",
        ] {
            self.add(route, "data-api", Value::Null);
        }

        self.add("PUT workspaces/{name}", "workspace", json!({}));
        self.add("PATCH workspaces/{name}", "workspace", json!({}));
        for route in [
            "GET workspaces/{name}",
            "DELETE workspaces/{name}",
            "POST workspaces/{name}/restore",
        ] {
            self.add(route, "workspace", Value::Null);
        }
    }

    fn add_resource_routes(&mut self) {
        for (kind, body) in [
            ("connections", source("http://127.0.0.1:9")),
            ("mcp-servers", json!({"url": "http://127.0.0.1:9"})),
            ("agents", json!({})),
            ("sites", json!({})),
            ("webhooks", json!({})),
            ("skills", skill()),
            ("lead-lists", json!({"key_field": "id"})),
        ] {
            self.add_nested(&format!("GET {kind}"), "", Value::Null);
            self.add_nested(&format!("GET {kind}/{{name}}"), kind, Value::Null);
            self.add_nested(&format!("DELETE {kind}/{{name}}"), kind, Value::Null);
            self.add_nested(
                &format!("PATCH {kind}/{{name}}?dry_run"),
                kind,
                body.clone(),
            );
            self.add_nested(&format!("PUT {kind}/{{name}}?dry_run"), kind, body);
        }
        for kind in ["connections", "mcp-servers"] {
            self.add_nested(&format!("GET {kind}/{{name}}/tools"), kind, Value::Null);
            self.add_nested(
                &format!("POST {kind}/{{name}}/preview"),
                kind,
                override_draft(),
            );
            self.add_nested(&format!("POST {kind}/{{name}}/doctor"), kind, Value::Null);
            self.add_nested(&format!("POST {kind}/{{name}}/refresh"), kind, Value::Null);
            self.add_nested(&format!("POST {kind}/{{name}}/connect"), kind, Value::Null);
            self.add_nested(
                &format!("DELETE {kind}/{{name}}/connect"),
                kind,
                Value::Null,
            );
        }

        for (route, kind) in [
            ("GET mcp-servers/{name}/changes", "mcp-servers"),
            ("GET webhooks/{name}/deliveries", "webhooks"),
            ("GET lead-lists/{name}/leads", "lead-lists"),
            ("DELETE lead-lists/{name}/leads?key=theirs", "lead-lists"),
            ("GET lead-lists/{name}/leads.csv", "lead-lists"),
            ("GET deleted", ""),
            ("POST agents/{name}/restore", "deleted-agents"),
            ("POST lead-lists/{name}/restore", "deleted-lead-lists"),
            ("GET tools", ""),
            ("GET inbox", ""),
            ("GET agents/{name}/tools", "agents"),
            ("GET sites/{name}/preview", "sites"),
            ("GET sites/{name}/usage", "sites"),
            ("GET files", ""),
            ("GET files/{path}", ""),
            ("PUT files/{path}?refused", ""),
            ("DELETE files/{path}", ""),
        ] {
            self.add_nested(route, kind, Value::Null);
        }
        self.add_nested(
            "POST mcp-servers/{name}/accept",
            "mcp-servers",
            json!({"all": true}),
        );
        self.add_nested(
            "POST lead-lists/{name}/leads.csv",
            "lead-lists",
            json!("id"),
        );
        let file = json!({"servers": {"off": {"disabled": true}}}).to_string();
        self.add_nested("POST doctor", "", Value::Null);
        self.add_nested("POST import", "", json!({ "text": file }));
        self.add_nested("POST tools/estimate", "", json!({"tools": ["*"]}));
        self.add_nested(
            "POST agents/{name}/remove-unused-tools",
            "agents",
            json!({"tools": []}),
        );
        self.add_nested(
            "POST agents/{name}/decide",
            "agents",
            json!({"name": "agnt_credits_balance"}),
        );
        self.add_nested(
            "POST agents/{name}/call",
            "agents",
            json!({"name": "agnt_credits_balance"}),
        );
    }

    /// Keys, credits, the audit log and usage.
    fn add_account_routes(&mut self) {
        for route in ["GET keys", "GET credits", "GET credits/ledger", "GET audit"] {
            self.add_nested(route, "", Value::Null);
        }
        self.add_nested(
            "POST keys",
            "agents",
            json!({"scope": "agent", "agent": "{name}"}),
        );
        self.add_nested("DELETE keys/{name}", "keys", Value::Null);
        self.add_nested(
            "POST credits",
            "",
            json!({"amount_cents": 1, "idempotency_key": "k"}),
        );
        self.add_nested(
            "POST credits/corrections",
            "",
            json!({"top_up": "k", "amount_cents": 1, "reason": "r", "idempotency_key": "c"}),
        );
        for list in [
            "usage",
            "usage/hourly",
            "usage/totals",
            "usage.csv",
            "sessions",
            "compute-usage",
        ] {
            self.add_nested(&format!("GET {list}?agent={{name}}"), "agents", Value::Null);
        }
    }

    /// Logins, users, and their grants and accounts.
    fn add_user_routes(&mut self) {
        let login = json!({"issuer": "http://127.0.0.1:9", "client_id": "id"});
        for (route, body) in [
            ("GET login", Value::Null),
            ("PUT login", login.clone()),
            ("PATCH login", login),
            ("DELETE login", Value::Null),
        ] {
            self.add(route, "", body.clone());
            self.add_nested(route, "", body);
        }
        for route in [
            "GET users",
            "GET users/{user}",
            "DELETE users/{user}",
            "GET grants?user={user}",
            "GET accounts?user={user}",
        ] {
            self.add_nested(route, "users", Value::Null);
        }
        self.add_nested("DELETE grants/{name}", "grants", Value::Null);
        for kind in ["connections", "mcp-servers"] {
            self.add_nested(&format!("GET {kind}/{{name}}/accounts"), kind, Value::Null);
            for method in ["GET", "PUT", "DELETE"] {
                let route = format!("{method} {kind}/{{name}}/accounts/{{user}}");
                self.add_nested(&route, kind, json!({"secret": "a-key"}));
            }
        }
    }

    /// Everything that waits for a person's decision.
    fn add_approval_routes(&mut self) {
        for (kind, verbs) in [
            ("approvals", &["approve", "deny"][..]),
            ("escalations", &[]),
            ("config-requests", &["accept", "reject"]),
            ("proposals", &["accept", "reject"]),
        ] {
            self.add_nested(&format!("GET {kind}?agent={{name}}"), "agents", Value::Null);
            self.add_nested(&format!("GET {kind}/{{name}}"), kind, Value::Null);
            for verb in verbs {
                self.add_nested(&format!("POST {kind}/{{name}}/{verb}"), kind, Value::Null);
            }
        }
        self.add_nested(
            "POST escalations/{name}/answer",
            "escalations",
            json!({"answer": "yes"}),
        );
    }
}
