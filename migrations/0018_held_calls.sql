ALTER TABLE stored_calls
    ADD created_at timestamptz NOT NULL DEFAULT now(),
    -- The approval that it waits for, or last waited for.
    ADD approval_id uuid,
    -- Sealed: all that is needed to run it. Only a held call has it.
    ADD request bytea,
    -- That of a held call's token. It is kept past its expiry while the call waits.
    ADD grant_id uuid,
    -- When a replica is to take up a held call.
    ADD due_at timestamptz,
    -- False if it has ended with nothing sent. Its result is then found only by its id, and a repeat runs.
    ADD answers_repeats boolean NOT NULL DEFAULT true,
    -- If it is an MCP task, a digest of its caller without the session, which requests about a task do not name.
    ADD task_owner bytea,
    ADD is_cancelled boolean NOT NULL DEFAULT false;
CREATE INDEX stored_calls_by_approval ON stored_calls (approval_id) WHERE approval_id IS NOT NULL;
CREATE INDEX stored_calls_by_due ON stored_calls (due_at) WHERE request IS NOT NULL;

-- A held call is due once its approval has been decided, or else when that expires.
CREATE FUNCTION schedule_held_calls() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE stored_calls SET due_at = CASE WHEN NEW.status = 'pending' THEN NEW.expires_at ELSE now() END
    WHERE approval_id = NEW.id AND request IS NOT NULL;
    RETURN NULL;
END
$$;
CREATE TRIGGER schedule_held_calls AFTER UPDATE ON cases FOR EACH ROW WHEN (OLD.status = 'pending') EXECUTE FUNCTION schedule_held_calls();

-- How the call of an approval has ended.
ALTER TABLE cases ADD outcome text, ADD error_code text, ADD ended_at timestamptz;
