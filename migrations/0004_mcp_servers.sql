-- What the last look at each remote MCP server found. Its accepted definitions are its row's spec.
CREATE TABLE mcp_server_checks (
    source_id uuid PRIMARY KEY REFERENCES resources ON DELETE CASCADE,
    -- A replica claims the next look by moving this on.
    due_at timestamptz NOT NULL,
    checked_at timestamptz,
    status text NOT NULL DEFAULT 'unknown',
    error text,
    protocol_version text,
    -- The definitions that wait for an admin, as JSON by name, and their number.
    waiting bytea,
    waiting_count integer NOT NULL DEFAULT 0
);
CREATE INDEX mcp_server_checks_by_due ON mcp_server_checks (due_at);
