-- Delayed calls are counted apart from the backlog, so that they take none of its room.
ALTER TABLE functions ADD COLUMN delayed BIGINT NOT NULL DEFAULT 0;
ALTER TABLE functions ADD COLUMN delayed_bytes BIGINT NOT NULL DEFAULT 0;

-- The time that a delayed call was queued for, or 0. Until then, its `state` is 'delayed' and its `in_session` is 2.
ALTER TABLE invocations ADD COLUMN delayed_until BIGINT NOT NULL DEFAULT 0;
-- Where the outcome is to be sent, as JSON, or empty.
ALTER TABLE invocations ADD COLUMN callback TEXT NOT NULL DEFAULT '';
-- The function whose sandbox queued the call, and that sandbox's session. Each is empty if there is none.
ALTER TABLE invocations ADD COLUMN caller_function TEXT NOT NULL DEFAULT '';
ALTER TABLE invocations ADD COLUMN caller_session TEXT NOT NULL DEFAULT '';

-- With `in_session` in the index, a session's next invocation is found without reading its delayed calls.
DROP INDEX invocations_by_session;
CREATE INDEX invocations_by_session ON invocations (org, function_name, session, in_session, arrival)
    WHERE ended_at = 0 AND session <> '';

-- A delayed call ends long after the time in its id, so old successes are found by their ends.
CREATE INDEX invocations_by_success ON invocations (org, function_name, ended_at) WHERE state = 'succeeded';

-- `target` is JSON, like an invocation's `callback`. `events` is a JSON list.
CREATE TABLE subscriptions (
    org TEXT NOT NULL REFERENCES orgs (name),
    name TEXT NOT NULL,
    target TEXT NOT NULL,
    events TEXT NOT NULL,
    PRIMARY KEY (org, name)
);

-- A POST that is to be sent: either an invocation's outcome, or an event for a subscription. `subscription` has no
-- foreign key, because the removal of a subscription must not fail a transaction that is adding an event for it.
CREATE TABLE callbacks (
    -- It begins with the time.
    id TEXT PRIMARY KEY,
    org TEXT NOT NULL,
    -- The function or the subscription that it belongs to. The callbacks of one lane are sent in the order of `due_at`.
    lane TEXT NOT NULL,
    invocation TEXT REFERENCES invocations (id) ON DELETE CASCADE,
    subscription TEXT,
    -- The body of an event's POST, or empty.
    event TEXT NOT NULL DEFAULT '',
    -- The remaining columns mean the same as in `invocations`.
    due_at BIGINT NOT NULL,
    state TEXT NOT NULL DEFAULT 'queued',
    owner TEXT NOT NULL DEFAULT '',
    attempts BIGINT NOT NULL DEFAULT 0,
    failures BIGINT NOT NULL DEFAULT 0,
    error TEXT NOT NULL DEFAULT '',
    ended_at BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX callbacks_by_time_due ON callbacks (lane, due_at, id) WHERE ended_at = 0;
CREATE UNIQUE INDEX callbacks_by_invocation ON callbacks (invocation) WHERE invocation IS NOT NULL;
CREATE INDEX callbacks_by_subscription ON callbacks (org, subscription, id) WHERE subscription IS NOT NULL;
