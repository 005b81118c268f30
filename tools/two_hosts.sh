#!/usr/bin/env bash
# Trains on two hosts, made as network namespaces, kills one, and checks that the other exits
# with a message. Needs root and iproute2:  tools/two_hosts.sh FACES
set -euo pipefail
faces=${1:?give a folder with train.rec}
bin=${MSML_BIN:-.venv/bin}
run=$(mktemp -d)
hosts=("msml0-$$" "msml1-$$")

kill_host() { ip netns pids "$1" | xargs -r kill -KILL; }
clean_up() {
  for host in "${hosts[@]}"; do kill_host "$host" || true; ip netns delete "$host" || true; done
  rm -rf "$run"
}
trap clean_up EXIT

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip -n "${hosts[0]}" link add link0 type veth peer name link0 netns "${hosts[1]}"
for rank in 0 1; do
  host=${hosts[$rank]}
  ip -n "$host" address add "192.0.2.$((rank + 1))/24" dev link0
  ip -n "$host" link set lo up
  ip -n "$host" link set link0 up
  GLOO_SOCKET_IFNAME=link0 OMP_NUM_THREADS=1 ip netns exec "$host" timeout 600 \
    "$bin/torchrun" --nnodes 2 --node-rank "$rank" --master-addr 192.0.2.1 --master-port 29500 \
    -m msml.cli.train --occ --config small --output "$run/run" --set "data.root=$faces" \
    train.device=cpu train.batch_size=16 train.log_every=5 train.checkpoint_every=10 \
    train.timeout=30 head.partial_fc=true >"$run/host$rank.log" 2>&1 &
  jobs[rank]=$!
done

until [ -d "$run/run/checkpoints/step-00000020" ]; do
  kill -0 "${jobs[@]}" || { cat "$run"/host*.log; exit 1; }
  sleep 1
done
# The link goes first, so that the survivor hears nothing, as when a host loses power.
ip -n "${hosts[1]}" link set link0 down
kill_host "${hosts[1]}"
SECONDS=0
wait "${jobs[0]}" || true
grep -E '^(Training|step)' "$run/host0.log"
grep 'error: Lost contact' "$run/host0.log" || { cat "$run/host0.log"; exit 1; }
echo "The other host exited $SECONDS seconds after the kill."
[ "$SECONDS" -lt 120 ]
