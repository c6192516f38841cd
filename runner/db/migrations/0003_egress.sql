-- JSON: the org's egress lists and its role in AWS.
ALTER TABLE orgs ADD COLUMN settings TEXT NOT NULL DEFAULT '{}';

-- `sealed` is encrypted under the master key, and bound to the other columns but the time. `hosts` is a JSON list.
CREATE TABLE secrets (
    org TEXT NOT NULL REFERENCES orgs (name),
    name TEXT NOT NULL,
    hosts TEXT NOT NULL,
    sealed TEXT NOT NULL,
    updated_at BIGINT NOT NULL,
    PRIMARY KEY (org, name)
);

-- The gateway's certificate authority, by a digest of the master key that its own key is sealed under.
CREATE TABLE authorities (
    master_key TEXT PRIMARY KEY,
    certificate TEXT NOT NULL,
    sealed TEXT NOT NULL
);
