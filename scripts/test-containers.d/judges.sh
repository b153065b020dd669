# shellcheck shell=bash disable=SC2154
# The three judges: no overlap, a job's own output and status, and no harm to other clients.

fail() {
  local name
  echo "FAILED: $key: $1" >&2
  for name in $(docker ps -a --format '{{.Names}}' --filter "name=^$run-$key-"); do
    echo "-- $name" >&2
    docker logs --tail 10 "$name" >&2
  done
  exit 1
}

# exits HOST STATUS
exits() {
  local status
  status=$(timeout 120 docker wait "$run-$key-$1") || fail "$1 does not end"
  [[ $status == "$2" ]] || fail "$1 exited $status, and not $2"
}

# says HOST TEXT
says() {
  [[ $(output_of "$1") == *"$2"* ]] || fail "$1 does not say: $2"
}

# Who wrote to the log, with each unbroken run counted once.
turns() {
  uniq "$dir/log" | xargs
}

# no_overlap [TURNS]: waits for the next job, which counts the statements that the first has left.
no_overlap() {
  exits B 0
  [[ $(turns) == "${1:-A B}" ]] || fail "the jobs took these turns: $(turns)"
  [[ $(cat "$dir/statements") == 0 ]] || fail "a statement ran beside the next job"
}

# Lets A's job end. It has kept its lock, so it must give what `work` gives by itself.
job_is_unchanged() {
  touch "$dir/A.go"
  exits A 3
  [[ $(docker logs "$run-$key-A" 2>/dev/null) == 'A is done' ]] || fail "the job's output has changed"
}

# Starts two other clients, with the same route, role and name as the job's.
start_bystanders() {
  host X bystander X
  host Y bystander Y
  await test -e "$dir/X.in" -a -e "$dir/Y.in"
}

others_are_unharmed() {
  touch "$dir/X.go" "$dir/Y.go"
  exits X 0
  exits Y 0
}

passed() {
  echo "ok: $key${1:+ ($1)}"
}

# What a job runs to leave a statement, and whether that is running.
# shellcheck disable=SC2016,SC2034
statement='psql -Xqc "SELECT pg_sleep(300) AS \"$KEY\""'
has_statement() {
  [[ $(sql "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'SELECT pg_sleep%\"$key\"'") != 0 ]]
}
