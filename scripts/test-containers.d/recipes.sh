# shellcheck shell=bash disable=SC2034,SC2154
# The README's lines on three hosts, which are restarted one after another.

# begin NAME PROGRAM TEXT: writes the program, and sets $line to the README's line that runs it.
begin() {
  scenario "$1"
  printf '#!/bin/bash\n%s\n' "$3" >"$dir/$2"
  chmod +x "$dir/$2"
  line=$(grep -m1 -o "pglock .* -- ./$2\$" "$root/README.md")
  start_bystanders
}

start_hosts() {
  for name in 1 2 3; do PGDATABASE=app host "$name" sh -c "$1"; done
}

# Each run writes a name of its own to the log, which must not come back after another.
runs_took_turns() {
  [[ -z $(uniq "$dir/log" | sort | uniq -d) ]] || fail "the runs took these turns: $(turns)"
}

# shellcheck disable=SC2016
run_name='$HOSTNAME-$(date +%N)'
last_writer() { tail -1 "$dir/log"; }
has_new_writer() { [[ $(last_writer) != "$1" ]]; }

leader() {
  begin leader scheduler "exec work $run_name"
  start_hosts "exec $line"
  await test -s "$dir/log"
  for name in 1 2 3; do
    writer=$(last_writer)
    on "$name" restart
    [[ $writer != "$name"-* ]] || await has_new_writer "$writer"
  done
  runs_took_turns
  for name in 1 2 3; do on "$name" stop; done
  others_are_unharmed
  passed "$(turns | wc -w) leaders in turn"
}

# Each run notes what earlier ones have left, and then migrates until it is cancelled.
migration() {
  begin migration migrate.sh "next; cat statements >>left; work $run_name & $statement"
  start_hosts "exec $line"
  for name in 1 2 3; do
    await has_statement
    on "$name" restart
  done
  for name in 1 2 3; do on "$name" stop; done
  sed -i /B/d "$dir/log"
  runs_took_turns
  [[ $(sort -u "$dir/left") == 0 ]] || fail "a statement ran beside the next job"
  ! has_statement || fail "a statement outlived its job"
  others_are_unharmed
  passed "$(turns | wc -w) migrations in turn"
}

# A loop stands in for cron.
cron() {
  begin cron report.sh "echo $run_name >>log"
  start_hosts "trap exit TERM; while $line; do echo >>calls-\$(cat /etc/hostname); sleep 0.5; done"
  for name in 1 2 3; do
    await test -s "$dir/calls-$name"
    on "$name" restart
    rm "$dir/calls-$name"
    await test -s "$dir/calls-$name"
  done
  for name in 1 2 3; do on "$name" stop; done
  runs=$(sql "SELECT count(DISTINCT once) FROM pglock.runs WHERE name = 'report'")
  [[ $(wc -l <"$dir/log") == "$runs" ]] || fail "$runs days had these runs: $(turns)"
  others_are_unharmed
  passed
}

in_parallel leader migration cron
