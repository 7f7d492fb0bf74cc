#!/bin/sh
# gpuenergy's flush, for HealthCheckProgram or cron. `gpuenergy-slurm install` writes it, so do not
# edit it. It prints nothing and always exits 0. Problems go to hooks.log and syslog.
config=@CONFIG@ first_state_dir=@STATE_DIR@ libraries=@LIBRARIES@
[ -d "$first_state_dir" ] || exit 0 # a node with no GPU may have no Python for us
export PATH=/usr/bin:/bin OMP_NUM_THREADS=1
[ -z "$libraries" ] || export LD_LIBRARY_PATH="$libraries"
set -- @COMMAND@

# Slurm kills a HealthCheckProgram after 60 s. Status 3 means that Python has logged the cause.
{
    timeout -s KILL 55 "$@" "$first_state_dir" "$config" flush "" ""
    status=$?
    [ $status = 0 ] || [ $status = 3 ] ||
        timeout -s KILL 1 logger -t gpuenergy "The flush ended with status $status."
} </dev/null >/dev/null 2>&1
exit 0
