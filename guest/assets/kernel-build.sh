# Builds ./linux as ./kernel.config says, and leaves it in $1 laid out like Debian's.
set -eu
out=$1
cd linux
export KBUILD_BUILD_USER=aenv KBUILD_BUILD_HOST=aenv

make --silent KCONFIG_ALLCONFIG=../kernel.config allnoconfig
# Kconfig drops an option whose dependencies are off, and says nothing.
if grep '^CONFIG_' ../kernel.config | grep --fixed-strings --line-regexp --invert-match --file .config >&2; then
    echo "these options did not take effect" >&2
    exit 1
fi
make --silent --jobs "$(nproc)" vmlinux

modules=$out/lib/modules/$(make --silent kernelrelease)
mkdir -p "$modules"
cp modules.builtin "$modules"
: >"$modules/modules.order"
cp .config "$out/config"
objcopy --strip-all vmlinux "$out/vmlinux"
