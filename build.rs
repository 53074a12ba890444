//! `sqlx::migrate!` embeds the migrations, and cannot tell Cargo when one is added.

fn main() {
    println!("cargo::rerun-if-changed=migrations");
}
