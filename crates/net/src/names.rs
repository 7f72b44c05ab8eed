//! Virtual addresses, which stand for names in a guest.
//!
//! A guest never learns a server's address. It gets one that means the name, so a connection says which name it is
//! for, and no name opens the others on its server. The address comes from a hash of the name, so that one which a
//! snapshot holds means the same in a fork, and to the next daemon.

use std::{collections::HashMap, net::Ipv4Addr};

use ring::digest::{SHA256, digest};
use tokio::time::Instant;

use crate::{connector::Addresses, limits, rule::Domain};

/// 240.0.0.0/5, which is reserved, so that no real server is hidden.
const FIRST: u32 = 0xf000_0000;
const HASH_MASK: u32 = 0x07ff_ffff;

pub fn is_virtual(address: Ipv4Addr) -> bool {
    address.to_bits() & !HASH_MASK == FIRST
}

/// A name takes the first of these that is free. Snapshots hold them, so they must never change.
fn virtual_addresses(name: &Domain) -> [Ipv4Addr; 4] {
    let hash = digest(&SHA256, name.as_str().as_bytes());
    let (words, _) = hash.as_ref().as_chunks();
    std::array::from_fn(|index| Ipv4Addr::from_bits(FIRST | u32::from_be_bytes(words[index]) & HASH_MASK))
}

pub fn is_address_of(address: Ipv4Addr, name: &Domain) -> bool {
    virtual_addresses(name).contains(&address)
}

#[derive(Debug, Clone)]
pub struct NameEntry {
    pub name: Domain,
    pub addresses: Addresses,
    pub time: Instant,
}

/// The names that one sandbox has looked up lately.
#[derive(Debug, Default)]
pub struct NameTable(HashMap<Ipv4Addr, NameEntry>);

impl NameTable {
    pub fn insert(&mut self, name: Domain, addresses: Addresses) -> Option<Ipv4Addr> {
        let address = virtual_addresses(&name)
            .into_iter()
            .find(|address| self.get(*address).is_none_or(|known| known.name == name))?;
        self.0.insert(address, NameEntry { name, addresses, time: Instant::now() });
        if self.0.len() > limits::NAMES {
            let (&oldest, _) =
                self.0.iter().filter(|(other, _)| **other != address).min_by_key(|(_, known)| known.time)?;
            self.0.remove(&oldest);
        }
        Some(address)
    }

    pub fn get(&self, address: Ipv4Addr) -> Option<&NameEntry> {
        self.0.get(&address)
    }

    pub fn find(&self, name: &Domain) -> Option<(Ipv4Addr, &NameEntry)> {
        let mut taken = virtual_addresses(name).into_iter().filter_map(|address| Some((address, self.get(address)?)));
        taken.find(|(_, known)| known.name == *name)
    }
}
