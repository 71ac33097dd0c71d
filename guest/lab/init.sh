#!/bin/bash
# PID 1 of the lab. The kernel has mounted the host's root, over virtio-fs, as its own.
#
# $1 is the folder in which xtask describes the job, in files of NUL-terminated strings. The job's
# output goes to two virtio ports, each closed by an end mark. If this script exits, the kernel
# panics, QEMU ends, and xtask shows the console.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

mapfile -d '' settings <"$1/settings"
mapfile -d '' arguments <"$1/arguments"
mapfile -d '' environment <"$1/environment"
mapfile -d '' visible <"$1/visible"
workdir=${settings[0]} modules=${settings[1]} end_mark=${settings[2]}
job=/run/host$1

# Each program that starts costs a tenth of a second here, so one does as much as it can.
mount -t tmpfs -o mode=0755 tmpfs /run
cat >/run/fstab <<'FSTAB'
proc     /proc          proc     defaults
sysfs    /sys           sysfs    defaults
cgroup2  /sys/fs/cgroup cgroup2  defaults
fusectl  /sys/fs/fuse/connections fusectl defaults
devtmpfs /dev           devtmpfs defaults
devpts   /dev/pts       devpts   X-mount.mkdir,ptmxmode=0666
tmpfs    /dev/shm       tmpfs    X-mount.mkdir
/        /run/host      none     X-mount.mkdir,bind
FSTAB
mount --all --fstab /run/fstab
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

# The host's modprobe, with this kernel's modules, serves both the kernel and the job.
mkdir /run/bin
printf '#!/bin/bash\nexec /sbin/modprobe --config /dev/null --dirname %q "$@"\n' "$modules" >/run/bin/modprobe
chmod +x /run/bin/modprobe
echo /run/bin/modprobe >/proc/sys/kernel/modprobe
/run/bin/modprobe --all virtio_blk kvm_amd ublk_drv tun
chmod 0666 /dev/fuse /dev/net/tun

mount -o X-mount.mkdir,discard,noatime /dev/vda /run/scratch
mkdir -m 1777 /run/scratch/{tmp,var-tmp}
mount --bind /run/scratch/tmp /tmp
mount --bind /run/scratch/var-tmp /var/tmp

# Bring back what the job needs from under the mounts above.
for dir in "${visible[@]}"; do
    [[ -e $dir ]] || mount -o X-mount.mkdir,bind "/run/host$dir" "$dir"
done

ip link set lo up
echo lab >/proc/sys/kernel/hostname
ulimit -n 65536

# Pipes, because a port can be opened only once and jobs expect /dev/stderr to work.
exec 3> >(exec cat >/dev/vport0p1) 4> >(exec cat >/dev/vport0p2)
# The host's pulse brings an interrupt only while somebody reads it.
cat /dev/vport0p3 >/dev/null &
: >"$job/booted"

run_job() {
    local status=0
    (
        cd "$workdir"
        export HOME=/root LANG=C.UTF-8 "${environment[@]}"
        PATH=/run/bin:$PATH exec /usr/bin/setsid -- "$@" "${arguments[@]}"
    ) </dev/null >&3 2>&4 3>&- 4>&- || status=$?

    printf %s "$status" >"$job/status"
    printf '\0%s' "$end_mark" >&3
    printf '\0%s' "$end_mark" >&4
    exec sleep infinity
}

[[ -e $job/production.sh ]] || run_job
# This process becomes systemd. The job stays beside it, with the host's files as its root.
run_job bash "$job/production.sh" install &
exec unshare --mount bash "$job/production.sh" boot 3>&- 4>&-
