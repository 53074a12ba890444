-- A call whose outcome is kept for its caller: because it has an idempotency key, or because its response was not delivered.
CREATE TABLE stored_calls (
    -- With a key, it is derived from that and from the caller.
    id uuid PRIMARY KEY,
    workspace_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    agent_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    caller bytea NOT NULL,
    -- Of the caller, the tool and the arguments.
    digest bytea NOT NULL,
    -- A quick hash of the same, by which replicas know which calls to look up.
    fingerprint bigint NOT NULL,
    is_keyed boolean NOT NULL,
    -- Random for each attempt to run it, so that a late write of one attempt cannot change the row of another.
    run uuid NOT NULL,
    -- The replica that runs it moves this on. Null once it has ended. In the past, its outcome is unknown.
    running_until timestamptz,
    -- Sealed. Null once it has ended, its outcome is unknown.
    result bytea,
    -- What it counts against its workspace's quota.
    size integer NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL
);
CREATE INDEX stored_calls_by_digest ON stored_calls (digest) WHERE NOT is_keyed;
CREATE INDEX stored_calls_by_time ON stored_calls (updated_at) WHERE NOT is_keyed;
CREATE INDEX stored_calls_by_workspace ON stored_calls (workspace_id, expires_at) INCLUDE (size);
CREATE INDEX stored_calls_by_agent ON stored_calls (agent_id);

CREATE INDEX cancelled_requests_by_time ON cancelled_requests (cancelled_at);
