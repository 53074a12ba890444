-- The size of each workspace's config, for `quotas.config_mb`. Triggers keep it, so no write has to add it all up.
CREATE TABLE config_sizes (
    workspace_id uuid PRIMARY KEY,
    bytes bigint NOT NULL,
    -- The last transaction that changed it, and the size before that.
    changed_by xid8 NOT NULL DEFAULT pg_current_xact_id(),
    previous_bytes bigint NOT NULL DEFAULT 0
);

-- 1 KB stands for what every resource takes in memory. Disabling something never makes it larger, and an agent counts as
-- at least 8 KB, so that a workspace past its quota can still restrict one.
CREATE FUNCTION config_size(kind text, body json, state json, secrets bytea, spec bytea) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT greatest(CASE kind WHEN 'agent' THEN 8192 END,
        1024::bigint + octet_length(replace(body::text, '"enabled":false', '"enabled":true')) + octet_length(state::text)
            + coalesce(octet_length(secrets), 0) + coalesce((SELECT octet_length(document) FROM specs WHERE digest = spec), 0))
$$;

CREATE FUNCTION add_config_size(workspace uuid, added numeric) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO config_sizes AS size (workspace_id, bytes) VALUES (workspace, added)
    ON CONFLICT (workspace_id) DO UPDATE SET bytes = size.bytes + excluded.bytes, changed_by = excluded.changed_by,
        previous_bytes = CASE WHEN size.changed_by = excluded.changed_by THEN size.previous_bytes ELSE size.bytes END;
END
$$;

CREATE FUNCTION track_config_sizes() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP <> 'INSERT' THEN
        PERFORM add_config_size(workspace_id, -sum(config_size(kind, body, state, secrets, spec_digest)))
        FROM old_rows WHERE workspace_id IS NOT NULL GROUP BY workspace_id;
    END IF;
    IF TG_OP = 'DELETE' THEN
        DELETE FROM config_sizes WHERE workspace_id IN (SELECT id FROM old_rows WHERE kind = 'workspace');
    ELSE
        PERFORM add_config_size(workspace_id, sum(config_size(kind, body, state, secrets, spec_digest)))
        FROM new_rows WHERE workspace_id IS NOT NULL GROUP BY workspace_id;
    END IF;
    RETURN NULL;
END
$$;
CREATE TRIGGER track_inserted_sizes AFTER INSERT ON all_resources REFERENCING NEW TABLE AS new_rows
    FOR EACH STATEMENT EXECUTE FUNCTION track_config_sizes();
CREATE TRIGGER track_updated_sizes AFTER UPDATE ON all_resources REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
    FOR EACH STATEMENT EXECUTE FUNCTION track_config_sizes();
CREATE TRIGGER track_deleted_sizes AFTER DELETE ON all_resources REFERENCING OLD TABLE AS old_rows
    FOR EACH STATEMENT EXECUTE FUNCTION track_config_sizes();

INSERT INTO config_sizes (workspace_id, bytes)
SELECT workspace_id, sum(config_size(kind, body, state, secrets, spec_digest)) FROM all_resources
WHERE workspace_id IS NOT NULL GROUP BY workspace_id;
