#!/bin/bash
# Drives Docker in the machine of a Compose template. The first argument is the name of a command below.
set -euo pipefail
# A project's own variables, which `read` is given, may include these.
project_path=$PATH
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
unset DOCKER_HOST

engine_log=/var/log/dockerd.log
# A service may fail until another is up. The engine's growing delays spread this many restarts over at least 100 s.
max_restarts=10

fail() {
    echo "$1" >&2
    exit 1
}

# Starts the daemon $2 with the arguments after it, and waits until it has the socket $1. Its pid is then in `daemon`.
start_daemon() {
    setsid "${@:2}" </dev/null >>"$engine_log" 2>&1 &
    daemon=$!
    until [[ -S $1 ]]; do
        kill -0 "$daemon" 2>/dev/null || fail "$(tail -n 20 "$engine_log")"
        sleep 0.2
    done
}

start_engine() {
    # A disk keeps these over a boot, unlike the tmpfs that the engine expects at /run.
    rm -rf /run/docker /run/containerd /run/docker.pid /run/docker.sock "$engine_log"
    # dockerd could start containerd itself, but gives up on it after 15 s, which is too little on a busy host.
    mkdir -p /run/containerd
    printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >/run/containerd/config.toml
    start_daemon /run/containerd/containerd.sock containerd --config /run/containerd/config.toml
    start_daemon /run/docker.sock dockerd --containerd /run/containerd/containerd.sock "$@"
    # The socket exists before dockerd answers on it.
    docker version >/dev/null || fail "$(tail -n 20 "$engine_log")"
}

# Prints the project's model. The arguments name its files.
command_read() {
    local docker
    docker=$(command -v docker)
    PATH=$project_path "$docker" compose "$@" config --format json
}

# Adds the image $1, whose files are in the folder $2. $3 is an empty folder to work in, which has the image's
# configuration as `settings.json`.
command_load() {
    local name=$1 files=$2 digest
    cd "$3"
    tar --create --numeric-owner --xattrs --xattrs-include '*' --exclude ./lost+found --file layer.tar --directory "$files" .
    digest=$(sha256sum <layer.tar | cut -d ' ' -f 1)
    printf '{"architecture": "amd64", "os": "linux", "config": %s, "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
        "$(<settings.json)" "$digest" >config.json
    printf '[{"Config": "config.json", "RepoTags": ["%s"], "Layers": ["layer.tar"]}]' "$name" >manifest.json
    DOCKER_TMPDIR=$PWD/unpacked start_engine --bridge none --iptables=false --ip6tables=false
    tar --create manifest.json config.json layer.tar | docker load --quiet
    kill "$daemon"
    wait "$daemon"
}

# Starts the project whose model is in $1, and waits until each service is healthy, has done its job, or runs without a
# health check. It prints the pids of that last kind, for the host to watch. It prints the pid of the service $2 if that
# runs, even if another service has failed. If $3 is `--again`, the project runs already.
command_up() {
    local compose=(docker compose --ansi never --file "$1") main=$2
    local containers is_starting unchecked pid
    if [[ ${3-} != --again ]]; then
        start_engine
        "${compose[@]}" up --detach --no-build --pull never >&2 || give_up "Compose could not start every service"
    fi
    mapfile -t containers < <("${compose[@]}" ps --all --quiet | sort)
    inspect_services
    while $is_starting; do
        sleep 1
        inspect_services
    done
    for pid in "${unchecked[@]}"; do
        echo "A service without a health check has the pid $pid"
    done
    print_main_pid
}

# Fails if a service of command_up has. Else it sets `is_starting`, and `unchecked` to the pids of the services that
# run without a health check.
inspect_services() {
    local states service id pid restarts state
    is_starting=false unchecked=()
    states=$(docker inspect --format '{{index .Config.Labels "com.docker.compose.service"}} {{.Id}} {{.State.Pid}} {{.RestartCount}}
{{- " "}}{{.State.Status}}:{{.State.ExitCode}}:{{with index .State "Health"}}{{.Status}}{{end}}' "${containers[@]}")
    while read -r service id pid restarts state; do
        if [[ $state == restarting:0:* ]] || { [[ $state == running:*: ]] && ((restarts > 0)) && last_run_succeeded "$id"; }; then
            # The engine repeats this job for ever, and it has been done once.
            state=exited:0:
        elif ((restarts >= max_restarts)) && [[ $state != running:*:healthy ]]; then
            blame "keeps failing: it has been restarted $restarts times"
        fi
        case $state in
            running:*:healthy) ;;
            running:*:) unchecked+=("$pid") ;;
            running:*:unhealthy) blame "is unhealthy" ;;
            exited:0:*) [[ $service != "$main" ]] || blame "has exited: give it a command that stays, such as sleep infinity" ;;
            exited:* | dead:*) blame "has exited with status $(cut -d : -f 2 <<<"$state")" ;;
            *) is_starting=true ;;
        esac
    done <<<"$states"
}

# Whether the container $1 last exited with 0. Once it runs again, only the engine's events tell that.
last_run_succeeded() {
    local statuses
    statuses=$(docker events --since 1 --until 0s --filter "container=$1" --filter event=die --format '{{.Actor.Attributes.exitCode}}')
    [[ ${statuses##*$'\n'} == 0 ]]
}

print_main_pid() {
    docker ps --quiet --filter "label=com.docker.compose.service=$main" |
        sed -n 1p | xargs --no-run-if-empty docker inspect --format 'The main service has the pid {{.State.Pid}}'
}

# Fails because of the service that inspect_services is looking at.
blame() {
    give_up "the service $service $1" "$service"
}

# Fails with the message $1, after the last output of the service $2, or else of all.
give_up() {
    print_main_pid
    # Compose starts each line with an escape sequence, even without a terminal.
    "${compose[@]}" logs --tail 10 "${@:2}" | sed 's/^\x1b\[2K//' >&2
    fail "$1"
}

"command_$1" "${@:2}"
