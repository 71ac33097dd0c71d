#!/bin/bash
# PID 1 of the image. Its arguments are aenv-server's.
#
# Every VM ends with its container. So a node's server is started again when it crashes, and its
# sandboxes are paused before the container stops.
set -euo pipefail

unpack_assets() {
    [[ ! -d /opt/aenv/assets ]] || return 0
    mkdir -p /opt/aenv/assets.new
    tar --extract --file /opt/aenv/assets.tar --directory /opt/aenv/assets.new
    mv /opt/aenv/assets.new /opt/aenv/assets
}

# Under version 2, a cgroup that has processes can give no limits to the cgroups beneath it.
leave_root_cgroup() {
    [[ $(</proc/self/cgroup) == 0::/ && -w /sys/fs/cgroup/cgroup.procs ]] || return 0
    mkdir -p /sys/fs/cgroup/server
    echo $$ >/sys/fs/cgroup/server/cgroup.procs
}

stop() {
    trap '' TERM INT
    exec aenv-server stop "${flags[@]}"
}

case ${1:-} in
serve) ;;
setup | doctor) unpack_assets && exec aenv-server "$@" ;;
*) exec aenv-server "$@" ;;
esac

flags=("${@:2}")
trap exit TERM INT
unpack_assets
leave_root_cgroup
trap stop TERM INT
while :; do
    started=$SECONDS status=0
    aenv-server serve "${flags[@]}" &
    wait $! || status=$?
    # An error at the start, such as a wrong setting, would only come again.
    if ((status <= 2 && SECONDS - started < 60)); then
        aenv-server stop "${flags[@]}" 2>/dev/null || true
        exit "$status"
    fi
    echo "the server ended with status $status: starting another" >&2
    sleep 1
done
