#!/bin/sh
# Benchmark the link to a worker as if it were in another PC, behind a link of RATE in each direction.
#
#   scripts/shaped-link.sh RATE MODEL [flags of strata bench]
#   scripts/shaped-link.sh 20mbit model.gguf --layer-split 4 --prefill 64 -p 1024
#
# It needs root, iproute2 and `strata` on the PATH. Both ends run in network namespaces that go when it ends.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 RATE MODEL [flags of strata bench]" >&2; exit 2; }
rate=$1 model=$2
shift 2
main=strata-main-$$ far=strata-worker-$$ certs=$(mktemp -d) worker=
trap 'set +e; [ -z "$worker" ] || { kill $worker; wait; }; ip netns del $main; ip netns del $far; rm -r "$certs"' EXIT
trap 'exit 130' INT TERM

ip netns add $main
ip netns add $far
ip -n $main link add wire type veth peer name wire netns $far
for end in "$main 192.0.2.1" "$far 192.0.2.2"; do
    ip -n "${end% *}" address add "${end#* }/24" dev wire
    ip -n "${end% *}" link set wire up
    tc -n "${end% *}" qdisc add dev wire root tbf rate "$rate" burst 128kb latency 100ms
done

strata certs 192.0.2.2 --out "$certs" >/dev/null 2>&1
ip netns exec $far strata worker "$model" --host 192.0.2.2 --tls "$certs/192.0.2.2" &
worker=$!
until [ -n "$(ip netns exec $far ss -Hltn)" ]; do
    kill -0 $worker
    sleep 0.2
done
ip netns exec $main strata bench "$model" --link --remote-stage 192.0.2.2 --tls "$certs/main" "$@"
