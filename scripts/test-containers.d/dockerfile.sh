# shellcheck shell=bash disable=SC2034,SC2154
# Builds the Dockerfile. What stands in for Rust's image is Debian with this machine's Rust and crates.

debian_image tools gcc,libc6-dev,make,perl,rpm,jq
cp -a "$(rustc --print sysroot)" "$scratch/context/rust"
(cd "$root" && cargo vendor --quiet --locked --respect-source-config "$scratch/context/crates" >/dev/null)
printf '%s\n' '[source.crates-io]' 'replace-with = "copy"' '[source.copy]' 'directory = "/opt/crates"' \
  >"$scratch/context/config.toml"
image rust "FROM $run-tools" 'COPY rust /opt/rust' 'COPY crates /opt/crates' 'COPY config.toml /root/.cargo/' \
  'ENV PATH=/opt/rust/bin:/usr/bin:/bin'
rm -r "$scratch"/context/{rust,crates}
sed "s/^FROM rust:[^ ]*/FROM $run-rust/" "$root/Dockerfile" >"$scratch/Dockerfile"
DOCKER_BUILDKIT=0 docker build -q --force-rm --network none --label "$run" -t "$run-built" -f "$scratch/Dockerfile" "$root" >/dev/null

scenario dockerfile
image copied "FROM $run-debian" "COPY --from=$run-built /usr/bin/pglock /usr/local/bin/"
IMAGE=copied host A pglock "$key" -- sh -c 'exit 3'
exits A 3
IMAGE=built host B --check "$key"
exits B 0
passed
