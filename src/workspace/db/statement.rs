//! Builds the SQL statements of the structured database tools. Every name is quoted and every value
//! is bound.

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
    /// Whether every value of the column passes this filter.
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

/// Quotes `schema.table` or `table`. A leading dot means no schema, so `.a.b` is the table `a.b`.
fn quote_table(name: &str) -> String {
    match name.split_once('.') {
        Some(("", table)) => quote(table),
        Some((schema, table)) => format!("{}.{}", quote(schema), quote(table)),
        None => quote(name),
    }
}

fn comma_separated(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

fn quote_columns<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    comma_separated(names.into_iter().map(|name| quote(name)))
}

fn order_by_clause(order: &[Order]) -> String {
    if order.is_empty() {
        return String::new();
    }
    let terms = order.iter().map(|by| {
        let direction = if by.descending == Some(true) {
            " DESC"
        } else {
            ""
        };
        quote(&by.column) + direction
    });
    format!("ORDER BY {}", comma_separated(terms))
}

/// On a conflict in the `conflict` columns, all other `columns` are updated.
fn on_conflict_clause(columns: &Map<String, Value>, conflict: &[String]) -> String {
    if conflict.is_empty() {
        return String::new();
    }
    let other_columns = columns.keys().filter(|name| !conflict.contains(name));
    let assignments =
        comma_separated(other_columns.map(|name| format!("{0} = excluded.{0}", quote(name))));
    let action = if assignments.is_empty() {
        "NOTHING".into()
    } else {
        format!("UPDATE SET {assignments}")
    };
    format!("ON CONFLICT ({}) DO {action}", quote_columns(conflict))
}

impl Statement {
    /// Adds a parameter, and returns its placeholder.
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

    /// The condition of an update or a delete, which must not match every row by accident.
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
            quote_columns(columns)
        };
        let order = order_by_clause(order);
        let condition = statement.condition(filters)?;
        statement.finish(format!(
            "SELECT {columns} FROM {} WHERE {condition} {order} LIMIT {limit} OFFSET {offset}",
            quote_table(from)
        ))
    }

    /// Builds an insert, or an upsert if there are `conflict` columns.
    pub fn insert(
        into: &str,
        rows: Vec<Map<String, Value>>,
        conflict: &[String],
    ) -> Result<Self, String> {
        // The columns of all rows. The map is used as an ordered set.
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
        let mut statement = Self::default();
        let source = if names.is_empty() {
            // `VALUES` cannot express rows that have only defaults.
            format!("SELECT FROM generate_series(1, {})", rows.len())
        } else {
            let values = statement.bind_rows(&names, rows);
            format!("({}) VALUES {values}", quote_columns(names.keys()))
        };
        let on_conflict = on_conflict_clause(&names, conflict);
        statement.finish(format!(
            "INSERT INTO {} {source} {on_conflict} RETURNING *",
            quote_table(into)
        ))
    }

    /// Returns the tuples of a `VALUES` list. A column that a row leaves out gets its default.
    fn bind_rows(&mut self, columns: &Map<String, Value>, rows: Vec<Map<String, Value>>) -> String {
        let mut tuples = Vec::with_capacity(rows.len());
        for mut row in rows {
            let mut cells = Vec::with_capacity(columns.len());
            for name in columns.keys() {
                let cell = match row.swap_remove(name) {
                    Some(value) => self.bind(value),
                    None => "DEFAULT".into(),
                };
                cells.push(cell);
            }
            tuples.push(format!("({})", cells.join(", ")));
        }
        tuples.join(", ")
    }

    pub fn update(
        of: &str,
        values: Map<String, Value>,
        filters: Vec<Filter>,
    ) -> Result<Self, String> {
        let mut statement = Self::default();
        let mut assignments = Vec::with_capacity(values.len());
        for (name, value) in values {
            let placeholder = statement.bind(value);
            assignments.push(format!("{} = {placeholder}", quote(&name)));
        }
        let changes = assignments.join(", ");
        let condition = statement.write_condition(filters)?;
        statement.finish(format!(
            "UPDATE {} SET {changes} WHERE {condition} RETURNING *",
            quote_table(of)
        ))
    }

    pub fn delete(from: &str, filters: Vec<Filter>) -> Result<Self, String> {
        let mut statement = Self::default();
        let condition = statement.write_condition(filters)?;
        statement.finish(format!(
            "DELETE FROM {} WHERE {condition} RETURNING *",
            quote_table(from)
        ))
    }
}
