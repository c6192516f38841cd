-- What has become of an OAuth refresh token since it was stored in the secret of this name. `origin` is a keyed hash of
-- the secret's value, so a new value begins with a new row.
CREATE TABLE grants (
    org TEXT NOT NULL REFERENCES orgs (name),
    secret TEXT NOT NULL,
    origin TEXT NOT NULL,
    -- It rises with every change of the row.
    revision BIGINT NOT NULL DEFAULT 0,
    -- Encrypted JSON with the newest tokens. It is null until the first refresh has ended.
    tokens BYTEA,
    -- Why the provider has refused the grant for good, or empty.
    refusal TEXT NOT NULL DEFAULT '',
    -- The refresh that has begun and not ended, with its host and its deadline. `attempt` is empty if there is none.
    attempt TEXT NOT NULL DEFAULT '',
    node TEXT NOT NULL DEFAULT '',
    deadline BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (org, secret, origin)
);
