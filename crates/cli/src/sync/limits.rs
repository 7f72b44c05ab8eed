//! The limits that are too large for a test to reach, and for unit tests smaller ones.

#[cfg(not(test))]
pub const MAX_ENTRIES: usize = 500_000;
/// Of all that one round moves, or a guest could fill the local disk with one listing.
#[cfg(not(test))]
pub const MAX_ROUND_BYTES: u64 = 16 << 30;

#[cfg(test)]
pub const MAX_ENTRIES: usize = 20;
#[cfg(test)]
pub const MAX_ROUND_BYTES: u64 = 1000;

#[cfg(test)]
mod tests {
    use std::fs;

    use sandtree_client::{Client, Config, LocalFolder};

    use super::*;
    use crate::sync::{Contents, FolderPair, Listings, Rules, Scanner};

    /// Scans a local folder with files of these sizes, and says what went wrong. The sandbox's side is known to be
    /// empty, so no call is made.
    async fn scan(sizes: &[u64]) -> String {
        let temp = tempfile::tempdir().unwrap();
        let [local, home] = ["here", "home"].map(|name| temp.path().join(name));
        fs::create_dir(&local).unwrap();
        for (name, size) in sizes.iter().enumerate() {
            fs::File::create(local.join(name.to_string())).unwrap().set_len(*size).unwrap();
        }
        let nowhere = format!("unix://{}", temp.path().join("socket").display());
        let sandbox = Client::new(Config::new(nowhere, "token")).unwrap().sandbox("sb-1");
        let (root, contents) = (LocalFolder::open(&local).unwrap(), Contents::new(home.clone()).unwrap());
        let pair = FolderPair { files: sandbox.files(), sandbox, remote: "/".into(), local, home, root };
        let (listings, problems) = (&mut Listings::from([Default::default()]), &mut Vec::new());
        let rules = &Rules::open(&pair.local).unwrap();
        let scanner =
            Scanner { pair: &pair, rules, state: &Default::default(), contents: &contents, listings, problems };
        scanner.scan().await.map_or_else(|error| error.to_string(), |_| problems.concat())
    }

    #[tokio::test]
    async fn a_round_past_its_entries_or_its_bytes_says_so() {
        assert_eq!(scan(&[0; MAX_ENTRIES]).await, "");
        assert!(scan(&[0; MAX_ENTRIES + 1]).await.contains("list some in .gitignore"));
        assert_eq!(scan(&[MAX_ROUND_BYTES - 1, 1]).await, "");
        assert!(scan(&[MAX_ROUND_BYTES - 1, 2]).await.contains("one round moves at most"));
    }
}
