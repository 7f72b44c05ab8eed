//! Streams from clients.

use bytes::Bytes;
use tonic::{Status, Streaming};

use super::wire;
use crate::{error::Error, limits};

/// What follows an upload's first message.
pub enum Part {
    Data(Bytes),
    TotalBytes(u64),
}

pub fn out_of_order() -> Status {
    Error::invalid("an upload is one message that says where, any number of `data`, then `total_bytes`").into()
}

/// The data of an upload, checked against its limits and its stated length.
pub struct Upload<T> {
    messages: Streaming<T>,
    part: fn(T) -> Option<Part>,
    received: u64,
}

impl<T> Upload<T> {
    pub fn new(messages: Streaming<T>, part: fn(T) -> Option<Part>) -> Self {
        Self { messages, part, received: 0 }
    }

    /// Never empty. `None` once the client has vouched for the length.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        let mut part = Part::Data(Bytes::new());
        while matches!(&part, Part::Data(data) if data.is_empty()) {
            part = (self.part)(next_part(&mut self.messages).await?).ok_or_else(out_of_order)?;
        }
        match part {
            Part::Data(data) => {
                wire::check_chunk(&data)?;
                self.received += data.len() as u64;
                Ok(Some(data))
            }
            Part::TotalBytes(total) if total == self.received => Ok(None),
            Part::TotalBytes(total) => {
                Err(Error::invalid(format!("the upload has {} bytes, not {total}", self.received)).into())
            }
        }
    }
}

/// The next message of an upload. A client that hangs up looks like one that has finished, so uploads end with a
/// message of their own, and an end before that is an error.
pub async fn next_part<T>(upload: &mut Streaming<T>) -> Result<T, Status> {
    let idle = |_| Error::invalid(format!("the upload sent nothing for {} s", limits::TRANSFER_IDLE.as_secs()));
    let part = tokio::time::timeout(limits::TRANSFER_IDLE, upload.message()).await.map_err(idle)??;
    Ok(part.ok_or_else(|| Error::invalid("the upload stopped before its last message"))?)
}
