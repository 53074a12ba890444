-- Usage and credits. Nothing here refers to config: the books outlive the agents and workspaces in them.
CREATE TABLE usage_logs (
    id uuid NOT NULL,
    workspace_id uuid NOT NULL,
    created_at timestamptz NOT NULL,
    latency_ms integer NOT NULL,
    cost_cents numeric(20, 4) NOT NULL,
    provider_id text NOT NULL,
    status text NOT NULL,
    metadata jsonb NOT NULL,
    -- The only index. A filter on anything else first finds its hours in usage_hourly.
    PRIMARY KEY (workspace_id, created_at, id)
) PARTITION BY RANGE (created_at);

-- Makes the partition of one UTC day. Attaching, unlike PARTITION OF, does not wait for readers.
CREATE FUNCTION ensure_usage_partition(day date) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name text := 'usage_logs_' || to_char(day, 'YYYYMMDD');
BEGIN
    IF to_regclass(name) IS NOT NULL THEN
        RETURN;
    END IF;
    LOCK TABLE ONLY usage_logs IN SHARE UPDATE EXCLUSIVE MODE;
    IF to_regclass(name) IS NULL THEN
        EXECUTE format('CREATE TABLE %I (LIKE usage_logs)', name);
        EXECUTE format('ALTER TABLE usage_logs ATTACH PARTITION %I FOR VALUES FROM (%L) TO (%L)',
            name, day::timestamp AT TIME ZONE 'UTC', (day + 1)::timestamp AT TIME ZONE 'UTC');
    END IF;
END
$$;

-- Drops the partitions of all days before `oldest_kept`, and counts them.
CREATE FUNCTION drop_usage_partitions(oldest_kept date) RETURNS integer LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    name text;
    dropped integer := 0;
BEGIN
    FOR name IN
        SELECT relname FROM pg_inherits JOIN pg_class ON pg_class.oid = inhrelid
        WHERE inhparent = 'usage_logs'::regclass AND relname ~ '^usage_logs_[0-9]{8}$'
            AND relname < 'usage_logs_' || to_char(oldest_kept, 'YYYYMMDD')
    LOOP
        EXECUTE format('DROP TABLE IF EXISTS %I', name);
        dropped := dropped + 1;
    END LOOP;
    RETURN dropped;
END
$$;

-- Calls to tools that do not exist are summed under the empty name, so that callers cannot multiply these rows.
CREATE TABLE usage_hourly (
    workspace_id uuid NOT NULL,
    hour timestamptz NOT NULL,
    agent_id uuid NOT NULL,
    tool_name text COLLATE "C" NOT NULL,
    calls bigint NOT NULL,
    errors bigint NOT NULL,
    cost_cents numeric(28, 4) NOT NULL,
    latency_ms_sum bigint NOT NULL,
    -- Calls per bucket; the bounds are LATENCY_BOUNDS_MS in src/usage/batch.rs.
    latency_histogram bigint[] NOT NULL,
    last_call_at timestamptz NOT NULL,
    PRIMARY KEY (workspace_id, hour, agent_id, tool_name)
) WITH (fillfactor = 70);

-- How much of each spool segment is in usage_logs. It moves in the same transaction as the rows, which is what makes
-- a replay harmless. Rows are kept for good, so a data folder restored from a backup bills nothing twice.
CREATE TABLE spool_cursors (
    segment uuid PRIMARY KEY,
    stored_bytes bigint NOT NULL
);

-- The balance is credited_cents - spent_cents. Both only grow.
CREATE TABLE balances (
    workspace_id uuid PRIMARY KEY,
    credited_cents numeric(20, 4) NOT NULL DEFAULT 0,
    spent_cents numeric(20, 4) NOT NULL DEFAULT 0,
    -- Lets a replica read only the balances that changed since it last looked.
    changed_by xid8 NOT NULL DEFAULT pg_current_xact_id()
);
CREATE INDEX balances_by_change ON balances (changed_by);

CREATE TABLE top_ups (
    workspace_id uuid NOT NULL,
    idempotency_key text NOT NULL,
    amount_cents numeric(20, 4) NOT NULL CHECK (amount_cents > 0),
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (workspace_id, idempotency_key)
);
