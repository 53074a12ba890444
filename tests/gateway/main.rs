//! The real binary, on port 0, with a real PostgreSQL and mock upstreams on loopback.
#![expect(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a test fails by panicking"
)]

mod admin;
mod allocations;
mod approvals;
mod arguments;
mod audit;
mod billing;
mod budgets;
mod builder;
mod commands;
mod compression;
mod config_changes;
mod connections;
mod crowds;
mod dashboard;
mod database;
mod deletion;
mod diagnosis;
mod documents;
mod drift;
#[cfg(target_os = "linux")]
mod durability;
mod egress;
mod files;
mod guards;
mod hangups;
mod isolation;
mod lifecycle;
mod limits;
mod memory;
mod oauth;
mod overload;
mod properties;
mod prospector;
mod protocol;
mod redirects;
mod remote;
mod replicas;
mod search;
mod select;
mod sessions;
mod sites;
mod skills;
mod sources;
mod stored;
mod structure;
mod support;
mod switches;
mod tls;
mod traces;
mod typos;
mod upstreams;
mod usage;
mod waits;
mod webhooks;
