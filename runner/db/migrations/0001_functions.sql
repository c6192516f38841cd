-- One text for SQLite and PostgreSQL. Times are milliseconds since 1970.

CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    store TEXT NOT NULL DEFAULT '',
    created_at BIGINT NOT NULL
);

CREATE TABLE orgs (
    name TEXT PRIMARY KEY
);
INSERT INTO orgs (name) VALUES ('default');

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    org TEXT NOT NULL REFERENCES orgs (name),
    role TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

-- What the store holds. An object is 'pending' from before its first byte is written, 'live' from the transaction
-- that first refers to it, and 'dead' until its bytes are deleted.
CREATE TABLE objects (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs (name),
    owner TEXT NOT NULL REFERENCES nodes (id),
    state TEXT NOT NULL,
    digest TEXT,
    logical_bytes BIGINT,
    stored_bytes BIGINT,
    created_at BIGINT NOT NULL
);
CREATE INDEX objects_by_state ON objects (state);

-- A runtime's programs and a guest, named by their digest. A snapshot needs the ones that it was taken with.
CREATE TABLE toolkits (
    build TEXT PRIMARY KEY,
    object TEXT NOT NULL REFERENCES objects (id)
);

-- The default org's `base` is every org's.
CREATE TABLE releases (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL REFERENCES orgs (name),
    object TEXT NOT NULL REFERENCES objects (id),
    created_at BIGINT NOT NULL
);

CREATE TABLE template_tags (
    org TEXT NOT NULL,
    template TEXT NOT NULL,
    tag TEXT NOT NULL,
    release_id TEXT NOT NULL,
    PRIMARY KEY (org, template, tag),
    FOREIGN KEY (release_id) REFERENCES releases (id)
);

CREATE TABLE functions (
    org TEXT NOT NULL REFERENCES orgs (name),
    name TEXT NOT NULL,
    current_version BIGINT NOT NULL,
    PRIMARY KEY (org, name)
);

CREATE TABLE versions (
    org TEXT NOT NULL,
    function_name TEXT NOT NULL,
    number BIGINT NOT NULL,
    settings TEXT NOT NULL,
    release_id TEXT NOT NULL,
    code TEXT NOT NULL REFERENCES objects (id),
    base TEXT NOT NULL REFERENCES objects (id),
    toolkit TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (org, function_name, number),
    FOREIGN KEY (org, function_name) REFERENCES functions (org, name),
    FOREIGN KEY (release_id) REFERENCES releases (id),
    FOREIGN KEY (toolkit) REFERENCES toolkits (build)
);
