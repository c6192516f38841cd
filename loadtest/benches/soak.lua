-- For wrk: prints a line for each failure, and the totals.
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
