# shellcheck shell=bash
# What the other scripts share: installing missing tools, and a throwaway server.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PATH=$PATH:/usr/sbin:/sbin
updated=''
# shellcheck source=scripts/checks.sh
source "$root/scripts/checks.sh"

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# install DEBIAN_PACKAGE [FEDORA_PACKAGE [OTHER_PACKAGE]]
install_package() {
  local debian=$1 fedora=${2:-$1} other=${3:-$1}
  echo "$debian is missing; installing it with the system's package manager." >&2
  if command -v apt-get >/dev/null; then
    [[ -n $updated ]] || as_root apt-get update -qq
    updated=yes
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$debian"
  elif command -v dnf >/dev/null; then
    as_root dnf install -y "$fedora"
  elif command -v pacman >/dev/null; then
    as_root pacman -S --noconfirm --needed "$other"
  elif command -v apk >/dev/null; then
    as_root apk add "$other"
  elif command -v brew >/dev/null; then
    brew install "$other"
  else
    echo "No known package manager; install $other and run this again."
    exit 1
  fi >&2
}

# need PROGRAM [PACKAGE…, as for install_package]
need() {
  command -v "$1" >/dev/null || install_package "${2:-$1}" "${@:3}"
}

# Sets $mirror and $release to this machine's Debian mirror and release.
# shellcheck disable=SC2016,SC2034
find_debian() {
  read -r mirror release < <(apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Label: Debian')
}

debian_arch() {
  if [[ $1 == x86_64 ]]; then echo amd64; else echo arm64; fi
}

# Debian's gcc only recommends the C library's headers.
need_compiler() {
  need cc gcc
  cc -E - <<<'#include <stdio.h>' &>/dev/null || install_package libc6-dev glibc-devel musl-dev
}

# The bundled OpenSSL is built with these. A minimal system's perl lacks the modules.
need_build_tools() {
  need_compiler
  need make
  perl -MFindBin -MIPC::Cmd -e '' 2>/dev/null || install_package perl perl-core
}

# Sets $quick_build to cargo's options for the system's OpenSSL, if its headers are installed.
# Building the bundled one takes two minutes.
# shellcheck disable=SC2034
choose_quick_build() {
  need_compiler
  quick_build=(--no-default-features)
  pkg-config --exists openssl 2>/dev/null && return
  quick_build=(--features vendored-openssl)
  need_build_tools
}

# Sets $pg_bin.
need_postgres() {
  pg_bin=$("$root/scripts/find-postgres") && return
  [[ -z ${PGLOCK_PG_BIN:-} ]] || exit 1
  install_package postgresql postgresql-server
  pg_bin=$("$root/scripts/find-postgres") || { echo "Found no PostgreSQL 13 or later." >&2; exit 1; }
}

need_repack() {
  "$root/scripts/find-postgres" --repack >/dev/null && return
  PGLOCK_PG_BIN='' need_postgres
  [[ $("$pg_bin/postgres" -V) =~ [0-9]+ ]]
  install_package "postgresql-${BASH_REMATCH[0]}-repack" pg_repack pg_repack
}

# The commit of the last release, 0.5.0, which the version tests run against.
last_release=01fe5c5

# Whether git has the last release. A tarball or a shallow clone does not.
has_release() {
  git -C "$root" rev-list --quiet -1 "$last_release" -- 2>/dev/null
}

# Builds pglock for release and puts it first on the PATH. Arguments go to cargo.
build_pglock() {
  need_build_tools
  cargo build --release --locked --manifest-path "$root/Cargo.toml" "$@"
  PATH=${CARGO_TARGET_DIR:-$root/target}/release:$PATH
}

# PostgreSQL refuses to run as root.
as_server_owner() {
  if ((EUID == 0)); then
    (cd / && chroot --userspec="nobody:$(id -g nobody)" / "$@")
  else
    "$@"
  fi
}

# Makes a cluster in a new $scratch, removed on exit, and points the PG* variables at it.
make_cluster() {
  need_postgres
  scratch=$(mktemp -d /tmp/pglock.XXXXXX)
  trap remove_cluster EXIT
  unset DATABASE_URL "${!PG@}"
  export PGHOST=127.0.0.1 PGUSER=postgres PGDATABASE=postgres PGPASSWORD
  PGPASSWORD=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
  echo "$PGPASSWORD" >"$scratch/password"
  ((EUID != 0)) || chown -R nobody "$scratch"
  as_server_owner "$pg_bin/initdb" -D "$scratch/data" -U postgres --pwfile "$scratch/password" \
    -A scram-sha-256 -E UTF8 --locale=C --no-sync >/dev/null
  rm "$scratch/password"
}

# Ends the script's background jobs first, as a waiter would go on reconnecting for ever.
remove_cluster() {
  local job
  for job in $(jobs -pr); do kill "$job" 2>/dev/null || true; done
  wait
  as_server_owner "$pg_bin/pg_ctl" stop -D "$scratch/data" -m immediate >/dev/null 2>&1 || true
  rm -rf "$scratch"
}

# Starts the cluster on a free port of $PGHOST.
start_cluster() {
  for _ in 1 2 3 4 5; do
    export PGPORT=$((20000 + RANDOM % 10000))
    as_server_owner "$pg_bin/pg_ctl" start -w -D "$scratch/data" -l "$scratch/log" \
      -o "-h $PGHOST -p $PGPORT -k $scratch" >/dev/null 2>&1 && return
  done
  cat "$scratch/log" >&2
  exit 1
}
