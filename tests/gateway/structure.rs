//! The layer rule of `docs/architecture.md`.

use std::path::{Path, PathBuf};

/// A module may use only those in later rows.
const LAYERS: [&str; 14] = [
    "harness",
    "cli",
    "app",
    "server",
    "gateway admin",
    "snapshot",
    "families",
    "tool",
    "upstream workspace approvals usage",
    "store",
    "openapi sites mcp",
    "http",
    "config",
    "json",
];

fn layer_of(module: &str) -> usize {
    LAYERS
        .iter()
        .position(|row| row.split(' ').any(|name| name == module))
        .unwrap_or_else(|| panic!("`{module}` is in no layer"))
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|ending| ending == "rs").then(|| path.to_owned())),
    }
}

#[test]
fn a_module_uses_only_the_layers_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in sources(&root) {
        let top = file.strip_prefix(&root).unwrap().iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        for path in std::fs::read_to_string(&file).unwrap().split("crate::").skip(1) {
            let used = path.split(|letter: char| !letter.is_ascii_lowercase()).next().unwrap();
            let is_allowed = used == top || (layer_of(used) > layer_of(top) && (top, used) != ("gateway", "store"));
            assert!(is_allowed, "{} uses `{used}`", file.display());
        }
    }
}
