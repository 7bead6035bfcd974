#!/usr/bin/env bash
# Fits y = w x + b with curl and jq.
set -euo pipefail

url=${GRADWIRE_URL:-http://127.0.0.1:8000}/v1
reply=$(mktemp)
trap 'rm -f "$reply"' EXIT

# call METHOD PATH [BODY] leaves the reply in $reply. curl resends after a lost reply, a 408, a 429
# or a passing 5xx, and starts the file afresh each time, which it could not do with a pipe.
call() {
  local status
  status=$(curl --silent --show-error --retry 7 --retry-all-errors \
    --max-time 120 --retry-max-time 600 \
    --header @<(echo "${GRADWIRE_TOKEN:+Authorization: Bearer $GRADWIRE_TOKEN}") \
    --request "$1" ${3:+--json "$3"} --output "$reply" --write-out '%{http_code}' "$url$2")
  # A DELETE that was resent finds the session gone.
  [[ $status == 2* || "$1 $status" == "DELETE 404" ]] || { cat "$reply" >&2; exit 1; }
}

# The body of a step, from the parameters and the last reply's step and stamp.
next_step='
  .params as {$w, $b}
  | {step, stamp}
  + ([[-2, -8.2], [-1, -4.9], [0, -2.1], [1, 1.3], [2, 3.9]]
    | map(. as [$x, $y] | {$x, error: ($w * $x + $b - $y)})
    | {loss: (map(.error * .error) | add / length),
       grads: {w: (map(2 * .error * .x) | add / length), b: (map(2 * .error) | add / length)}})'

# Add the deltas, unless the reply has parameters to take their place.
take_reply='.params = (.params // (.deltas | with_entries(.value += $state.params[.key])))'

# With an id of our own, a creation that is sent twice makes one session.
id=shell-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
params='{"w": 0, "b": 0}'
call POST /sessions "$(jq -n --arg id "$id" --argjson params "$params" \
  '{$id, $params, optimizer: {name: "momentum", lr: 0.2, momentum: 0.3}, ttl_seconds: 3600}')"
state=$(jq --argjson params "$params" '{step, stamp, $params}' "$reply")

while true; do
  body=$(jq "$next_step" <<<"$state")
  # Test before stepping: a reply's grad_norm is that of the point which the step has left.
  if jq --exit-status 'hypot(.grads.w; .grads.b) < 1e-4' <<<"$body" >/dev/null; then break; fi
  (( $(jq .step <<<"$body") < 100 )) || { echo "Not converged after 100 steps." >&2; exit 1; }
  call POST "/sessions/$id/step" "$body"
  state=$(jq --argjson state "$state" "$take_reply" "$reply")
done

call DELETE "/sessions/$id"
jq --compact-output '.params + {step}' <<<"$state"
