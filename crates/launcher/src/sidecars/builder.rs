//! The builder's process: it gives up what it doesn't need, and ends with its parent.

use anyhow::{Context, Result};
use sandtree_daemon::{BUILDER, ERASER};
use sandtree_home::Home;
use sandtree_service::tenants::Deletions;

pub fn run(home: &Home) -> Result<()> {
    let runtime = super::runtime()?;
    let client = runtime.block_on(async { super::narrow_client(home, BUILDER) })?;
    let eraser = runtime.block_on(async { super::narrow_client(home, ERASER) })?;

    let folder = super::unprivileged::drop_privileges(home, "builder")?;
    super::end_with_parent();
    let erase = async {
        let deletions = Deletions::watch(eraser);
        let mut changes = deletions.changes();
        while changes.changed().await.is_ok() {
            sandtree_builder::erase_tenants(&folder, |tenant| deletions.contains(tenant))?;
        }
        Ok(())
    };
    let served = runtime.block_on(async { tokio::try_join!(sandtree_builder::serve(client, folder.clone()), erase) });
    let Err(error) = served;
    Err(error).context("can't use the builder's folder")
}
