# shellcheck shell=bash disable=SC2154
# The images, the servers and the hosts. All that this run makes has $run in its name or label.

run=pglock-test-$$
scratch=$(mktemp -d /tmp/pglock.XXXXXX)
chmod 755 "$scratch"
subnet=10.213.$((RANDOM % 250))
password=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
unset DATABASE_URL "${!PG@}"

remove_everything() {
  local job
  for job in $(jobs -pr); do kill "$job" 2>/dev/null || true; done
  docker ps -aq --filter "label=$run" | xargs -r docker rm -fv >/dev/null
  docker network ls -q --filter "name=^${run}[-_]" | xargs -r docker network rm >/dev/null
  docker image prune -af --filter "label=$run" >/dev/null
  rm -rf "$scratch"
}

# debian_image NAME PACKAGES: this machine's release, from its mirror.
debian_image() {
  local mirror release
  find_debian
  mmdebstrap --quiet --variant=apt --aptopt="$(apt-config dump Acquire)" --include="$2" \
    "$release" - "deb $mirror $release main" | docker import --change "LABEL $run=" - "$run-$1" >/dev/null
}

# image NAME LINE...: builds one from the files in $scratch/context.
image() {
  printf '%s\n' "${@:2}" >"$scratch/context/Dockerfile"
  DOCKER_BUILDKIT=0 docker build -q --force-rm --label "$run" -t "$run-$1" "$scratch/context" >/dev/null 2>&1
}

build_images() {
  local package
  package=$("$root/scripts/package" | grep -o "pglock-.*-$(uname -m)-linux.tar.gz")
  tar -xzf "${CARGO_TARGET_DIR:-$root/target}/dist/$package" -C "$scratch" --strip-components=1
  PATH=$scratch/bin:$PATH
  cp -r "$parts/programs" "$scratch/context"
  cp "$scratch/bin/pglock" /bin/busybox "$scratch/context"

  apt-get update -qq
  debian_image debian postgresql,pgbouncer,procps
  image postgres "FROM $run-debian" 'COPY start-postgres /' 'USER postgres' 'STOPSIGNAL INT' 'CMD ["/start-postgres"]'
  image pgbouncer "FROM $run-debian" 'COPY start-pgbouncer /' 'USER postgres' 'CMD ["/start-pgbouncer"]'
  image host "FROM $run-debian" 'COPY pglock work next bystander /usr/local/bin/'
  image bare 'FROM scratch' 'COPY pglock busybox /'
}

has_started() {
  prints true docker inspect -f '{{.State.Running}}' "$1" || { docker logs "$1" >&2; exit 1; }
  docker exec "$1" pg_isready -q -h 127.0.0.1
}

# server NAME IMAGE OPTION...: other containers know it as NAME.
server() {
  docker run -d --label "$run" --name "$run-$1" --network "$run-net" --network-alias "$1" "${@:3}" "$run-$2" >/dev/null
  await has_started "$run-$1"
}

# sql QUERY [SERVER]
sql() {
  docker exec "$run-${2:-primary}" psql -XAtq -h /tmp -d app -c "$1"
}

start_fleet() {
  docker network create --subnet "$subnet.0/25" "$run-net" >/dev/null
  # Hosts here reach the primary only through its published port.
  docker network create --subnet "$subnet.128/25" --gateway "$subnet.129" "$run-far" >/dev/null
  server primary postgres -e POSTGRES_DB=app -e "POSTGRES_PASSWORD=$password" \
    --ip "$subnet.100" -p "$subnet.129::5432" -p 127.0.0.1::5432
  server standby postgres -e PRIMARY=primary -e "POSTGRES_PASSWORD=$password"
  server pgbouncer pgbouncer -e DB_HOST=primary -e DB_USER=postgres -e "DB_PASSWORD=$password" \
    -e AUTH_TYPE=scram-sha-256 -e POOL_MODE=transaction -e LISTEN_PORT=5432
  # The database `app` has the record, and `postgres` has none.
  scenario init
  PGDATABASE=app host A pglock -q --init
  exits A 0
  sql "UPDATE pglock.format_1 SET created = now() - interval '1 year'"
}

# published_port ADDRESS
published_port() {
  docker port "$run-primary" 5432 | sed -n "s/^$1://p"
}

# scenario NAME: what follows has a key and a directory of its own.
scenario() {
  key=$1
  dir=$scratch/$key
  install -d -m 777 "$dir"
  options=()
  network=$run-net
}

# host NAME COMMAND...: starts a container, with Docker's options in $options.
host() {
  docker run -d --label "$run" --name "$run-$key-$1" --hostname "$1" --network "$network" \
    --user 1234:1234 --read-only -v "$dir:/job" -w /job -e "KEY=$key" \
    -e "PGHOST=${PGHOST:-primary}" -e "PGPORT=${PGPORT:-5432}" -e "PGDATABASE=${PGDATABASE:-postgres}" \
    -e PGUSER=postgres -e "PGPASSWORD=$password" "${options[@]}" "$run-${IMAGE:-host}" "${@:2}" >/dev/null
}

# on NAME ACTION...: docker ACTION, for that host.
on() {
  docker "${@:2}" "$run-$key-$1" >/dev/null
}

output_of() {
  docker logs "$run-$key-$1" 2>&1
}

# queue OPTION...: starts the next job on host B, and returns once it waits.
queue() {
  host B pglock "$@" "$key" -- next
  await prints waiting output_of B
}

# in_parallel COMMAND...: runs each, which is a function and its arguments in one word.
in_parallel() {
  local command pid pids=() failed=0
  for command; do
    $command &
    pids+=("$!")
  done
  for pid in "${pids[@]}"; do wait "$pid" || failed=1; done
  return "$failed"
}
