//! Maps PostgreSQL's rows and values to types.
//!
//! sqlx can derive this, but its macros build a second copy of sqlx and of all its dependencies.

use sqlx::error::BoxDynError;
use sqlx::postgres::{PgTypeInfo, PgValueRef};
use sqlx::{Decode, Postgres, Type};

use crate::config::Money;

/// Reads each listed field of a struct from the column of that name. Any other fields follow, as expressions of the row.
macro_rules! from_row {
    ($type:ty: $($column:ident),+ $(; |$row:ident| $($field:ident: $value:expr),+)?) => {
        impl sqlx::FromRow<'_, sqlx::postgres::PgRow> for $type {
            fn from_row(row: &sqlx::postgres::PgRow) -> sqlx::Result<Self> {
                use sqlx::Row as _;
                $(let $row = row;)?
                Ok(Self {
                    $($column: row.try_get(stringify!($column))?,)+
                    $($($field: $value,)+)?
                })
            }
        }
    };
}

/// Stores an enum in a `text` column, under the names that serde gives its variants.
macro_rules! stored_as_text {
    ($type:ty) => {
        impl sqlx::Type<sqlx::Postgres> for $type {
            fn type_info() -> sqlx::postgres::PgTypeInfo {
                <str as sqlx::Type<sqlx::Postgres>>::type_info()
            }
        }

        impl sqlx::postgres::PgHasArrayType for $type {
            fn array_type_info() -> sqlx::postgres::PgTypeInfo {
                <&str as sqlx::postgres::PgHasArrayType>::array_type_info()
            }
        }

        impl sqlx::Encode<'_, sqlx::Postgres> for $type {
            fn encode_by_ref(
                &self,
                buffer: &mut sqlx::postgres::PgArgumentBuffer,
            ) -> Result<sqlx::encode::IsNull, sqlx::error::BoxDynError> {
                let name = serde_json::to_value(self)?;
                sqlx::Encode::<sqlx::Postgres>::encode(name.as_str(), buffer)
            }
        }

        impl sqlx::Decode<'_, sqlx::Postgres> for $type {
            fn decode(
                value: sqlx::postgres::PgValueRef<'_>,
            ) -> Result<Self, sqlx::error::BoxDynError> {
                Ok(serde_json::from_value(value.as_str()?.into())?)
            }
        }
    };
}

pub(crate) use {from_row, stored_as_text};

impl Type<Postgres> for Money {
    fn type_info() -> PgTypeInfo {
        <i64 as Type<Postgres>>::type_info()
    }
}

impl Decode<'_, Postgres> for Money {
    fn decode(value: PgValueRef<'_>) -> Result<Self, BoxDynError> {
        <i64 as Decode<Postgres>>::decode(value).map(Self)
    }
}
