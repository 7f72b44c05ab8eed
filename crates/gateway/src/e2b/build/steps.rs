//! Translates E2B's steps into the builder's.

use std::{collections::BTreeMap, time::Duration};

use sandtree_client::{
    guard_downloads,
    proto::{self, Defaults, build_step::Action},
};
use serde::Deserialize;

use crate::{
    e2b::login::Login,
    failure::{Failure, Result},
};

/// E2B's clients know a step by one of these labels, or by its number from 1.
pub const BASE: &str = "base";
pub const FINALIZE: &str = "finalize";
const STEPS: usize = 1000;
/// The variables, counted where they are set and for each command that gets them. All steps go in one message.
const VARIABLES_BYTES: usize = 2 << 20;

/// E2B's templates have this account, whatever their image.
const ADD_USER: &str = r#"grep -q '^user:' /etc/passwd && exit
useradd -m -s "$(command -v bash || echo /bin/sh)" user 2>/dev/null || adduser -D user 2>/dev/null || {
    echo 'user:x:1001:1001::/home/user:/bin/sh' >>/etc/passwd; echo 'user:x:1001:' >>/etc/group
    mkdir -p /home/user; chown user:user /home/user
}
[ ! -d /etc/sudoers.d ] || echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user"#;
const LOGIN_SHELL: &str = r#"command -v bash >/dev/null && exec bash -lc "$0"; exec sh -lc "$0""#;
const MAKE_FOLDER: &str = r#"[ -d "$1" ] || { mkdir -p "$1" && chown "$2:" "$1"; }"#;
const ADD_NAMED_USER: &str = r#"id "$1" >/dev/null 2>&1 || useradd -m -- "$1" || adduser -D -- "$1""#;
const CHECK_SS: &str = "command -v ss || { echo 'waiting for a port needs ss; install iproute2'; exit 1; }";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Step {
    r#type: String,
    args: Vec<String>,
    pub files_hash: String,
    /// Skips the cache from this step on.
    force: Option<bool>,
}

pub struct Translator {
    steps: Vec<proto::BuildStep>,
    /// The template's, as the steps so far leave them.
    defaults: Defaults,
    /// As in E2B, these are for the steps and the start command, and sandboxes don't get them.
    variables: BTreeMap<String, String>,
    variables_bytes: usize,
    no_cache: bool,
}

/// Of the step whose title starts this text.
pub fn label(title: &str) -> Option<&str> {
    Some(title.strip_prefix('[')?.split_once(']')?.0)
}

fn as_root(script: &str, arguments: &[&str]) -> Action {
    let argv = ["sh", "-c", script, "sh"].iter().chain(arguments).map(|&word| word.into()).collect();
    Action::Run(proto::RunStep { argv, user: "root".into(), cwd: "/".into(), env: BTreeMap::new() })
}

impl Translator {
    /// `defaults` are the base's. A bare image gets E2B's account.
    pub fn new(defaults: Defaults, is_image: bool) -> Self {
        let mut this =
            Self { steps: Vec::new(), defaults, variables: BTreeMap::new(), variables_bytes: 0, no_cache: false };
        if is_image {
            this.push(BASE, "Adding the user", as_root(ADD_USER, &[]));
            (this.defaults.user, this.defaults.cwd) = ("user".into(), "/home/user".into());
        }
        this
    }

    /// `archive` is the name of the step's upload, if there is one.
    pub fn add(&mut self, number: usize, step: &Step, archive: Option<&str>) -> Result<()> {
        self.no_cache |= step.force == Some(true);
        let arguments: Vec<_> = step.args.iter().map(String::as_str).collect();
        let given = |at: usize| arguments.get(at).copied().filter(|text| !text.is_empty());
        let user = self.defaults.user.clone();
        let action = match (&step.r#type[..], &arguments[..]) {
            ("RUN", [command, ..]) => {
                let (argv, mut env) = self.login_shell(&guard_downloads(command));
                env.extend(self.defaults.env.get_key_value("PATH").map(|(name, path)| (name.clone(), path.clone())));
                self.count(env.iter().map(|(name, value)| name.len() + value.len()).sum())?;
                let (user, cwd) = (given(1).unwrap_or(&user).into(), self.defaults.cwd.clone());
                Action::Run(proto::RunStep { argv: argv.into(), user, cwd, env })
            }
            ("COPY", [source, destination, ..]) => {
                let mode = given(3).map(|mode| u32::from_str_radix(mode, 8)).transpose();
                Action::Copy(proto::CopyStep {
                    archive: archive.ok_or_else(|| Failure::invalid("the step's files were not uploaded"))?.into(),
                    source: (*source).into(),
                    destination: self.absolute(destination),
                    owner: given(2).unwrap_or(&user).into(),
                    mode: mode.map_err(|_| Failure::invalid("a mode is an octal number"))?,
                })
            }
            ("WORKDIR", [folder]) => {
                self.defaults.cwd = self.absolute(folder);
                as_root(MAKE_FOLDER, &[&self.defaults.cwd, &user])
            }
            ("USER", [name, ..]) => {
                self.defaults.user = (*name).into();
                as_root(ADD_NAMED_USER, &[name])
            }
            ("ENV" | "ARG", pairs) if pairs.len() % 2 == 0 => {
                return pairs.chunks(2).try_for_each(|pair| self.set_variable(pair[0], pair[1]));
            }
            (kind, _) => {
                return Err(Failure::unsupported(format_args!("the step {kind} with {} arguments", arguments.len())));
            }
        };
        // Later steps each repeat these, so they are bounded here and not only by the builder.
        if self.steps.len() == STEPS || self.defaults.cwd.len().max(self.defaults.user.len()) > 4096 {
            return Err(Failure::invalid(format!(
                "a build has at most {STEPS} steps, and a folder or a user 4096 bytes"
            )));
        }
        self.push(&number.to_string(), &format!("{} {}", step.r#type, step.args.join(" ").trim_end()), action);
        Ok(())
    }

    /// The builder's steps, and the template's defaults and start command.
    pub fn finish(mut self, start: Option<&str>, ready: Option<&str>) -> (Vec<proto::BuildStep>, proto::Template) {
        if ready.is_some_and(|command| command.contains("ss -")) {
            self.push(FINALIZE, "Looking for ss", as_root(CHECK_SS, &[]));
        }
        let argv = |command: &str| {
            let (shell, env) = self.login_shell(command);
            let variables = env.iter().map(|(name, value)| format!("{name}={value}"));
            ["env".into(), "--".into()].into_iter().chain(variables).chain(shell).collect()
        };
        let start = start.or(ready).map(|_| proto::Start {
            argv: start.map(argv).unwrap_or_default(),
            ready_argv: ready.map(argv).unwrap_or_default(),
            ready_timeout: Duration::from_secs(600).try_into().ok(),
        });
        (self.steps, proto::Template { defaults: Some(self.defaults), start, ..Default::default() })
    }

    fn push(&mut self, label: &str, title: &str, action: Action) {
        let title = format!("[{label}] {}", &title[..title.floor_char_boundary(200)]);
        self.steps.push(proto::BuildStep { title, action: Some(action), no_cache: self.no_cache });
    }

    /// The arguments that run a command in a login shell. Its variables are the build's, and those that keep the
    /// template's `PATH` there.
    fn login_shell(&self, command: &str) -> ([String; 4], BTreeMap<String, String>) {
        let (mut shell, mut env) = (["sh", "-c", LOGIN_SHELL, command].map(String::from), self.variables.clone());
        if let Some(path) = self.defaults.env.get("PATH") {
            Login::Command.keep_path(path, &mut shell, &mut env);
        }
        (shell, env)
    }

    fn absolute(&self, path: &str) -> String {
        if path.starts_with('/') { path.into() } else { format!("{}/{path}", self.defaults.cwd.trim_end_matches('/')) }
    }

    /// Fills in `$NAME` and `${NAME}` where that variable is set.
    fn set_variable(&mut self, name: &str, value: &str) -> Result<()> {
        self.count(name.len() + value.len())?;
        let mut pieces = value.split('$');
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let end = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len());
            let (other, rest) =
                piece.strip_prefix('{').and_then(|it| it.split_once('}')).unwrap_or(piece.split_at(end));
            let known = self.variables.get(other).or(self.defaults.env.get(other)).map(String::as_str);
            let known = known.or((other == "PATH").then_some(DEFAULT_PATH));
            expanded.extend(known.map_or(["$", piece], |value| [value, rest]));
            self.count(known.map_or(0, str::len))?;
        }
        // PATH is no secret, and without it a sandbox would not find what the steps installed.
        if name == "PATH" { &mut self.defaults.env } else { &mut self.variables }.insert(name.into(), expanded);
        Ok(())
    }

    fn count(&mut self, bytes: usize) -> Result<()> {
        self.variables_bytes += bytes;
        if self.variables_bytes > VARIABLES_BYTES {
            return Err(Failure::invalid(format!("the steps' variables come to over {} MiB", VARIABLES_BYTES >> 20)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(kind: &str, args: &[&str]) -> Step {
        Step { r#type: kind.into(), args: args.iter().map(|&word| word.into()).collect(), ..Step::default() }
    }

    fn translate(steps: &[Step]) -> Result<Translator> {
        let mut translator = Translator::new(Defaults::default(), false);
        (1..).zip(steps).try_for_each(|(number, step)| translator.add(number, step, None))?;
        Ok(translator)
    }

    #[test]
    fn only_variables_that_are_set_are_filled_in() {
        let set = step("ENV", &["A", "1", "B", "$A/${A}x $AB $(a) é$", "PATH", "/opt:$PATH"]);
        let translator = translate(&[set]).unwrap();
        assert_eq!(translator.variables["B"], "1/1x $AB $(a) é$");
        assert_eq!(translator.defaults.env["PATH"], format!("/opt:{DEFAULT_PATH}"));
    }

    #[test]
    fn a_forced_variable_forces_the_later_steps_which_keep_their_numbers() {
        let forced = Step { force: Some(true), ..step("ENV", &["A", "1"]) };
        let (steps, _) = translate(&[step("RUN", &["a"]), forced, step("USER", &["b"])]).unwrap().finish(None, None);
        let brief: Vec<_> = steps.iter().map(|step| (label(&step.title), step.no_cache)).collect();
        assert_eq!(brief, [(Some("1"), false), (Some("3"), true)]);
    }

    #[test]
    fn steps_past_their_limits_or_with_no_files_are_refused() {
        let refusal = |steps: &[Step]| translate(steps).err().map(|failure| failure.message).unwrap_or_default();
        let commands = |count| (0..count).map(|_| step("RUN", &["a"])).collect::<Vec<_>>();
        assert_eq!(refusal(&commands(STEPS)), "");
        assert!(refusal(&commands(STEPS + 1)).contains("at most 1000 steps"));
        assert!(refusal(&[step("ENV", &["A", "$A$A"].repeat(40))]).contains("over 2 MiB"));
        let large = step("ENV", &["A", &"a".repeat(1 << 20)]);
        assert!(refusal(&[large, step("RUN", &["a"])]).contains("over 2 MiB"));
        assert!(refusal(&[step("COPY", &["a", "b"])]).contains("not uploaded"));
    }
}
