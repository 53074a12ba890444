//! Tool names, and overrides.

use super::*;
use crate::config::{Override, Reader};

fn names(catalog: &Catalog) -> Vec<&str> {
    catalog
        .operations
        .iter()
        .map(|operation| &*operation.name)
        .collect()
}

fn overrides(text: &str) -> std::collections::BTreeMap<String, Override> {
    Reader::read(&yaml(text), "").0.unwrap()
}

#[test]
fn names_are_legal_and_distinct() {
    let long = "x".repeat(69);
    let ids = [
        "getUserByID",
        "a/b",
        "a.b",
        "a.b",
        &format!("{long}1"),
        &format!("{long}2"),
        "用户",
    ];
    let paths: String = ids
        .iter()
        .enumerate()
        .map(|(n, id)| format!("  /{n}: {{get: {{operationId: {id}}}}}\n"))
        .collect();
    let catalog = compile_with(
        &format!("paths:\n{paths}  /users/{{id}}: {{put: {{}}}}"),
        &CompileOptions {
            prefix: "data_x_".into(),
            ..CompileOptions::default()
        },
    );
    let names = names(&catalog);
    assert_eq!(
        [names[0], names[1], names[6], names[7]],
        [
            "data_x_get_user_by_id",
            "data_x_a_b",
            "data_x_get_6",
            "data_x_put_users_id"
        ]
    );
    assert_eq!(
        names.iter().collect::<std::collections::HashSet<_>>().len(),
        8
    );
    assert!(names[2].starts_with("data_x_a_b_") && names[4].len() == 64 && names[5].len() == 64);
}

#[test]
fn a_name_stays_with_its_operation_across_spec_versions() {
    let next = |previous: &Catalog, paths: &str| {
        compile_with(
            &format!("paths: {paths}"),
            &CompileOptions {
                pins: previous.pins.clone(),
                ..CompileOptions::default()
            },
        )
    };
    let first = compile(
        "paths: {/a: {get: {operationId: getUser}}, /b: {get: {operationId: get_user}}, /c: {get: {operationId: old}}}",
    );
    let hashed = names(&first)[1];
    // The operation named `get_user` is removed and a new one would get that name. One path and one id also change.
    let second = next(
        &first,
        "{/new: {get: {operationId: get.user}}, /v2/b: {get: {operationId: get_user}}, /c: {get: {operationId: new}}}",
    );
    assert_eq!(names(&second)[1..], [hashed, "old"]);
    assert!(!["get_user", hashed].contains(&names(&second)[0]));
    assert_eq!(
        names(&next(&second, "{/a: {get: {operationId: getUser}}}")),
        ["get_user"]
    );
}

#[test]
fn an_override_renames_describes_annotates_and_fixes_arguments() {
    let spec = "paths:
  /t/{tenant}:
    post:
      operationId: PostThings
      parameters: [{name: mode, in: query, required: true, schema: {}}]
      requestBody: {content: {application/json: {schema: {required: [owner], properties: {owner: {}, n: {}}}}}}";
    let settings = "PostThings: {name: add, description: Mine, annotations: {read_only: true}, arguments: {tenant: 7, mode: test, body.owner: us}}";
    let catalog = compile_with(
        spec,
        &CompileOptions {
            overrides: overrides(settings),
            ..CompileOptions::default()
        },
    );
    let tool = catalog.tool();
    assert_eq!([&tool["name"], &tool["description"]], ["add", "Mine"]);
    assert_eq!(tool["annotations"]["readOnlyHint"], true);
    assert_eq!(
        catalog.arguments(),
        yaml("{body: {type: object, properties: {n: {}}}}")
    );
    let request = catalog.call(r#"{"body":{"owner":"them","n":1}}"#);
    assert_eq!(
        (&*request.target, &request.body[..]),
        ("/t/7?mode=test", &br#"{"owner":"us","n":1}"#[..])
    );
    assert!(catalog.try_call(r#"{"mode":"live"}"#).is_err());
}

#[test]
fn an_override_that_cannot_be_applied_is_reported() {
    let spec = "openapi: 3.0.0\npaths: {/a: {get: {operationId: a}}, /b: {get: {operationId: b}}}";
    let outcome = |settings| {
        Catalog::compile(
            spec,
            &CompileOptions {
                overrides: overrides(settings),
                ..CompileOptions::default()
            },
        )
    };
    let error = |settings| outcome(settings).err().unwrap().to_string();
    assert_eq!(
        error("{a: {name: x}, GET /b: {name: x}}"),
        "overrides.GET /b.name: `x` is already the name of GET /a"
    );
    assert_eq!(
        error("{a: {arguments: {q: 1}}}"),
        "overrides.a.arguments.q: the operation has no such argument"
    );
    let warnings: Vec<_> =
        crate::openapi::Misfit::warnings(&outcome("{aa: {}}").unwrap().misfits).collect();
    assert_eq!(
        warnings,
        ["the override `aa` names no operation; the nearest is `a`"]
    );
}
