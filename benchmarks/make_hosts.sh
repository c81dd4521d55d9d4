# shellcheck shell=bash
# To be sourced. Makes two network namespaces, ${hosts[@]}, which last until the shell exits. They
# have the addresses 10.77.0.1 and 10.77.0.2 on link0, a veth pair that is shaped to $RATE.
rate=${RATE:-1gbit}
hosts=("flexreduce-$$-0" "flexreduce-$$-1")

clean_up() {
  for host in "${hosts[@]}"; do
    ip netns pids "$host" 2>/dev/null | xargs -r kill -KILL 2>/dev/null || true
    ip netns delete "$host" 2>/dev/null || true
  done
}
trap clean_up EXIT
trap 'exit 130' INT TERM

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip link add link0 netns "${hosts[0]}" type veth peer name link0 netns "${hosts[1]}"
for node in 0 1; do
  host=${hosts[node]}
  ip -n "$host" address add "10.77.0.$((node + 1))/24" dev link0
  ip -n "$host" link set lo up
  ip -n "$host" link set link0 up
  if [ "$rate" != none ]; then
    tc -n "$host" qdisc add dev link0 root tbf rate "$rate" burst 256kb latency 50ms
  fi
done
