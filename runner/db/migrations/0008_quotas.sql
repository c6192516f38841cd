-- JSON: null, or the only functions that the key may invoke.
ALTER TABLE api_keys ADD COLUMN functions TEXT NOT NULL DEFAULT 'null';

-- A pack outlasts the object that wrote it. `bytes` is an equal share of what that object stored.
ALTER TABLE packs ADD COLUMN org TEXT NOT NULL DEFAULT '';
ALTER TABLE packs ADD COLUMN bytes BIGINT NOT NULL DEFAULT 0;
UPDATE packs SET org = COALESCE((SELECT MIN(o.org) FROM object_packs p JOIN objects o ON o.id = p.object WHERE p.pack = key), ''),
                 bytes = COALESCE((SELECT stored_bytes FROM objects WHERE key = id || '/pack-0'), 0);
CREATE INDEX packs_by_org ON packs (org);
