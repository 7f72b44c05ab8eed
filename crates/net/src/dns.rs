//! A guest's DNS queries, and their replies. No query is ever passed on as it came.

use std::net::Ipv4Addr;

use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE, rdata::RData};

use crate::rule::Domain;

pub const QUERY_BYTES: usize = 512;
const TTL_SECONDS: u32 = 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Ipv4,
    Ipv6,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Address(Ipv4Addr),
    /// The name has no record of that kind.
    Nothing,
    NoSuchName,
    Failure,
}

#[derive(Debug)]
pub struct Query {
    reply: Packet<'static>,
    pub kind: Kind,
    /// None if it can't be a host's.
    pub name: Option<Domain>,
}

impl Query {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        // Only the first question matters, so the parser is told that there is nothing else.
        let mut head = bytes.to_vec();
        head.get_mut(4..12).filter(|counts| counts.starts_with(&[0, 1]))?[2..].fill(0);
        let packet = Packet::parse(&head).ok()?;
        if packet.has_flags(PacketFlag::RESPONSE) || packet.opcode() != OPCODE::StandardQuery {
            return None;
        }
        let question = packet.questions.first()?.clone().into_owned();
        let kind = match question.qtype {
            QTYPE::TYPE(TYPE::A) => Kind::Ipv4,
            QTYPE::TYPE(TYPE::AAAA) => Kind::Ipv6,
            _ => Kind::Other,
        };
        let labels = question.qname.as_bytes().collect::<Vec<_>>();
        let name =
            String::from_utf8(labels.join(&b'.')).ok().filter(|_| !labels.iter().any(|label| label.contains(&b'.')));
        let name = name.and_then(|name| Domain::parse(&name));
        let mut reply = Packet::new_reply(packet.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question);
        Some(Self { reply, kind, name })
    }

    pub fn reply(mut self, answer: Answer) -> Option<Vec<u8>> {
        match answer {
            Answer::Address(address) => {
                let name = self.reply.questions.first()?.qname.clone();
                self.reply.answers.push(ResourceRecord::new(name, CLASS::IN, TTL_SECONDS, RData::A(address.into())));
            }
            Answer::Nothing => {}
            Answer::NoSuchName => *self.reply.rcode_mut() = RCODE::NameError,
            Answer::Failure => *self.reply.rcode_mut() = RCODE::ServerFailure,
        }
        self.reply.build_bytes_vec_compressed().ok()
    }
}
