-- This script makes wrk print "failed SANDBOX STATUS BODY" for each response that is not a 200,
-- and "totals REQUESTS BROKEN_CONNECTIONS" at the end.
function response(status, headers, body)
  if status ~= 200 then
    io.write(string.format("failed %s %d %s", headers["Hearth-Sandbox"] or "-", status, body))
    io.flush()
  end
end

function done(summary)
  local errors = summary.errors
  io.write(string.format("totals %d %d\n", summary.requests, errors.connect + errors.read + errors.write + errors.timeout))
end
