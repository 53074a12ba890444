//! The database of each workspace. CI also runs these tests on PostgreSQL 15.

mod provisioning;
mod sql_guards;
mod tools;
