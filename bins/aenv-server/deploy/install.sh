#!/bin/bash
# Installs, upgrades or removes AgentENV as a systemd service, on Debian 12 or Ubuntu 24.04.
#
# Nothing of an archive is looked at before its digest is checked, and the installed programs are
# replaced only once the new ones have accepted this host and its settings.
set -euo pipefail
shopt -s nullglob
umask 022

readonly prefix=/opt/aenv links=/usr/local/bin units=/etc/systemd/system
readonly settings=/etc/aenv/aenv.toml environment=/etc/aenv/environment
readonly services=(aenv.service aenv-sandboxes.service aenv-vms.service)
readonly packages=(ca-certificates curl e2fsprogs kmod nftables qemu-system-x86 xz-utils)

usage() {
    cat <<'USAGE'
Usage: install.sh [--sha256 DIGEST] [--firecracker RELEASE] ARCHIVE
       install.sh --uninstall

  ARCHIVE                The path or URL of aenv-server-VERSION-x86_64-linux.tar.gz. Installing it
                         over another version is an upgrade, through which sandboxes run on.
  --sha256 DIGEST        What it must match. By default that is in SHA256SUMS, beside it.
  --firecracker RELEASE  The path or URL of Firecracker's release archive, in place of GitHub's.
  --uninstall            Pause every sandbox and remove the service. The data stays.
USAGE
}

fail() {
    echo "error: $*" >&2
    exit 1
}

check_host() {
    ((EUID == 0)) || fail "run this as root"
    [[ $(uname -sm) == "Linux x86_64" ]] || fail "the server needs x86-64 Linux, not $(uname -sm)"
    [[ -d /run/systemd/system ]] || fail "systemd is not running: unpack the archive, and run bin/aenv-server serve"
}

install_packages() {
    local package missing=()
    command -v apt-get >/dev/null || fail "this script needs apt: unpack the archive, and run bin/aenv-server doctor"
    for package in "${packages[@]}"; do
        [[ $(dpkg-query --show --showformat="\${db:Status-Status}" "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    # One broken source fails the update, and need not fail the installation.
    apt-get --quiet update || true
    DEBIAN_FRONTEND=noninteractive apt-get --quiet --yes install --no-install-recommends "${missing[@]}"
}

# Copies the path or URL $1 to the file $2.
fetch() {
    if [[ $1 == *://* ]]; then
        curl --fail --silent --show-error --location --globoff --retry 2 --output "$2" --url "$1"
    else
        cp -- "$1" "$2"
    fi
}

# Prints the digest that the SHA256SUMS beside the archive $1 has for it.
published_digest() {
    local name=${1##*/} digest file
    local sums=${1%"$name"}SHA256SUMS
    fetch "$sums" "$stage/sums" || fail "cannot read $sums: put it beside the archive, or give --sha256"
    while read -r digest file || [[ $digest ]]; do
        file=${file%$'\r'}
        [[ ${file#\*} != "$name" ]] || { echo "$digest" && return; }
    done <"$stage/sums"
    fail "$sums does not list $name: give --sha256"
}

unpack() {
    local archive=$1 expected=$2 actual
    fetch "$archive" "$stage/archive" || fail "cannot read $archive"
    [[ $expected ]] || expected=$(published_digest "$archive")
    actual=$(sha256sum <"$stage/archive")
    [[ ${actual%% *} == "${expected,,}" ]] || fail "$archive has the SHA-256 ${actual%% *}, not $expected"
    tar --extract --file "$stage/archive" --directory "$stage" --strip-components 1 --no-same-owner
    [[ -x $stage/bin/aenv-server ]] || fail "$archive is not an archive of the server: it has no bin/aenv-server"
}

# The parts of the assets never change, so the new ones join those that the running server uses.
add_assets() {
    local part
    mkdir -p "$prefix/assets"
    [[ ! -e $prefix/assets/current ]] || cp "$prefix/assets/current" "$stage/selected"
    for part in "$stage"/assets/*/; do
        [[ -e $prefix/assets/$(basename "$part") ]] || mv "$part" "$prefix/assets"
    done
    rm -rf "$stage/assets"
    ln -s "$prefix/assets" "$stage/assets"
}

# A service emulates only if its settings say so. One that an earlier release left to choose, and that
# chose the emulator, gets that line, so that its sandboxes go on.
keep_emulating() {
    local flags=(--config "$settings") report home
    [[ -x $prefix/bin/aenv-server && -e $settings ]] || return 0
    report=$(unset AENV_SERVICE && "$prefix/bin/aenv-server" doctor "${flags[@]}" 2>/dev/null) || true
    [[ $report == *"(emulated), because "* && $report != *"(emulated), because it was asked for"* ]] || return 0
    # It has to have served that way: a KVM that broke since is a fault to repair.
    home=$(sed -n -E "s/^[[:space:]]*home[[:space:]]*=[[:space:]]*[\"']([^\"']*).*/\\1/p" "$settings")
    grep -qs '"kvm":false' "${home:-/var/lib/aenv}/launch.json" ||
        [[ $(journalctl --unit aenv --grep 'engine: ' --lines 1 --output cat 2>/dev/null) == *"(emulated)"* ]] ||
        return 0
    sed --in-place --follow-symlinks -E -e '1s/^\xef\xbb\xbf//' -e '/^[[:space:]]*engine[[:space:]]*=/d' "$settings"
    { echo 'engine = "qemu"' && cat "$settings"; } >"$stage/settings"
    cat "$stage/settings" >"$settings"
    echo "This service runs its guests in QEMU's emulator, so $settings now has engine = \"qemu\"."
}

# Prints the engine that the service's environment file names, if it names one.
engine_in_environment() {
    [[ ! -e $environment ]] || sed -n -E 's/^AENV_ENGINE="?([a-z]+).*/\1/p' "$environment" | tail -n 1
}

put_in_place() {
    local service
    mkdir -p "$prefix/bin" "$links"
    rm -f "$stage/selected"
    mv --force "$stage"/bin/* "$prefix/bin"
    ln --symbolic --force "$prefix"/bin/{aenv,aenv-server} "$links"
    rm -rf "${prefix:?}"/{deploy,docs}
    mv "$stage"/{deploy,docs} "$prefix"
    [[ -e $settings ]] || install -D --mode 644 "$prefix/deploy/systemd/aenv.toml" "$settings"
    for service in "${services[@]}"; do
        install --mode 644 "$prefix/deploy/systemd/$service" "$units"
    done
    sync --file-system "$prefix"
}

# After a failure, the server that is installed goes on with the guest that it had.
clean_up() {
    [[ ! -e $stage/selected ]] || mv --force "$stage/selected" "$prefix/assets/current"
    rm -rf "$stage"
    rmdir --ignore-fail-on-non-empty "$prefix"
}

install_archive() {
    local archive=$1 digest=$2 firecracker=$3 flags=() engine
    install_packages
    mkdir -p "$prefix"
    stage=$(mktemp --directory "$prefix/.new.XXXXXX")
    trap clean_up EXIT
    unpack "$archive" "$digest"
    add_assets

    engine=$(engine_in_environment)
    [[ $engine ]] || keep_emulating
    [[ ! -e $settings ]] || flags=(--config "$settings")
    [[ -z $engine ]] || flags+=(--engine "$engine")
    "$stage/bin/aenv-server" setup "${flags[@]}" ${firecracker:+"--fetch-firecracker=$firecracker"}
    AENV_SERVICE=1 "$stage/bin/aenv-server" doctor "${flags[@]}" ||
        fail "nothing was installed; the service's settings go in $settings"

    put_in_place
    systemctl daemon-reload
    systemctl enable --quiet aenv.service
    echo "Starting the server. With a new guest, it first builds the template base."
    systemctl restart aenv.service || fail "the server did not start: see journalctl --unit aenv"
    echo "$("$prefix/bin/aenv-server" --version) is running."
    [[ ! -e /var/lib/aenv/api-key ]] || echo "Next: sudo cat /var/lib/aenv/api-key | aenv auth"
}

is_in_use() {
    [[ $(find /proc -maxdepth 2 -name exe -lname "$prefix/bin/aenv-server*" 2>/dev/null) ]]
}

uninstall() {
    if [[ -e $units/aenv.service ]]; then
        # Only a unit that is active runs its stop command, which is what pauses the sandboxes.
        systemctl start aenv-sandboxes.service || true
        systemctl stop "${services[@]}"
        if systemctl is-failed --quiet aenv-sandboxes.service && is_in_use; then
            fail "some sandboxes still run, so nothing is removed: see journalctl --unit aenv-sandboxes"
        fi
        systemctl disable --quiet aenv.service
        systemctl reset-failed "${services[@]}" 2>/dev/null || true
    fi
    if cmp --silent "$settings" "$prefix/deploy/systemd/aenv.toml"; then
        rm "$settings"
        rmdir --ignore-fail-on-non-empty "${settings%/*}"
    fi
    rm -f "${services[@]/#/$units/}" "$links"/{aenv,aenv-server}
    rm -rf "${prefix:?}"/{assets,bin,deploy,docs,.new.*}
    [[ ! -d $prefix ]] || rmdir --ignore-fail-on-non-empty "$prefix"
    systemctl daemon-reload
    echo "AgentENV is removed. Its home, by default /var/lib/aenv, stays, with any settings that you changed."
}

main() {
    local archive='' digest='' firecracker=''
    if [[ $* == --uninstall ]]; then
        check_host
        uninstall
        return
    fi
    while (($#)); do
        case $1 in
        -h | --help) usage && return ;;
        --sha256=* | --firecracker=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
        --sha256 | --firecracker)
            [[ ${2:-} ]] || fail "$1 needs a value"
            if [[ $1 == --sha256 ]]; then digest=$2; else firecracker=$2; fi
            shift 2
            ;;
        --uninstall) fail "--uninstall takes nothing else" ;;
        -*) fail "there is no option $1: see --help" ;;
        *)
            [[ -z $archive ]] || fail "give one archive, not both $archive and $1"
            archive=$1
            shift
            ;;
        esac
    done
    [[ $archive ]] || { usage >&2 && exit 2; }
    check_host
    install_archive "$archive" "$digest" "$firecracker"
}

main "$@"
