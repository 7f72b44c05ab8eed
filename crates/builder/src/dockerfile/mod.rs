//! Builds a Dockerfile. Only the stages that the target needs are built, each once.

mod caches;
mod context;
mod copy;
mod ignore;
mod machine;
mod parse;
mod payload;
mod words;

use std::{cell::Cell, collections::BTreeMap, io::Write};

use anyhow::{Context as _, Result, bail, ensure};
use caches::Cache;
use context::Context;
use copy::Destination;
use machine::Machine;
use parse::{Instruction, first_word, json};
use payload::{Item, Kind};
use sandtree_client::{CommandOptions, Network, Sandbox, WriteOptions, guard_downloads};
use words::{Expander, Variables, split};

use crate::{
    failure::{self, Reasoned},
    job::Job,
    limits,
    oci::{self, Config},
    template::Built,
};

const PLATFORM: [(&str, &str); 4] = [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
/// In memory, so that it leaves no trace on the disk.
const SCRIPT: &str = "/dev/shm/.sandtree-step";
/// Stages that wait for each other take the thread's stack.
const STAGES: usize = 100;

struct Build<'a> {
    job: &'a Job,
    escape: char,
    /// The ARGs before the first FROM.
    globals: Variables,
    /// Each starts with its FROM.
    stages: Vec<&'a [Instruction]>,
    /// Each with its ARGs.
    built: BTreeMap<usize, (Built, Variables)>,
    /// What the words have come to so far.
    expanded_bytes: Cell<usize>,
    context: Option<Context<'a>>,
}

/// A stage that is under way.
struct Stage<'a> {
    number: usize,
    machine: Machine<'a>,
    config: Config,
    args: Variables,
    has_cmd: bool,
}

pub fn build(job: &Job, text: &[u8]) -> Result<Built> {
    let parse::Dockerfile { escape, instructions } = parse::parse(text)?;
    let (first, rest) = instructions.split_at(instructions.iter().take_while(|it| it.name == "ARG").count());
    let stages: Vec<_> = rest.chunk_by(|_, next| next.name != "FROM").collect();
    if stages.len() > STAGES {
        bail!(failure::invalid(format!("a Dockerfile has at most {STAGES} stages")));
    }
    let platform = |prefix| PLATFORM.map(|(name, value)| (format!("{prefix}{name}"), value.to_owned()));
    let globals = ["BUILD", "TARGET"].into_iter().flat_map(platform).collect();
    let mut build =
        Build { job, escape, globals, stages, built: BTreeMap::new(), expanded_bytes: 0.into(), context: None };
    for instruction in first {
        let declared = build.declare(instruction, &build.globals).with_context(|| place(instruction))?;
        build.globals.extend(declared);
    }
    let (count, target) = (build.stages.len(), &job.spec.target);
    let last = if target.is_empty() { Some(count - 1) } else { build.named(target, count) };
    let mut built =
        build.stage(last.ok_or_else(|| failure::invalid(format!("the Dockerfile has no stage {target:?}")))?)?;
    if build.built.keys().flat_map(|&number| build.stages[number]).any(|it| !it.mounts.is_empty()) {
        let mut machine = Machine::new(job, built.files);
        machine.step("Removing the caches".into(), &caches::FOLDER, |sandbox| caches::remove_all(job, sandbox))?;
        built.files = machine.files.clone();
    }
    Ok(Built { description: format!("a Dockerfile, from {}", built.description), ..built })
}

fn place(instruction: &Instruction) -> String {
    format!("line {} of the Dockerfile, {}", instruction.line, instruction.name)
}

fn title(instruction: &Instruction) -> String {
    let text = instruction.text.split_whitespace().collect::<Vec<_>>().join(" ");
    format!("Line {}: {} {}", instruction.line, instruction.name, &text[..text.floor_char_boundary(100)])
}

fn command(instruction_text: &str, shell: &[String]) -> Vec<String> {
    json(instruction_text).unwrap_or_else(|| [shell, &[instruction_text.into()]].concat())
}

fn is_shell(program: &str) -> bool {
    ["sh", "ash", "bash", "dash"].contains(&program.rsplit('/').next().unwrap_or_default())
}

/// If the command is a shell with a script, guards that script's downloads.
fn guarded(mut argv: Vec<String>) -> Vec<String> {
    if let [program, .., flag, script] = &mut argv[..]
        && is_shell(program)
        && flag.starts_with('-')
        && flag.contains('c')
    {
        *script = guard_downloads(script);
    }
    argv
}

fn guarded_script(script: &str) -> String {
    let is_for_shell = script.lines().next().unwrap_or_default().split_whitespace().any(is_shell);
    if is_for_shell { guard_downloads(script) } else { script.into() }
}

impl<'a> Build<'a> {
    fn word(&self, text: &str, variables: &Variables) -> Result<String> {
        self.counted(Expander { variables, escape: self.escape }.word(text))
    }

    fn counted(&self, expanded: Result<String>) -> Result<String> {
        let text = expanded.map_err(|error| failure::invalid(error.to_string()))?;
        self.expanded_bytes.update(|bytes| bytes + text.len());
        if self.expanded_bytes.get() > limits::WORDS_BYTES {
            bail!(failure::invalid(format!("the words come to over {} MiB", limits::WORDS_BYTES >> 20)));
        }
        Ok(text)
    }

    /// The stage with this name, among those before `limit`.
    fn named(&self, name: &str, limit: usize) -> Option<usize> {
        let is_named = |stage: &&[Instruction]| {
            split(&stage[0].text, self.escape).get(2).is_some_and(|it| it.eq_ignore_ascii_case(name))
        };
        self.stages[..limit].iter().rposition(is_named)
    }

    /// An earlier stage, or else an image.
    fn base(&mut self, name: &str, limit: usize) -> Result<Built> {
        match self.named(name, limit) {
            Some(number) => self.stage(number),
            None if name == "scratch" => oci::scratch(self.job),
            None => oci::pull(self.job, name),
        }
    }

    fn stage(&mut self, number: usize) -> Result<Built> {
        if let Some((built, _)) = self.built.get(&number) {
            return Ok(built.clone());
        }
        let (from, instructions) = (&self.stages[number][0], &self.stages[number][1..]);
        let (Built { files, config, description }, args) = self.start(from, number).with_context(|| place(from))?;
        let mut stage = Stage { number, machine: Machine::new(self.job, files), config, args, has_cmd: false };
        for instruction in instructions {
            self.apply(&mut stage, instruction).with_context(|| place(instruction))?;
        }
        let built = Built { files: stage.machine.files.clone(), config: stage.config, description };
        Ok(self.built.entry(number).or_insert((built, stage.args)).0.clone())
    }

    /// A stage's base, and the ARGs that it inherits.
    fn start(&mut self, from: &Instruction, number: usize) -> Result<(Built, Variables)> {
        if let Some(platform) = from.flags.get("platform").map(|text| self.word(text, &self.globals)).transpose()?
            && !["linux/amd64", "linux/x86_64"].iter().any(|ours| platform.starts_with(ours))
        {
            bail!(failure::invalid(format!("only linux/amd64 runs here, and not {platform:?}")));
        }
        let name = self.word(&split(&from.text, self.escape)[0], &self.globals)?;
        let base = self.base(&name, number)?;
        if base.config.has_triggers {
            bail!(failure::invalid("the image has ONBUILD instructions, which are not supported"));
        }
        let parent = self.named(&name, number).and_then(|parent| self.built.get(&parent));
        Ok((base, parent.map(|(_, args)| args.clone()).unwrap_or_default()))
    }

    /// The variables that an ARG gives values.
    fn declare(&self, instruction: &Instruction, variables: &Variables) -> Result<Variables> {
        let mut declared = Variables::new();
        for word in split(&instruction.text, self.escape) {
            let (name, default) = word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
            let default = default.map(|text| self.word(text, variables)).transpose()?;
            let value = self.job.spec.args.get(name).cloned().or(default).or_else(|| self.globals.get(name).cloned());
            declared.extend(value.map(|value| (name.into(), value)));
        }
        Ok(declared)
    }

    fn apply(&mut self, stage: &mut Stage<'a>, instruction: &Instruction) -> Result<()> {
        let variables: Variables = stage.args.clone().into_iter().chain(stage.config.env.clone()).collect();
        let (config, text) = (&mut stage.config, &instruction.text);
        match &*instruction.name {
            "ARG" => stage.args.extend(self.declare(instruction, &variables)?),
            "ENV" if !first_word(text).0.contains('=') => {
                let (name, value) = first_word(text);
                config.env.insert(self.word(name, &variables)?, self.word(value, &variables)?);
            }
            "ENV" => {
                for word in split(text, self.escape) {
                    let (name, value) =
                        word.split_once('=').ok_or_else(|| failure::invalid(format!("{word:?} has no =")))?;
                    config.env.insert(self.word(name, &variables)?, self.word(value, &variables)?);
                }
            }
            "USER" => config.user = self.word(text, &variables)?,
            "SHELL" => config.shell = json(text).unwrap_or_default(),
            "CMD" => (config.cmd, stage.has_cmd) = (command(text, &config.shell), true),
            "ENTRYPOINT" => {
                config.entrypoint = command(text, &config.shell);
                // The base image's CMD was meant for another program.
                config.cmd.retain(|_| stage.has_cmd);
            }
            "HEALTHCHECK" => {
                config.health_check = match first_word(text) {
                    (kind, "") if kind.eq_ignore_ascii_case("none") => Vec::new(),
                    (kind, check) if kind.eq_ignore_ascii_case("cmd") => command(check, &config.shell),
                    _ => bail!(failure::invalid("it takes NONE, or CMD and a command")),
                }
            }
            "WORKDIR" => {
                config.cwd = config.resolve(&self.word(text, &variables)?);
                let (job, Config { cwd, user, .. }) = (self.job, &*config);
                stage.machine.step(title(instruction), &("WORKDIR", cwd, user), |sandbox| {
                    make_folder(job, sandbox, cwd, user).map(drop)
                })?;
            }
            "VOLUME" => {
                let words = json(text).unwrap_or_else(|| split(text, self.escape));
                let folders = words.iter().map(|word| Ok(config.resolve(&self.word(word, &variables)?)));
                let (job, folders) = (self.job, folders.collect::<Result<Vec<_>>>()?);
                stage.machine.step(title(instruction), &("VOLUME", &folders), |sandbox| {
                    folders.iter().try_for_each(|folder| make_folder(job, sandbox, folder, "0").map(drop))
                })?;
            }
            "RUN" => self.run(stage, instruction, variables)?,
            "COPY" | "ADD" => self.copy(stage, instruction, &variables)?,
            // These describe a container to those who run it, and change nothing in it.
            _ => {}
        }
        let bytes: usize =
            stage.config.env.iter().chain(&stage.args).map(|(name, value)| name.len() + value.len()).sum();
        ensure!(
            bytes <= 1 << 20,
            Reasoned(sandtree_client::ErrorReason::InvalidArgument, "the variables have over 1 MiB".into())
        );
        Ok(())
    }

    fn run(&self, stage: &mut Stage<'a>, instruction: &Instruction, env: Variables) -> Result<()> {
        let (job, Config { cwd, user, shell, .. }, text) = (self.job, &stage.config, &instruction.text);
        let is_alone = text.starts_with("<<") && split(text.trim_start_matches(['<', '-']), self.escape).len() == 1;
        let (argv, script) = match &instruction.documents[..] {
            [] => (command(text, shell), None),
            [only] if is_alone && only.body.starts_with("#!") => {
                (vec![SCRIPT.into()], Some(guarded_script(&only.body)))
            }
            [only] if is_alone => ([&shell[..], std::slice::from_ref(&only.body)].concat(), None),
            all => {
                let whole =
                    all.iter().fold(format!("{text}\n"), |whole, it| format!("{whole}{}{}\n", it.body, it.name));
                ([&shell[..], &[whole]].concat(), None)
            }
        };
        let argv = guarded(argv);
        let cache = |mount: &String| {
            Cache::parse(&self.word(mount, &env)?, &stage.config).map_err(|error| failure::invalid(error.to_string()))
        };
        let caches = instruction.mounts.iter().map(cache).collect::<Result<Vec<_>>>()?;
        let offline = instruction.flags.get("network").is_some_and(|network| network == "none");
        let network = if offline { Some(Network::none().into()) } else { job.spec.network.clone() };
        let inputs = ("RUN", &argv, &script, &env, cwd, user, &network, &caches);
        let work = |sandbox: &Sandbox| {
            make_folder(job, sandbox, cwd, "0")?;
            let files = sandbox.files().user("0");
            if let Some(script) = script.clone() {
                job.call(files.write_with(SCRIPT, script, WriteOptions::default().mode(0o755)))?;
            }
            let options =
                env.iter().fold(CommandOptions::new(&argv), |options, (name, value)| options.env(name, value));
            machine::run(job, sandbox, options.cwd(cwd).user(user), &network)?;
            script.iter().try_for_each(|_| job.find_file(files.remove(SCRIPT)).map(drop))
        };
        stage
            .machine
            .step(title(instruction), &inputs, |sandbox| caches::with(job, sandbox, &caches, &|| work(sandbox)))
    }

    fn copy(&mut self, stage: &mut Stage<'a>, instruction: &Instruction, variables: &Variables) -> Result<()> {
        let (job, text) = (self.job, &instruction.text);
        let flag = |name: &str| instruction.flags.get(name).map(|value| self.word(value, variables)).transpose();
        let (from, owner, mode) = (flag("from")?, flag("chown")?, flag("chmod")?);
        let octal = |mode: String| u32::from_str_radix(&mode, 8).ok().filter(|mode| *mode <= 0o7777);
        let mode =
            mode.map(|mode| octal(mode).ok_or_else(|| failure::invalid("--chmod takes an octal mode"))).transpose()?;
        let words = json(text).unwrap_or_else(|| split(&text.replace("<< ", "<<"), self.escape));
        let words = words.iter().filter(|word| instruction.documents.is_empty() || !word.starts_with("<<"));
        let mut sources = words.map(|word| self.word(word, variables)).collect::<Result<Vec<_>>>()?;
        let path = sources.pop().ok_or_else(|| failure::invalid("it has no destination"))?;
        let is_folder = path.ends_with('/') || path == "." || path.ends_with("/.");
        let to = Destination { path: stage.config.resolve(&path), is_folder, owner, mode };

        let mut payload = copy::new_payload(job)?;
        for document in &instruction.documents {
            let expander = Expander { variables, escape: '\\' };
            let body =
                if document.expands { self.counted(expander.document(&document.body))? } else { document.body.clone() };
            let (path, kind) = (crate::source::tidy(&document.name), Kind::File(body.len() as u64));
            payload.push(Item { path, kind, mode: 0o644, modified: copy::now(), ..Item::default() })?;
            payload.write_all(body.as_bytes())?;
        }
        let Some(from) = from else {
            for source in &sources {
                let context = match &mut self.context {
                    Some(context) => context,
                    none => none.insert(Context::open(job, job.spec.ignore_rules.as_deref())?),
                };
                copy::from_context(job, context, source, instruction.name == "ADD", &mut payload)?;
            }
            let inputs = ("COPY", payload.digest(), payload.needs_folder, &to);
            return stage.machine.step(title(instruction), &inputs, |sandbox| copy::put(job, sandbox, payload, &to));
        };
        // Builds that each held a sandbox while they waited for another could fill the host.
        let known = from.parse().ok().or_else(|| self.named(&from, stage.number));
        if !known.is_some_and(|number| self.built.contains_key(&number)) {
            stage.machine.stop();
        }
        let other = match from.parse() {
            Ok(number) if number < stage.number => self.stage(number)?,
            Ok(_) => bail!(failure::invalid(format!("stage {from} does not come before this one"))),
            Err(_) => self.base(&from, stage.number)?,
        };
        stage.machine.step(title(instruction), &("COPY", payload.digest(), &other.files, &sources, &to), |sandbox| {
            let mut machine = Machine::new(job, other.files.clone());
            let files = job.client.snapshot_files(&machine.snapshot()?).user("0");
            sources.iter().try_for_each(|source| copy::from_snapshot(job, &files, source, &mut payload))?;
            copy::put(job, sandbox, payload, &to)
        })
    }
}

/// Each folder on the way that is missing becomes the user's. Gives those, the deepest first.
fn make_folder(job: &Job, sandbox: &Sandbox, path: &str, user: &str) -> Result<Vec<String>> {
    let (files, mut missing) = (sandbox.files().user("0"), Vec::new());
    for folder in std::path::Path::new(path).ancestors().map(|folder| folder.display().to_string()) {
        if job.find_file(files.stat_target(&folder))?.is_some() {
            break;
        }
        missing.push(folder);
    }
    for folder in missing.iter().rev() {
        job.call(files.make_folder(folder, None))?;
        job.call(files.set_owner(folder, user))?;
    }
    Ok(missing)
}
