//! Which secret keys the database needs, and moving all that is sealed to one of them.

use serde_json::value::RawValue;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use uuid::Uuid;

use super::{Cipher, StoreError};

const MARK: &str = "key mark";
/// Each table that holds sealed values, the column of their owner's id, and theirs.
const SEALED: [(&str, &str, &str); 4] = [
    ("all_resources", "id", "secrets"),
    ("baselines", "id", "secrets"),
    ("oauth_grants", "source_id", "tokens"),
    ("oauth_requests", "source_id", "verifier"),
];

/// Says whether `cipher` has every key that is needed. If so, the one that it seals with is needed from now on.
pub(super) async fn admit(db: &mut PgConnection, cipher: &Cipher) -> sqlx::Result<bool> {
    let mut transaction = db.begin().await?;
    let add =
        "UPDATE config_state SET key_marks = array_remove(key_marks, $1) || $1 RETURNING key_marks";
    let marks: Vec<String> = sqlx::query_scalar(add)
        .bind(cipher.derive(MARK))
        .fetch_one(&mut *transaction)
        .await?;
    let has_all = marks.iter().all(|mark| cipher.derives(MARK, mark));
    if has_all {
        transaction.commit().await
    } else {
        transaction.rollback().await
    }
    .map(|()| has_all)
}

/// Seals every value with the first key, and gives their number. `db` is an edit's, so no config is written meanwhile.
pub async fn reseal(db: &mut PgConnection, cipher: &Cipher) -> Result<usize, StoreError> {
    let mut count = 0;
    for (table, owner, column) in SEALED {
        let read = format!(
            "SELECT {owner}, {column} FROM {table} WHERE {column} IS NOT NULL FOR NO KEY UPDATE"
        );
        let (owners, old): (Vec<Uuid>, Vec<Vec<u8>>) =
            sqlx::query_as::<_, (Uuid, Vec<u8>)>(AssertSqlSafe(read))
                .fetch_all(&mut *db)
                .await?
                .into_iter()
                .unzip();
        let again = |(owner, old): (&Uuid, &Vec<u8>)| {
            Ok(cipher.seal(*owner, &cipher.open::<Box<RawValue>>(*owner, old)?))
        };
        let new = owners
            .iter()
            .zip(&old)
            .map(again)
            .collect::<Result<Vec<_>, StoreError>>()?;
        let write = format!(
            "UPDATE {table} SET {column} = new FROM unnest($1, $2) pair(old, new) WHERE {column} = old"
        );
        sqlx::query(AssertSqlSafe(write))
            .bind(old)
            .bind(&new)
            .execute(&mut *db)
            .await?;
        count += new.len();
    }
    sqlx::query("UPDATE config_state SET key_marks = ARRAY[$1]")
        .bind(cipher.derive(MARK))
        .execute(db)
        .await?;
    Ok(count)
}
