#!/bin/sh
# gpuenergy's @HOOK@ for Slurm. `gpuenergy-slurm install` writes it, so do not edit it.
# It always exits 0, since a hook that fails drains the node.
hook=@HOOK@ config=@CONFIG@ first_state_dir=@STATE_DIR@ libraries=@LIBRARIES@
export PATH=/usr/bin:/bin OMP_NUM_THREADS=1
[ -z "$libraries" ] || export LD_LIBRARY_PATH="$libraries"
request=${1:-}
set -- @COMMAND@
[ "$request" != --self-test ] || exec timeout 30 "$@"

gpus=${SLURM_JOB_GPUS:-${CUDA_VISIBLE_DEVICES:-}}
[ -n "$gpus" ] || [ "$hook" = epilog ] || exit 0
node=${SLURMD_NODENAME:-} job=${SLURM_JOB_ID:-} limit=5 state_dir=$first_state_dir found=

# Two settings are needed before Python runs. The file is not vetted yet, so no write depends on it.
[ -f "$config" ] && while IFS=' 	=' read -r key value; do
    case $key in
    time_limit_s) limit=${value%%[!0-9]*} found=$found. ;;
    state_dir) value=${value#[\"\']} && state_dir=${value%%[\"\']*} found=$found. ;;
    esac
    [ "$found" != .. ] || break # the shell makes a system call for each byte
done <"$config"
case $limit in [1-9] | [1-9][0-9] | [1-9][0-9][0-9]) ;; *) limit=5 ;; esac

# A repeated epilog comes without the GPU variables.
if [ -z "$gpus" ]; then
    for folder in "$state_dir"/*/"$job".[0-9]*; do [ -e "$folder" ] || exit 0; done
fi

# shellcheck disable=SC2016
safe='[ -n "$(find "$1" -maxdepth 0 -type d -user "$(id -u)" ! -perm /022)" ]'

# An epilog first leaves a note, from which a later hook can make the record should Python never
# get to it. A hook whose Python something else killed is run once more.
case $hook/$job/$node in
epilog/*[!0-9]*/* | epilog/*/*[!A-Za-z0-9_.-]* | prolog/*) note= ;;
*) note=$first_state_dir/epilog.$job.$node ;;
esac
# shellcheck disable=SC2016
run='note=$2; trap "" XFSZ; umask 077
    [ -n "$note" ] && '$safe' && printf "%s\0" version=1 \
        "SLURM_JOB_ID=$SLURM_JOB_ID" "SLURM_HET_JOB_ID=$SLURM_HET_JOB_ID" \
        "SLURM_JOB_RESTART_COUNT=$SLURM_JOB_RESTART_COUNT" "SLURM_JOB_GPUS=$3" \
        "SLURM_JOB_USER=$SLURM_JOB_USER" "SLURM_JOB_UID=$SLURM_JOB_UID" \
        "SLURM_JOB_ACCOUNT=$SLURM_JOB_ACCOUNT" "SLURM_JOB_PARTITION=$SLURM_JOB_PARTITION" \
        "SLURM_CLUSTER_NAME=$SLURM_CLUSTER_NAME" "SLURMD_NODENAME=$SLURMD_NODENAME" \
        "SLURM_JOB_NUM_NODES=$SLURM_JOB_NUM_NODES" "SLURM_CONF=$SLURM_CONF" >"$note"
    shift 3
    "$@" || { status=$?; [ $status -gt 128 ] || exit $status; "$@" || exit; }
    [ -z "$note" ] || rm -f "$note"'

# Nothing below holds slurmd's pipe. `timeout` kills itself too, so it does not wait for a process
# that is stuck in the kernel.
{
    timeout -s KILL "$((limit - 1)).7" sh -c "$run" sh "$first_state_dir" "$note" "$gpus" \
        "$@" "$first_state_dir" "$config" "$hook" "$node" "$job"
    status=$?
} </dev/null >/dev/null 2>&1

case $status in
0) exit 0 ;;
3) echo "gpuenergy: the $hook failed. See syslog, or $first_state_dir/hooks.log." >&2 && exit 0 ;;
137) problem="was killed, or passed its limit of $limit s" ;;
*) problem="could not run Python (status $status). Run gpuenergy-slurm check" ;;
esac
message="$node: job $job: The $hook $problem."
# shellcheck disable=SC2016
timeout -s KILL 0.2 sh -c "$safe"' &&
    printf "%s %s\n" "$(date +%FT%T%z)" "$2" >>"$1/hooks.log"
    logger -t gpuenergy -- "$2"' sh "$first_state_dir" "$message" </dev/null >/dev/null 2>&1
printf 'gpuenergy: %s\n' "$message" >&2
exit 0
