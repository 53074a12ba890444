//! The limits on a spec's size, each tested just below and just above.

use serde_json::json;

use super::{Catalog, CompileOptions, Value, compile};

#[test]
fn a_name_and_a_description_are_whole_up_to_their_limits() {
    let sizes = |name: usize, description: usize, more: &str| {
        let id = "x".repeat(name);
        let words = "y".repeat(description);
        let tool = compile(&format!(
            "paths: {{/x: {{get: {{operationId: {id}, description: {words}, {more}}}}}}}"
        ))
        .tool();
        [("name", id), ("description", words)].map(|(key, given)| {
            let text = tool[key].as_str().unwrap();
            (text.len(), text.ends_with(&given))
        })
    };
    let room = 64 - (sizes(1, 1, "")[0].0 - 1);
    assert_eq!(sizes(room, 2_000, ""), [(64, true), (2_000, true)]);
    assert_eq!(sizes(room + 1, 2_001, ""), [(64, false), (2_000, false)]);
    assert_eq!(
        sizes(1, 2_000, "summary: Lists, deprecated: true")[1],
        (2_000, false)
    );
}

#[test]
fn tools_may_expand_to_128_mb() {
    let catalog = |count: usize| {
        let parameter =
            json!({"name": "a", "in": "query", "schema": {"const": "x".repeat(30_000)}});
        let item = json!({"get": {"parameters": [{"$ref": "#/components/parameters/a"}]}});
        let paths: Value = (0..count)
            .map(|n| (format!("/{n}"), item.clone()))
            .collect();
        let spec = json!({"openapi": "3.1.0", "paths": paths, "components": {"parameters": {"a": parameter}}});
        Catalog::compile(&spec.to_string(), &CompileOptions::default())
    };
    let most = (128 << 20) / catalog(1).unwrap().tool().to_string().len();
    assert_eq!(
        [most - 10, most + 10].map(|count| catalog(count).is_ok()),
        [true, false]
    );
}

#[test]
fn a_spec_may_have_20_000_files() {
    let mut root: Value = (1..=20_000)
        .map(|n| json!({"$ref": format!("{n}.json")}))
        .collect();
    super::super::bundle(&mut root, &"file:///root.json".parse().unwrap(), |_| {
        Some(json!({}))
    });
    assert_eq!(
        [&root[19_998]["$ref"], &root[19_999]["$ref"]],
        ["#/x-toolgate-files/19999", "20000.json"]
    );
}
