-- Each source's status, from the latest call that revealed it.
CREATE TABLE source_health (
    source_id uuid PRIMARY KEY REFERENCES all_resources ON DELETE CASCADE,
    -- ok, down or not_connected
    status text NOT NULL,
    error text,
    checked_at timestamptz NOT NULL,
    -- When source.unauthorized was last sent, and whether that was for the present failure.
    announced_at timestamptz,
    is_announced boolean NOT NULL DEFAULT false
);
