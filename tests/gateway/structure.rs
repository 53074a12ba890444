//! The layer rule and the rule against import cycles, of `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// A module may use only those in later rows.
const LAYERS: [&str; 14] = [
    "harness",
    "cli",
    "app",
    "server",
    "gateway admin",
    "snapshot",
    "providers",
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
        Ok(entries) => entries
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect(),
        Err(_) => Vec::from_iter(
            path.extension()
                .is_some_and(|ending| ending == "rs")
                .then(|| path.to_owned()),
        ),
    }
}

#[test]
fn a_module_uses_only_the_layers_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in sources(&root) {
        let top = file
            .strip_prefix(&root)
            .unwrap()
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches(".rs");
        for path in std::fs::read_to_string(&file)
            .unwrap()
            .split("crate::")
            .skip(1)
        {
            let used = path
                .split(|letter: char| !letter.is_ascii_lowercase())
                .next()
                .unwrap();
            let is_allowed = used == top
                || (layer_of(used) > layer_of(top) && (top, used) != ("gateway", "store"));
            assert!(is_allowed, "{} uses `{used}`", file.display());
        }
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| !word.is_empty())
}

/// For each file beside a `mod.rs`, the others that it uses, also through what `mod.rs` exports.
fn imports_between_siblings(mod_file: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let files = mod_file
        .parent()
        .unwrap()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let files: Vec<_> = files
        .filter(|file| file != mod_file && file.extension().is_some_and(|ending| ending == "rs"))
        .collect();
    let stem = |file: &PathBuf| file.file_stem().unwrap().to_str().unwrap().to_owned();
    let mut owners: BTreeMap<_, _> = files.iter().map(|file| (stem(file), stem(file))).collect();
    for import in std::fs::read_to_string(mod_file)
        .unwrap()
        .split("use ")
        .skip(1)
    {
        let mut names = words(import.split(';').next().unwrap());
        if let Some(owner) = names.next().and_then(|first| owners.get(first)).cloned() {
            owners.extend(names.map(|name| (name.to_owned(), owner.clone())));
        }
    }
    let imports = |file: &PathBuf| {
        let source = std::fs::read_to_string(file).unwrap();
        let paths = source
            .split("#[cfg(test)]")
            .next()
            .unwrap()
            .split("super::")
            .skip(1);
        let names = paths.flat_map(|path| match path.strip_prefix('{') {
            Some(list) => Vec::from_iter(words(list.split(';').next().unwrap())),
            None => Vec::from_iter(words(path).take(1)),
        });
        names
            .filter_map(|name| owners.get(name))
            .filter(|owner| **owner != stem(file))
            .cloned()
            .collect()
    };
    files
        .iter()
        .map(|file| (stem(file), imports(file)))
        .collect()
}

#[test]
fn the_files_of_a_folder_form_no_import_cycle() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for mod_file in sources(&root)
        .iter()
        .filter(|file| file.ends_with("mod.rs"))
    {
        let mut imports = imports_between_siblings(mod_file);
        // Take away files that use none of the rest, until only cycles are left.
        while let Some(leaf) = imports
            .iter()
            .find(|(_, used)| used.iter().all(|used| !imports.contains_key(used)))
        {
            imports.remove(&leaf.0.clone());
        }
        assert!(
            imports.is_empty(),
            "beside {}: {imports:?}",
            mod_file.display()
        );
    }
}
