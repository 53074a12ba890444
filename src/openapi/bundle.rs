//! Joins a spec that is split over local files into one document. The caller reads the files.

use std::collections::HashMap;

use serde_json::{Map, Value};
use url::Url;

const MAX_FILES: usize = 20_000;
const BUNDLE_KEY: &str = "x-toolgate-files";

/// Copies each file that `root` refers to under one extension key, and points the references there. A reference
/// whose file `load` cannot give is left as it is, and costs only the operations that use it.
///
/// Says whether anything was joined.
pub fn bundle(root: &mut Value, location: &Url, load: impl FnMut(&Url) -> Option<Value>) -> bool {
    let places = HashMap::from([(location.clone(), Some(String::new()))]);
    let mut bundler = Bundler {
        load,
        places,
        pending: Vec::new(),
    };
    bundler.rewrite(root, location);
    let mut files = Map::new();
    while let Some((key, location, mut file)) = bundler.pending.pop() {
        bundler.rewrite(&mut file, &location);
        files.insert(key, file);
    }
    let Some(root) = root.as_object_mut().filter(|_| !files.is_empty()) else {
        return false;
    };
    root.insert(BUNDLE_KEY.to_owned(), files.into());
    true
}

struct Bundler<F> {
    load: F,
    /// Each file's JSON pointer in the joined document.
    places: HashMap<Url, Option<String>>,
    pending: Vec<(String, Url, Value)>,
}

impl<F: FnMut(&Url) -> Option<Value>> Bundler<F> {
    fn rewrite(&mut self, value: &mut Value, location: &Url) {
        match value {
            Value::Array(items) => items
                .iter_mut()
                .for_each(|item| self.rewrite(item, location)),
            Value::Object(members) => {
                for (key, member) in members {
                    match (key.as_str(), member) {
                        ("$ref", Value::String(reference)) => self.redirect(reference, location),
                        ("discriminator", Value::Object(discriminator)) => {
                            let mapping = discriminator
                                .get_mut("mapping")
                                .and_then(Value::as_object_mut);
                            for target in mapping.into_iter().flat_map(Map::values_mut) {
                                if let Value::String(reference) = target {
                                    self.redirect(reference, location);
                                }
                            }
                        }
                        (_, member) => self.rewrite(member, location),
                    }
                }
            }
            _ => {}
        }
    }

    fn redirect(&mut self, reference: &mut String, location: &Url) {
        let (file, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let is_pointer = fragment.is_empty() || fragment.starts_with('/');
        let Some(file) = location
            .join(file)
            .ok()
            .filter(|file| is_pointer && file.scheme() == "file")
        else {
            return;
        };
        let count = self.places.len();
        let place = self.places.entry(file).or_insert_with_key(|file| {
            let loaded = (count < MAX_FILES).then(|| (self.load)(file))??;
            self.pending.push((count.to_string(), file.clone(), loaded));
            Some(format!("/{BUNDLE_KEY}/{count}"))
        });
        if let Some(place) = place {
            *reference = format!("#{place}{fragment}");
        }
    }
}
