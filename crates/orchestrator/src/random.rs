//! Ids and secrets.

pub(crate) fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux always has random bytes");
    bytes
}

const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const LENGTH: usize = 20;
/// How many of a sandbox id's characters are its first node's.
const HINT: usize = 3;

/// 100 random bits in letters and digits, which fit in a DNS label and are hard to misread.
pub(crate) fn id() -> String {
    bytes::<LENGTH>().iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

/// 85 random bits, and then how the id of `node` starts.
pub(crate) fn sandbox_id(node: &str) -> String {
    id().chars().take(LENGTH - HINT).chain(node.chars().take(HINT)).collect()
}

/// Whether `text` has the form of a sandbox's or a node's id.
pub fn is_id(text: &str) -> bool {
    text.len() == LENGTH && text.bytes().all(|byte| ALPHABET.contains(&byte))
}

/// Whether `sandbox` may have been created on `node`, which is where most of them also end.
pub fn born_on(sandbox: &str, node: &str) -> bool {
    node.get(..HINT).is_some_and(|hint| sandbox.ends_with(hint))
}

pub(crate) fn secret() -> String {
    hex::encode(bytes::<32>())
}
