//! Describes a validation error to a model: which argument is wrong, what was expected and what was given.

use jsonschema::ValidationError;
use jsonschema::error::{TypeKind, ValidationErrorKind as ErrorKind};

use super::{member_path, truncate};

pub fn explain(error: &ValidationError<'_>) -> String {
    let path = argument_path(error);
    let expected = match error.kind() {
        ErrorKind::Required { property } => {
            return format!(
                "`{}` is required and missing",
                member_path(&path, property.as_str().unwrap_or_default())
            );
        }
        ErrorKind::AdditionalProperties { unexpected } => {
            let names: Vec<_> = unexpected
                .iter()
                .take(5)
                .map(|name| member_path(&path, &truncate(name, 80)))
                .collect();
            let verb = match unexpected.len() - names.len() {
                0 if names.len() == 1 => "is".to_owned(),
                0 => "are".to_owned(),
                others => format!("and {others} more are"),
            };
            return format!("`{}` {verb} not in the tool's schema", names.join("`, `"));
        }
        ErrorKind::AnyOf { context: branches } => {
            let is_wrong_type = |branch_error: &ValidationError<'_>| {
                matches!(branch_error.kind(), ErrorKind::Type { .. })
                    && branch_error.instance_path() == error.instance_path()
            };
            // If a branch has the right type, the caller meant that branch, so its error is the one to correct.
            let closest_branch = branches
                .iter()
                .filter(|errors| !errors.iter().any(is_wrong_type))
                .min_by_key(|errors| errors.len());
            if let Some(branch_error) = closest_branch.and_then(|errors| errors.first()) {
                return explain(branch_error);
            }
            let mut types: Vec<_> = branches
                .iter()
                .flatten()
                .filter(|branch_error| is_wrong_type(branch_error))
                .map(expectation)
                .collect();
            types.dedup();
            types.join(" or ")
        }
        _ => expectation(error),
    };
    let subject = if path.is_empty() { "arguments" } else { &path };
    format!(
        "`{subject}`: expected {}, got {}",
        truncate(&expected, 400),
        truncate(&error.instance().to_string(), 120)
    )
}

fn expectation(error: &ValidationError<'_>) -> String {
    match error.kind() {
        ErrorKind::Type {
            kind: TypeKind::Single(name),
        } => name.to_string(),
        ErrorKind::Type {
            kind: TypeKind::Multiple(names),
        } => names
            .iter()
            .map(|name| name.to_string())
            .collect::<Vec<_>>()
            .join(" or "),
        ErrorKind::Enum { options } => format!("one of {options}"),
        ErrorKind::Constant { expected_value } => expected_value.to_string(),
        ErrorKind::Minimum { limit } => format!("at least {limit}"),
        ErrorKind::Maximum { limit } => format!("at most {limit}"),
        ErrorKind::ExclusiveMinimum { limit } => format!("more than {limit}"),
        ErrorKind::ExclusiveMaximum { limit } => format!("less than {limit}"),
        ErrorKind::MultipleOf { multiple_of } => format!("a multiple of {multiple_of}"),
        ErrorKind::MinLength { limit } => format!("at least {limit} characters"),
        ErrorKind::MaxLength { limit } => format!("at most {limit} characters"),
        ErrorKind::MinItems { limit } => format!("at least {limit} items"),
        ErrorKind::MaxItems { limit } => format!("at most {limit} items"),
        ErrorKind::MinProperties { limit } => format!("at least {limit} properties"),
        ErrorKind::MaxProperties { limit } => format!("at most {limit} properties"),
        ErrorKind::Pattern { pattern } => format!("text matching {pattern}"),
        ErrorKind::UniqueItems => "no repeated items".to_owned(),
        ErrorKind::FalseSchema => "nothing here".to_owned(),
        other => format!("a value that satisfies `{}`", other.keyword()),
    }
}

/// Converts the error's JSON pointer, such as `/lines/0/n`, to `lines[0].n`.
fn argument_path(error: &ValidationError<'_>) -> String {
    let mut path = String::new();
    for segment in error.instance_path().as_str().split('/').skip(1) {
        let is_index = !path.is_empty() && segment.parse::<usize>().is_ok();
        if is_index {
            path = format!("{path}[{segment}]");
        } else {
            let key = segment.replace("~1", "/").replace("~0", "~");
            path = member_path(&path, &truncate(&key, 80));
        }
    }
    path
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::json::{Tape, Validator};

    #[test]
    fn an_error_names_the_argument_what_was_expected_and_what_was_given() {
        let line = json!({"type": "object", "required": ["sku"], "properties": {"n": {"type": "integer", "minimum": 1}}});
        let schema = json!({"type": "object", "additionalProperties": false, "properties": {
            "lines": {"anyOf": [{"type": "array", "items": line}, {"type": "string"}]},
            "big": {"type": "integer", "maximum": 9007199254740994_u64},
        }});
        let validator = Validator::new(&schema).unwrap();
        for (arguments, message) in [
            (
                json!({"lines": [{"sku": 1, "n": 0}]}),
                "`lines[0].n`: expected at least 1, got 0",
            ),
            (
                json!({"lines": [{}]}),
                "`lines[0].sku` is required and missing",
            ),
            (
                json!({"lines": 5}),
                "`lines`: expected array or string, got 5",
            ),
            (json!({"line": 5}), "`line` is not in the tool's schema"),
            (
                json!({"a": 1, "b": 1, "c": 1, "d": 1, "e": 1, "f": 1, "g": 1}),
                "`a`, `b`, `c`, `d`, `e` and 2 more are not in the tool's schema",
            ),
            (json!({"big": 1.5}), "`big`: expected integer, got 1.5"),
            (
                json!({"big": 9007199254740995_u64}),
                "`big`: expected at most 9007199254740994, got 9007199254740995",
            ),
        ] {
            assert_eq!(
                validator.errors(Tape::from_value(&arguments).root()),
                [message]
            );
        }
    }
}
