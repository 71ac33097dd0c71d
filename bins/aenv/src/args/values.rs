//! Parsers for the values of flags.

use api_types::State;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::DeserializeOwned;

pub(super) fn state() -> impl TypedValueParser<Value = State> {
    one_of(["running", "paused"])
}

pub(super) fn one_of<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    names: [&'static str; 2],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names).try_map(|name| serde_json::from_value::<T>(name.into()))
}

pub(super) fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

pub(super) fn seconds(text: &str) -> Result<u32, &'static str> {
    let (count, unit) = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)]
        .into_iter()
        .find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)))
        .unwrap_or((text, 1));
    let count: u32 = count.parse().map_err(|_| "expected a time such as 300, 90s, 5m or 2h")?;
    count.checked_mul(unit).ok_or("that is too long")
}

pub(super) fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let (count, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "" | "m" | "mb" | "mib" => Some(1),
        "g" | "gb" | "gib" => Some(1024),
        "t" | "tb" | "tib" => Some(1024 * 1024),
        _ => None,
    };
    let size = count.parse().ok().zip(unit).and_then(|(count, unit)| u32::checked_mul(count, unit));
    size.ok_or("expected a size such as 2048, 512M or 4G")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_a_whole_number_of_one_unit() {
        assert_eq!(["300", "90s", "5m", "2h"].map(seconds), [300, 90, 300, 7200].map(Ok));
        for text in ["", "m", "-1", "1.5h", "5ms", "1h30m", "9999999h"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_is_in_mebibytes_unless_it_says_otherwise() {
        assert_eq!(["768", "512M", "4G", "2GiB"].map(mebibytes), [768, 512, 4096, 2048].map(Ok));
        assert_eq!(mebibytes("1T"), Ok(1 << 20));
        for text in ["", "G", "1.5G", "4K", "-1", "9999999G"] {
            assert!(mebibytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_pair_is_cut_at_its_first_equals_sign() {
        assert_eq!(pair("a=b=c"), Ok(("a".into(), "b=c".into())));
        assert!(pair("a").is_err() && pair("=b").is_err());
    }
}
