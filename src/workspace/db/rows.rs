//! Runs a prepared statement, and converts its result to JSON of a bounded size.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::DbError;
use super::values::{Entry, LOOKUP, Types};
use super::wire::{Caps, Fetched, MAX_MESSAGE_LEN, PgConn, Shape};

const STATEMENT: &str = "toolgate";

pub struct Rows {
    pub rows: Vec<Value>,
    /// The number of rows. For a write, it includes those that `rows` omits.
    pub count: u64,
    pub is_cut: bool,
}

impl Rows {
    pub fn into_json(self) -> Value {
        let mut result = json!({"row_count": self.count, "truncated": self.is_cut});
        if self.is_cut {
            let shown = self.rows.len();
            let max_mb = MAX_MESSAGE_LEN >> 20;
            result["note"] = format!(
                "Only the first {shown} rows are shown: there are more, or they pass {max_mb} MB. Filter, page, aggregate, or select less."
            )
            .into();
        }
        result["rows"] = self.rows.into();
        result
    }
}

/// A prepared statement, and the types of its parameters and columns.
pub(super) struct Statement {
    shape: Shape,
    types: Types,
}

impl Statement {
    pub async fn prepare(conn: &mut PgConn, sql: &str) -> Result<Self, DbError> {
        let shape = conn.prepare(STATEMENT, sql).await?;
        let types = look_up_types(conn, &shape).await?;
        Ok(Self { shape, types })
    }

    pub async fn execute(
        &self,
        conn: &mut PgConn,
        params: &[Value],
        caps: Caps,
    ) -> Result<Rows, DbError> {
        if self.shape.params.len() != params.len() {
            return Err(DbError::Invalid(format!(
                "the statement takes {} parameters, and {} were given",
                self.shape.params.len(),
                params.len()
            )));
        }
        let params: Vec<_> = params
            .iter()
            .zip(&self.shape.params)
            .map(|(value, id)| self.types.to_text(value, *id))
            .collect();
        let fetched = conn.execute(STATEMENT, &params, caps).await?;
        Ok(self.to_rows(fetched, caps))
    }

    /// Converts rows to JSON objects until they reach [`MAX_MESSAGE_LEN`] bytes.
    fn to_rows(&self, fetched: Fetched, caps: Caps) -> Rows {
        let names = self.unique_column_names();
        let mut bytes_left = MAX_MESSAGE_LEN.cast_signed();
        let mut is_cut = fetched.is_cut;
        let mut rows = Vec::new();
        for cells in fetched.rows {
            let mut row = Map::new();
            for ((name, (_, id)), cell) in names.iter().zip(&self.shape.columns).zip(cells) {
                let cell_len = cell.as_ref().map_or(0, |cell| cell.len());
                bytes_left -= (name.len() + cell_len).cast_signed();
                let value = match cell {
                    Some(cell) => {
                        let text = String::from_utf8_lossy(&cell);
                        self.types.to_json(&text, *id, &mut bytes_left)
                    }
                    None => Value::Null,
                };
                row.insert(name.clone(), value);
            }
            if bytes_left <= 0 {
                is_cut = true;
                break;
            }
            rows.push(Value::Object(row));
        }
        let count = if caps.finishes {
            fetched.count
        } else {
            rows.len() as u64
        };
        Rows {
            rows,
            count,
            is_cut,
        }
    }

    /// A repeated column name gets a suffix: `id`, `id_2`, `id_3`.
    fn unique_column_names(&self) -> Vec<String> {
        let mut taken = HashSet::new();
        let mut names = Vec::new();
        for (name, _) in &self.shape.columns {
            let mut candidate = name.clone();
            let mut suffix = 2;
            while taken.contains(&candidate) {
                candidate = format!("{name}_{suffix}");
                suffix += 1;
            }
            taken.insert(candidate.clone());
            names.push(candidate);
        }
        names
    }
}

async fn look_up_types(conn: &mut PgConn, shape: &Shape) -> Result<Types, DbError> {
    let column_ids = shape.columns.iter().map(|(_, id)| id);
    let ids: HashSet<_> = shape
        .params
        .iter()
        .chain(column_ids)
        .filter(|id| Types::needs_lookup(**id))
        .collect();
    if ids.is_empty() {
        return Ok(Types::default());
    }
    let ids: Vec<_> = ids.into_iter().map(ToString::to_string).collect();
    let id_array = format!("{{{}}}", ids.join(","));
    let caps = Caps {
        rows: 10_000,
        finishes: true,
    };
    conn.prepare("", LOOKUP).await?;
    let found = conn.execute("", &[Some(id_array)], caps).await?;
    let cells = found.rows.into_iter().flatten().flatten();
    let entries = cells.filter_map(|cell| serde_json::from_slice::<Entry>(&cell).ok());
    Ok(entries.collect())
}
