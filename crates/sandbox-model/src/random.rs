//! Random ids and secrets.

pub(crate) const ID_ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
pub(crate) const ID_LENGTH: usize = 20;

/// Returns bytes from the kernel's random number generator.
pub fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux always has random bytes");
    bytes
}

/// Returns 100 random bits as letters and digits, which fit in a DNS label and are hard to misread.
pub fn id() -> String {
    let to_character = |byte: u8| char::from(ID_ALPHABET[usize::from(byte % 32)]);
    bytes::<ID_LENGTH>().into_iter().map(to_character).collect()
}

/// Returns 256 random bits in hexadecimal, for a token or a key.
pub fn secret() -> String {
    hex::encode(bytes::<32>())
}
