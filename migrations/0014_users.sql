-- A workspace's users: members, who sign in at a provider, and the users that an application names. The id is a hash of who
-- they are. A removed user keeps only the name, for the logs.
CREATE TABLE users (
    id uuid PRIMARY KEY,
    workspace_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    name text COLLATE "C" NOT NULL,
    -- The rest of this group is null or empty for an application's user.
    issuer text,
    subject text,
    -- Only if the provider vouches for it.
    address text,
    groups text[] NOT NULL DEFAULT '{}',
    signed_in_at timestamptz,
    created_at timestamptz NOT NULL DEFAULT now(),
    removed_at timestamptz
);
CREATE INDEX users_by_name ON users (workspace_id, name, id);
CREATE INDEX users_by_subject ON users (subject) WHERE subject IS NOT NULL;

CREATE OR REPLACE VIEW names AS
    SELECT id, workspace_id, kind, slug::text COLLATE "default" AS name, deleted_at IS NOT NULL AS is_deleted FROM all_resources
    UNION ALL SELECT id, workspace_id, 'key', hint, false FROM keys
    UNION ALL SELECT id, workspace_id, kind, name, true FROM former_names
    UNION ALL SELECT id, workspace_id, 'user', name::text COLLATE "default", removed_at IS NOT NULL FROM users;

-- What replicas must learn about the users that they have cached. A change locks the one row of user_state, so revisions
-- commit in order and have no gaps.
CREATE TABLE user_state (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    revision bigint NOT NULL
);
INSERT INTO user_state (revision) VALUES (0);
CREATE TABLE user_changes (
    revision bigint PRIMARY KEY,
    user_id uuid NOT NULL,
    revoked_grant uuid,
    -- The source at which their account has changed.
    source_id uuid,
    is_removal boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

ALTER TABLE keys ADD name text, ADD expires_at timestamptz, ADD last_used_at timestamptz,
    ADD user_id uuid REFERENCES users ON DELETE CASCADE;
CREATE INDEX keys_by_user ON keys (user_id) WHERE user_id IS NOT NULL;

-- OAuth clients of one agent: those that have registered, and the last good copies of metadata documents.
CREATE TABLE oauth_clients (
    agent_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    client_id text NOT NULL,
    name text NOT NULL,
    redirect_uris text[] NOT NULL,
    secret_hash bytea,
    -- For a metadata document, when it has to be fetched again.
    fresh_until timestamptz,
    created_at timestamptz NOT NULL DEFAULT now(),
    -- When a person last approved it.
    used_at timestamptz,
    PRIMARY KEY (agent_id, client_id)
);
CREATE INDEX unused_oauth_clients ON oauth_clients (agent_id, created_at) WHERE used_at IS NULL;

-- Access to one agent: what a person has allowed a client, or a token that an application has minted.
CREATE TABLE user_grants (
    id uuid PRIMARY KEY,
    agent_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    user_id uuid REFERENCES users ON DELETE CASCADE,
    -- The key that minted it, or that the person signed in with.
    key_id uuid REFERENCES keys ON DELETE CASCADE,
    -- These four are null for a minted token.
    client_id text,
    client_name text,
    redirect_uri text,
    code_challenge text,
    -- These two narrow a minted token.
    tools text[],
    budget_cents numeric(20, 4),
    created_at timestamptz NOT NULL DEFAULT now(),
    -- When tokens were last issued. Null until the code is exchanged.
    issued_at timestamptz,
    expires_at timestamptz NOT NULL
);
CREATE INDEX user_grants_by_user ON user_grants (user_id, agent_id, id) WHERE user_id IS NOT NULL;
CREATE INDEX user_grants_by_key ON user_grants (key_id, user_id, expires_at) WHERE key_id IS NOT NULL;
CREATE INDEX user_grants_by_agent ON user_grants (agent_id, id);
CREATE INDEX user_grants_by_expiry ON user_grants (expires_at);

-- A used code or refresh token is kept, so that its reuse is noticed.
CREATE TABLE user_tokens (
    hash bytea PRIMARY KEY,
    grant_id uuid NOT NULL REFERENCES user_grants ON DELETE CASCADE,
    -- 'code', 'access' or 'refresh'.
    kind text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at timestamptz NOT NULL,
    used_at timestamptz
);
CREATE INDEX user_tokens_by_grant ON user_tokens (grant_id, created_at);

-- A user's own account at a source. The id is made from those two, and the other columns are as in oauth_grants.
CREATE TABLE user_accounts (
    id uuid PRIMARY KEY,
    source_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    user_id uuid NOT NULL REFERENCES users ON DELETE CASCADE,
    settings bytea NOT NULL,
    tokens bytea,
    reason text,
    wanted_scopes text[] NOT NULL DEFAULT '{}',
    connected_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX user_accounts_by_source ON user_accounts (source_id, id);
CREATE INDEX user_accounts_by_user ON user_accounts (user_id);

-- A link opens a page of ours. Its PKCE verifier is made there, and is kept in the browser.
ALTER TABLE oauth_requests DROP verifier, ADD wanted_scopes text[] NOT NULL DEFAULT '{}';
DELETE FROM oauth_requests;

-- Who signed in at a provider, as JSON. Null for a sign-in with a key.
ALTER TABLE dashboard_sessions ADD person jsonb;

ALTER TABLE cases ADD user_id uuid;
CREATE INDEX cases_by_user ON cases (user_id, id) WHERE user_id IS NOT NULL;

-- Memories are stored under an owner's id: an agent's, or one of these.
CREATE TABLE memory_owners (
    id uuid PRIMARY KEY,
    agent_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    user_id uuid NOT NULL REFERENCES users ON DELETE CASCADE
);
CREATE INDEX memory_owners_by_agent ON memory_owners (agent_id);
CREATE INDEX memory_owners_by_user ON memory_owners (user_id);

-- What users' and tokens' budgets are held against. A payer is one user of one agent, or a token.
CREATE TABLE caller_spending (
    payer_id uuid NOT NULL,
    day date NOT NULL,
    spent_cents numeric(20, 4) NOT NULL,
    changed_by xid8 NOT NULL DEFAULT pg_current_xact_id(),
    PRIMARY KEY (payer_id, day)
);
CREATE INDEX caller_spending_by_change ON caller_spending (changed_by);

-- Each user's part of usage_hourly and of agent_sessions.
CREATE TABLE user_hourly (
    LIKE usage_hourly,
    user_id uuid NOT NULL,
    PRIMARY KEY (workspace_id, user_id, hour, agent_id, tool_name)
) WITH (fillfactor = 70);
CREATE INDEX user_hourly_by_hour ON user_hourly (workspace_id, hour);

CREATE TABLE user_sessions (
    LIKE agent_sessions,
    user_id uuid NOT NULL,
    PRIMARY KEY (workspace_id, user_id, session_id, agent_id)
) WITH (fillfactor = 70);

-- The codes of connect links that an application has already brought for confirmation.
CREATE TABLE used_connect_codes (
    digest bytea PRIMARY KEY,
    used_at timestamptz NOT NULL DEFAULT now()
);
