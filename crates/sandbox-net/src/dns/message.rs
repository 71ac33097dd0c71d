//! The little of a DNS message that a policy depends on: its question, and the addresses answered.
//!
//! Messages come from guests and strangers. Whatever is malformed, or is not a hostname, reads as
//! `None`, which no policy allows.

use std::net::Ipv4Addr;

pub(crate) const MAX_LABEL_LEN: usize = 63;
pub(crate) const MAX_NAME_LEN: usize = 253;

const HEADER_LEN: usize = 12;
// In the header's third byte.
const RESPONSE: u8 = 0x80;
const OPCODE: u8 = 0x78;
const RECURSION_DESIRED: u8 = 0x01;
// In its fourth.
const RECURSION_AVAILABLE: u8 = 0x80;
const QUESTION_COUNT: usize = 4;
const ANSWER_COUNT: usize = 6;

const POINTER: u16 = 0xc000;
/// The most labels and pointers that a name can need. It ends a loop of pointers.
const MAX_NAME_STEPS: usize = 256;
const MAX_ALIASES: usize = 16;
const MAX_ADDRESSES: usize = 64;
const TYPE_A: u16 = 1;
const TYPE_CNAME: u16 = 5;
const CLASS_IN: u16 = 1;

#[derive(Clone, Copy)]
pub(super) enum Failure {
    Server = 2,
    NotImplemented = 4,
    Refused = 5,
}

pub(crate) fn is_hostname_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')
}

pub(super) fn is_request(message: &[u8]) -> bool {
    message.len() >= HEADER_LEN && message[2] & RESPONSE == 0
}

pub(super) fn is_plain_query(request: &[u8]) -> bool {
    request[2] & OPCODE == 0
}

/// Turns a request into its own refusal.
pub(super) fn failure(mut request: Vec<u8>, failure: Failure) -> Vec<u8> {
    request[2] |= RESPONSE;
    request[3] = RECURSION_AVAILABLE | failure as u8;
    request
}

/// The one question of a message.
pub(super) struct Question {
    /// In the sender's case, which some senders expect to get back.
    spelling: String,
    kind: u16,
    end: usize,
}

impl Question {
    pub(super) fn address_of(hostname: &str) -> Self {
        Self { spelling: hostname.to_owned(), kind: TYPE_A, end: 0 }
    }

    pub(super) fn of(message: &[u8]) -> Option<Self> {
        let (spelling, at) = name(message, HEADER_LEN)?;
        let kind = number(message, at)?;
        (number(message, QUESTION_COUNT)? == 1 && number(message, at + 2)? == CLASS_IN)
            .then_some(Self { spelling, kind, end: at + 4 })
    }

    pub(super) fn name(&self) -> String {
        self.spelling.to_ascii_lowercase()
    }

    /// A query that holds this question and nothing else.
    pub(super) fn to_query(&self, id: [u8; 2]) -> Vec<u8> {
        let mut query = [&id[..], &[RECURSION_DESIRED, 0, 0, 1], &[0; 6]].concat();
        for label in self.spelling.split('.').chain([""]) {
            query.push(u8::try_from(label.len()).expect("labels are short"));
            query.extend(label.bytes());
        }
        query.extend([self.kind, CLASS_IN].into_iter().flat_map(u16::to_be_bytes));
        query
    }
}

struct Record {
    owner: String,
    kind: u16,
    ttl_at: usize,
    data_at: usize,
}

/// The records of the answer section, as far as they can be read.
fn records(message: &[u8]) -> Vec<Record> {
    let Some(Question { end: mut next, .. }) = Question::of(message) else { return Vec::new() };
    let read = |_| {
        let (owner, at) = name(message, next)?;
        let data_at = at + 10;
        next = data_at + usize::from(number(message, at + 8)?);
        Some(Record { owner, kind: number(message, at)?, ttl_at: at + 4, data_at })
    };
    (0..number(message, ANSWER_COUNT).unwrap_or(0)).map_while(read).collect()
}

/// The addresses that `answer` gives for `hostname` or for what it is an alias of.
pub(super) fn addresses(answer: &[u8], hostname: &str) -> Vec<Ipv4Addr> {
    let records = records(answer);
    let mut owner = hostname.to_owned();
    let is = |record: &Record, kind, owner: &str| {
        record.kind == kind && record.owner.eq_ignore_ascii_case(owner)
    };
    for _ in 0..MAX_ALIASES {
        let alias = records.iter().find(|record| is(record, TYPE_CNAME, &owner));
        let Some((target, _)) = alias.and_then(|it| name(answer, it.data_at)) else { break };
        owner = target;
    }
    records
        .iter()
        .filter(|record| is(record, TYPE_A, &owner))
        .filter_map(|record| bytes::<4>(answer, record.data_at).map(Ipv4Addr::from))
        .take(MAX_ADDRESSES)
        .collect()
}

/// Lets no record of the answer section be cached for longer than `seconds`.
pub(super) fn limit_ttl(answer: &mut [u8], seconds: u32) {
    for record in records(answer) {
        let ttl = bytes(answer, record.ttl_at).map_or(0, u32::from_be_bytes).min(seconds);
        answer[record.ttl_at..][..4].copy_from_slice(&ttl.to_be_bytes());
    }
}

/// The hostname that starts at `at`, and the offset of what follows it.
fn name(message: &[u8], mut at: usize) -> Option<(String, usize)> {
    let (mut labels, mut end) = (Vec::new(), None);
    for _ in 0..MAX_NAME_STEPS {
        match usize::from(*message.get(at)?) {
            0 => {
                let name = labels.join(".");
                return (1..=MAX_NAME_LEN)
                    .contains(&name.len())
                    .then(|| (name, end.unwrap_or(at + 1)));
            }
            len @ 1..=MAX_LABEL_LEN => {
                let label = message.get(at + 1..=at + len)?;
                label.iter().copied().all(is_hostname_byte).then_some(())?;
                labels.push(str::from_utf8(label).ok()?);
                at += 1 + len;
            }
            _ => {
                end.get_or_insert(at + 2);
                at = number(message, at)?.checked_sub(POINTER)?.into();
            }
        }
    }
    None
}

fn number(message: &[u8], at: usize) -> Option<u16> {
    bytes(message, at).map(u16::from_be_bytes)
}

fn bytes<const N: usize>(message: &[u8], at: usize) -> Option<[u8; N]> {
    message.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `a.test` is an alias of `b.test`, which is 192.0.2.1. `c.test` has nothing to do with it.
    const ANSWER: &[u8] = b"\0\0\x81\x80\0\x01\0\x03\0\0\0\0\x01a\x04test\0\0\x01\0\x01\
        \xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x04\x01B\xc0\x0e\
        \x01c\xc0\x0e\0\x01\0\x01\0\0\0\x3c\0\x04\xc0\0\x02\x09\
        \x01b\xc0\x0e\0\x01\0\x01\0\0\0\x3c\0\x04\xc0\0\x02\x01";

    #[test]
    fn only_addresses_at_the_end_of_the_aliases_count() {
        assert_eq!(addresses(ANSWER, "a.test"), [Ipv4Addr::new(192, 0, 2, 1)]);
    }

    #[test]
    fn an_answer_that_is_cut_short_gives_no_address() {
        for len in 0..ANSWER.len() {
            let mut answer = ANSWER[..len].to_vec();
            limit_ttl(&mut answer, 1);
            assert!(addresses(&answer, "a.test").is_empty());
        }
    }

    #[test]
    fn loops_and_dots_within_labels_are_not_names() {
        assert_eq!(name(b"\x01a\xc0\0", 0), None);
        assert_eq!(name(b"\x03x.a\x04test\0", 0), None);
    }

    #[test]
    fn short_messages_and_responses_are_not_requests() {
        assert!(!is_request(&[0; HEADER_LEN - 1]));
        assert!(!is_request(ANSWER));
    }
}
