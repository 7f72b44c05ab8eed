//! Makes every call of the protocol about one tenant's things, as each kind of caller. A new call is walked too, and
//! must be closed to strangers and open to the owner unless it is listed here.

use bytes::Bytes;
use futures::StreamExt;
use prost_reflect::{DescriptorPool, MethodDescriptor, Value};
use sandtree_client::{
    Client, Code, CommandOptions, CreateOptions, ErrorReason, Role, SnapshotOptions, TokenOptions, proto,
};
use sandtree_tests::{TIME_LIMIT, client, has_containers, sha256, tenant_client, token_client};

use super::{TestTenant, requests::Fields};

/// In the victim's files, commands, labels and descriptions. No stranger sends it.
const MARK: &str = "for-her-eyes-only";
const PORT: u16 = 8080;

const READING: &[&str] = &["Get", "List", "Read", "Stat", "Wait", "Watch", "Download", "Diff"];
const ADMINS_ONLY: &[&str] = &[
    "CheckStore",
    "CreateTenant",
    "DeleteTenant",
    "Drain",
    "GetDiskUsage",
    "ListTenants",
    "Prune",
    "UpdateTenant",
    "VerifySnapshot",
];
/// What these are given only narrows what the caller sees. The owner's answer has something of the victim's in it.
const LISTS: &[&str] = &[
    "ListAuditEntries",
    "ListSandboxStats",
    "ListSandboxes",
    "ListSecrets",
    "ListSnapshots",
    "ListTemplates",
    "ListTokens",
    "ListUsage",
];
/// These are about the caller, whatever they name.
const OWN_AFFAIRS: &[&str] = &["GetCaller", "GetDaemon", "GetTenant", "PutSecret", "WatchEvents"];
/// The uploads here are not what they claim to be, except the owner's image, and the build has nothing to build.
const IMPORTS: &[&str] = &["BuildTemplate", "ImportImage", "ImportSnapshot"];
/// The owner makes these last, and in this order, since each needs or ends what comes before it.
const LAST: &[&str] = &[
    "KillCommand",
    "RemoveFile",
    "CreateSnapshot",
    "RunCommand",
    "UndoCommand",
    "RollbackSandbox",
    "PauseSandbox",
    "ResumeSandbox",
    "RevokeToken",
    "DeleteSandbox",
    "DeleteSnapshot",
    "DeleteTemplate",
    "DeleteSecret",
];

/// The victim's things, or ones like them that don't exist.
#[derive(Debug)]
struct Ids {
    tenant: String,
    sandbox: String,
    snapshot: String,
    tree: String,
    image: String,
    token: String,
    /// Of a template, and of a secret.
    name: String,
}

impl Ids {
    fn imaginary() -> Self {
        Self {
            tenant: "nobody".into(),
            sandbox: "sb-0000000000000000".into(),
            snapshot: "sn-0000000000000000".into(),
            tree: "sn-1111111111111111".into(),
            image: format!("sha256:{}", sha256(b"")),
            token: "tk-0000000000000000".into(),
            name: "imaginary".into(),
        }
    }

    fn all(&self) -> [&str; 7] {
        [&self.tenant, &self.sandbox, &self.snapshot, &self.tree, &self.image, &self.token, &self.name]
    }

    fn over(&self, fields: Fields) -> Fields {
        (fields.text("tenant", &self.tenant).text("sandbox_id", &self.sandbox).text("tree_id", &self.tree))
            .text("snapshot from_snapshot to_snapshot", &self.snapshot)
            .text("digest image_digests", &self.image)
            .text("CreateTenant.name UpdateTenant.name DeleteTenant.name", &self.tenant)
            .text("token_id", &self.token)
            .text("name template", &self.name)
            .text("FileRef.snapshot CreateSandbox.snapshot Template.snapshot", "")
    }

    /// Requests that name all of these things; that name the snapshot wherever one can stand, beside the caller's `own`
    /// sandbox; that ask for every tenant's; and that name nothing.
    fn attempts(&self, plain: &Fields, own: &str) -> [Fields; 4] {
        let named = self.over(plain.clone());
        let by_snapshot =
            named.clone().text("FileRef.snapshot CreateSandbox.snapshot Template.snapshot", &self.snapshot);
        [
            named.clone(),
            by_snapshot.text("FileRef.sandbox_id", "").text("RollbackSandbox.sandbox_id", own),
            named.clone().text("tenant", "").with("all_tenants", Value::Bool(true)),
            named
                .text("tenant ListAuditEntries.sandbox_id ListSandboxStats.sandbox_id", "")
                .text("ListSnapshots.sandbox_id WatchEvents.sandbox_id tree_id", ""),
        ]
    }

    /// A refusal, with these ids and the `others` taken out of its message.
    fn blanked(&self, others: &Self, answer: &Answer) -> Option<(ErrorReason, String)> {
        let error = answer.as_ref().err()?;
        Some((
            error.reason(),
            [self.all(), others.all()].concat().iter().fold(error.to_string(), |text, id| text.replace(id, "ID")),
        ))
    }
}

/// The first message of the answer, or none.
type Answer = sandtree_client::Result<Bytes>;

async fn call(client: &Client, method: &MethodDescriptor, messages: Vec<Bytes>) -> Answer {
    let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
    let first = async { client.raw().open(&path, messages).await?.next().await.unwrap_or(Ok(Bytes::new())) };
    tokio::time::timeout(TIME_LIMIT, first).await.unwrap_or_else(|_| panic!("{path} did not answer"))
}

fn mentions(answer: &Answer, texts: &[&str]) -> bool {
    answer.as_ref().is_ok_and(|bytes| texts.iter().any(|text| String::from_utf8_lossy(bytes).contains(text)))
}

fn methods() -> Vec<MethodDescriptor> {
    let protocol = DescriptorPool::decode(proto::DESCRIPTOR).unwrap();
    let mut methods: Vec<_> = protocol.services().flat_map(|service| service.methods().collect::<Vec<_>>()).collect();
    for listed in [ADMINS_ONLY, LISTS, OWN_AFFAIRS, IMPORTS, LAST].concat() {
        assert!(methods.iter().any(|method| method.name() == listed), "{listed} is no method");
    }
    methods.sort_by_key(|method| LAST.iter().position(|name| *name == method.name()));
    methods
}

/// One of each thing that a tenant can have; the requests' other fields; and what more the owner puts in them.
async fn furnish(victim: &TestTenant) -> (Ids, Fields, Fields) {
    let (user, image, file) = (&victim.user, vec![0; 2048], tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, &image).unwrap();
    let uploader = if has_containers() { client().with_tenant(victim.name).unwrap() } else { user.clone() };
    let digest =
        uploader.import_image(file.path(), &format!("sha256:{}", sha256(&image)), |_| ()).await.unwrap().digest;
    let bootable = user.template("base").await.unwrap().image_digests.remove(0);
    let (name, description) = (String::from("private"), String::from(MARK));
    let template = proto::Template {
        name: name.clone(),
        image_digests: vec![bootable.clone()],
        description,
        ..Default::default()
    };
    user.put_template(template).await.unwrap();
    let hosts = vec![format!("{MARK}.test")];
    user.put_secret(proto::Secret { name: name.clone(), hosts, header: "x-key".into(), update_time: None }, "key")
        .await
        .unwrap();

    let sandbox = user.create(CreateOptions::template(&name).label("mark", MARK)).await.unwrap();
    let script = format!("mkdir /folder; echo {MARK} | tee /folder/file");
    let ended = sandbox.start(CommandOptions::shell(script)).await.unwrap();
    ended.wait().await.unwrap();
    let snapshot = sandbox.snapshot(SnapshotOptions::default()).await.unwrap();
    let running = sandbox.start(CommandOptions::new(["cat"]).terminal(24, 80)).await.unwrap();
    let token = user.create_token(TokenOptions::default().role(Role::Viewer).description(MARK)).await.unwrap().token;

    let plain = (Fields::default().text("command_id", running.id()))
        .text("WaitCommand.command_id ReadOutput.command_id", ended.id())
        .text("path", "/folder")
        .text("file.path destination", "/folder/file")
        .text("argv", "true")
        .text("hosts", "a.test")
        .text("Secret.header value", "x-key")
        .with("signal", Value::I32(18))
        .with("rows", Value::U32(25))
        .with("columns", Value::U32(81))
        .with("mode", Value::U32(0o700))
        .text("NetworkPolicy.mode CheckpointPolicy.mode Start.argv", "")
        .with("role", Value::EnumNumber(Role::Viewer.into()))
        .with("port", Value::U32(PORT.into()))
        .with("OpenReversePort.port", Value::U32((PORT + 1).into()))
        // An empty archive.
        .data(vec![0; 1024]);
    let (tenant, sandbox, tree) = (victim.name.into(), sandbox.id().into(), snapshot.tree_id);
    let ids = Ids { tenant, sandbox, snapshot: snapshot.id, tree, image: digest, token: token.id, name };
    let owners = ids.over(plain.clone()).data(image).text("image_digests", &bootable).text("description", MARK);
    (ids, plain, owners.text("hosts", &format!("{MARK}.test")))
}

/// Every answer about the victim's things is the answer about things that don't exist.
async fn walk_as_stranger(who: &str, client: &Client, own: &str, (real, plain): (&Ids, &Fields)) {
    let imaginary = Ids::imaginary();
    // Backwards, so that it deletes a secret of the victim's name before it has put one of its own.
    for method in methods().iter().rev() {
        let (name, mut tried) = (method.name(), Vec::new());
        for (fields, twin) in real.attempts(plain, own).iter().zip(imaginary.attempts(plain, own)) {
            let messages = fields.messages(method);
            if tried.contains(&messages) {
                continue;
            }
            let (answer, expected) =
                tokio::join!(call(client, method, messages.clone()), call(client, method, twin.messages(method)));
            let context = format!("{name} as {who}, attempt {}: {answer:?}", tried.len());
            match &answer {
                // Its own log has what it has asked for.
                Ok(_) if name == "ListAuditEntries" => assert!(!mentions(&answer, &[MARK]), "{context}"),
                Ok(_) if LISTS.contains(&name) => {
                    assert!(!mentions(&answer, &[MARK, &real.sandbox, &real.snapshot, &real.token]), "{context}");
                    assert!(name != "ListUsage" || !mentions(&answer, &[&real.tenant]), "{context}");
                }
                Ok(_) => assert!(OWN_AFFAIRS.contains(&name) && !mentions(&answer, &[MARK]), "{context}"),
                // The first attempt is a sound request, as the owner's shows.
                Err(error) if tried.is_empty() && !IMPORTS.contains(&name) => {
                    assert!(matches!(error.code(), Code::NotFound | Code::PermissionDenied), "{context}");
                }
                Err(_) => {}
            }
            assert_eq!(real.blanked(&imaginary, &answer), real.blanked(&imaginary, &expected), "{context}");
            tried.push(messages);
        }
    }
}

#[tokio::test]
async fn no_call_of_the_protocol_reaches_a_tenants_things_but_its_own() {
    let (victim, stranger) = (TestTenant::new("victim").await, TestTenant::new("stranger").await);
    let (ids, plain, owners) = furnish(&victim).await;
    let sandbox = victim.user.sandbox(&ids.sandbox);
    let _listening = sandbox.listen(PORT).await.unwrap();
    let state = async || {
        let (user, commands) = (&victim.user, sandbox.running_commands().await.unwrap());
        let lists = (user.snapshots(Default::default()).await.unwrap(), user.templates().await.unwrap());
        let files = (sandbox.files().list("/folder").await.unwrap(), user.secrets().await.unwrap());
        (user.sandboxes(Default::default()).await.unwrap(), commands, lists, files)
    };
    // In the victim's own tree, so that only the token keeps it from her snapshot.
    let sibling = victim.user.create(CreateOptions::template(&ids.name)).await.unwrap();
    let (theirs, before) = (stranger.sandbox().await, state().await);

    let nobody = client().with_token("").unwrap();
    let viewer = tenant_client(victim.name, Role::Viewer).await;
    for method in &methods() {
        let refusal = call(&nobody, method, owners.messages(method)).await.err().map(|error| error.reason());
        assert_eq!(refusal, Some(ErrorReason::Unauthenticated), "{} with no token", method.name());

        let (name, answer) = (method.name(), call(&viewer, method, owners.messages(method)).await);
        let may =
            READING.iter().any(|verb| name.starts_with(verb)) && name != "ListTokens" && !ADMINS_ONLY.contains(&name);
        let refusal = answer.as_ref().err().map(sandtree_client::Error::reason);
        let refusal = refusal.filter(|reason| ![ErrorReason::LanguageMissing, ErrorReason::NoDesktop].contains(reason));
        assert_eq!(refusal, (!may).then_some(ErrorReason::PermissionDenied), "{name} as a viewer: {answer:?}");
    }

    let limited_to =
        async |tenant, id| token_client(TokenOptions::default().tenant(tenant).role(Role::User).sandbox(id)).await;
    let known = (&ids, &plain);
    walk_as_stranger("another tenant's user", &stranger.user, theirs.id(), known).await;
    walk_as_stranger("another tenant's sandbox", &limited_to(stranger.name, theirs.id()).await, theirs.id(), known)
        .await;
    let neighbour = limited_to(victim.name, sibling.id()).await;
    walk_as_stranger("another sandbox of the tenant", &neighbour, sibling.id(), known).await;
    assert_eq!(state().await, before);

    for method in &methods() {
        let (name, answer) = (method.name(), call(&victim.user, method, owners.messages(method)).await);
        let expected = match name {
            "ImportImage" | "ImportSnapshot" if has_containers() => Some(ErrorReason::PermissionDenied),
            "BuildTemplate" | "ImportSnapshot" | "SendInput" => Some(ErrorReason::InvalidArgument),
            // These two answers come from the guest, which is the template `base`.
            _ if method.parent_service().name() == "CodeService" => Some(ErrorReason::LanguageMissing),
            "GetScreenshot" => Some(ErrorReason::NoDesktop),
            _ => ADMINS_ONLY.contains(&name).then_some(ErrorReason::PermissionDenied),
        };
        assert_eq!(
            answer.as_ref().err().map(sandtree_client::Error::reason),
            expected,
            "{name} as the owner: {answer:?}"
        );
        assert!(!LISTS.contains(&name) || mentions(&answer, &[MARK, victim.name]), "{name} as the owner: {answer:?}");
    }
}
