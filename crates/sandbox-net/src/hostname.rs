//! Facts about hostnames, which policies and the DNS forwarder share.

/// The port on which a name server listens by default.
pub(crate) const DNS_PORT: u16 = 53;
pub(crate) const MAX_LABEL_LEN: usize = 63;
pub(crate) const MAX_NAME_LEN: usize = 253;
pub(crate) const SERVICE_DOMAIN: &str = ".aenv.internal";

pub(crate) fn is_hostname_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')
}

/// Whether `hostname` is in the domain of services, which no name server is ever asked about.
pub(crate) fn is_service(hostname: &str) -> bool {
    hostname.ends_with(SERVICE_DOMAIN)
}
