# shellcheck shell=bash disable=SC2034,SC2154
# A host that is cut off from the network, and connected again.

# cut_off NAME ADDRESS OPTION...
cut_off() {
  scenario "$1"
  start_bystanders
  options=(--ip "$subnet.$2")
  host A pglock "${@:3}" "$key" -- work A
  options=()
  await test -s "$dir/log"
  queue
  on A network disconnect "$run-net"
}

same_address() {
  cut_off same-address 101 --ttl 30
  await prints paused output_of A
  on A network connect --ip "$subnet.101" "$run-net"
  await prints 'goes on' output_of A
  job_is_unchanged
  no_overlap
  others_are_unharmed
  passed
}

# The old session can no longer be reached, so its lease runs out.
new_address() {
  cut_off new-address 102 --ttl 30
  await prints paused output_of A
  on A network connect --ip "$subnet.103" "$run-net"
  exits A 75
  no_overlap
  others_are_unharmed
  passed
}

new_address_under_survive() {
  PGDATABASE=app cut_off survive 104 --survive 20
  await prints 'runs on' output_of A
  on A network connect --ip "$subnet.105" "$run-net"
  await prints 'holding.*again' output_of A
  job_is_unchanged
  no_overlap
  others_are_unharmed
  passed
}

for_good() {
  cut_off for-good 106 --ttl 10
  exits A 75
  no_overlap
  others_are_unharmed
  passed
}

in_parallel same_address new_address new_address_under_survive for_good
