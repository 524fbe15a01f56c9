#!/usr/bin/env bash
# Trains on a Ray cluster of the job's own nodes. With marl's environment active, in a directory that every node can reach:
#   sbatch --nodes=4 cluster/launch/slurm.sh RECIPE key=value...
# Ten minutes before the time limit the run saves, and the job goes back into the queue to resume it.
#SBATCH --job-name=marl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm hands the token to each step in its environment, so it is in no file and on no command line.
RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
ulimit -n "$(ulimit -Hn)"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=${nodes[0]}:6379
steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true' EXIT

start_ray() {
    srun --nodelist="$1" --nodes=1 --ntasks=1 --cpu-bind=none --export=ALL \
        python -m cluster.runtime.block_stop_signals ray start --block "${@:2}" &
    steps+=($!)
}

start_ray "${nodes[0]}" --head --port=6379 --include-dashboard=false --temp-dir="/tmp/ray-$SLURM_JOB_ID"
for _ in {1..60}; do
    ray health-check --address="$address" 2>/dev/null && break
    sleep 5
done
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$address"
done
# A run divides the GPUs that it finds when it starts, so every node must have joined.
timeout 600 python - "$address" "${#nodes[@]}" <<'EOF' || { echo "Not every node joined Ray at $address." >&2; exit 1; }
import sys, time, ray
ray.init(sys.argv[1])
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(2)
EOF

RAY_ADDRESS=$address marl train "$@" &
driver=$!
should_requeue=false
is_canceled=false
trap 'should_requeue=true; kill -TERM "$driver" || true' USR1
trap 'is_canceled=true; kill -TERM "$driver" || true' TERM
# When a preemption's grace time begins, Slurm signals only the job's steps. This step forwards that to the script.
srun --nodelist="${nodes[0]}" --nodes=1 --ntasks=1 --overlap \
    bash -c "trap 'kill -USR1 $$; exit 0' TERM; sleep infinity & wait" &
steps+=($!)

# A trapped signal interrupts `wait`, while the driver is still saving.
while kill -0 "$driver" 2>/dev/null; do
    wait "$driver" || true
done
status=0
wait "$driver" || status=$?
if $should_requeue && ! $is_canceled && ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
