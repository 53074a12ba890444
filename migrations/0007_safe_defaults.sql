-- A deleted workspace, agent or list of leads keeps its row, and so all that refers to it, until it is purged.
-- `resources` shows only what is not deleted, so no query can serve a deleted row by forgetting to ask.
ALTER TABLE resources RENAME TO all_resources;
ALTER TABLE all_resources
    ADD deleted_at timestamptz,
    -- The row that was asked to be deleted: this one, or its workspace. Both come back together.
    ADD deleted_with uuid;
DROP INDEX resources_by_slug, resources_top_level;
CREATE UNIQUE INDEX resources_by_slug ON all_resources (workspace_id, kind, slug) WHERE deleted_at IS NULL;
CREATE UNIQUE INDEX resources_top_level ON all_resources (kind, slug) WHERE workspace_id IS NULL AND deleted_at IS NULL;
CREATE INDEX resources_by_workspace ON all_resources (workspace_id);
CREATE INDEX resources_by_deletion ON all_resources (deleted_at) WHERE deleted_with = id;
CREATE VIEW resources AS
    SELECT id, kind, workspace_id, slug, body, state, spec_digest, secrets, revision, created_at, updated_at
    FROM all_resources WHERE deleted_at IS NULL;

-- What the last applied file said of each resource. It outlives the resource, so that a deletion counts as a change.
CREATE TABLE baselines (
    -- Made from the workspace's id, the kind and the slug.
    id uuid PRIMARY KEY,
    -- Null for a data API. A workspace's own settings are under its id.
    workspace_id uuid,
    -- Only in the row of a workspace's own settings. The latest workspace that had this slug has it.
    workspace_slug text UNIQUE,
    -- A JSON object with a digest of each field's value.
    fields text NOT NULL,
    -- The same for its secrets, sealed, because a weak secret can be guessed from its digest.
    secrets bytea
);
CREATE INDEX baselines_by_workspace ON baselines (workspace_id);

-- Recent `notifications/cancelled` of agents that have held tools.
CREATE TABLE cancelled_requests (
    -- Of the client's key and the request's id.
    digest bytea PRIMARY KEY,
    agent_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    cancelled_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX cancelled_requests_by_agent ON cancelled_requests (agent_id, cancelled_at);

-- The agent that uploaded a file. Null for an admin, and where it is not known.
ALTER TABLE files ADD agent_id uuid;

-- Running replicas. Each has put the object replicas/ID in its file store.
CREATE TABLE replicas (
    id uuid PRIMARY KEY,
    -- Its file store, for the log.
    file_store text NOT NULL,
    seen_at timestamptz NOT NULL DEFAULT now()
);
