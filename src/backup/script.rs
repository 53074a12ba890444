//! The changes that a restore makes to the script of `pg_restore`.

use std::io::{self, BufRead, BufReader, Read, Write};

/// A script's settings are among its first lines.
const HEADER_LINES: usize = 30;

/// `pg_restore` 17 and later start with this, and older servers refuse it.
const NEWER_SETTING: &[u8] = b"SET transaction_timeout = 0;\n";
const EMPTY_SEARCH_PATH: &[u8] = b"SELECT pg_catalog.set_config('search_path', '', false);\n";

const SET_CHECKS_ASIDE: &str = "CREATE TEMP TABLE toolgate_checks AS
        SELECT CASE WHEN conrelid <> 0 THEN 'TABLE ' || conrelid::regclass ELSE 'DOMAIN ' || contypid::regtype END AS owner,
            conname AS name, pg_get_constraintdef(oid) AS definition, obj_description(oid, 'pg_constraint') AS comment
        FROM pg_constraint WHERE contype = 'c' AND coninhcount = 0 AND coalesce(
            (SELECT relowner FROM pg_class WHERE oid = conrelid), (SELECT typowner FROM pg_type WHERE oid = contypid)) = session_user::regrole
            AND NOT EXISTS (SELECT FROM pg_depend WHERE objid IN (conrelid, contypid) AND deptype = 'e');
    DO $$ DECLARE item record; BEGIN FOR item IN SELECT * FROM pg_temp.toolgate_checks LOOP
        EXECUTE format('ALTER %s DROP CONSTRAINT %I', item.owner, item.name);
    END LOOP; END $$";

const PUT_CHECKS_BACK: &str = "DO $$ DECLARE item record; statement text; BEGIN FOR item IN SELECT * FROM pg_temp.toolgate_checks LOOP
        statement := format('ALTER %s ADD CONSTRAINT %I %s', item.owner, item.name, item.definition);
        BEGIN EXECUTE statement; EXCEPTION WHEN OTHERS THEN EXECUTE statement || ' NOT VALID'; END;
        EXECUTE format('COMMENT ON CONSTRAINT %I ON %s IS %L', item.name, regexp_replace(item.owner, '^TABLE ', ''), item.comment);
    END LOOP; END $$";

pub struct Edits {
    pub before_data: &'static str,
    pub at_end: &'static str,
    /// In place of the empty one, under which no function could name an object without its schema.
    search_path: Option<&'static str>,
    has_vectors_as_text: bool,
}

impl Edits {
    pub const NONE: Self = Self {
        before_data: "",
        at_end: "",
        search_path: None,
        has_vectors_as_text: false,
    };

    /// Agents write checks that look at the time or at other tables, which rows that were once taken may fail. So checks are
    /// added last, and one that fails then holds only for new rows.
    pub const FOR_AGENTS_TABLES: Self = Self {
        before_data: SET_CHECKS_ASIDE,
        at_end: PUT_CHECKS_BACK,
        search_path: Some("public, extensions"),
        ..Self::NONE
    };

    /// For memories on a server that has no pgvector. Their vectors are computed again if it ever has.
    pub const WITHOUT_VECTORS: Self = Self {
        at_end: "ALTER TABLE toolgate_memory.agent_memories DROP IF EXISTS embedding; UPDATE toolgate_memory.agent_memories SET model = NULL",
        has_vectors_as_text: true,
        ..Self::NONE
    };

    pub fn copy(&self, script: impl Read, out: &mut impl Write) -> io::Result<()> {
        let mut script = BufReader::new(script);
        let mut line = Vec::new();
        for number in 1.. {
            line.clear();
            script.read_until(b'\n', &mut line)?;
            let is_header = number <= HEADER_LINES;
            let is_vector_column =
                line.starts_with(b"    embedding ") && line.ends_with(b".halfvec\n");
            match self.search_path {
                Some(path) if is_header && line == EMPTY_SEARCH_PATH => {
                    writeln!(out, "SET search_path = {path};")?
                }
                _ if is_header && line == NEWER_SETTING => {}
                _ if is_vector_column && self.has_vectors_as_text => {
                    writeln!(out, "    embedding text")?
                }
                _ => out.write_all(&line)?,
            }
            // Rows are never edited.
            if line.is_empty() || line.starts_with(b"COPY ") {
                break;
            }
        }
        io::copy(&mut script, out).map(drop)
    }
}
