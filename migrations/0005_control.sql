-- What waits for a person: approvals, escalations, config requests and proposals.
CREATE TABLE cases (
    id uuid PRIMARY KEY,
    workspace_id uuid NOT NULL,
    agent_id uuid NOT NULL REFERENCES resources ON DELETE CASCADE,
    topic text NOT NULL,
    -- The same for identical cases, which share one row while it stands.
    fingerprint bytea NOT NULL,
    summary text NOT NULL,
    -- JSON. As text, it keeps its spelling, and its size is known without reading it.
    detail text NOT NULL,
    -- 'pending' and 'approved' read as 'expired' after expires_at.
    status text NOT NULL DEFAULT 'pending',
    reply text,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    decided_at timestamptz,
    decided_by text
);
CREATE INDEX cases_by_workspace ON cases (workspace_id, topic, id);
CREATE INDEX cases_by_fingerprint ON cases (agent_id, fingerprint, expires_at);
CREATE INDEX cases_by_expiry ON cases (expires_at);
CREATE INDEX pending_cases_by_workspace ON cases (workspace_id, topic, id) WHERE status = 'pending';
CREATE INDEX pending_cases_by_agent ON cases (agent_id, topic, expires_at) WHERE status = 'pending';

-- The outbox. A row is written in the transaction of its event.
CREATE TABLE webhook_deliveries (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    endpoint_id uuid NOT NULL REFERENCES resources ON DELETE CASCADE,
    event text NOT NULL,
    summary text NOT NULL,
    data text NOT NULL,
    status text NOT NULL DEFAULT 'pending',
    attempts integer NOT NULL DEFAULT 0,
    last_error text,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- Null once it is delivered or given up. A replica claims an attempt by moving this on.
    due_at timestamptz DEFAULT now()
);
CREATE INDEX webhook_deliveries_by_endpoint ON webhook_deliveries (endpoint_id, created_at, id);
CREATE INDEX webhook_deliveries_by_due ON webhook_deliveries (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX webhook_deliveries_queued ON webhook_deliveries (endpoint_id, due_at) WHERE due_at IS NOT NULL;

-- Conditions that have been announced, so that each is announced once.
CREATE TABLE announcements (
    key text PRIMARY KEY
);

-- It refers to nothing, so it outlives what it tells of.
CREATE TABLE audit_log (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Null for a data API.
    workspace_id uuid,
    actor text NOT NULL,
    action text NOT NULL,
    target text NOT NULL,
    detail jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX audit_log_by_workspace ON audit_log (workspace_id, id);

-- What budgets are held against. Every agent has rows, because a budget counts what was spent before it was set.
CREATE TABLE agent_spending (
    agent_id uuid NOT NULL,
    day date NOT NULL,
    spent_cents numeric(20, 4) NOT NULL,
    changed_by xid8 NOT NULL DEFAULT pg_current_xact_id(),
    PRIMARY KEY (agent_id, day)
);
CREATE INDEX agent_spending_by_change ON agent_spending (changed_by);
INSERT INTO agent_spending (agent_id, day, spent_cents)
    SELECT agent_id, (hour AT TIME ZONE 'UTC')::date, sum(cost_cents) FROM usage_hourly WHERE cost_cents > 0 GROUP BY 1, 2;
CREATE INDEX top_ups_by_time ON top_ups (workspace_id, created_at);

-- The sums of one conversation's calls, and of the model usage that its runtime reported.
CREATE TABLE agent_sessions (
    workspace_id uuid NOT NULL,
    agent_id uuid NOT NULL,
    session_id text COLLATE "C" NOT NULL,
    started_at timestamptz NOT NULL,
    last_active_at timestamptz NOT NULL,
    calls bigint NOT NULL DEFAULT 0,
    errors bigint NOT NULL DEFAULT 0,
    cost_cents numeric(28, 4) NOT NULL DEFAULT 0,
    input_tokens bigint NOT NULL DEFAULT 0,
    output_tokens bigint NOT NULL DEFAULT 0,
    model_cost_cents numeric(28, 4) NOT NULL DEFAULT 0,
    PRIMARY KEY (workspace_id, session_id, agent_id)
) WITH (fillfactor = 70);
-- Not by last_active_at, which would put an index write into every update.
CREATE INDEX agent_sessions_by_start ON agent_sessions (workspace_id, started_at);

CREATE TABLE agent_compute_usage (
    id uuid PRIMARY KEY,
    workspace_id uuid NOT NULL,
    deployed_agent_id uuid NOT NULL,
    session_id text COLLATE "C" NOT NULL,
    idempotency_key text NOT NULL,
    model text NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cost_cents numeric(20, 4) NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (workspace_id, session_id, deployed_agent_id, idempotency_key)
);
CREATE INDEX agent_compute_usage_by_workspace ON agent_compute_usage (workspace_id, id);

CREATE TABLE leads (
    list_id uuid NOT NULL REFERENCES resources ON DELETE CASCADE,
    key text COLLATE "C" NOT NULL,
    -- Text by field name.
    fields jsonb NOT NULL,
    status text NOT NULL DEFAULT 'new',
    notes text NOT NULL DEFAULT '',
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (list_id, key)
);
