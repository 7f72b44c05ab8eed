//! Decodes what a guest sends. Two bytes on the wire can be an item that takes hundreds in memory, so the items of a
//! message's lists are counted before any of it is decoded.

use std::io;

use bytes::{Bytes, BytesMut};
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use sandtree_common::Result;
use sandtree_proto::v1::{MAX_CHUNK_BYTES, WatchFolderResponse};
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

use crate::{errors::unexpected, wire};

/// An agent has at most this many tasks, and lists no more ports, files or events.
pub const MAX_ITEMS: usize = 4096;

/// The field numbers that lead to each list in a `Response`: a Welcome's tasks, and an outcome's files and ports.
const RESPONSE_LISTS: [&[u32]; 3] = [&[4, 2], &[6, 3, 5, 1], &[6, 3, 6, 1]];

pub fn decode_response(frame: Bytes) -> io::Result<wire::Response> {
    decode(frame, &RESPONSE_LISTS)
}

/// A Watch's output.
pub struct WatchEvents {
    codec: LengthDelimitedCodec,
    buffer: BytesMut,
}

impl Default for WatchEvents {
    fn default() -> Self {
        let codec = LengthDelimitedCodec::builder().max_frame_length(MAX_CHUNK_BYTES).new_codec();
        Self { codec, buffer: BytesMut::new() }
    }
}

impl WatchEvents {
    pub fn push(&mut self, output: &[u8]) {
        self.buffer.extend_from_slice(output);
    }

    /// The next message, if all of it has been pushed.
    pub fn take(&mut self) -> Result<Option<WatchFolderResponse>> {
        let frame = self.codec.decode(&mut self.buffer).map_err(|_| unexpected())?;
        frame.map(|frame| decode(frame.freeze(), &[&[1]])).transpose().map_err(|_| unexpected())
    }
}

fn decode<M: Message + Default>(frame: Bytes, lists: &[&[u32]]) -> io::Result<M> {
    for list in lists {
        if count(&frame, list)? > MAX_ITEMS {
            return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a list has over {MAX_ITEMS} items")));
        }
    }
    Ok(M::decode(frame)?)
}

/// A field may come any number of times, and its messages are then merged, so each of them counts.
fn count(mut message: &[u8], path: &[u32]) -> Result<usize, DecodeError> {
    let Some((&wanted, rest)) = path.split_first() else { return Ok(1) };
    let mut found = 0;
    while !message.is_empty() {
        let (field, kind) = decode_key(&mut message)?;
        let mut value = message;
        skip_field(kind, field, &mut message, DecodeContext::default())?;
        if (field, kind) == (wanted, WireType::LengthDelimited) {
            decode_varint(&mut value)?;
            found += count(&value[..value.len() - message.len()], rest)?;
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use sandtree_proto::v1::ListPortsResponse;

    use super::{
        wire::{outcome::Kind, response::Body},
        *,
    };

    fn lists(items: usize) -> [Vec<u8>; 3] {
        let ended = |kind| {
            Body::Progress(wire::Progress { outcome: Some(wire::Outcome { kind: Some(kind) }), ..Default::default() })
        };
        let bodies = [
            Body::Welcome(wire::Welcome { version: 1, tasks: vec![Default::default(); items] }),
            ended(Kind::Listing(wire::Listing { entries: vec![Default::default(); items], cursor: "x".into() })),
            ended(Kind::Ports(ListPortsResponse { ports: vec![Default::default(); items] })),
        ];
        bodies.map(|body| wire::Response { id: 1, body: Some(body) }.encode_to_vec())
    }

    #[test]
    fn a_list_that_is_too_long_is_refused_even_in_parts() {
        let is_taken = |frame: Vec<u8>| decode_response(frame.into()).is_ok();
        assert_eq!(lists(MAX_ITEMS).map(is_taken), [true; 3]);
        assert_eq!(lists(MAX_ITEMS + 1).map(is_taken), [false; 3]);
        assert_eq!(lists(MAX_ITEMS / 2 + 1).map(|half| is_taken(half.repeat(2))), [false; 3]);
    }

    #[test]
    fn a_watch_has_only_so_many_events_in_one_message() {
        let taken = |count| {
            let message = WatchFolderResponse { events: vec![Default::default(); count] }.encode_to_vec();
            let mut events = WatchEvents::default();
            events.push(&u32::try_from(message.len()).unwrap().to_be_bytes());
            assert_eq!(events.take(), Ok(None));
            events.push(&message);
            events.take().map(|message| message.unwrap().events.len())
        };
        assert_eq!([MAX_ITEMS, MAX_ITEMS + 1].map(taken), [Ok(MAX_ITEMS), Err(unexpected())]);
    }
}
