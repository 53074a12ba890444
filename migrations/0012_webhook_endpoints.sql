-- How fast each endpoint is sent to, by all replicas together.
CREATE TABLE webhook_endpoints (
    endpoint_id uuid PRIMARY KEY REFERENCES all_resources ON DELETE CASCADE,
    -- Nothing is sent before this. A replica takes its turn by moving it on.
    next_send_at timestamptz NOT NULL,
    -- That of its row in `resources` at its last turn. A change, such as a new URL, ends a pause.
    revision bigint NOT NULL,
    -- When it last answered 429.
    limited_at timestamptz,
    -- It answered 410, and is disabled while its row in `resources` has this revision.
    gone_at_revision bigint
);
