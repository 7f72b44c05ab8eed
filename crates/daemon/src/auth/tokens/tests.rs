use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, UNIX_EPOCH},
};

use sandtree_common::Reason;

use super::*;
use crate::auth::Access;

const HOUR: Duration = Duration::from_secs(3600);

fn open(folder: &Path) -> Tokens {
    Tokens::open(folder, Box::new(|_| true)).unwrap()
}

fn operator() -> Caller {
    Caller::new(Tenant::default(), Role::Admin, "operator")
}

fn grant(tenant: &str, role: Role) -> Grant {
    Grant { tenant: tenant.parse().unwrap(), role, sandbox: None, description: String::new(), expires: None }
}

fn ids(tokens: &Tokens, caller: &Caller) -> Vec<String> {
    tokens.list(caller).iter().map(|token| token.id.clone()).collect()
}

#[test]
fn a_token_outlives_the_daemon_and_only_its_hash_is_on_disk() {
    let folder = tempfile::tempdir().unwrap();
    let wanted = Grant { expires: Some(SystemTime::now() + HOUR), ..grant("acme", Role::User) };
    let (token, secret) = open(folder.path()).create(&operator(), wanted).unwrap();
    assert_eq!(open(folder.path()).find(&hash(&secret)).unwrap().grant, token.grant);
    let file = folder.path().join("tokens.db");
    let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
    assert!(text.contains(&token.id) && !text.contains(&secret[TOKEN_PREFIX.len()..]));
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_file_of_format_1_opens_and_a_newer_one_does_not() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("tokens.db");
    fs::write(&file, include_bytes!("../../../fixtures/access/tokens-1.db")).unwrap();
    let expected = Grant {
        sandbox: Some("sb-one".parse().unwrap()),
        description: "for a test".into(),
        expires: Some(UNIX_EPOCH + Duration::from_secs(4_000_000_000)),
        ..grant("acme", Role::Viewer)
    };
    assert_eq!(open(folder.path()).find(&hash("secret")).unwrap().grant, expected);
    rusqlite::Connection::open(&file).unwrap().execute_batch("PRAGMA user_version = 2").unwrap();
    let error = Tokens::open(folder.path(), Box::new(|_| true)).err().unwrap();
    assert!(format!("{error:#}").contains("format 2"));
}

#[test]
fn a_user_manages_no_token_that_can_do_more_or_lasts_longer() {
    let folder = tempfile::tempdir().unwrap();
    let tokens = open(folder.path());
    let brief = |hours, grant| Grant { expires: Some(SystemTime::now() + hours * HOUR), ..grant };
    let user = tokens.create(&operator(), brief(2, grant("acme", Role::User))).unwrap().0.caller();
    for beyond in [brief(1, grant("other", Role::Viewer)), brief(1, grant("acme", Role::Admin))] {
        assert_eq!(tokens.create(&user, beyond.clone()).unwrap_err().reason, Reason::PermissionDenied);
        tokens.create(&operator(), beyond).unwrap();
    }
    for longer in [grant("acme", Role::User), brief(3, grant("acme", Role::Viewer))] {
        assert_eq!(tokens.create(&user, longer.clone()).unwrap().0.grant.expires, user.expires);
        tokens.create(&operator(), longer).unwrap();
    }
    let (all, own) = (ids(&tokens, &operator()), ids(&tokens, &user));
    assert_eq!(own, [0, 3, 5].map(|index| all[index].clone()));
    for id in all.iter().filter(|id| !own.contains(id)) {
        assert_eq!(tokens.revoke(&user, id).unwrap_err().reason, Reason::TokenNotFound);
    }
}

#[test]
fn revoking_a_token_revokes_its_descendants_for_good() {
    let folder = tempfile::tempdir().unwrap();
    let tokens = open(folder.path());
    let child_of = |caller: &Caller| tokens.create(caller, grant("acme", Role::User)).unwrap().0;
    let root = child_of(&operator());
    let (child, sibling) = (child_of(&root.caller()), child_of(&root.caller()));
    let grandchild = child_of(&child.caller());
    assert_eq!(tokens.revoke(&root.caller(), &child.id).unwrap(), 2);
    assert_eq!(
        [&root, &sibling, &child, &grandchild].map(|token| token.ended.is_cancelled()),
        [false, false, true, true]
    );
    // As a call would that was let in just before.
    assert_eq!(tokens.create(&child.caller(), grant("acme", Role::User)).unwrap_err().reason, Reason::Unauthenticated);
    assert_eq!(ids(&open(folder.path()), &operator()), [root.id.clone(), sibling.id.clone()]);
}

#[test]
fn a_token_goes_with_its_sandbox_or_its_time() {
    let (folder, exists) = (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(true)));
    let seen = exists.clone();
    let tokens = Tokens::open(folder.path(), Box::new(move |_| seen.load(Ordering::SeqCst))).unwrap();
    let limited = |role| Grant { sandbox: Some(SandboxId::random()), ..grant("acme", role) };
    assert_eq!(tokens.create(&operator(), limited(Role::Admin)).unwrap_err().reason, Reason::InvalidArgument);
    let (token, secret) = tokens.create(&operator(), limited(Role::User)).unwrap();
    tokens.create(&operator(), Grant { expires: Some(SystemTime::now()), ..grant("acme", Role::User) }).unwrap();
    assert_eq!(ids(&tokens, &operator()), std::slice::from_ref(&token.id));

    exists.store(false, Ordering::SeqCst);
    assert!(tokens.find(&hash(&secret)).is_none() && tokens.list(&operator()).is_empty());
    tokens.create(&operator(), grant("acme", Role::User)).unwrap();
    assert_eq!(open(folder.path()).all().len(), 1);
}

#[test]
fn a_token_past_its_tenants_count_or_with_too_long_a_description_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    drop(open(folder.path()));
    let fill = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < ?)
        INSERT INTO tokens SELECT i, 'tk-' || i, randomblob(32), 'acme', 'user', NULL, '', 'operator', 0, NULL FROM n";
    let db = rusqlite::Connection::open(folder.path().join("tokens.db")).unwrap();
    db.execute(fill, [i64::try_from(TOKENS_PER_TENANT).unwrap()]).unwrap();
    let tokens = open(folder.path());
    let create = |tenant, bytes| {
        let grant = Grant { description: "x".repeat(bytes), ..grant(tenant, Role::User) };
        tokens.create(&operator(), grant).map(drop).map_err(|error| error.reason)
    };
    assert_eq!(create("acme", TOKEN_DESCRIPTION_BYTES + 1), Err(Reason::InvalidArgument));
    assert_eq!(create("acme", TOKEN_DESCRIPTION_BYTES), Ok(()));
    assert_eq!((create("acme", 0), create("other", 0)), (Err(Reason::LimitReached), Ok(())));
}

#[test]
fn a_credential_ends_when_its_token_is_revoked_or_the_homes_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let open = |token| Access::open(None, token, folder.path(), Box::new(|_| true)).unwrap();
    let access = open("first");
    let (token, _) = access.tokens.create(&operator(), grant("acme", Role::User)).unwrap();
    let [users, operators] = [token.caller(), operator()].map(|caller| access.credential(&caller).unwrap().unwrap());
    let found = |access: &Access| [&users, &operators].map(|it| access.credentials(&it.id).len());
    assert_eq!((found(&open("first")), found(&open("second"))), ([1, 1], [1, 0]));
    access.tokens.revoke(&operator(), &token.id).unwrap();
    assert!(users.ended.is_cancelled() && access.credential(&token.caller()).is_err());
    assert_eq!(found(&access), [0, 1]);
}

#[test]
fn erasing_a_tenant_ends_the_tokens_that_its_tokens_made_elsewhere() {
    let folder = tempfile::tempdir().unwrap();
    let tokens = open(folder.path());
    let (admin, _) = tokens.create(&operator(), grant("acme", Role::Admin)).unwrap();
    tokens.create(&admin.caller(), grant("other", Role::Admin)).unwrap();
    let (unrelated, _) = tokens.create(&operator(), grant("other", Role::User)).unwrap();
    tokens.erase(&admin.grant.tenant).unwrap();
    assert_eq!(ids(&open(folder.path()), &operator()), [unrelated.id.as_str()]);
}
