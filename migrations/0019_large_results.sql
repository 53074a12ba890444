-- A result that was too large for the model, which its caller can read in parts.
CREATE TABLE large_results (
    id uuid PRIMARY KEY,
    workspace_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    agent_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    caller bytea NOT NULL,
    -- Sealed.
    result bytea NOT NULL,
    size integer NOT NULL,
    expires_at timestamptz NOT NULL
);
-- A sealed value does not compress.
ALTER TABLE large_results ALTER result SET STORAGE EXTERNAL;
CREATE INDEX large_results_by_workspace ON large_results (workspace_id, expires_at) INCLUDE (size);
CREATE INDEX large_results_by_agent ON large_results (agent_id);
