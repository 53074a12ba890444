//! The real binary, on port 0, with a real PostgreSQL and mock upstreams on loopback.
#![expect(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod admin;
mod allocations;
mod approvals;
mod audit;
mod billing;
mod budgets;
mod builder;
mod commands;
mod compression;
mod connections;
mod dashboard;
mod database;
mod files;
mod guards;
mod isolation;
mod lifecycle;
mod memory;
mod oauth;
mod properties;
mod prospector;
mod protocol;
mod remote;
mod search;
mod sessions;
mod sites;
mod skills;
mod sources;
mod structure;
mod support;
mod switches;
mod upstreams;
mod usage;
mod webhooks;
