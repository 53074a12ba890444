//! The real binary, on port 0, with a real PostgreSQL and mock upstreams on loopback.
#![expect(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a test fails by panicking"
)]

mod add;
mod admin_api;
mod agent_feature_flags;
mod agent_memory;
mod allocations;
mod approvals;
mod argument_validation;
mod audit;
mod backup;
mod billing;
mod budgets;
mod builder;
mod cancellation;
mod cli;
mod compression;
mod config_changes_in_flight;
mod config_drift;
mod config_validation;
mod dashboard;
mod deferred_totals;
mod deletion;
mod doctor;
mod dry_run;
#[cfg(target_os = "linux")]
mod durability;
mod egress_proxy;
mod escalations;
mod failure_reporting;
mod file_transfers;
mod files;
mod fuzz_properties;
mod held_calls;
mod hosted_postgres;
mod http_connections;
mod large_results;
mod leases;
mod lifecycle;
mod limits;
mod mcp_protocol;
mod module_structure;
mod neighbours;
mod nested_prefixes;
mod oauth;
mod operator_commands;
mod overload;
mod prospector;
mod redaction;
mod redirects;
mod remote_mcp;
mod replicas;
mod result_escaping;
mod rules;
mod schemas_and_completions;
mod scripts;
mod secret_key_rotation;
mod select_fields;
mod sessions;
mod shared_limits;
mod site_calls;
mod site_usage;
mod sites;
mod skills;
mod sources;
mod stdio_mcp;
mod stored_calls;
mod support;
mod tasks;
mod tls;
mod tool_search;
mod traces;
mod upgrades;
mod upstream_connections;
mod upstreams;
mod usage;
mod users;
mod webhooks;
mod workspace_db;
mod workspace_isolation;
