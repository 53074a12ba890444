-- A source's OAuth tokens. The row is locked while they are renewed, so one replica at a time does it.
CREATE TABLE oauth_grants (
    source_id uuid PRIMARY KEY REFERENCES resources ON DELETE CASCADE,
    -- A digest of the client, scopes and hosts that the tokens were issued for. Under any others they are void.
    settings bytea NOT NULL,
    tokens bytea,
    -- Why there are no tokens.
    reason text,
    updated_at timestamptz NOT NULL DEFAULT now()
);

-- Connect links that were handed out and not yet used.
CREATE TABLE oauth_requests (
    state_hash bytea PRIMARY KEY,
    source_id uuid NOT NULL REFERENCES resources ON DELETE CASCADE,
    settings bytea NOT NULL,
    -- The PKCE verifier, encrypted.
    verifier bytea NOT NULL,
    expires_at timestamptz NOT NULL
);
CREATE INDEX oauth_requests_by_source ON oauth_requests (source_id, expires_at);
