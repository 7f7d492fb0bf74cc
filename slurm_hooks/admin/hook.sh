#!/bin/sh
# gpuenergy's @HOOK@ for Slurm. `gpuenergy-slurm install` writes it, so do not edit it.
# It always exits 0, since a hook that fails drains the node.
hook=@HOOK@ config=@CONFIG@ state_dir=@STATE_DIR@ libraries=@LIBRARIES@
export PATH=/usr/bin:/bin OMP_NUM_THREADS=1
[ -z "$libraries" ] || export LD_LIBRARY_PATH="$libraries"
request=${1:-}
set -- @COMMAND@
[ "$request" != --self-test ] || exec timeout 30 "$@"

gpus=${SLURM_JOB_GPUS:-${CUDA_VISIBLE_DEVICES:-}}
[ -n "$gpus" ] || [ "$hook" = epilog ] || exit 0
node=${SLURMD_NODENAME:-} job=${SLURM_JOB_ID:-} limit=5

# Two settings are needed even if Python cannot run.
[ -f "$config" ] && while IFS=' 	=' read -r key value; do
    case $key in
    time_limit_s) limit=${value%%[!0-9]*} ;;
    state_dir) value=${value#[\"\']} && state_dir=${value%%[\"\']*} ;;
    esac
done <"$config"
case $limit in [1-9] | [1-9][0-9] | [1-9][0-9][0-9]) ;; *) limit=5 ;; esac

# A repeated epilog comes without the GPU variables.
if [ -z "$gpus" ]; then
    for folder in "$state_dir"/*/"$job".[0-9]*; do [ -e "$folder" ] || exit 0; done
fi

# Nothing below holds slurmd's pipe. `timeout` kills itself too, so it does not wait for a process
# that is stuck in the kernel. A hook that something else killed is run once more.
# shellcheck disable=SC2016
{
    timeout -s KILL "$((limit - 1)).7" sh -c '"$@" || { s=$?; [ $s -gt 128 ] || exit $s; "$@"; }' sh \
        "$@" "$state_dir" "$config" "$hook" "$node" "$job"
    status=$?
} </dev/null >/dev/null 2>&1

case $status in
0) exit 0 ;;
3) echo "gpuenergy: the $hook failed. See syslog or $state_dir/hooks.log." >&2 && exit 0 ;;
137) problem="was killed, or passed its limit of $limit s" ;;
*) problem="could not run Python (status $status). Run gpuenergy-slurm check" ;;
esac
message="$node: job $job: The $hook $problem."
# shellcheck disable=SC2016
timeout -s KILL 0.2 sh -c '
    [ -n "$(find "$1" -maxdepth 0 -type d -user "$(id -u)" ! -perm /022)" ] && [ ! -h "$1/hooks.log" ] &&
        printf "%s %s\n" "$(date +%FT%T%z)" "$2" >>"$1/hooks.log"
    logger -t gpuenergy -- "$2"' sh "$state_dir" "$message" </dev/null >/dev/null 2>&1
printf 'gpuenergy: %s\n' "$message" >&2
exit 0
