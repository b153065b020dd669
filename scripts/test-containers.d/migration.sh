# shellcheck shell=bash disable=SC2034,SC2154
# A migration that is cancelled or killed, beside other containers' statements.

# begin NAME: the README's script, which must never get to its second step.
begin() {
  scenario "$1"
  printf '%s\n' '#!/bin/bash' 'echo A >>log' "$statement" 'echo second >>log' >"$dir/migrate.sh"
  chmod +x "$dir/migrate.sh"
}

# cancel OPTION...
cancel() {
  start_bystanders
  host A pglock --signal TERM "$@" "$key" -- ./migrate.sh
  await has_statement
  queue
  on A stop
  exits A 143
  no_overlap
  others_are_unharmed
  passed
}

# The server sees every container of the other network at one address.
through_address_translation() {
  begin translated
  network=$run-far
  PGHOST=$subnet.129 PGPORT=$(published_port "$subnet.129") cancel
}

through_docker_proxy() {
  begin published
  network=host
  PGHOST=127.0.0.1 PGPORT=$(published_port 127.0.0.1) cancel
}

through_pgbouncer() {
  begin pooled
  PGHOST=pgbouncer cancel --tag-sessions
}

# kill_outright OPTION...
kill_outright() {
  start_bystanders
  host A pglock --signal TERM "$@" "$key" -- ./migrate.sh
  await has_statement
  queue "$@"
  on A kill
  others_are_unharmed
}

killed_with_no_remedy() {
  begin killed
  kill_outright
  exits B 0
  [[ $(cat "$dir/statements") == 1 ]] || fail "the judge did not see the statement that was left"
  passed 'its statement runs on, as Guarantees says'
}

killed_with_tag() {
  begin killed-tag
  kill_outright --tag-sessions
  no_overlap
  passed
}

# There the statement could be another client's, so the next job is refused.
killed_with_tag_behind_pgbouncer() {
  begin killed-tag-pooled
  PGHOST=pgbouncer kill_outright --tag-sessions --ttl 6
  exits B 69
  [[ $(turns) == A ]] || fail "the jobs took these turns: $(turns)"
  passed 'the next job is refused'
}

killed_with_connection_check() {
  begin "killed-check-$1"
  # The server notices only at its next check.
  PGHOST=$1 PGDATABASE=checked kill_outright --lock-delay 1
  no_overlap
  passed
}

in_parallel through_address_translation through_docker_proxy through_pgbouncer
sql 'CREATE DATABASE checked'
sql 'ALTER DATABASE checked SET client_connection_check_interval = 200'
in_parallel killed_with_no_remedy killed_with_tag killed_with_tag_behind_pgbouncer
in_parallel 'killed_with_connection_check primary' 'killed_with_connection_check pgbouncer'
