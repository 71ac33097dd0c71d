# An mmdebstrap hook: unpacks Debian's cloud kernel into ./package.
#
# It borrows mmdebstrap's private apt, which sees Debian's signed archive whatever the host runs.
set -eu
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"

image=$(apt-cache depends linux-image-6.12-cloud-amd64 | sed -n 's/^ *Depends: \(linux-image-.*\)/\1/p')
apt-get download "${image:?the archive has no linux-image-6.12-cloud-amd64}"
dpkg-deb --extract linux-image-*.deb package
