//! People and applications' users. `tests/browser` has real clients, a real provider and a real Gitea.

mod accounts;
mod clients;
pub mod company;
mod isolation;
mod issuer;
mod login;
mod login_provider;
mod minted_tokens;
mod roles;
