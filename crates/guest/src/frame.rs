//! The protocol's frames: a big-endian 32-bit length, and then a message.

use std::io;

use bytes::{Buf, BufMut, BytesMut};
use prost::Message;
use sandtree_proto::guest::v1::MAX_FRAME_BYTES;

/// Appends a message, which the caller has kept under the frame limit.
pub fn put_frame<M: Message>(buffer: &mut BytesMut, message: &M) {
    let length = message.encoded_len();
    buffer.reserve(4 + length);
    buffer.put_u32(u32::try_from(length).unwrap_or(u32::MAX));
    message.encode_raw(buffer);
}

/// Takes the first message if all of it is there, and otherwise reserves space for it.
pub fn take_frame<M: Message + Default>(buffer: &mut BytesMut) -> io::Result<Option<M>> {
    let Some(&header) = buffer.first_chunk() else {
        buffer.reserve(1024);
        return Ok(None);
    };
    let length = u32::from_be_bytes(header) as usize;
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a frame of {length} bytes is too long")));
    }
    if buffer.len() < 4 + length {
        buffer.reserve(4 + length - buffer.len());
        return Ok(None);
    }
    buffer.advance(4);
    let message = M::decode(buffer.split_to(length).freeze());
    message.map(Some).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
