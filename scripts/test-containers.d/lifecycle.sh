# shellcheck shell=bash disable=SC2034,SC2154
# pglock as PID 1 and under Docker's init, through all that Docker does to a container.

# begin NAME pid1|init JOB
begin() {
  scenario "$1-$2"
  [[ $2 == pid1 ]] || options+=(--init)
  start_bystanders
  options+=(--memory 64m --memory-swap 64m)
  host A pglock --ttl 10 --signal TERM "$key" -c "$3"
  await test -s "$dir/log"
  queue
}

stop() {
  begin stop "$1" "work A & $statement"
  await has_statement
  on A stop
  exits A 143
  no_overlap
  others_are_unharmed
  passed
}

# Its SQL is the subject of migration.sh.
kill_outright() {
  begin kill "$1" 'setsid work A & work A'
  on A kill
  exits A 137
  no_overlap
  others_are_unharmed
  passed
}

short_pause() {
  begin short-pause "$1" 'work A'
  on A pause
  sleep 2
  on A unpause
  job_is_unchanged
  no_overlap
  others_are_unharmed
  passed
}

# A job that is frozen for longer than its lease may run for a moment on waking.
long_pause() {
  begin long-pause "$1" 'work A'
  on A pause
  no_overlap
  on A unpause
  exits A 75
  others_are_unharmed
  passed "lines written on waking: $(tac "$dir/log" | sed '/B/,$d' | wc -l)"
}

restart() {
  begin restart "$1" "work A & [ -e statements ] || $statement; wait \$!"
  await has_statement
  on A restart
  await prints '^A B A$' turns
  job_is_unchanged
  no_overlap 'A B A'
  others_are_unharmed
  passed
}

out_of_memory() {
  begin memory "$1" "work A & $statement & until [ -e grow ]; do sleep 0.1; done; exec tail /dev/zero"
  await has_statement
  touch "$dir/grow"
  exits A 137
  no_overlap
  others_are_unharmed
  passed
}

# The orphans of `docker exec` become PID 1's children.
orphans() {
  begin orphans "$1" 'work A'
  docker exec "$run-$key-A" sh -c 'sleep 0.1 &'
  await prints '^0$' docker exec "$run-$key-A" pgrep -c -r Z
  job_is_unchanged
  no_overlap
  others_are_unharmed
  passed
}

# No shell, no /etc/passwd, no time zones and no /tmp.
bare_image() {
  scenario bare
  options=(-e TZ=UTC)
  # shellcheck disable=SC2016
  PGDATABASE=app IMAGE=bare host A /pglock --once-per 1d "$key" -- /busybox sh -c \
    'while [ ! -e A.go ]; do echo A >>log; /busybox sleep 0.05; done; echo A is done; exit 3'
  await test -s "$dir/log"
  PGDATABASE=app queue
  job_is_unchanged
  no_overlap
  passed
}

for test in stop kill_outright short_pause long_pause restart out_of_memory orphans; do
  in_parallel "$test pid1" "$test init"
done
bare_image
