-- The key that encrypts an org's data, wrapped by the master key. The server's own key has an empty `owner`.
-- `master_key` is the master key's id, and is the same in every row.
CREATE TABLE data_keys (
    owner TEXT PRIMARY KEY,
    master_key TEXT NOT NULL,
    wrapped BYTEA NOT NULL
);

-- The packs and manifests that were stored before this migration, and have yet to be encrypted.
CREATE TABLE clear_blobs (
    key TEXT PRIMARY KEY,
    org TEXT NOT NULL
);
INSERT INTO clear_blobs (key, org)
    SELECT p.pack, MIN(o.org) FROM object_packs p JOIN objects o ON o.id = p.object GROUP BY p.pack;
INSERT INTO clear_blobs (key, org) SELECT id || '/manifest', org FROM objects WHERE state = 'live';

-- In an encrypted message, `body` is encrypted, and `head` is the base64 of the encrypted JSON.
ALTER TABLE messages ADD COLUMN is_encrypted BIGINT NOT NULL DEFAULT 0;
CREATE INDEX messages_in_the_clear ON messages (invocation, kind) WHERE is_encrypted = 0;
