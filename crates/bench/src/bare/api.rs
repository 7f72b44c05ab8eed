//! Firecracker's API, on one connection and with nothing between it and the socket.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub struct Api(pub BufReader<UnixStream>);

impl Api {
    pub fn put(&mut self, path: &str, body: Value) -> Result<()> {
        self.request("PUT", path, &body.to_string())
    }

    pub fn set_state(&mut self, state: &str) -> Result<()> {
        self.request("PATCH", "/vm", &format!(r#"{{"state":"{state}"}}"#))
    }

    fn request(&mut self, method: &str, path: &str, body: &str) -> Result<()> {
        let request = format!("{method} {path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        self.0.get_mut().write_all(request.as_bytes())?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(self.0.read_line(&mut head)? > 0, "Firecracker ended during {path}");
        }
        let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        let mut reply = String::new();
        self.0.by_ref().take(length.unwrap_or(0)).read_to_string(&mut reply)?;
        let status = head.split(' ').nth(1).context("Firecracker's answer is not HTTP")?;
        ensure!(status.starts_with('2'), "Firecracker refused {path}: {reply}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_an_error_and_leaves_the_connection_in_step() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(b"HTTP/1.1 400 \r\nContent-Length: 4\r\n\r\nnopeHTTP/1.1 204 \r\n\r\n").unwrap();
        let mut api = Api(BufReader::new(ours));
        assert_eq!(api.set_state("Paused").unwrap_err().to_string(), "Firecracker refused /vm: nope");
        api.set_state("Resumed").unwrap();
    }
}
