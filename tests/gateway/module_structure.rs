//! The layer rule and the rule against import cycles, of `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// A module may use only those in later rows.
const LAYERS: [&str; 16] = [
    "harness",
    "cli",
    "app backup",
    "server",
    "gateway admin",
    "snapshot",
    "providers",
    "tool",
    "users sandbox",
    "upstream workspace approvals usage",
    "stored_calls replicas",
    "store rules results",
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

fn is_rust_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "rs")
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> {
    folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
}

fn rust_files_under(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in children(folder) {
        if path.is_dir() {
            files.extend(rust_files_under(&path));
        } else if is_rust_file(&path) {
            files.push(path);
        }
    }
    files
}

#[test]
fn a_module_uses_only_the_layers_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in rust_files_under(&root) {
        let first_component = file.strip_prefix(&root).unwrap().iter().next().unwrap();
        let module = first_component.to_str().unwrap().trim_end_matches(".rs");
        let source = std::fs::read_to_string(&file).unwrap();
        for path in source.split("crate::").skip(1) {
            let used = path
                .split(|letter: char| !letter.is_ascii_lowercase() && letter != '_')
                .next()
                .unwrap();
            if used == module {
                continue;
            }
            let is_lower = layer_of(used) > layer_of(module);
            let is_forbidden = module == "gateway" && used == "store";
            assert!(
                is_lower && !is_forbidden,
                "{} uses `{used}`",
                file.display()
            );
        }
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| !word.is_empty())
}

fn module_name(file: &Path) -> String {
    file.file_stem().unwrap().to_str().unwrap().to_owned()
}

/// Maps each name that can follow `super::` to the sibling module that defines it. That includes what `mod.rs` imports.
fn owners_of_names(mod_file: &Path, siblings: &[PathBuf]) -> BTreeMap<String, String> {
    let mut owners = BTreeMap::new();
    for file in siblings {
        owners.insert(module_name(file), module_name(file));
    }
    let source = std::fs::read_to_string(mod_file).unwrap();
    for import in source.split("use ").skip(1) {
        let mut names = words(import.split(';').next().unwrap());
        let first = names.next();
        if let Some(owner) = first.and_then(|first| owners.get(first)).cloned() {
            for name in names {
                owners.insert(name.to_owned(), owner.clone());
            }
        }
    }
    owners
}

/// The names that follow `super::` in `source`.
fn names_from_parent(source: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for path in source.split("super::").skip(1) {
        match path.strip_prefix('{') {
            Some(list) => names.extend(words(list.split(';').next().unwrap())),
            None => names.extend(words(path).take(1)),
        }
    }
    names
}

/// The source of a file, or of all the files in a folder, in which `super::` means the module that it is in.
fn source_of(module: &Path, parent_path: &str) -> String {
    let mut sources = Vec::new();
    let files = if module.is_dir() {
        rust_files_under(module)
    } else {
        vec![module.to_owned()]
    };
    for file in files {
        let source = std::fs::read_to_string(&file).unwrap();
        let mut source = source.split("#[cfg(test)]").next().unwrap().to_owned();
        if file != module && file != module.join("mod.rs") {
            source = source.replace("super::", "self::");
        }
        sources.push(source.replace(parent_path, "super::"));
    }
    sources.join("\n")
}

/// For each file and folder beside a `mod.rs`, the siblings that it uses, directly or through what `mod.rs` exports.
fn imports_between_siblings(mod_file: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let siblings: Vec<_> = children(mod_file.parent().unwrap())
        .filter(|file| file != mod_file && (is_rust_file(file) || file.join("mod.rs").exists()))
        .collect();
    let owners = owners_of_names(mod_file, &siblings);
    let (_, folder) = mod_file.to_str().unwrap().rsplit_once("/src/").unwrap();
    let own_path = format!(
        "crate::{}",
        folder.trim_end_matches("mod.rs").replace('/', "::")
    );
    let mut imports = BTreeMap::new();
    for file in &siblings {
        let module = module_name(file);
        let source = source_of(file, &own_path);
        let used = names_from_parent(&source)
            .into_iter()
            .filter_map(|name| owners.get(name))
            .filter(|owner| **owner != module)
            .cloned()
            .collect();
        imports.insert(module, used);
    }
    imports
}

/// A module that uses none of the modules in `imports`.
fn find_leaf(imports: &BTreeMap<String, BTreeSet<String>>) -> Option<String> {
    let (leaf, _) = imports
        .iter()
        .find(|(_, used)| used.iter().all(|module| !imports.contains_key(module)))?;
    Some(leaf.clone())
}

#[test]
fn the_files_and_folders_of_a_folder_form_no_import_cycle() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = rust_files_under(&root);
    let mut cycles = BTreeMap::new();
    for mod_file in files.iter().filter(|file| file.ends_with("mod.rs")) {
        let mut imports = imports_between_siblings(mod_file);
        // Once no leaf is left, every remaining module is in a cycle or uses one.
        while let Some(leaf) = find_leaf(&imports) {
            imports.remove(&leaf);
        }
        if !imports.is_empty() {
            cycles.insert(mod_file, imports);
        }
    }
    assert!(cycles.is_empty(), "{cycles:?}");
}
