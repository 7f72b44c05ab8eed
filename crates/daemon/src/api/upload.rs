//! Streams from clients.

use bytes::Bytes;
use sandtree_common::{Error, Result, bail, limits};

use super::{handler::Requests, wire};

/// What follows an upload's first message.
pub enum Part {
    Data(Bytes),
    TotalBytes(u64),
}

pub fn out_of_order() -> Error {
    Error::invalid("an upload is one message that says where, any number of `data`, then `total_bytes`")
}

/// The data of an upload, checked against its limits and its stated length.
pub struct Upload<T> {
    messages: Requests<T>,
    part: fn(T) -> Option<Part>,
    received: u64,
}

impl<T: Send + 'static> Upload<T> {
    pub fn new(messages: Requests<T>, part: fn(T) -> Option<Part>) -> Self {
        Self { messages, part, received: 0 }
    }

    /// Never empty. `None` once the client has vouched for the length.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            match (self.part)(next_part(&mut self.messages).await?).ok_or_else(out_of_order)? {
                Part::Data(data) if data.is_empty() => {}
                Part::Data(data) => {
                    self.received += data.len() as u64;
                    return wire::check_chunk(&data).map(|()| Some(data));
                }
                Part::TotalBytes(total) if total == self.received => return Ok(None),
                Part::TotalBytes(total) => {
                    bail!(InvalidArgument, "the upload has {} bytes, not {total}", self.received)
                }
            }
        }
    }
}

/// The next message of an upload. A client that hangs up looks like one that has finished, so uploads end with a
/// message of their own, and an end before that is an error.
pub async fn next_part<T: Send + 'static>(upload: &mut Requests<T>) -> Result<T> {
    let idle = |_| Error::invalid(format!("the upload sent nothing for {} s", limits::TRANSFER_IDLE.as_secs()));
    let part = tokio::time::timeout(limits::TRANSFER_IDLE, upload.next()).await.map_err(idle)??;
    part.ok_or_else(|| Error::invalid("the upload stopped before its last message"))
}
