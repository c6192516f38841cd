-- A release is one layer on its parent's. `defaults` is JSON.
ALTER TABLE releases ADD COLUMN parent TEXT REFERENCES releases (id);
ALTER TABLE releases ADD COLUMN defaults TEXT NOT NULL DEFAULT '{}';

-- `dependencies` is a child of the version's template, and lies beneath its code. `built` lies above that.
ALTER TABLE versions ADD COLUMN dependencies TEXT REFERENCES releases (id);
ALTER TABLE versions ADD COLUMN built TEXT REFERENCES releases (id);

-- What a source or some steps gave: a release, or the saved files after one step. `key` is a digest of what went in.
CREATE TABLE build_cache (
    org TEXT NOT NULL REFERENCES orgs (name),
    key TEXT NOT NULL,
    release_id TEXT REFERENCES releases (id),
    object TEXT REFERENCES objects (id),
    used_at BIGINT NOT NULL,
    PRIMARY KEY (org, key)
);
