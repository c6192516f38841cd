-- Every change to a function's invocations first locks its row here, and keeps these counts. `backlog_bytes` is the size
-- of the requests that are unfinished or failed.
ALTER TABLE functions ADD COLUMN arrivals BIGINT NOT NULL DEFAULT 0;
ALTER TABLE functions ADD COLUMN unfinished BIGINT NOT NULL DEFAULT 0;
ALTER TABLE functions ADD COLUMN failed BIGINT NOT NULL DEFAULT 0;
ALTER TABLE functions ADD COLUMN backlog_bytes BIGINT NOT NULL DEFAULT 0;

CREATE TABLE invocations (
    -- It begins with the time.
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL,
    function_name TEXT NOT NULL,
    trigger_kind TEXT NOT NULL,
    -- The webhook's name, or the cron expression.
    source TEXT NOT NULL,
    -- A digest of what makes another request the same one, or empty.
    dedupe_key TEXT NOT NULL,
    session TEXT NOT NULL,
    in_session BIGINT NOT NULL,
    arrival BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    -- When a host may take it: for a running one, as its owner's lease ends; behind another of its session, never.
    due_at BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    state TEXT NOT NULL DEFAULT 'queued',
    owner TEXT NOT NULL DEFAULT '',
    attempts BIGINT NOT NULL DEFAULT 0,
    -- Those that count against `retry.attempts`.
    failures BIGINT NOT NULL DEFAULT 0,
    error TEXT NOT NULL DEFAULT '',
    ended_at BIGINT NOT NULL DEFAULT 0,
    FOREIGN KEY (org, function_name) REFERENCES functions (org, name) ON DELETE CASCADE
);
CREATE INDEX invocations_by_state ON invocations (org, function_name, state, id);
CREATE INDEX invocations_by_time_due ON invocations (org, function_name, in_session, due_at, arrival) WHERE ended_at = 0;
CREATE INDEX invocations_by_session ON invocations (org, function_name, session, arrival) WHERE ended_at = 0 AND session <> '';
CREATE UNIQUE INDEX invocations_by_key ON invocations (dedupe_key) WHERE dedupe_key <> '';

-- An invocation's 'request', until it has succeeded, and its last 'response'. `head` is JSON.
CREATE TABLE messages (
    invocation TEXT NOT NULL REFERENCES invocations (id) ON DELETE CASCADE,
    kind TEXT NOT NULL,
    head TEXT NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (invocation, kind)
);

-- Ticks up to `done_until` have been dealt with. `invocation` is the last one's.
CREATE TABLE schedules (
    org TEXT NOT NULL,
    function_name TEXT NOT NULL,
    key TEXT NOT NULL,
    done_until BIGINT NOT NULL,
    invocation TEXT NOT NULL DEFAULT '',
    PRIMARY KEY (org, function_name, key),
    FOREIGN KEY (org, function_name) REFERENCES functions (org, name) ON DELETE CASCADE
);
