//! `sandtree templates build`, and the builds behind `create`.

use std::{
    cell::RefCell,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use clap::value_parser;
use sandtree_client::{BuildOptions, Client, Network, proto};
use sandtree_progress::Progress;

use crate::{args, print};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub struct Args {
    name: String,
    /// From an image: [HOST/]NAME[:TAG][@DIGEST], oci:PATH[:TAG] or docker-archive:PATH[:TAG]
    #[arg(long, value_name = "REF", group = "source")]
    image: Option<String>,
    /// From a Dockerfile, whose folder is the context
    #[arg(long, value_name = "FILE", group = "source")]
    dockerfile: Option<PathBuf>,
    /// From a snapshot, with its processes
    #[arg(long, value_name = "SNAPSHOT", group = "source", conflicts_with = "entrypoint")]
    from: Option<String>,
    #[command(flatten)]
    steps: Steps,
    #[command(flatten)]
    logins: Logins,
    /// A decimal quota; the machine has as many vCPUs as its ceiling
    #[arg(long, value_name = "N", value_parser = args::cpus)]
    cpus: Option<f64>,
    /// Of its sandboxes, and of the build's
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    memory: Option<u32>,
    /// The writable disk, which also holds what a Dockerfile's steps write
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    disk: Option<u32>,
    /// The default user [default: the image's]
    #[arg(long)]
    user: Option<String>,
    /// The default folder [default: the image's]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable for every command
    #[arg(long, value_name = "K=V", value_parser = args::pair)]
    env: Vec<(String, String)>,
    /// The default time-out of commands [default: none]
    #[arg(long, value_name = "SECONDS", value_parser = args::seconds)]
    timeout: Option<Duration>,
    /// A shell command that is running in each new sandbox
    #[arg(long, value_name = "COMMAND")]
    start: Option<String>,
    /// Start the image's ENTRYPOINT and CMD; --start then takes the place of CMD
    #[arg(long)]
    entrypoint: bool,
    /// A shell command that succeeds once the template is ready for its snapshot
    #[arg(long, value_name = "COMMAND")]
    ready: Option<String>,
    /// How long it may take to get ready [default: 60s]
    #[arg(long, value_name = "D", value_parser = args::duration)]
    ready_timeout: Option<Duration>,
    /// Words for `templates ls`
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

#[derive(clap::Args)]
#[group(multiple = true, conflicts_with_all = ["image", "from"])]
struct Steps {
    /// The folder that the Dockerfile copies from, in place of its own
    #[arg(long, value_name = "DIR")]
    context: Option<PathBuf>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Set an ARG
    #[arg(long, value_name = "K=V", value_parser = args::pair)]
    build_arg: Vec<(String, String)>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// What RUN steps can reach: none, open, or a list such as 'pypi.org,*.debian.org' [default: none]
    #[arg(long, value_name = "POLICY")]
    network: Option<Network>,
    /// Add this secret to their requests to the secret's hosts, which --network must allow
    #[arg(long, value_name = "NAME", requires = "network")]
    secret: Vec<String>,
}

#[derive(clap::Args)]
pub struct Logins {
    /// Send the daemon the registries' logins in this file, such as ~/.docker/config.json
    #[arg(long, value_name = "FILE", env = "SANDTREE_REGISTRY_AUTH")]
    registry_auth: Option<PathBuf>,
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    sandtree_files::read_small_file(path).with_context(|| format!("can't read {}", path.display()))
}

/// Each registry, with its user and password.
fn parse_logins(json: &[u8]) -> Result<Vec<[String; 3]>> {
    let json: serde_json::Value = serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))?;
    let login = |(registry, entry): (&String, &serde_json::Value)| {
        let pair = entry["auth"].as_str().and_then(|pair| String::from_utf8(BASE64_STANDARD.decode(pair).ok()?).ok());
        let plain = entry["username"].as_str().zip(entry["password"].as_str());
        let (user, password) = pair.as_deref().and_then(|pair| pair.split_once(':')).or(plain)?;
        Some([registry, user, password].map(String::from))
    };
    let logins: Vec<_> = json["auths"].as_object().into_iter().flatten().filter_map(login).collect();
    ensure!(!logins.is_empty(), "it has no login under `auths`; credential helpers are not asked");
    Ok(logins)
}

/// Builds, and shows how that goes.
pub async fn build(client: &Client, mut options: BuildOptions, logins: &Logins) -> Result<proto::Template> {
    if let Some(file) = &logins.registry_auth {
        let all = parse_logins(&read(file)?).with_context(|| format!("can't use {}", file.display()))?;
        options = all
            .into_iter()
            .fold(options, |options, [registry, user, password]| options.login(registry, user, password));
    }
    let display = BuildDisplay::default();
    Ok(client.build_template(options, |update| display.show(update)).await?)
}

/// If the template is a recipe's that is still to be built, shows how that goes.
pub async fn prepare(client: &Client, template: &str) -> Result<()> {
    if proto::RECIPES.contains(&template) {
        let display = BuildDisplay::default();
        client.prepare_template(template, |update| display.show(update)).await?;
    }
    Ok(())
}

#[derive(Default)]
struct BuildDisplay {
    progress: Progress,
    escaper: RefCell<print::Escaper>,
    line: RefCell<String>,
}

impl BuildDisplay {
    fn show(&self, update: proto::BuildProgress) {
        if !update.step.is_empty() {
            self.end_line();
            self.progress.step(&print::escape(&update.step));
        }
        if !update.detail.is_empty() {
            self.progress.detail(&print::escape(&update.detail));
        }
        if update.total_bytes > 0 {
            self.progress.bytes(update.done_bytes, update.total_bytes);
        }
        for piece in self.escaper.borrow_mut().push(&update.output).split_inclusive('\n') {
            self.line.borrow_mut().push_str(piece.trim_end_matches('\n'));
            if piece.ends_with('\n') || self.line.borrow().len() > 4096 {
                self.end_line();
            }
        }
    }

    fn end_line(&self) {
        Some(self.line.take()).filter(|line| !line.is_empty()).inspect(|line| self.progress.note(line));
    }
}

impl Drop for BuildDisplay {
    fn drop(&mut self) {
        self.end_line();
    }
}

impl Steps {
    fn options(self, dockerfile: &Path) -> Result<BuildOptions> {
        let mut options = BuildOptions::dockerfile_at(dockerfile, self.context)?;
        options = self.target.into_iter().fold(options, BuildOptions::target);
        options = self.build_arg.into_iter().fold(options, |options, (name, value)| options.arg(name, value));
        let network = self.network.map(|network| self.secret.into_iter().fold(network, Network::secret));
        options = network.into_iter().fold(options, BuildOptions::network);
        Ok(if self.no_cache { options.no_cache() } else { options })
    }
}

pub async fn run(client: &Client, args: Args) -> Result<()> {
    ensure!(!args.name.is_empty(), "a template needs a name");
    let shell =
        |script: Option<String>| script.map_or_else(Vec::new, |script| vec!["/bin/sh".into(), "-c".into(), script]);
    let wire = |duration: Option<Duration>| duration.map(prost_types::Duration::try_from).transpose();
    let (user, cwd, env) =
        (args.user.unwrap_or_default(), args.cwd.unwrap_or_default(), args.env.into_iter().collect());
    let template = proto::Template {
        name: args.name,
        description: args.description.unwrap_or_default(),
        size: Some(proto::Size {
            cpus: args.cpus.unwrap_or_default(),
            memory_mib: args.memory.unwrap_or_default(),
            disk_mib: args.disk.unwrap_or_default(),
        }),
        defaults: Some(proto::Defaults { user, cwd, env, timeout: wire(args.timeout)? }),
        start: Some(proto::Start {
            argv: shell(args.start),
            ready_argv: shell(args.ready),
            ready_timeout: wire(args.ready_timeout)?,
        }),
        ..Default::default()
    };
    let options = match (args.from, args.dockerfile) {
        (Some(snapshot), _) => {
            let description = Some(template.description.clone()).filter(|text| !text.is_empty());
            let description = description.unwrap_or_else(|| format!("the snapshot {snapshot}"));
            return print::line(
                client.replace_template(proto::Template { snapshot, description, ..template }).await?.name,
            );
        }
        (None, Some(dockerfile)) => args.steps.options(&dockerfile)?,
        (None, None) => BuildOptions::image(&args.image.unwrap_or_default()),
    };
    let options = if args.entrypoint { options.run_entrypoint() } else { options };
    print::line(build(client, options.template(template), &args.logins).await?.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_are_read_as_docker_and_podman_keep_them() {
        let json = r#"{"auths": {"a.test": {"auth": "dTpwOnE="}, "b.test": {"username": "v", "password": "r"}, "c.test": {}}}"#;
        assert_eq!(
            parse_logins(format!("\u{feff}{json}").as_bytes()).unwrap(),
            [["a.test", "u", "p:q"], ["b.test", "v", "r"]]
        );
        assert!(parse_logins(br#"{"credsStore": "desktop"}"#).unwrap_err().to_string().contains("helpers"));
    }
}
