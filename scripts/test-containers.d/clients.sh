# shellcheck shell=bash disable=SC2016,SC2034,SC2154
# pglock outside the container, around Docker's client. The container's first process ignores TERM.

compose() {
  if docker compose version &>/dev/null; then echo docker compose; else echo docker-compose; fi
}

has_next_started_or_pglock_spoken() {
  grep -q -e B -e 'docker stop' "$dir/log" "$dir/stderr"
}

# around CLIENT SIGNAL
around() {
  scenario "$1-${2,,}"
  local name=$run-$key-A command holder
  local container=(--label "$run" --name "$name" --user 1234 --network none -v "$dir:/job" -w /job "$run-host")
  case $1 in
    run) command=(docker run "${container[@]}" work A) ;;
    script) command=(sh -c 'echo "$(docker run "$@" | cat)"; echo second >>log' sh "${container[@]}" work A) ;;
    timeout) command=(timeout 100 docker run --sig-proxy=false "${container[@]}" work A) ;;
    pipe) command=(sh -c 'docker run "$@" | gzip >/dev/null' sh "${container[@]}" sh -c 'yes & work A') ;;
    retry) command=(sh -c 'until docker "$@"; do echo second >>"$0"; done' "$dir/log" run "${container[@]}" work A) ;;
    start)
      docker create "${container[@]}" work A >/dev/null
      command=(docker start -a "$name")
      ;;
    exec)
      docker run -d "${container[@]}" sleep infinity >/dev/null
      command=(docker exec "$name" work A)
      ;;
    compose)
      echo "{version: '3', services: {job: {image: $run-host, network_mode: none, labels: [$run],
        user: '1234', working_dir: /job, volumes: ['$dir:/job']}}}" >"$dir/compose.yml"
      read -ra command <<<"$(compose) -p $run-$key -f $dir/compose.yml run -T --name $name job work A"
      ;;
  esac
  PGPASSWORD=$password env --default-signal pglock -h 127.0.0.1 -p "$(published_port 127.0.0.1)" -U postgres \
    --kill-after 1 --signal TERM "$key" -- "${command[@]}" </dev/null >/dev/null 2>"$dir/stderr" &
  holder=$!
  await test -s "$dir/log"
  queue
  # A shell reports a job that KILL has ended.
  { kill "-$2" "$holder" && [[ $2 != KILL ]] || wait "$holder"; } 2>/dev/null || true
  await has_next_started_or_pglock_spoken
  sleep 1
  on A stop -t 0
  wait "$holder" 2>/dev/null || true
  no_overlap
  passed
}

for signal in TERM KILL; do
  in_parallel "around run $signal" "around script $signal" "around start $signal" "around exec $signal" \
    "around compose $signal"
  in_parallel "around timeout $signal" "around pipe $signal" "around retry $signal"
done

# The recipe in the manual needs no watching, so it has to work under a seccomp filter too.
scenario trap
sed -n '/^trap .docker stop/,/^wait/p' "$root/docs/recipes.md" |
  sed "s|image job|--label $run --user 1234 --network none -v $dir:/job -w /job $run-host work A|" >"$dir/recipe"
(cd "$dir" && name=$run-$key-A PGPASSWORD=$password exec "$root/tests/support/jobs/refuse.py" AF_NETLINK \
  pglock -h 127.0.0.1 -p "$(published_port 127.0.0.1)" -U postgres "$key" -- sh recipe 2>stderr) &
holder=$!
await test -s "$dir/log"
queue
kill "$holder"
wait "$holder" || true
no_overlap
passed
