//! Joins a spec that is split over local files into one document. The caller reads the files.

use std::collections::HashMap;

use serde_json::{Map, Value};
use url::Url;

const MAX_FILES: usize = 20_000;
const BUNDLE_KEY: &str = "x-toolgate-files";

/// Copies each file that `root` refers to under one extension key, and points the references there. A reference to a
/// file that `load` cannot read is left unchanged, so only the operations that use it are skipped.
///
/// Returns whether any file was copied.
pub fn bundle(root: &mut Value, location: &Url, load: impl FnMut(&Url) -> Option<Value>) -> bool {
    let pointers = HashMap::from([(location.clone(), Some(String::new()))]);
    let mut bundler = Bundler {
        load,
        pointers,
        pending: Vec::new(),
    };
    bundler.rewrite(root, location);
    let mut files = Map::new();
    while let Some((key, location, mut file)) = bundler.pending.pop() {
        bundler.rewrite(&mut file, &location);
        files.insert(key, file);
    }
    if files.is_empty() {
        return false;
    }
    let Some(root) = root.as_object_mut() else {
        return false;
    };
    root.insert(BUNDLE_KEY.to_owned(), files.into());
    true
}

struct Bundler<F> {
    load: F,
    /// Each file's JSON pointer in the joined document, or `None` if the file could not be loaded.
    pointers: HashMap<Url, Option<String>>,
    /// The key, URL and content of each loaded file whose own references are still to be rewritten.
    pending: Vec<(String, Url, Value)>,
}

impl<F: FnMut(&Url) -> Option<Value>> Bundler<F> {
    fn rewrite(&mut self, value: &mut Value, location: &Url) {
        match value {
            Value::Array(items) => {
                for item in items {
                    self.rewrite(item, location);
                }
            }
            Value::Object(members) => {
                for (key, member) in members {
                    match (key.as_str(), member) {
                        ("$ref", Value::String(reference)) => {
                            self.rewrite_reference(reference, location)
                        }
                        ("discriminator", Value::Object(discriminator)) => {
                            self.rewrite_mapping(discriminator, location)
                        }
                        (_, member) => self.rewrite(member, location),
                    }
                }
            }
            _ => {}
        }
    }

    fn rewrite_mapping(&mut self, discriminator: &mut Map<String, Value>, location: &Url) {
        let Some(Value::Object(mapping)) = discriminator.get_mut("mapping") else {
            return;
        };
        for target in mapping.values_mut() {
            if let Value::String(reference) = target {
                self.rewrite_reference(reference, location);
            }
        }
    }

    fn rewrite_reference(&mut self, reference: &mut String, location: &Url) {
        let (file, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let is_pointer = fragment.is_empty() || fragment.starts_with('/');
        let Ok(file) = location.join(file) else {
            return;
        };
        if !is_pointer || file.scheme() != "file" {
            return;
        }
        let count = self.pointers.len();
        let pointer = self.pointers.entry(file).or_insert_with_key(|file| {
            if count >= MAX_FILES {
                return None;
            }
            let loaded = (self.load)(file)?;
            self.pending.push((count.to_string(), file.clone(), loaded));
            Some(format!("/{BUNDLE_KEY}/{count}"))
        });
        if let Some(pointer) = pointer {
            *reference = format!("#{pointer}{fragment}");
        }
    }
}
