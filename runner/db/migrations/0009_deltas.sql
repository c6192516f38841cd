-- What a kept sandbox's files have gained since its last snapshot. Each row is one delta, compressed with zstd.
CREATE TABLE deltas (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    number BIGINT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (sandbox, number)
);

-- The last delta that the sandbox's snapshot holds. A row up to that number no longer counts.
ALTER TABLE sandboxes ADD COLUMN saved_delta BIGINT NOT NULL DEFAULT 0;

-- The snapshot from before the session's last upgrade. It is kept for as long as it is named here and not deleted.
ALTER TABLE sandboxes ADD COLUMN before_upgrade TEXT;
CREATE INDEX sandboxes_by_before_upgrade ON sandboxes (before_upgrade);
