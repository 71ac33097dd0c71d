# An mmdebstrap hook: unpacks Debian's kernel source into ./linux.
set -eu
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"

apt-get download linux-source-6.12
dpkg-deb --extract linux-source-*.deb package
mkdir linux
tar --extract --file package/usr/src/linux-source-6.12.tar.xz --directory linux --strip-components 1
