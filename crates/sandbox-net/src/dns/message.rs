//! What a policy needs of a DNS message: its question, and the addresses in its answer.
//!
//! Messages come from guests and from remote servers, so they are untrusted. A message that is malformed, or
//! that asks about something other than a hostname, has no [`Question`], and no policy allows it by name.

use std::net::Ipv4Addr;

use hickory_proto::op::{Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::BinDecodable;

use super::upstream::Transport;
use crate::hostname::is_hostname_byte;

const MAX_ALIASES: usize = 16;
const MAX_ADDRESSES: usize = 64;
/// The size of UDP datagram that every DNS client accepts.
const SAFE_DATAGRAM_LEN: usize = 512;

/// A message from a guest.
pub(super) struct Request {
    metadata: Metadata,
    /// Empty if the message is malformed beyond its header.
    queries: Vec<Query>,
}

impl Request {
    /// Returns `None` for a response, and for a message that is too short to have a header.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let metadata = Header::from_bytes(bytes).ok()?.metadata;
        let queries = Message::from_vec(bytes).map(|message| message.queries).unwrap_or_default();
        (metadata.message_type == MessageType::Query).then_some(Self { metadata, queries })
    }

    pub(super) fn id(&self) -> u16 {
        self.metadata.id
    }

    pub(super) fn is_plain_query(&self) -> bool {
        self.metadata.op_code == OpCode::Query
    }

    /// Returns the request's question, if there is exactly one and it is about a hostname.
    pub(super) fn question(&self) -> Option<Question> {
        let [query] = &self.queries[..] else { return None };
        let is_hostname =
            !query.name.is_root() && query.name.iter().flatten().copied().all(is_hostname_byte);
        (is_hostname && query.query_class == DNSClass::IN).then(|| Question(query.clone()))
    }

    /// Returns a response that refuses the request with `code`.
    pub(super) fn refusal(&self, code: ResponseCode) -> Option<Vec<u8>> {
        self.response(code).to_vec().ok()
    }

    /// Returns a response which says that the hostname in question has `address`, and no other record.
    pub(super) fn answer_with(&self, address: Ipv4Addr, ttl: u32) -> Option<Vec<u8>> {
        let mut response = self.response(ResponseCode::NoError);
        let query = self.queries.first().filter(|query| query.query_type == RecordType::A);
        response
            .add_answers(query.map(|query| {
                Record::from_rdata(query.name.clone(), ttl, RData::A(address.into()))
            }));
        response.to_vec().ok()
    }

    fn response(&self, code: ResponseCode) -> Message {
        let mut response = Message::error_msg(self.metadata.id, self.metadata.op_code, code);
        response.metadata.recursion_desired = self.metadata.recursion_desired;
        response.metadata.recursion_available = true;
        response.add_queries(self.queries.first().cloned());
        response
    }
}

/// A question about one hostname. It keeps the sender's letter case, which some senders expect to get back.
pub(super) struct Question(Query);

impl Question {
    pub(super) fn address_of(hostname: &str) -> Option<Self> {
        let name = Name::from_labels(hostname.split('.').map(str::as_bytes)).ok()?;
        Some(Self(Query::query(name, RecordType::A)))
    }

    /// The hostname in lower case, without a final dot.
    pub(super) fn hostname(&self) -> String {
        Vec::from_iter(self.0.name.iter().map(String::from_utf8_lossy))
            .join(".")
            .to_ascii_lowercase()
    }

    /// Returns a query that holds this question and nothing else.
    pub(super) fn to_query(&self, id: u16) -> Vec<u8> {
        let mut query = Message::new(id, MessageType::Query, OpCode::Query);
        query.metadata.recursion_desired = true;
        query.add_query(self.0.clone());
        query.to_vec().expect("one valid name fits a message")
    }

    /// Returns the addresses that `answer` gives for this hostname, or for the name that the hostname is an alias
    /// of. At most `MAX_ADDRESSES` are returned, and none if `answer` is malformed.
    pub(super) fn addresses_in(&self, answer: &[u8]) -> Vec<Ipv4Addr> {
        let records = Message::from_vec(answer).map(|message| message.answers).unwrap_or_default();
        let mut owner = &self.0.name;
        for _ in 0..MAX_ALIASES {
            let target = records.iter().find_map(|record| match &record.data {
                RData::CNAME(target) if record.name == *owner => Some(&target.0),
                _ => None,
            });
            let Some(target) = target else { break };
            owner = target;
        }
        let addresses = records.iter().filter_map(|record| match &record.data {
            RData::A(address) if record.name == *owner => Some(address.0),
            _ => None,
        });
        addresses.take(MAX_ADDRESSES).collect()
    }
}

/// Returns `answer` with the TTL of each record in its answer section capped at `seconds`, or `None` if `answer`
/// is malformed. A result that has grown too large for UDP is returned as a truncated answer.
pub(super) fn limit_ttl(answer: &[u8], seconds: u32, transport: Transport) -> Option<Vec<u8>> {
    let mut message = Message::from_vec(answer).ok()?;
    for record in &mut message.answers {
        record.ttl = record.ttl.min(seconds);
    }
    let limited = message.to_vec().ok()?;
    // Re-encoding can enlarge the message, because the name server may have compressed the names better. If
    // it no longer fits in a datagram, mark it as truncated so that the guest retries over TCP.
    if matches!(transport, Transport::Udp) && limited.len() > answer.len().max(SAFE_DATAGRAM_LEN) {
        return message.truncate().to_vec().ok();
    }
    Some(limited)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `a.test` is an alias of `b.test`, which is 192.0.2.1. `c.test` has nothing to do with it.
    const ANSWER: &[u8] = b"\0\0\x81\x80\0\x01\0\x03\0\0\0\0\x01a\x04test\0\0\x01\0\x01\
        \xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x04\x01B\xc0\x0e\
        \x01c\xc0\x0e\0\x01\0\x01\0\0\0\x3c\0\x04\xc0\0\x02\x09\
        \x01b\xc0\x0e\0\x01\0\x01\0\0\0\x3c\0\x04\xc0\0\x02\x01";

    fn addresses(answer: &[u8]) -> Vec<Ipv4Addr> {
        Question::address_of("A.test").unwrap().addresses_in(answer)
    }

    /// A query for the address of `name`, which is given as it is on the wire.
    fn request(name: &[u8]) -> Request {
        Request::parse(&[b"\0\x07\x01\0\0\x01\0\0\0\0\0\0", name, b"\0\x01\0\x01"].concat())
            .unwrap()
    }

    #[test]
    fn only_addresses_at_the_end_of_the_aliases_count() {
        assert_eq!(addresses(ANSWER), [Ipv4Addr::new(192, 0, 2, 1)]);
    }

    #[test]
    fn an_answer_that_is_cut_short_gives_no_address() {
        for len in 0..ANSWER.len() {
            assert!(addresses(&ANSWER[..len]).is_empty());
        }
    }

    #[test]
    fn a_limit_lowers_each_time_to_live_and_keeps_the_addresses() {
        let limited = limit_ttl(ANSWER, 10, Transport::Udp).unwrap();
        let records = Message::from_vec(&limited).unwrap().answers;
        assert_eq!(Vec::from_iter(records.iter().map(|record| record.ttl)), [10; 3]);
        assert_eq!(addresses(&limited), addresses(ANSWER));
    }

    #[test]
    fn a_question_is_passed_on_in_its_senders_letter_case() {
        let question = request(b"\x02_A\x04tEst\0").question().unwrap();
        assert_eq!(question.hostname(), "_a.test");
        assert!(question.to_query(7).ends_with(b"\x02_A\x04tEst\0\0\x01\0\x01"));
    }

    #[test]
    fn loops_and_dots_within_labels_are_not_hostnames() {
        assert!(request(b"\x01a\xc0\x0c").question().is_none());
        assert!(request(b"\x03x.a\x04test\0").question().is_none());
    }

    #[test]
    fn short_messages_and_responses_are_not_requests() {
        assert!(Request::parse(&[0; 11]).is_none());
        assert!(Request::parse(ANSWER).is_none());
    }
}
