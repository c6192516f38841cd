#!/bin/sh
# The request is in REQUEST_METHOD, PATH_INFO, QUERY_STRING and HTTP_*. Always quote them: a caller chooses their text.
# An exit code other than 0 fails the request. What goes to stderr is shown by `hearth logs`.
set -eu

printf 'Hello from a shell! You sent %s %s, with %s bytes.\n' "$REQUEST_METHOD" "$PATH_INFO" "$(wc -c)"
