//! The argument schema of a path parameter.

use serde_json::Value;

use crate::json;
use crate::openapi::operation::Parameter;
use crate::openapi::schema::{Graph, Id, Shape, Types};

/// A scalar becomes a string whatever the spec says, so that no client rounds an id. Arrays and objects keep their
/// type.
pub fn path_schema<'d>(
    graph: &mut Graph<'d>,
    parameter: Option<&Parameter<'d>>,
) -> Result<Id, String> {
    let Some(parameter) = parameter else {
        return Ok(graph.add(Shape::of(Types::STRING)));
    };
    let id = graph.node(parameter.schema());
    let id = graph.with_description(id, &parameter.object["description"])?;
    let declared = graph.shape(id)?;
    let types = declared.types.without_null();
    let shape = match types {
        Types::STRING | Types::ARRAY | Types::OBJECT => Shape {
            types,
            ..Shape::clone(&declared)
        },
        _ => as_string(&declared),
    };
    Ok(graph.add(shape))
}

/// A string schema for the text of the values that `declared` allows.
fn as_string(declared: &Shape) -> Shape {
    let mut shape = Shape {
        description: declared.description.clone(),
        ..Shape::of(Types::STRING)
    };
    for choice in &declared.choices {
        match choice {
            Value::Null => {}
            Value::String(_) => shape.choices.push(choice.clone()),
            _ => shape.choices.push(choice.to_string().into()),
        }
    }
    if declared.types.without_null() == Types::INTEGER && shape.choices.is_empty() {
        add_range(declared.range, &mut shape);
    }
    if shape.choices.is_empty()
        && let Some(pattern) = text_pattern(declared)
    {
        shape.constraints.extend_from_slice(br#""pattern":"#);
        json::write_string(&mut shape.constraints, pattern);
        shape.constraints.push(b',');
    }
    shape
}

/// Carries an integer's bounds over to its string schema: as an `enum` if the range is small, or else in the
/// description.
fn add_range([least, most]: [Option<i64>; 2], shape: &mut Shape) {
    const MAX_LISTED: u64 = 20;
    if let (Some(least), Some(most)) = (least, most)
        && least <= most
        && most.abs_diff(least) < MAX_LISTED
    {
        shape.choices = (least..=most)
            .map(|number| number.to_string().into())
            .collect();
        return;
    }
    if let Some(least) = least {
        shape.description.push_str(&format!(" At least {least}."));
    }
    if let Some(most) = most {
        shape.description.push_str(&format!(" At most {most}."));
    }
    shape.description = shape.description.trim().to_owned();
}

fn text_pattern(declared: &Shape) -> Option<&'static str> {
    let [least, _] = declared.range;
    match (declared.types.without_null(), least) {
        (Types::INTEGER, Some(1..)) => Some("^0*[1-9][0-9]*$"),
        (Types::INTEGER, Some(0)) => Some("^[0-9]+$"),
        (Types::INTEGER, _) => Some("^-?[0-9]+$"),
        (Types::NUMBER, _) => Some("^-?[0-9]+([.][0-9]+)?([eE][-+]?[0-9]+)?$"),
        (Types::BOOLEAN, _) => Some("^(true|false)$"),
        _ => None,
    }
}
