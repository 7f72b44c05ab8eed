//! The parsers of what guests, servers and clients send, for `make fuzz`. None may panic.

use crate::{
    Rule,
    dns::{Answer, Query},
    first_message::FirstMessage,
    namespace::parse_queued,
    packet::Packet,
    upstream,
};

pub fn packet(bytes: &[u8]) {
    Packet::parse(bytes);
    parse_queued(bytes);
}

pub fn query(bytes: &[u8]) {
    if let Some(reply) = Query::parse(bytes).and_then(|query| query.reply(Answer::Address([240, 0, 0, 1].into()))) {
        assert_eq!(reply[..2], bytes[..2], "a reply has its query's id");
    }
}

pub fn opening(bytes: &[u8]) {
    FirstMessage::parse(bytes, true);
    FirstMessage::parse(bytes, false);
    upstream::status(bytes);
}

pub fn rule(bytes: &[u8]) {
    if let Ok(rule) = String::from_utf8_lossy(bytes).parse::<Rule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule), "a stored rule means the same when it is read back");
    }
}
