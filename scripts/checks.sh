# shellcheck shell=bash
# What the scripts that test share, also with the virtual machines of scripts/test-package.

# check WHAT PATTERN COMMAND...: the pattern must match the output, which ends with "status N".
check() {
  local output
  output=$("${@:3}" 2>&1 && echo "status 0" || echo "status $?")
  [[ $output =~ $2 ]] || { printf 'FAILED: %s\n%s\n' "$1" "$output" >&2; exit 1; }
  echo "ok: $1"
}

# await COMMAND...: waits up to two minutes for it to succeed.
await() {
  local deadline=$((SECONDS + 120))
  until "$@"; do
    ((SECONDS < deadline)) || { echo "Gave up waiting for: $*" >&2; exit 1; }
    sleep 0.05
  done
}

# prints PATTERN COMMAND...: whether the pattern matches its output.
prints() {
  [[ $("${@:2}") =~ $1 ]]
}
