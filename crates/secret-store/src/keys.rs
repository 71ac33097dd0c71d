//! The operator's keys, and the values that are sealed with them.

use std::fmt;
use std::str::FromStr;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};
use sandbox_model::random;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// One or more keys, each 64 hex digits, with commas or white space between them. The first seals, and any of them opens.
#[derive(Clone)]
pub struct Keys(Vec<Key>);

#[derive(Clone)]
struct Key {
    id: String,
    cipher: LessSafeKey,
}

/// A value that is encrypted with AES-256-GCM. This is a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sealed {
    /// The start of the SHA-256 of the key.
    key: String,
    #[serde(with = "hex")]
    nonce: [u8; NONCE_LEN],
    #[serde(with = "hex")]
    ciphertext: Vec<u8>,
}

impl Keys {
    /// Returns the text of a new random key.
    pub fn generate() -> String {
        random::secret()
    }

    /// The id of the key that seals.
    pub(crate) fn id(&self) -> &str {
        &self.0[0].id
    }

    /// Whether there are keys besides the one that seals.
    pub(crate) fn has_others(&self) -> bool {
        self.0.len() > 1
    }

    /// Seals a value. It opens only under the same `label`, so it cannot be passed off as that of another secret.
    pub(crate) fn seal(&self, label: &str, value: &str) -> Sealed {
        let nonce = random::bytes();
        let mut ciphertext = value.as_bytes().to_vec();
        let sealed = self.0[0].cipher.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(label),
            &mut ciphertext,
        );
        sealed.expect("only a value of many gigabytes is too long");
        Sealed { key: self.id().to_owned(), nonce, ciphertext }
    }

    pub(crate) fn open(&self, label: &str, sealed: &Sealed) -> Option<String> {
        let key = self.0.iter().find(|key| key.id == sealed.key)?;
        let mut bytes = sealed.ciphertext.clone();
        let value = key
            .cipher
            .open_in_place(Nonce::assume_unique_for_key(sealed.nonce), Aad::from(label), &mut bytes)
            .ok()?;
        String::from_utf8(value.to_vec()).ok()
    }

    /// Returns `sealed` under the first key, if it is under another one of these.
    pub(crate) fn reseal(&self, label: &str, sealed: &Sealed) -> Option<Sealed> {
        if sealed.key == self.id() {
            None
        } else {
            Some(self.seal(label, &self.open(label, sealed)?))
        }
    }
}

impl FromStr for Keys {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |word: &str| {
            let bytes = hex::decode(word).ok()?;
            let cipher = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &bytes).ok()?);
            Some(Key { id: hex::encode(&digest(&SHA256, &bytes).as_ref()[..8]), cipher })
        };
        let words =
            text.split(|it: char| it == ',' || it.is_whitespace()).filter(|it| !it.is_empty());
        let keys = words.map(parse).collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty());
        keys.map(Self).ok_or_else(|| {
            Error::Invalid("a key is 64 hex digits, as `openssl rand -hex 32` prints them".into())
        })
    }
}

/// Shows only the keys' ids.
impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|key| &key.id)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_with_its_key_and_its_label() {
        let [old, new] = [(); 2].map(|()| Keys::generate());
        let keys = |text: &str| text.parse::<Keys>().unwrap();
        let sealed = keys(&old).seal("a", "value");
        let both = keys(&format!("{new},\r\n{}\r\n", old.to_uppercase()));
        assert_eq!(both.open("a", &sealed).unwrap(), "value");
        assert_eq!([both.open("b", &sealed), keys(&new).open("a", &sealed)], [None, None]);

        let resealed = both.reseal("a", &sealed).unwrap();
        assert_eq!(keys(&new).open("a", &resealed).unwrap(), "value");
        assert!(both.reseal("a", &resealed).is_none());
    }

    #[test]
    fn a_malformed_key_is_refused_and_not_shown() {
        for text in ["", "password", &"ab".repeat(31), &format!("{} password", Keys::generate())] {
            let error = text.parse::<Keys>().unwrap_err().to_string();
            assert!(error.contains("64 hex digits") && !error.contains("password"), "{error}");
        }
    }
}
