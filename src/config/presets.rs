//! What toolgate knows of some vendors' APIs.
//!
//! Each spec is that of one commit, against which its preset was checked, so the tools' names and the headers stay right.

use serde_json::{Value, json};

use super::{Slug, SourceKind};

pub struct Preset {
    pub name: &'static str,
    pub title: &'static str,
    pub spec_url: &'static str,
    /// What a person is asked for.
    pub secret: &'static str,
    /// The word before the secret in `Authorization`, unless that is `Bearer`.
    pub scheme: Option<&'static str>,
    headers: &'static [(&'static str, &'static str)],
    /// Tools that only read, without their prefix. The first takes no arguments, is free, and tries the secret.
    tools: &'static [&'static str],
}

pub const PRESETS: [Preset; 4] = [
    Preset {
        name: "discord",
        title: "Discord",
        spec_url: "https://raw.githubusercontent.com/discord/discord-api-spec/74fda0fad0/specs/openapi.json",
        secret: "a bot's token",
        scheme: Some("Bot"),
        headers: &[(
            "User-Agent",
            concat!("DiscordBot (toolgate, ", env!("CARGO_PKG_VERSION"), ")"),
        )],
        tools: &[
            "get_my_user",
            "list_my_guilds",
            "get_guild",
            "list_guild_channels",
            "get_channel",
            "list_messages",
            "get_message",
        ],
    },
    Preset {
        name: "netlify",
        title: "Netlify",
        spec_url: "https://raw.githubusercontent.com/netlify/open-api/650803172c/swagger.yml",
        secret: "a personal access token",
        scheme: None,
        headers: &[],
        tools: &[
            "get_current_user",
            "list_sites",
            "get_site",
            "list_site_deploys",
            "get_deploy",
            "list_site_builds",
            "list_site_forms",
        ],
    },
    Preset {
        name: "notion",
        title: "Notion",
        spec_url: "https://raw.githubusercontent.com/makenotion/notion-mcp-server/1d38420769/scripts/notion-openapi.json",
        secret: "an integration's token",
        scheme: None,
        headers: &[("Notion-Version", "2025-09-03")],
        tools: &[
            "get_self",
            "post_search",
            "retrieve_a_page",
            "get_block_children",
            "retrieve_a_database",
            "retrieve_a_data_source",
            "query_data_source",
        ],
    },
    Preset {
        name: "stripe",
        title: "Stripe",
        spec_url: "https://raw.githubusercontent.com/stripe/openapi/63a6746386/openapi/spec3.yaml",
        secret: "a secret or restricted key",
        scheme: None,
        headers: &[],
        tools: &[
            "get_balance",
            "get_customers",
            "get_customers_search",
            "get_customers_customer",
            "get_payment_intents",
            "get_invoices",
            "get_subscriptions",
            "get_products",
        ],
    },
];

impl Preset {
    pub fn named(name: &str) -> Option<&'static Self> {
        PRESETS
            .iter()
            .find(|preset| preset.name.eq_ignore_ascii_case(name))
    }

    /// A connection's config, without its secret.
    pub fn connection(&self) -> Value {
        let auth = match self.scheme {
            Some(_) => json!({"type": "api_key", "in": "header", "name": "Authorization"}),
            None => json!({"type": "bearer"}),
        };
        json!({"openapi": {"url": self.spec_url}, "auth": auth, "headers": Value::from_iter(self.headers.iter().copied())})
    }

    /// The tools to start with, for a connection that has this slug.
    pub fn tools(&self, slug: &Slug) -> Vec<String> {
        let prefix = SourceKind::Connection.prefix(slug);
        self.tools
            .iter()
            .map(|name| format!("{prefix}{name}"))
            .collect()
    }
}
