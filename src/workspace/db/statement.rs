//! The statements of the structured tools. Every name is quoted and every value is bound.

use postgres_protocol::escape::escape_identifier as quote;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

/// The protocol counts a statement's parameters in 16 bits.
const MAX_VALUES: usize = 30_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    column: String,
    /// The default is "eq".
    op: Option<Operator>,
    /// A list for "in" and "not_in". With "eq" and "neq", null tests for NULL.
    value: Value,
}

impl Filter {
    /// Whether every value of its column passes it.
    fn restricts_nothing(&self) -> bool {
        match (self.op.unwrap_or(Operator::Eq), &self.value) {
            (Operator::NotIn | Operator::Contains, value) => is_empty_collection(value),
            (Operator::Like | Operator::Ilike, Value::String(pattern)) => {
                !pattern.is_empty() && pattern.bytes().all(|byte| byte == b'%')
            }
            (Operator::Gte, Value::String(least)) => least.is_empty(),
            _ => false,
        }
    }
}

fn is_empty_collection(value: &Value) -> bool {
    match value {
        Value::Array(items) => items
            .iter()
            .all(|item| item.is_array() && is_empty_collection(item)),
        Value::Object(members) => members.is_empty(),
        Value::String(text) => matches!(text.replace(' ', "").as_str(), "{}" | "[]"),
        _ => false,
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Operator {
    Eq,
    Neq,
    Lt,
    Lte,
    Gt,
    Gte,
    Like,
    Ilike,
    In,
    NotIn,
    Contains,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Order {
    column: String,
    descending: Option<bool>,
}

#[derive(Default)]
pub struct Statement {
    pub sql: String,
    pub params: Vec<Value>,
}

/// `schema.table`, or only `table`. `.a.b` is the table `a.b`.
fn table(name: &str) -> String {
    match name.split_once('.') {
        Some(("", table)) => quote(table),
        Some((schema, table)) => format!("{}.{}", quote(schema), quote(table)),
        None => quote(name),
    }
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

impl Statement {
    fn bind(&mut self, value: Value) -> String {
        self.params.push(value);
        format!("${}", self.params.len())
    }

    fn condition(&mut self, filters: Vec<Filter>) -> Result<String, String> {
        let mut tests = Vec::new();
        for Filter { column, op, value } in filters {
            let test = match (op.unwrap_or(Operator::Eq), &value) {
                (Operator::Eq, Value::Null) => "IS NULL".into(),
                (Operator::Neq, Value::Null) => "IS NOT NULL".into(),
                (Operator::In, Value::Array(_)) => format!("= ANY({})", self.bind(value)),
                (Operator::NotIn, Value::Array(_)) => format!("<> ALL({})", self.bind(value)),
                (Operator::In | Operator::NotIn, _) => {
                    return Err(format!(
                        "the filter on `{column}` needs a list as its value"
                    ));
                }
                (Operator::Eq, _) => format!("= {}", self.bind(value)),
                (Operator::Neq, _) => format!("<> {}", self.bind(value)),
                (Operator::Lt, _) => format!("< {}", self.bind(value)),
                (Operator::Lte, _) => format!("<= {}", self.bind(value)),
                (Operator::Gt, _) => format!("> {}", self.bind(value)),
                (Operator::Gte, _) => format!(">= {}", self.bind(value)),
                (Operator::Like, _) => format!("LIKE {}", self.bind(value)),
                (Operator::Ilike, _) => format!("ILIKE {}", self.bind(value)),
                (Operator::Contains, _) => format!("@> {}", self.bind(value)),
            };
            tests.push(format!("{} {test}", quote(&column)));
        }
        Ok(if tests.is_empty() {
            "true".into()
        } else {
            tests.join(" AND ")
        })
    }

    fn write_condition(&mut self, filters: Vec<Filter>) -> Result<String, String> {
        if filters.iter().all(Filter::restricts_nothing) {
            return Err(
                "these filters restrict nothing, so every row would be changed; nothing was. \
                If that is meant, filter on a key column with `neq` and null"
                    .into(),
            );
        }
        self.condition(filters)
    }

    fn finish(self, sql: String) -> Result<Self, String> {
        if self.params.len() > MAX_VALUES {
            return Err(format!(
                "one call takes at most {MAX_VALUES} values; send fewer rows at a time"
            ));
        }
        Ok(Self { sql, ..self })
    }

    pub fn select(
        from: &str,
        columns: &[String],
        filters: Vec<Filter>,
        order: &[Order],
        limit: usize,
        offset: u64,
    ) -> Result<Self, String> {
        let mut statement = Self::default();
        let columns = if columns.is_empty() {
            "*".into()
        } else {
            list(columns.iter().map(|column| quote(column)))
        };
        let order = list(order.iter().map(|by| {
            quote(&by.column)
                + if by.descending == Some(true) {
                    " DESC"
                } else {
                    ""
                }
        }));
        let (order, condition) = (
            if order.is_empty() {
                order
            } else {
                format!("ORDER BY {order}")
            },
            statement.condition(filters)?,
        );
        statement.finish(format!(
            "SELECT {columns} FROM {} WHERE {condition} {order} LIMIT {limit} OFFSET {offset}",
            table(from)
        ))
    }

    /// With `conflict` columns, an upsert.
    pub fn insert(
        into: &str,
        rows: Vec<Map<String, Value>>,
        conflict: &[String],
    ) -> Result<Self, String> {
        let names: Map<_, _> = rows
            .iter()
            .flat_map(Map::keys)
            .map(|name| (name.clone(), Value::Null))
            .collect();
        if names.len() * rows.len() > 10 * MAX_VALUES {
            return Err("these rows have too many different columns for one call".into());
        }
        if !conflict.is_empty() && rows.iter().any(|row| row.len() != names.len()) {
            return Err(
                "every row of an upsert must have the same columns, or one that is left out would be reset".into()
            );
        }
        let (mut statement, count) = (Self::default(), rows.len());
        let values = list(rows.into_iter().map(|mut row| {
            let cells = names.keys().map(|name| {
                row.swap_remove(name)
                    .map_or_else(|| "DEFAULT".into(), |value| statement.bind(value))
            });
            format!("({})", list(cells))
        }));
        let source = match names.is_empty() {
            true => format!("SELECT FROM generate_series(1, {count})"),
            false => format!(
                "({}) VALUES {values}",
                list(names.keys().map(|name| quote(name)))
            ),
        };
        let others = list(
            names
                .keys()
                .filter(|name| !conflict.contains(name))
                .map(|name| format!("{0} = excluded.{0}", quote(name))),
        );
        let action = if others.is_empty() {
            "NOTHING".into()
        } else {
            format!("UPDATE SET {others}")
        };
        let on_conflict = match conflict {
            [] => String::new(),
            columns => format!(
                "ON CONFLICT ({}) DO {action}",
                list(columns.iter().map(|column| quote(column)))
            ),
        };
        statement.finish(format!(
            "INSERT INTO {} {source} {on_conflict} RETURNING *",
            table(into)
        ))
    }

    pub fn update(
        of: &str,
        values: Map<String, Value>,
        filters: Vec<Filter>,
    ) -> Result<Self, String> {
        let mut statement = Self::default();
        let changes = list(
            values
                .into_iter()
                .map(|(name, value)| format!("{} = {}", quote(&name), statement.bind(value))),
        );
        let condition = statement.write_condition(filters)?;
        statement.finish(format!(
            "UPDATE {} SET {changes} WHERE {condition} RETURNING *",
            table(of)
        ))
    }

    pub fn delete(from: &str, filters: Vec<Filter>) -> Result<Self, String> {
        let mut statement = Self::default();
        let condition = statement.write_condition(filters)?;
        statement.finish(format!(
            "DELETE FROM {} WHERE {condition} RETURNING *",
            table(from)
        ))
    }
}
