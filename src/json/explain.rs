//! Words a validation error for a model: which argument, what was expected, what came.

use jsonschema::ValidationError;
use jsonschema::error::{TypeKind, ValidationErrorKind as Fault};

use super::{member_path, truncate};

pub fn explain(error: &ValidationError<'_>) -> String {
    let path = argument_path(error);
    let expected = match error.kind() {
        Fault::Required { property } => {
            return format!(
                "`{}` is required and missing",
                member_path(&path, property.as_str().unwrap_or_default())
            );
        }
        Fault::AdditionalProperties { unexpected } => {
            let names: Vec<_> = unexpected
                .iter()
                .take(5)
                .map(|name| member_path(&path, &truncate(name, 80)))
                .collect();
            return format!("`{}` is not in the tool's schema", names.join("`, `"));
        }
        // When only one alternative has the right type, its fault is the one to correct.
        Fault::AnyOf { context } => {
            let wrong_type = |fault: &ValidationError<'_>| {
                matches!(fault.kind(), Fault::Type { .. })
                    && fault.instance_path() == error.instance_path()
            };
            let nearest = context
                .iter()
                .filter(|faults| !faults.iter().any(wrong_type))
                .min_by_key(|f| f.len());
            match nearest.and_then(|faults| faults.first()) {
                Some(fault) => return explain(fault),
                None => {
                    let mut types: Vec<_> = context
                        .iter()
                        .flatten()
                        .filter(|f| wrong_type(f))
                        .map(expectation)
                        .collect();
                    types.dedup();
                    types.join(" or ")
                }
            }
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
        Fault::Type {
            kind: TypeKind::Single(name),
        } => name.to_string(),
        Fault::Type {
            kind: TypeKind::Multiple(names),
        } => names
            .iter()
            .map(|name| name.to_string())
            .collect::<Vec<_>>()
            .join(" or "),
        Fault::Enum { options } => format!("one of {options}"),
        Fault::Constant { expected_value } => expected_value.to_string(),
        Fault::Minimum { limit } => format!("at least {limit}"),
        Fault::Maximum { limit } => format!("at most {limit}"),
        Fault::ExclusiveMinimum { limit } => format!("more than {limit}"),
        Fault::ExclusiveMaximum { limit } => format!("less than {limit}"),
        Fault::MultipleOf { multiple_of } => format!("a multiple of {multiple_of}"),
        Fault::MinLength { limit } => format!("at least {limit} characters"),
        Fault::MaxLength { limit } => format!("at most {limit} characters"),
        Fault::MinItems { limit } => format!("at least {limit} items"),
        Fault::MaxItems { limit } => format!("at most {limit} items"),
        Fault::MinProperties { limit } => format!("at least {limit} properties"),
        Fault::MaxProperties { limit } => format!("at most {limit} properties"),
        Fault::Pattern { pattern } => format!("text matching {pattern}"),
        Fault::UniqueItems => "no repeated items".to_owned(),
        Fault::FalseSchema => "nothing here".to_owned(),
        other => format!("a value that satisfies `{}`", other.keyword()),
    }
}

fn argument_path(error: &ValidationError<'_>) -> String {
    error
        .instance_path()
        .as_str()
        .split('/')
        .skip(1)
        .fold(String::new(), |path, step| {
            if !path.is_empty() && step.parse::<usize>().is_ok() {
                format!("{path}[{step}]")
            } else {
                member_path(
                    &path,
                    &truncate(&step.replace("~1", "/").replace("~0", "~"), 80),
                )
            }
        })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::json::{Tape, Validator};

    #[test]
    fn a_fault_names_the_argument_what_was_expected_and_what_came() {
        let line = json!({"type": "object", "required": ["sku"], "properties": {"n": {"type": "integer", "minimum": 1}}});
        let schema = json!({"type": "object", "additionalProperties": false, "properties": {
            "lines": {"anyOf": [{"type": "array", "items": line}, {"type": "string"}]},
            "big": {"type": "integer", "maximum": 9007199254740994_u64},
        }});
        let validator = Validator::new(&schema).unwrap();
        for (arguments, fault) in [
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
            (json!({"big": 1.5}), "`big`: expected integer, got 1.5"),
            (
                json!({"big": 9007199254740995_u64}),
                "`big`: expected at most 9007199254740994, got 9007199254740995",
            ),
        ] {
            assert_eq!(
                validator.errors(Tape::from_value(&arguments).root()),
                [fault]
            );
        }
    }
}
