//! Paged lists. A page token is the key of the last item sent.

use std::str::FromStr;

use prost::Message;
use sandtree_common::{Error, Result};

const DEFAULT_SIZE: u32 = 100;
const MAX_SIZE: u32 = 1000;
/// Clients refuse a message over 4 MiB, so a page of large items ends early.
const MAX_BYTES: usize = 2 << 20;

pub fn size(page_size: u32) -> u32 {
    if page_size == 0 { DEFAULT_SIZE } else { page_size.min(MAX_SIZE) }
}

/// How many rows to read for a page: one more than it holds, to learn whether another follows.
pub fn rows(page_size: u32) -> usize {
    size(page_size) as usize + 1
}

pub fn bad_token() -> Error {
    Error::invalid("the page token is not one that this list gave")
}

pub fn after<K: FromStr>(token: &str) -> Result<Option<K>> {
    Some(token).filter(|token| !token.is_empty()).map(|token| token.parse().map_err(|_| bad_token())).transpose()
}

/// The first page of `items`, and the token for the next.
pub fn page<K: ToString, T: Message>(items: impl IntoIterator<Item = (K, T)>, page_size: u32) -> (Vec<T>, String) {
    let (mut page, mut bytes, mut last) = (Vec::new(), 0, String::new());
    for (key, item) in items {
        bytes += item.encoded_len();
        if page.len() == size(page_size) as usize || (bytes > MAX_BYTES && !page.is_empty()) {
            return (page, last);
        }
        page.push(item);
        last = key.to_string();
    }
    (page, String::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_ends_at_its_size_or_before_it_grows_too_large() {
        let first_page = |item_bytes: usize, page_size| {
            let (page, token) = page((1..=5).map(|key| (key, "x".repeat(item_bytes))), page_size);
            (page.len(), token)
        };
        assert_eq!(first_page(1, 2), (2, "2".into()));
        assert_eq!(first_page(1, 5), (5, String::new()));
        assert_eq!(first_page(600_000, 0), (3, "3".into()));
        assert_eq!(first_page(3_000_000, 0), (1, "1".into()));
    }
}
