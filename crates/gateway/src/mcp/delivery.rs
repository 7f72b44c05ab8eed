//! Gives the client's user a file, whole, without its passing through the model.

use std::{
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    pin::pin,
};

use base64::prelude::*;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rmcp::model::{ContentBlock, ResourceContents};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::{
    failure::{Failure, Result},
    limits,
};

#[derive(Clone, Debug)]
pub enum Delivery {
    /// Each file is saved in a new folder in this one, so that a model can replace no file of the user's.
    Folder(PathBuf),
    /// The file is a resource in the tool's result. This is for a client on another machine.
    Attachment,
}

impl Delivery {
    /// The file is named after the last part of `path`.
    pub async fn deliver(
        &self,
        path: &str,
        chunks: impl Stream<Item = sandtree_client::Result<Bytes>>,
    ) -> Result<Vec<ContentBlock>> {
        let name = Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or("download");
        match self {
            Self::Folder(downloads) => {
                tokio::fs::create_dir_all(downloads).await?;
                let private = Permissions::from_mode(0o700);
                let folder = tempfile::Builder::new().prefix("").permissions(private).tempdir_in(downloads)?;
                let mut file = tokio::fs::File::create_new(folder.path().join(name)).await?;
                let size = copy(chunks, &mut file, limits::SAVED_BYTES).await?;
                file.sync_data().await?;
                let saved = folder.keep().join(name);
                Ok(vec![ContentBlock::text(format!("saved {size} bytes on the user's computer: {}", saved.display()))])
            }
            Self::Attachment => {
                let mut data = Vec::new();
                let size = copy(chunks, &mut data, limits::BODY_BYTES).await?;
                let uri = format!("sandtree:///{}", utf8_percent_encode(name, NON_ALPHANUMERIC));
                let resource = ResourceContents::blob(BASE64_STANDARD.encode(data), uri);
                Ok(vec![
                    ContentBlock::text(format!("attached {name}, {size} bytes")),
                    ContentBlock::resource(resource.with_mime_type("application/octet-stream")),
                ])
            }
        }
    }
}

async fn copy(
    chunks: impl Stream<Item = sandtree_client::Result<Bytes>>,
    to: &mut (impl AsyncWrite + Unpin),
    limit_bytes: usize,
) -> Result<usize> {
    let (mut chunks, mut size) = (pin!(chunks), 0);
    while let Some(chunk) = chunks.try_next().await? {
        size += chunk.len();
        if size > limit_bytes {
            let mib = limit_bytes >> 20;
            return Err(Failure::invalid(format!(
                "that is more than {mib} MiB; the user can get it with `sandtree cp`, or `sandtree diff` for a patch"
            )));
        }
        to.write_all(&chunk).await?;
    }
    to.flush().await?;
    Ok(size)
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    fn mebibytes(count: usize) -> impl Stream<Item = sandtree_client::Result<Bytes>> {
        stream::iter(vec![Bytes::from(vec![7; 1 << 20]); count].into_iter().map(Ok))
    }

    #[tokio::test]
    async fn a_download_is_whole_or_refused_and_replaces_nothing() {
        assert!(Delivery::Attachment.deliver("a", mebibytes(16)).await.is_ok());
        let refused = Delivery::Attachment.deliver("a", mebibytes(17)).await.unwrap_err();
        assert!(refused.message.contains("16 MiB"), "{refused:?}");

        let downloads = tempfile::tempdir().unwrap();
        let delivery = Delivery::Folder(downloads.path().into());
        for path in ["../../a", "/a", "b/a"] {
            delivery.deliver(path, mebibytes(2)).await.unwrap();
        }
        let broken = stream::iter([Ok(Bytes::from("half")), Err(sandtree_client::Error::Invalid("cut".into()))]);
        delivery.deliver("a", broken).await.unwrap_err();
        let folders = std::fs::read_dir(&downloads).unwrap();
        let sizes: Vec<_> = folders.map(|it| it.unwrap().path().join("a").metadata().unwrap().len()).collect();
        assert_eq!(sizes, [2 << 20; 3]);
    }
}
