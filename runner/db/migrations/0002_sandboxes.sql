CREATE TABLE packs (
    key TEXT PRIMARY KEY
);

-- A pending object pins its parent's packs here. A pack with no row is dead, and can never get one again.
CREATE TABLE object_packs (
    object TEXT NOT NULL REFERENCES objects (id),
    pack TEXT NOT NULL REFERENCES packs (key),
    PRIMARY KEY (object, pack)
);
CREATE INDEX object_packs_by_pack ON object_packs (pack);

-- `keeping` is 'named' for one that a user asked for, and 'held' while a fork's children are being recorded. An
-- 'automatic' or 'deleted' one goes once no sandbox refers to it.
CREATE TABLE snapshots (
    id TEXT PRIMARY KEY REFERENCES objects (id),
    org TEXT NOT NULL REFERENCES orgs (name),
    sandbox TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT,
    keeping TEXT NOT NULL,
    parent TEXT,
    function_name TEXT,
    version BIGINT,
    release_id TEXT NOT NULL REFERENCES releases (id),
    toolkit TEXT NOT NULL REFERENCES toolkits (build),
    settings TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    UNIQUE (org, name),
    FOREIGN KEY (org, function_name, version) REFERENCES versions (org, function_name, number)
);

-- Sessions, and sandboxes that were made through the API. Pooled ones have no record.
CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs (name),
    owner TEXT NOT NULL REFERENCES nodes (id),
    epoch BIGINT NOT NULL,
    state TEXT NOT NULL,
    start TEXT NOT NULL,
    session TEXT,
    snapshot TEXT REFERENCES snapshots (id),
    wakes_from TEXT NOT NULL,
    function_name TEXT,
    version BIGINT,
    release_id TEXT NOT NULL REFERENCES releases (id),
    toolkit TEXT NOT NULL REFERENCES toolkits (build),
    settings TEXT NOT NULL,
    news TEXT NOT NULL,
    active_at BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    UNIQUE (org, function_name, session),
    FOREIGN KEY (org, function_name, version) REFERENCES versions (org, function_name, number)
);
CREATE INDEX sandboxes_by_snapshot ON sandboxes (snapshot);
