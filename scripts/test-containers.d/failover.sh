# shellcheck shell=bash disable=SC2034,SC2154
# The server's container is restarted at a new address, and then the standby takes over.
# It leaves the fleet with no primary of that name, so it comes last.

# begin NAME OPTION...: a holder and a waiter that know both servers.
begin() {
  scenario "$1"
  PGDATABASE=app PGHOST=primary,standby host A pglock "${@:2}" "$key" -- work A
  await test -s "$dir/log"
  PGDATABASE=app PGHOST=primary,standby queue
}

is_stopped() {
  scenario "$1"
  exits A 75
  no_overlap
  passed
}

runs_on() {
  scenario "$1"
  await prints 'holding.*again' output_of A
  job_is_unchanged
  no_overlap
  passed
}

in_parallel 'begin moved' 'begin moved-survive --survive 1m'
docker stop "$run-primary" >/dev/null
docker network disconnect "$run-net" "$run-primary"
docker network connect --ip "$subnet.110" --alias primary "$run-net" "$run-primary"
docker start "$run-primary" >/dev/null
in_parallel 'is_stopped moved' 'runs_on moved-survive'

in_parallel 'begin promoted' 'begin promoted-survive --survive 1m'
position=$(sql 'SELECT pg_current_wal_flush_lsn()')
await prints t sql "SELECT pg_last_wal_replay_lsn() >= '$position'" standby
docker kill "$run-primary" >/dev/null
sql 'SELECT pg_promote()' standby >/dev/null
in_parallel 'is_stopped promoted' 'runs_on promoted-survive'
