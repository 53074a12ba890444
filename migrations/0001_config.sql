-- Config. Every write locks the one row of config_state, so revisions commit in order and a replica can ask for
-- "everything after revision N".
CREATE TABLE config_state (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    revision bigint NOT NULL,
    -- A mark of each secret key that may have encrypted something here, so that a start without one is refused.
    key_marks text[] NOT NULL DEFAULT '{}'
);
INSERT INTO config_state (revision) VALUES (0);

-- OpenAPI documents by SHA-256, stored once however many sources use them.
CREATE TABLE specs (
    digest bytea PRIMARY KEY,
    document bytea NOT NULL
);

CREATE TABLE resources (
    id uuid PRIMARY KEY,
    kind text NOT NULL,
    workspace_id uuid REFERENCES resources ON DELETE CASCADE,
    slug text COLLATE "C" NOT NULL,
    -- The resource's part of the config file. json, not jsonb, keeps the order of keys and the spelling of numbers.
    body json NOT NULL,
    -- What toolgate adds: a site's public id; a source's tool names and the hosts that may see its secrets.
    state json NOT NULL,
    spec_digest bytea REFERENCES specs,
    secrets bytea,
    revision bigint NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX resources_by_slug ON resources (workspace_id, kind, slug);
CREATE UNIQUE INDEX resources_top_level ON resources (kind, slug) WHERE workspace_id IS NULL;
CREATE INDEX resources_by_revision ON resources (revision, id);
CREATE INDEX resources_by_spec ON resources (spec_digest) WHERE spec_digest IS NOT NULL;

CREATE TABLE deleted_resources (
    revision bigint NOT NULL,
    id uuid NOT NULL,
    PRIMARY KEY (revision, id)
);

CREATE TABLE keys (
    id uuid PRIMARY KEY,
    workspace_id uuid NOT NULL REFERENCES resources ON DELETE CASCADE,
    scope text NOT NULL,
    agent_id uuid REFERENCES resources ON DELETE CASCADE,
    hash bytea NOT NULL UNIQUE,
    -- The key's first characters, by which a person can tell it from the others.
    hint text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX keys_by_workspace ON keys (workspace_id, id);
CREATE INDEX keys_by_agent ON keys (agent_id) WHERE agent_id IS NOT NULL;
