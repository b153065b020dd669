# shellcheck shell=bash disable=SC2034,SC2154
# docker-compose.yml, and the commands in its comment. This run's images stand in for the two that it names.

sed -e "s|image: postgres.*|image: $run-postgres\n    labels: [$run]|" \
  -e "s|image: .*/pgbouncer|image: $run-pgbouncer\n    labels: [$run]|" "$root/docker-compose.yml" >"$scratch/compose.yml"
if docker compose version &>/dev/null; then
  docker compose -p "$run" -f "$scratch/compose.yml" up --wait 2>/dev/null
else
  docker-compose -p "$run" -f "$scratch/compose.yml" up -d 2>/dev/null
  await prints '^healthy' docker inspect -f '{{.State.Health.Status}}' "${run}_pgbouncer_1"
fi

mapfile -t lines < <(sed -n 's/^#   \(pglock .*\) #.*/\1/p' "$root/docker-compose.yml")
${lines[0]} &
# shellcheck disable=SC2086
await prints 12345 ${lines[1]}
wait "$!"
echo 'ok: docker-compose.yml'
