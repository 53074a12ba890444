-- Each run of a replica. It stays after a crash, because what it has leased may have been spent.
CREATE TABLE replica_runs (
    id uuid PRIMARY KEY,
    -- The id of its data folder. The next run in that folder stores this one's usage, and then deletes this row.
    folder_id uuid NOT NULL,
    host text NOT NULL,
    folder text NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    seen_at timestamptz NOT NULL DEFAULT now()
);
CREATE VIEW live_replicas AS SELECT id FROM replica_runs WHERE seen_at > now() - interval '6 seconds';

-- The most that a replica may still add to a payer's stored spending. Storing a call's debit lowers it in the same transaction.
CREATE TABLE leases (
    payer_id uuid NOT NULL,
    -- 'workspace', 'agent' or 'caller'.
    payer_kind text NOT NULL,
    replica_id uuid NOT NULL REFERENCES replica_runs ON DELETE CASCADE,
    cents numeric(20, 4) NOT NULL,
    calls bigint NOT NULL,
    renewed_at timestamptz NOT NULL,
    -- When the replica last asked the others to give back what they have not spent.
    recalled_at timestamptz,
    PRIMARY KEY (payer_id, payer_kind, replica_id)
) WITH (fillfactor = 70);
CREATE INDEX leases_by_replica ON leases (replica_id);
CREATE INDEX leases_by_recall ON leases (recalled_at) WHERE recalled_at IS NOT NULL;

-- Whoever renews leases locks this table. Unlike an advisory lock, that can be done before a transaction takes its snapshot.
CREATE TABLE lease_lock ();

-- Calls are counted only while a budget limits them.
ALTER TABLE agent_spending ADD calls bigint NOT NULL DEFAULT 0;
ALTER TABLE caller_spending ADD calls bigint NOT NULL DEFAULT 0;

-- The token bucket of a source's `rate_limit`, while there are several replicas.
CREATE UNLOGGED TABLE source_tokens (
    source_id uuid PRIMARY KEY REFERENCES all_resources ON DELETE CASCADE,
    tokens float8 NOT NULL,
    last_taken bigint NOT NULL,
    updated_at timestamptz NOT NULL
);

-- Each replica's part of a source's `max_concurrency`, while there are several.
CREATE TABLE source_permits (
    source_id uuid NOT NULL,
    replica_id uuid NOT NULL REFERENCES replica_runs ON DELETE CASCADE,
    held bigint NOT NULL,
    -- Its calls that run or wait.
    wanted bigint NOT NULL,
    PRIMARY KEY (replica_id, source_id)
) WITH (fillfactor = 70);
