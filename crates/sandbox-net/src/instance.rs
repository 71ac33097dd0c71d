//! The names that keep one server's tables and links apart from another's.

use crate::Error;

/// The prefix of the names of every instance's links and tables.
pub(crate) const PREFIX: &str = "aenv";

/// How many link names an instance has. A name is at most 15 bytes long, which leaves room for three base-32
/// digits after the instance's name.
pub(crate) const LINK_NAMES: u32 = 1 << 15;

/// A checked instance id, which is safe to put in a ruleset.
#[derive(Debug, Clone)]
pub(crate) struct Instance(String);

impl Instance {
    pub(crate) fn new(id: &str) -> Result<Self, Error> {
        if id.len() == 8 && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
            Ok(Self(format!("{PREFIX}{id}")))
        } else {
            Err(Error::InvalidInstance(id.to_owned()))
        }
    }

    /// The name of the instance's table, which is also the prefix of its links' names.
    pub(crate) fn name(&self) -> &str {
        &self.0
    }

    /// The name of the link with this number, modulo [`LINK_NAMES`].
    pub(crate) fn link_name(&self, number: u32) -> String {
        let digits = [10, 5, 0].map(|shift| char::from_digit((number >> shift) % 32, 32));
        self.0.chars().chain(digits.into_iter().flatten()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn only_eight_lower_case_hex_digits_make_an_id() {
        assert_eq!(Instance::new("0123abcf").unwrap().name(), "aenv0123abcf");
        for id in ["", "0123abc", "0123abcde", "0123ABCF", "0123abcg", "0123ab\"*", "éééé"] {
            assert!(matches!(Instance::new(id), Err(Error::InvalidInstance(_))), "{id}");
        }
    }

    #[test]
    fn link_names_are_distinct_and_fit_the_kernels_limit() {
        let instance = Instance::new("0123abcf").unwrap();
        let names: HashSet<_> = (0..LINK_NAMES).map(|number| instance.link_name(number)).collect();
        assert_eq!(names.len(), LINK_NAMES as usize);
        assert!(names.iter().all(|name| name.len() < libc::IFNAMSIZ));
    }
}
