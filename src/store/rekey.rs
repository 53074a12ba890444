//! Key rotation: tracks which secret keys the database needs, and re-encrypts all sealed values
//! with one key.

use serde_json::value::RawValue;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use uuid::Uuid;

use super::{Cipher, OpenError, StoreError};

/// The database identifies a key by its mark, which is the secret that the key derives for this
/// purpose.
const KEY_MARK_PURPOSE: &str = "key mark";
/// Where sealed values are stored: the table, the column of the owner's id, and the sealed column.
const SEALED_COLUMNS: [(&str, &str, &str); 7] = [
    ("all_resources", "id", "secrets"),
    ("baselines", "id", "secrets"),
    ("oauth_grants", "source_id", "tokens"),
    ("oauth_requests", "source_id", "proposal"),
    ("stored_calls", "id", "request"),
    ("stored_calls", "id", "result"),
    ("user_accounts", "id", "tokens"),
];

/// `marks` are those in `config_state`.
pub fn has_all_keys(cipher: &Cipher, marks: &[String]) -> bool {
    marks
        .iter()
        .all(|mark| cipher.derives(KEY_MARK_PURPOSE, mark))
}

/// Checks that `cipher` has every key that the database needs. If it does, its primary key is
/// recorded as needed too, because this replica will seal with it.
pub(super) async fn check_and_register_key(
    db: &mut PgConnection,
    cipher: &Cipher,
) -> Result<(), OpenError> {
    let mut transaction = db.begin().await?;
    let add =
        "UPDATE config_state SET key_marks = array_remove(key_marks, $1) || $1 RETURNING key_marks";
    let marks: Vec<String> = sqlx::query_scalar(add)
        .bind(cipher.derive(KEY_MARK_PURPOSE))
        .fetch_one(&mut *transaction)
        .await?;
    if !has_all_keys(cipher, &marks) {
        transaction.rollback().await?;
        return Err(OpenError::WrongKey);
    }
    transaction.commit().await?;
    Ok(())
}

/// Seals every value again with the primary key, and returns the number of values. `db` must belong
/// to a config transaction, so that no config is written meanwhile.
pub async fn reseal(db: &mut PgConnection, cipher: &Cipher) -> Result<usize, StoreError> {
    let mut count = 0;
    for (table, owner, column) in SEALED_COLUMNS {
        let select = format!(
            "SELECT {owner}, {column} FROM {table} WHERE {column} IS NOT NULL FOR NO KEY UPDATE"
        );
        let rows: Vec<(Uuid, Vec<u8>)> = sqlx::query_as(AssertSqlSafe(select))
            .fetch_all(&mut *db)
            .await?;

        let mut old_values = Vec::with_capacity(rows.len());
        let mut new_values = Vec::with_capacity(rows.len());
        for (owner_id, sealed) in rows {
            let plaintext: Box<RawValue> = cipher.open(owner_id, &sealed)?;
            new_values.push(cipher.seal(owner_id, &plaintext));
            old_values.push(sealed);
        }

        let update = format!(
            "UPDATE {table} SET {column} = new FROM unnest($1, $2) pair(old, new) WHERE {column} = old"
        );
        sqlx::query(AssertSqlSafe(update))
            .bind(old_values)
            .bind(&new_values)
            .execute(&mut *db)
            .await?;
        count += new_values.len();
    }
    sqlx::query("UPDATE config_state SET key_marks = ARRAY[$1]")
        .bind(cipher.derive(KEY_MARK_PURPOSE))
        .execute(db)
        .await?;
    Ok(count)
}
