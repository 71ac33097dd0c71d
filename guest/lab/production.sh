#!/bin/bash
# The system of the production lab: Debian 13 with systemd, udev, Docker and AgentENV's service.
#
#   boot             As PID 1, in a mount namespace of its own, becomes that system's systemd.
#   install CMD...   Beside it, starts Docker, runs the install script, and then becomes CMD.
#
# CMD finds the service in AENV_URL and AENV_API_KEY, and `on-system PROGRAM...` runs a program of the system's.
set -euo pipefail

mapfile -d '' settings <"${0%/*}/settings"
mapfile -d '' system <"${0%/*}/system"
modules=${settings[1]} debian=/run/host${system[0]} release=/run/host${system[1]} firecracker=/run/host${system[2]}

boot() {
    /run/bin/modprobe overlay
    mkdir /run/scratch/{top,work,system}
    cd /run/scratch
    ln -s "$debian" debian
    mount -t overlay -o lowerdir=debian,upperdir=top,workdir=work overlay system
    cd system
    mkdir -p dist old scratch usr/lib/modules var/lib/aenv ../{home,shared}
    mount --bind "$release" dist
    mount --bind "$modules/lib/modules" usr/lib/modules
    # A server's home is on a plain filesystem, as it would be in production.
    mount --bind ../home var/lib/aenv
    mount --bind ../shared scratch
    mount --rbind /dev dev
    mount -t proc proc proc
    cp "$firecracker" "${firecracker%/*}/jailer" usr/local/bin
    echo lab >etc/hostname
    pivot_root . old
    umount --lazy old
    exec env -i /lib/systemd/systemd --unit=basic.target systemd.default_timeout_start_sec=900
}

install_service() {
    cat >/run/bin/on-system <<'SCRIPT'
#!/bin/bash
exec nsenter --target 1 --mount -- env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root "$@"
SCRIPT
    chmod +x /run/bin/on-system
    until [[ -S /proc/1/root/run/systemd/private ]]; do sleep 1; done
    # It is degraded if some unit has no use in the lab, and that is no failure.
    on-system systemctl is-system-running --wait >/dev/null || true
    on-system systemctl start docker
    on-system bash -c '/dist/install.sh /dist/aenv-server-*.tar.gz'
}

case $1 in
boot) boot ;;
install)
    install_service >&2
    AENV_API_KEY=$(</proc/1/root/var/lib/aenv/api-key)
    export AENV_API_KEY AENV_URL=http://127.0.0.1:8000 AENV_LAB=production
    exec "${@:2}"
    ;;
esac
