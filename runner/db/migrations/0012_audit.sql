-- One change that a caller has asked for. `id` begins with the time. `kind` is the part of the action before its dot.
-- `entry` is JSON, and holds names but no values.
CREATE TABLE audit (
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL,
    kind TEXT NOT NULL,
    target TEXT NOT NULL,
    -- `FUNCTION/SESSION` if the target is a session, or else empty.
    session TEXT NOT NULL DEFAULT '',
    key_id TEXT NOT NULL,
    entry TEXT NOT NULL
);
CREATE INDEX audit_by_org ON audit (org, id);
CREATE INDEX audit_by_kind ON audit (org, kind, id);
