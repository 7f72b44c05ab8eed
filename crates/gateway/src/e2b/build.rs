//! Runs a build's steps in a sandbox, and makes the template from its snapshot.

use std::{
    collections::BTreeMap,
    io::{self, SeekFrom},
    time::Duration,
};

use async_compression::tokio::bufread::GzipDecoder;
use sandtree_client::{
    BuildOptions, CommandOptions, CreateOptions, Event, ExpiryAction, Sandbox, SnapshotOptions, guard_downloads,
    proto::{self, Defaults},
};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncSeekExt, BufReader};

use super::{Face, Rest, login, snapshots, templates::Build};
use crate::{
    caller::Caller,
    failure::{Failure, Result},
    limits::BUILD_TIME,
};

/// E2B's templates have this account, whatever their image.
const ADD_USER: &str = r#"grep -q '^user:' /etc/passwd && exit
useradd -m -s "$(command -v bash || echo /bin/sh)" user 2>/dev/null || adduser -D user 2>/dev/null || {
    echo 'user:x:1001:1001::/home/user:/bin/sh' >>/etc/passwd; echo 'user:x:1001:' >>/etc/group
    mkdir -p /home/user; chown user:user /home/user
}
[ ! -d /etc/sudoers.d ] || echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user"#;
const LOGIN_SHELL: &str = r#"command -v bash >/dev/null && exec bash -lc "$0"; exec sh -lc "$0""#;
const MAKE_FOLDER: &str = r#"[ -d "$1" ] || { mkdir -p "$1" && chown "$2:" "$1"; }"#;
/// As Docker's COPY: a folder's contents, or files that a pattern names.
const COPY: &str = r#"set -e
staged=$1 source=$2 target=$3 owner=$4 mode=$5
case $owner in *:*) ;; *) owner=$owner: ;; esac
chown -hR "$owner" "$staged"
[ -z "$mode" ] || chmod -R "$mode" "$staged"
IFS=
if [ -e "$staged/$source" ] || [ -h "$staged/$source" ]; then set -- "$staged/$source"; else set -- "$staged"/$source; fi
if [ $# -gt 1 ] || [ -d "$1" ]; then target=$target/; fi
[ -d "${target%/*}/" ] || { mkdir -p "${target%/*}"; chown "$owner" "${target%/*}"; }
for each; do
    if [ -d "$each" ]; then find "$each/" -mindepth 1 -maxdepth 1 -exec sh -c 'cp -a "$@" "$0"' "$target" {} +
    else cp -a "$each" "$target"; fi
done
rm -rf "$staged""#;
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Plan {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Login>,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    /// No step is cached.
    #[serde(rename = "force")]
    _force: Option<bool>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    r#type: String,
    username: String,
    password: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Step {
    r#type: String,
    args: Vec<String>,
    files_hash: String,
}

struct Workshop<'a> {
    face: &'a Face,
    caller: &'a Caller,
    build: &'a Build,
    sandbox: Sandbox,
    defaults: Defaults,
    /// As in E2B, these are for the steps and the start command, and sandboxes don't get them.
    variables: BTreeMap<String, String>,
}

pub async fn run(face: &Face, caller: &Caller, build: &Build, plan: Plan) -> Result<()> {
    let built = carry_out(face, caller, build, &plan).await;
    for (ticket, _) in plan.steps.iter().filter_map(|step| face.uploads.claim(&caller.who.tenant, &step.files_hash)) {
        face.uploads.release(&ticket);
    }
    built
}

async fn carry_out(face: &Face, caller: &Caller, build: &Build, plan: &Plan) -> Result<()> {
    let deadline = tokio::time::Instant::now() + BUILD_TIME;
    let late = |_| Failure::invalid(format!("the build took over {} s", BUILD_TIME.as_secs()));
    plan.rest.refuse()?;
    build.begin("base", "Preparing the base");
    let (options, is_image) = tokio::time::timeout_at(deadline, base(caller, build, plan)).await.map_err(late)??;
    let options =
        options.cpus(build.size.cpus).memory_mib(build.size.memory_mib).network(face.settings.network.clone());
    let sandbox = caller.client.create(options.lifetime(BUILD_TIME, ExpiryAction::Delete)).await?;
    let mut workshop =
        Workshop { face, caller, build, sandbox, defaults: Defaults::default(), variables: BTreeMap::new() };
    let built = tokio::time::timeout_at(deadline, workshop.make(plan, is_image)).await;
    // Its lifetime ends it otherwise.
    let _ = workshop.sandbox.delete().await;
    built.map_err(late)?
}

async fn base(caller: &Caller, build: &Build, plan: &Plan) -> Result<(CreateOptions, bool)> {
    let image = match (plan.from_template.as_deref(), plan.from_image.as_deref()) {
        (Some(name), _) => return Ok((snapshots::source(&caller.client, name).await?, false)),
        (None, None | Some("e2bdev/base" | "e2bdev/base:latest")) => {
            return Ok((CreateOptions::template("base"), false));
        }
        (None, Some(image)) => image,
    };
    let mut options = BuildOptions::registry_image(image);
    if let Some(login) = &plan.from_image_registry {
        if login.r#type != "registry" {
            return Err(Failure::unsupported("a cloud's registry login; use a name and a password"));
        }
        let host = image
            .split_once('/')
            .map(|(host, _)| host)
            .filter(|host| host.contains(['.', ':']) || *host == "localhost");
        options = options.login(host.unwrap_or("docker.io"), &login.username, &login.password);
    }
    Ok((CreateOptions::template(caller.client.build_template(options, |news| build.log(&news.step)).await?.name), true))
}

impl Workshop<'_> {
    async fn make(&mut self, plan: &Plan, is_image: bool) -> Result<()> {
        self.defaults = self.sandbox.info().await?.defaults.unwrap_or_default();
        if is_image {
            self.as_root(ADD_USER, &[]).await?;
            (self.defaults.user, self.defaults.cwd) = ("user".into(), "/home/user".into());
        }
        for (number, step) in (1..).zip(&plan.steps) {
            self.build.begin(number, &format!("{} {}", step.r#type, step.args.join(" ")));
            self.take(step).await?;
        }
        self.build.begin("finalize", "Saving the template");
        if plan.ready_cmd.as_ref().is_some_and(|command| command.contains("ss -")) {
            self.as_root("command -v ss || { echo 'waiting for a port needs ss; install iproute2'; exit 1; }", &[])
                .await?;
        }
        let argv = |command: &Option<String>| {
            let Some(command) = command else { return Vec::new() };
            let (shell, added) = self.login_shell(command);
            let variables = self.variables.iter().chain(&added).map(|(name, value)| format!("{name}={value}"));
            ["env".into(), "--".into()].into_iter().chain(variables).chain(shell).collect()
        };
        let start = proto::Start {
            argv: argv(&plan.start_cmd),
            ready_argv: argv(&plan.ready_cmd),
            ready_timeout: Duration::from_secs(600).try_into().ok(),
        };
        let result = SnapshotOptions::default().temporary().label(proto::STEP_LABEL.0, "e2b");
        let template = proto::Template {
            name: self.build.name.clone(),
            description: "built by an E2B client".into(),
            snapshot: self.sandbox.snapshot(result).await?.id,
            defaults: Some(self.defaults.clone()),
            start: plan.start_cmd.as_ref().or(plan.ready_cmd.as_ref()).map(|_| start),
            ..Default::default()
        };
        Ok(self.caller.client.replace_template(template).await.map(drop)?)
    }

    async fn take(&mut self, step: &Step) -> Result<()> {
        let arguments: Vec<_> = step.args.iter().map(String::as_str).collect();
        let given = |at: usize| arguments.get(at).copied().filter(|text| !text.is_empty());
        let user = self.defaults.user.clone();
        match (&step.r#type[..], &arguments[..]) {
            ("RUN", [command, ..]) => {
                let (shell, added) = self.login_shell(&guard_downloads(command));
                let options = CommandOptions::new(shell).user(given(1).unwrap_or(&user)).cwd(&self.defaults.cwd);
                self.run(added.into_iter().fold(options, |options, (name, value)| options.env(name, value))).await?;
            }
            ("COPY", [source, target, ..]) => {
                let staged = self.stage(&step.files_hash).await?;
                self.as_root(
                    COPY,
                    &[&staged, source, &self.absolute(target), given(2).unwrap_or(&user), given(3).unwrap_or("")],
                )
                .await?;
            }
            ("WORKDIR", [folder]) => {
                self.defaults.cwd = self.absolute(folder);
                self.as_root(MAKE_FOLDER, &[&self.defaults.cwd, &user]).await?;
            }
            ("USER", [name, ..]) => {
                self.as_root(r#"id "$1" >/dev/null 2>&1 || useradd -m -- "$1" || adduser -D -- "$1""#, &[name]).await?;
                self.defaults.user = (*name).into();
            }
            ("ENV" | "ARG", pairs) if pairs.len() % 2 == 0 => {
                for pair in pairs.chunks(2) {
                    let value = expand(pair[1], &self.env());
                    // PATH is no secret, and without it a sandbox would not find what the steps installed.
                    let set = if pair[0] == "PATH" { &mut self.defaults.env } else { &mut self.variables };
                    set.insert(pair[0].into(), value);
                }
            }
            (kind, _) => {
                return Err(Failure::unsupported(format_args!("the step {kind} with {} arguments", arguments.len())));
            }
        }
        Ok(())
    }

    /// The arguments that run a command in a login shell, and the variables that keep the template's `PATH` there.
    fn login_shell(&self, command: &str) -> ([String; 4], BTreeMap<String, String>) {
        let (mut shell, mut added) = (["sh", "-c", LOGIN_SHELL, command].map(String::from), BTreeMap::new());
        if let Some(path) = self.defaults.env.get("PATH") {
            login::Login::Command.keep_path(path, &mut shell, &mut added);
        }
        (shell, added)
    }

    fn env(&self) -> BTreeMap<String, String> {
        self.defaults.env.clone().into_iter().chain(self.variables.clone()).collect()
    }

    fn absolute(&self, path: &str) -> String {
        if path.starts_with('/') { path.into() } else { format!("{}/{path}", self.defaults.cwd.trim_end_matches('/')) }
    }

    /// Unpacks an upload in a new folder of the guest's.
    async fn stage(&self, hash: &str) -> Result<String> {
        let claimed = self.face.uploads.claim(&self.caller.who.tenant, hash);
        let (ticket, file) = claimed.ok_or_else(|| Failure::invalid("the step's files were not uploaded"))?;
        let (folder, files) = (format!("/{}", crate::new_id(".copy")), self.sandbox.files().user("root"));
        let unpack = async {
            let files = files.expecting_bytes(file.metadata()?.len());
            let mut archive = BufReader::with_capacity(1 << 16, tokio::fs::File::from(file));
            archive.seek(SeekFrom::Start(0)).await?;
            Ok::<_, io::Error>(match archive.fill_buf().await?.starts_with(b"\x1f\x8b") {
                true => files.upload_archive(GzipDecoder::new(archive), &folder).await,
                false => files.upload_archive(archive, &folder).await,
            })
        };
        let unpacked = unpack.await;
        self.face.uploads.release(&ticket);
        Ok(unpacked?.map(|()| folder)?)
    }

    async fn as_root(&self, script: &str, arguments: &[&str]) -> Result<()> {
        self.run(CommandOptions::new([&["sh", "-c", script, "sh"], arguments].concat()).user("root").cwd("/")).await
    }

    async fn run(&self, options: CommandOptions) -> Result<()> {
        let options = self.env().into_iter().fold(options, |options, (name, value)| options.env(name, value));
        let (mut events, mut last_words) =
            (self.sandbox.stream(options.timeout(Duration::ZERO)).await?.1, String::new());
        while let Some(event) = events.next().await? {
            match event {
                Event::Stdout(output) | Event::Stderr(output) => {
                    let text = String::from_utf8_lossy(&output.data);
                    self.build.log(&text);
                    last_words += &text;
                    last_words.drain(..last_words.floor_char_boundary(last_words.len().saturating_sub(500)));
                }
                Event::Ended(ended) => match ended.result.unwrap_or_default().exit_code {
                    0 => {}
                    code => return Err(Failure::invalid(format!("a step exited with {code}: {}", last_words.trim()))),
                },
                _ => {}
            }
        }
        Ok(())
    }
}

/// Fills in `$NAME` and `${NAME}`.
fn expand(value: &str, env: &BTreeMap<String, String>) -> String {
    let mut pieces = value.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let bare = piece.split_at(piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len()));
        let (name, rest) = piece.strip_prefix('{').and_then(|braced| braced.split_once('}')).unwrap_or(bare);
        match env.get(name).map(String::as_str).or((name == "PATH").then_some(USUAL_PATH)) {
            Some(value) => expanded.extend([value, rest]),
            None => expanded.extend(["$", piece]),
        }
    }
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_variables_that_are_set_are_filled_in() {
        let env = [("A".into(), "1".into())].into();
        assert_eq!(expand("$A/${A}x $AB $(a) é$", &env), "1/1x $AB $(a) é$");
        assert_eq!(expand("/opt:$PATH", &env), format!("/opt:{USUAL_PATH}"));
    }
}
