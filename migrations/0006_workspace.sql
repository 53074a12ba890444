-- Workspaces that have a database. It refers to nothing, because the row must outlast the workspace until that is dropped.
CREATE TABLE workspace_databases (
    workspace_id uuid PRIMARY KEY,
    has_memory boolean NOT NULL DEFAULT false,
    -- When to look for a deleted workspace, deleted agents' memories and missing vectors.
    tend_at timestamptz
);
CREATE INDEX workspace_databases_by_due ON workspace_databases (tend_at) WHERE tend_at IS NOT NULL;

-- A file's bytes are the object WORKSPACE_ID/ID, so a name never becomes a path.
CREATE TABLE files (
    id uuid PRIMARY KEY,
    workspace_id uuid NOT NULL,
    name text COLLATE "C" NOT NULL,
    -- 'uploading' holds its share of the quota, 'stored' is a file, and 'discarded' only waits for its object to be deleted.
    state text NOT NULL,
    size bigint NOT NULL,
    content_type text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    -- When to delete the object and the row. Null while it is stored.
    discard_at timestamptz
);
CREATE UNIQUE INDEX files_by_name ON files (workspace_id, name) WHERE state = 'stored';
CREATE INDEX files_by_workspace ON files (workspace_id) INCLUDE (size, state);
CREATE INDEX files_by_discard ON files (discard_at) WHERE discard_at IS NOT NULL;

-- What lies outside this database cannot be deleted in its transactions, so a deletion leaves word for the janitor.
CREATE FUNCTION note_deleted_owner() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE workspace_databases SET tend_at = now() WHERE workspace_id = coalesce(OLD.workspace_id, OLD.id);
    UPDATE files SET state = 'discarded', discard_at = now() WHERE workspace_id = OLD.id AND state = 'stored';
    RETURN NULL;
END
$$;
CREATE TRIGGER note_deleted_owner AFTER DELETE ON resources
    FOR EACH ROW WHEN (OLD.kind IN ('workspace', 'agent')) EXECUTE FUNCTION note_deleted_owner();
