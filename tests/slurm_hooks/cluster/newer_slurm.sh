#!/bin/bash
# Unpack Debian 13's Slurm (24.11) into PREFIX, with its own libraries, on Debian 12.
#   newer_slurm.sh PREFIX        then put PREFIX/bin first in PATH, and give cluster.sh SLURM_PREFIX
# No system package is touched, and a PREFIX that is finished is left as it is.
set -euo pipefail
prefix=$(realpath -m "${1:?usage: newer_slurm.sh PREFIX}")
[[ ! -e $prefix/finished ]] || exit 0
umask 022
apt=$prefix/apt root=$prefix/root
mkdir -p "$apt"/{lists/partial,cache/archives/partial,none} "$root" "$prefix/bin"
: >"$apt/status"

# The packages come from wherever this system gets Debian's own.
release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $release" 'Component: main' | sed -n 1p)
[[ -n $mirror ]] || { echo "apt has no source for Debian $release." >&2; exit 1; }
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$apt/sources.list"
private=(
    -qq -o "Dir::Etc::SourceList=$apt/sources.list" -o "Dir::Etc::SourceParts=$apt/none"
    -o "Dir::State::Lists=$apt/lists" -o "Dir::State::Status=$apt/status" -o "Dir::Cache=$apt/cache"
    -o Acquire::Languages=none
)
apt-get "${private[@]}" update
apt-get "${private[@]}" install -y --download-only --no-install-recommends \
    slurmd slurmctld slurmdbd slurm-client patchelf
for package in "$apt"/cache/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
rm -rf "$apt"

libraries=$(dirname "$(find "$root/usr/lib" -name libc.so.6)")
loader=$(find "$libraries" -maxdepth 1 -name 'ld-linux*')
patchelf() { "$loader" --library-path "$libraries" "$root/usr/bin/patchelf" "$@"; }
ln -sfn "$libraries/slurm-wlm" "$prefix/plugins"
find "$libraries/slurm-wlm" -type f -name '*.so*' | while read -r library; do
    patchelf --remove-rpath "$library"
done
for name in slurmd slurmstepd slurmctld slurmdbd sacct sacctmgr salloc sbatch scancel scontrol sinfo squeue srun; do
    program=$(realpath "$(find "$root"/usr/{bin,sbin} -name "$name" -o -name "$name-wlm" | sort | tail -n 1)")
    patchelf --set-interpreter "$loader" --force-rpath --set-rpath "$libraries/slurm-wlm:$libraries" "$program"
    ln -sf "$program" "$prefix/bin/$name"
done
"$prefix/bin/slurmd" -V >"$prefix/finished"
