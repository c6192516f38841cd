-- What one host counted for one function during one step of time. A row whose `org` and `function_name` are empty
-- says only that a host was running. Several rows can cover the same step, and a reader adds them up.
CREATE TABLE history (
    org TEXT NOT NULL,
    function_name TEXT NOT NULL,
    -- The length of the step and its end, in milliseconds.
    step BIGINT NOT NULL,
    ends_at BIGINT NOT NULL,
    -- JSON, which holds only numbers.
    sample TEXT NOT NULL
);
CREATE INDEX history_by_function ON history (org, function_name, step, ends_at);
CREATE INDEX history_by_age ON history (step, ends_at, org);

-- Lists the invocations whose callback is in some state.
CREATE INDEX callbacks_by_state ON callbacks (org, state, invocation) WHERE invocation IS NOT NULL;
