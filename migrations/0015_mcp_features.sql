-- The end of what a server's program has written to standard error, with secrets masked.
ALTER TABLE mcp_server_checks ADD stderr text;

-- What one replica has got from a client, or for one, and another may be waiting for. The value is sealed.
CREATE TABLE mailbox (
    key bytea NOT NULL,
    name_hash bytea NOT NULL,
    value bytea NOT NULL,
    updated_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    caller bytea NOT NULL,
    PRIMARY KEY (key, name_hash)
);
CREATE INDEX mailbox_by_time ON mailbox (updated_at);
CREATE INDEX mailbox_by_caller ON mailbox (caller, updated_at);
