# shellcheck shell=bash
# Packet loss for both drivers, which each define "in_network HOST COMMAND...". Every fault has a table of its own.

# By these hooks a Service's address has become a pod's. Not "output": there, a packet to a pod on the same node still
# shows the device that leads to the Service's address.
drop() {
  local host=$1 table="inet fault-$2" rules hook match; shift 2
  rules="add table $table; add counter $table lost"
  for hook in input postrouting; do
    rules+="; add chain $table on-$hook { type filter hook $hook priority -10; }"
    for match; do rules+="; add rule $table on-$hook $match counter name lost drop"; done
  done
  in_network "$host" nft "$rules"
}

undrop() {
  in_network "$1" nft list counter inet "fault-$2" lost | sed -n 's/.*packets \([0-9]*\).*/\1/p'
  in_network "$1" nft delete table inet "fault-$2"
}

undrop_all() {
  local name
  for name in $(in_network "$1" nft list tables 2>/dev/null | sed -n 's/^table inet fault-//p'); do
    undrop "$1" "$name" >/dev/null
  done
}
