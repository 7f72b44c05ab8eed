//! What a process holds comes back with it, in a fork of a sandbox that was itself restored.

use sandtree_client::CommandOptions;
use sandtree_tests::TestBox;

#[tokio::test]
async fn sockets_terminals_locks_watches_and_deleted_files_survive_two_restores() {
    let sandbox = TestBox::new().await;
    let options = CommandOptions::new(["python3", "-c", include_str!("holds.py")]).background().open_stdin();
    let holder = sandbox.start(options).await.unwrap();
    sandbox.sh("until [ -e ready ]; do sleep 0.05; done").await;
    sandbox.rollback(&sandbox.snap().await).await.unwrap();
    let fork = sandbox.forks(1).await.remove(0);
    for restored in [&fork, &sandbox] {
        assert_eq!(restored.sh("flock -n locked true || echo locked").await, "locked");
        let holder = restored.command(holder.id()).await.unwrap();
        holder.write_input("\n").await.unwrap();
        let result = holder.output(Default::default()).collect().await.unwrap();
        let expected = "tcp unix named pty deleted relinked mapped shared watched 42\n";
        assert_eq!(result.stdout.text(), expected, "{}", result.stderr.text());
    }
}
