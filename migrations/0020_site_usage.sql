-- How often a site's tool ended in each way on a day, in UTC.
CREATE TABLE site_usage (
    site_id uuid NOT NULL REFERENCES all_resources ON DELETE CASCADE,
    day date NOT NULL,
    tool text NOT NULL,
    -- A call, or a page on which the tool could not be registered.
    is_call boolean NOT NULL,
    -- The kind of error, or empty for a success.
    error text NOT NULL,
    count bigint NOT NULL,
    total_ms bigint NOT NULL,
    last_at timestamptz NOT NULL,
    PRIMARY KEY (site_id, day, tool, is_call, error)
);

-- When a page last asked for a site's config.
CREATE TABLE site_polls (
    site_id uuid PRIMARY KEY REFERENCES all_resources ON DELETE CASCADE,
    last_at timestamptz NOT NULL
);

-- Each write of an agent checks these sites.
CREATE INDEX sites_with_calls ON all_resources (workspace_id) WHERE kind = 'site' AND strpos(body::text, '"calls":') > 0;
