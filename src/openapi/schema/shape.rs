//! One schema with its references and `allOf` merged. Its children are ids, so shapes can form cycles.

use std::ops::{BitAnd, BitOr};

use serde_json::Value;

/// A schema's index in its graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(pub(super) usize);

/// A set of JSON types. The empty set means that the schema specifies no type.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Types(u8);

impl Types {
    pub const UNSPECIFIED: Self = Self(0);
    pub const STRING: Self = Self(1);
    pub const INTEGER: Self = Self(2);
    /// Includes integers.
    pub const NUMBER: Self = Self(2 | 4);
    pub const BOOLEAN: Self = Self(8);
    pub const OBJECT: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const NULL: Self = Self(64);

    const NAMES: [(&str, Self); 7] = [
        ("string", Self::STRING),
        ("number", Self::NUMBER),
        ("integer", Self::INTEGER),
        ("boolean", Self::BOOLEAN),
        ("object", Self::OBJECT),
        ("array", Self::ARRAY),
        ("null", Self::NULL),
    ];

    pub fn named(name: &str) -> Self {
        let name = if name == "file" { "string" } else { name };
        Self::NAMES
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name))
            .map_or(Self::UNSPECIFIED, |(_, types)| *types)
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number)
                if number.as_f64().is_some_and(|number| number.fract() == 0.0) =>
            {
                Self::INTEGER
            }
            Value::Number(_) => Self::NUMBER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn has(self, other: Self) -> bool {
        self & other == other
    }

    pub fn allows(self, value: &Value) -> bool {
        self == Self::UNSPECIFIED || self.has(Self::of(value))
    }

    pub fn without_null(self) -> Self {
        Self(self.0 & !Self::NULL.0)
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> + Clone {
        let implied = move |types| types == Self::INTEGER && self.has(Self::NUMBER);
        Self::NAMES
            .into_iter()
            .filter(move |(_, types)| self.has(*types) && !implied(*types))
            .map(|(name, _)| name)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

#[derive(Debug, Default, Clone)]
pub struct Shape {
    pub types: Types,
    pub description: String,
    /// Bounds, `pattern` and `format` as serialized JSON members, each followed by a comma.
    pub constraints: Vec<u8>,
    /// `default`, `examples` and `deprecated`, in the same form.
    pub annotations: Vec<u8>,
    /// The least and the greatest integer that the bounds allow.
    pub range: [Option<i64>; 2],
    /// The values of `enum` or `const`.
    pub choices: Vec<Value>,
    pub default: Option<Value>,
    pub is_file: bool,
    pub properties: Vec<Property>,
    pub required: Vec<String>,
    /// Properties that are left out, because only responses have them.
    pub read_only: Vec<String>,
    pub additional_properties: AdditionalProperties,
    pub items: Option<Id>,
    /// A value must fit one schema of every group.
    pub any_of: Vec<Vec<Id>>,
    /// Notes for the operator on what was changed or dropped from the original schema.
    pub repairs: Vec<&'static str>,
}

#[derive(Debug, Clone)]
pub struct Property {
    pub name: String,
    pub schema: Id,
}

/// Which fields an object may have besides its `properties`.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum AdditionalProperties {
    /// JSON Schema then allows any field, and an upstream usually ignores the ones that it does not know.
    #[default]
    Unspecified,
    Allowed,
    Forbidden,
    Schema(Id),
}

impl Shape {
    pub fn of(types: Types) -> Self {
        Self {
            types,
            ..Self::default()
        }
    }

    pub fn add_property(&mut self, name: &str, schema: Id, required: bool) {
        self.properties.push(Property {
            name: name.to_owned(),
            schema,
        });
        if required {
            self.required.push(name.to_owned());
        }
    }

    pub fn remove_property(&mut self, name: &str) {
        self.properties.retain(|property| property.name != name);
        self.required.retain(|required| required != name);
    }
}
