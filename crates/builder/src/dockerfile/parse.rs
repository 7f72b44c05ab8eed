//! A Dockerfile's text as instructions. All that is not supported is refused here, before any step has run.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::{caches, words::split};
use crate::{error, limits, text::decode};

/// Each instruction, with the flags that it takes.
const KNOWN: [(&str, &[&str]); 17] = [
    ("ADD", &["chown", "chmod", "link"]),
    ("ARG", &[]),
    ("CMD", &[]),
    ("COPY", &["from", "chown", "chmod", "link"]),
    ("ENTRYPOINT", &[]),
    ("ENV", &[]),
    ("EXPOSE", &[]),
    ("FROM", &["platform"]),
    ("HEALTHCHECK", &["interval", "timeout", "start-period", "start-interval", "retries"]),
    ("LABEL", &[]),
    ("MAINTAINER", &[]),
    ("RUN", &["mount", "network"]),
    ("SHELL", &[]),
    ("STOPSIGNAL", &[]),
    ("USER", &[]),
    ("VOLUME", &[]),
    ("WORKDIR", &[]),
];

#[derive(Debug, PartialEq)]
pub struct Dockerfile {
    pub escape: char,
    pub instructions: Vec<Instruction>,
}

#[derive(Debug, PartialEq)]
pub struct Instruction {
    pub line: usize,
    /// In capitals.
    pub name: String,
    pub flags: BTreeMap<String, String>,
    /// The value of each `--mount`.
    pub mounts: Vec<String>,
    /// What follows the flags, with its lines joined.
    pub text: String,
    pub documents: Vec<HereDocument>,
}

#[derive(Debug, PartialEq)]
pub struct HereDocument {
    pub name: String,
    /// Its name was not quoted.
    pub expands: bool,
    pub body: String,
}

/// The words of an instruction in JSON form.
pub fn json(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

/// Splits off the first word.
pub fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(first, rest)| (first, rest.trim_start()))
}

pub fn parse(bytes: &[u8]) -> Result<Dockerfile> {
    let text = decode(bytes);
    let mut directives = text.lines().map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    let escape = match directives.find(|(key, _)| key.trim().eq_ignore_ascii_case("escape")).map(|it| it.1.trim()) {
        None | Some("\\") => '\\',
        Some("`") => '`',
        Some(other) => bail!(error::invalid(format!("the Dockerfile's escape is {other:?}, and not \\ or `"))),
    };
    let is_blank = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    let (mut lines, mut instructions, mut marks) = ((1..).zip(text.lines()), Vec::new(), 0);
    while let Some((number, mut line)) = lines.find(|(_, line)| !is_blank(line)) {
        let mut joined = String::new();
        while let Some(start) = line.trim_end().strip_suffix(escape) {
            joined += start;
            line = lines.find(|(_, line)| !is_blank(line)).map_or("", |(_, line)| line);
        }
        joined += line;
        marks += joined.matches("<<").count();
        if marks > limits::INSTRUCTIONS {
            let most = limits::INSTRUCTIONS;
            bail!(error::invalid(format!("line {number} of the Dockerfile: the most is {most} here-documents")));
        }
        let instruction = Instruction::read(number, joined.trim(), escape, &mut lines).and_then(|it| {
            let started = instructions.iter().any(|earlier: &Instruction| earlier.name == "FROM");
            ensure!(started || ["FROM", "ARG"].contains(&&*it.name), "{} comes before the first FROM", it.name);
            ensure!(instructions.len() < limits::INSTRUCTIONS, "the most is {} instructions", limits::INSTRUCTIONS);
            Ok(it)
        });
        instructions
            .push(instruction.map_err(|error| error::invalid(format!("line {number} of the Dockerfile: {error}")))?);
    }
    if instructions.iter().all(|instruction| instruction.name != "FROM") {
        bail!(error::invalid("the Dockerfile has no FROM"));
    }
    Ok(Dockerfile { escape, instructions })
}

impl Instruction {
    fn read<'a>(
        line: usize,
        joined: &str,
        escape: char,
        lines: &mut (impl Iterator<Item = (usize, &'a str)> + Clone),
    ) -> Result<Self> {
        ensure!(!joined.contains(['\u{fffd}', '\0']), "it is not UTF-8 text");
        let (name, mut text) = first_word(joined);
        let name = name.to_ascii_uppercase();
        let known = KNOWN.iter().find(|(known, _)| *known == name);
        let (_, allowed) = known.with_context(|| format!("the instruction {name} is not supported"))?;
        let (mut flags, mut mounts) = (BTreeMap::new(), Vec::new());
        while let Some(rest) = text.strip_prefix("--").filter(|_| !allowed.is_empty()) {
            let flag;
            (flag, text) = first_word(rest);
            let (key, value) = flag.split_once('=').unwrap_or((flag, ""));
            let is_supported = match key {
                "mount" => caches::is_supported(value),
                "network" => ["none", "default"].contains(&value),
                _ => true,
            };
            ensure!(allowed.contains(&key) && is_supported, "{name} --{flag} is not supported");
            match key {
                "mount" => mounts.push(value.to_owned()),
                _ => drop(flags.insert(key.to_owned(), value.to_owned())),
            }
        }
        ensure!(!text.is_empty(), "{name} needs an argument");
        let mut instruction = Self { line, name, flags, mounts, text: text.into(), documents: Vec::new() };
        if ["RUN", "COPY", "ADD"].contains(&&*instruction.name) && json(text).is_none() {
            instruction.read_documents(escape, lines)?;
        }
        instruction.check(escape).map(|()| instruction)
    }

    fn read_documents<'a>(
        &mut self,
        escape: char,
        lines: &mut (impl Iterator<Item = (usize, &'a str)> + Clone),
    ) -> Result<()> {
        let words = split(&self.text, escape);
        for (word, next) in words.iter().zip(words.iter().skip(1).map(String::as_str).chain([""])) {
            let Some(rest) = word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<") else {
                continue;
            };
            let (indented, attached) = rest.strip_prefix('-').map_or((false, rest), |rest| (true, rest));
            let written = if attached.is_empty() { next } else { attached };
            let name = written.replace(['"', '\'', escape], "");
            let plain = |line: &'a str| if indented { line.trim_start_matches('\t') } else { line };
            let length = lines.clone().position(|(_, line)| plain(line).trim_end() == name);
            // As in `$((1 << 2))` and `<<<word`.
            if name.is_empty() || name.contains('<') || attached.is_empty() && length.is_none() {
                continue;
            }
            let length = length.with_context(|| format!("its here-document has no line {name} to end it"))?;
            let body = lines.by_ref().take(length).map(|(_, line)| format!("{}\n", plain(line))).collect();
            lines.next();
            self.documents.push(HereDocument { expands: name == written, name, body });
        }
        Ok(())
    }

    fn check(&self, escape: char) -> Result<()> {
        let words = json(&self.text).unwrap_or_else(|| split(&self.text, escape));
        match (&*self.name, &words[..]) {
            ("FROM", [_]) => {}
            ("FROM", [_, keyword, _]) if keyword.eq_ignore_ascii_case("as") => {}
            ("FROM", _) => bail!("FROM takes an image, and then at most AS and a name"),
            ("COPY" | "ADD", [] | [_]) => bail!("{} takes one or more sources, and a destination", self.name),
            ("ADD", _) if words.iter().any(|word| word.contains("://") || word.starts_with("git@")) => {
                bail!("ADD from a URL is not supported; fetch it with RUN")
            }
            ("RUN", []) => bail!("RUN needs a program"),
            ("SHELL", _) => ensure!(json(&self.text).is_some_and(|it| !it.is_empty()), "SHELL takes a JSON array"),
            ("ENV", [only]) => ensure!(only.contains('='), "ENV takes NAME=VALUE"),
            _ => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "# syntax=docker/dockerfile:1\nARG V=1\nFROM base:$V AS one\nRUN a \\\n  # why\n\n  && b # kept\n\
        COPY --chown=u --link <<-'A' <<B /d/\n\t$x\n\tA\n# text\nB\nRUN cat << EOF >f && echo $((1 << 2)) <<<x\nFROM\nEOF\nCMD [\"c\"]\n";

    #[test]
    fn lines_are_joined_and_here_documents_are_kept_apart() {
        let parsed = parse(PLAIN.as_bytes()).unwrap().instructions;
        let brief: Vec<_> = parsed.iter().map(|it| (it.line, &*it.name, it.flags.len(), it.documents.len())).collect();
        assert_eq!(
            brief,
            [
                (2, "ARG", 0, 0),
                (3, "FROM", 0, 0),
                (4, "RUN", 0, 0),
                (8, "COPY", 2, 2),
                (13, "RUN", 0, 1),
                (16, "CMD", 0, 0)
            ]
        );
        assert_eq!(parsed[2].text, "a   && b # kept");
        let documents: Vec<_> = parsed[3].documents.iter().map(|it| (&*it.name, it.expands, &*it.body)).collect();
        assert_eq!(documents, [("A", false, "$x\n"), ("B", true, "# text\n")]);
        assert_eq!(parse(b"# escape=`\nFROM a\nRUN b\\ `\nc").unwrap().instructions[1].text, "b\\ c");
    }

    #[test]
    fn a_dockerfile_reads_the_same_however_it_was_saved() {
        let crlf = PLAIN.replace('\n', "\r\n");
        for saved in [
            format!("\u{feff}{crlf}").into_bytes(),
            format!("\u{feff}{crlf}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            PLAIN.replace('\n', "\r").into(),
            PLAIN.replace("RUN ", "  run\t").replace("a \\\n", "a \\  \n").trim_end().into(),
            [PLAIN.as_bytes(), b"# caf\xe9\n"].concat(),
        ] {
            assert_eq!(parse(&saved).unwrap(), parse(PLAIN.as_bytes()).unwrap());
        }
    }

    #[test]
    fn what_is_not_supported_is_refused_by_name_and_line() {
        let most = "USER a\n".repeat(limits::INSTRUCTIONS - 1);
        assert!(parse(format!("FROM a\n{most}").as_bytes()).is_ok());
        for (text, words) in [
            ("\nonbuild RUN x", "line 3 of the Dockerfile: the instruction ONBUILD is not supported"),
            ("RUN --mount=type=secret,id=a x", "line 2 of the Dockerfile: RUN --mount=type=secret,id=a is not"),
            ("RUN --mount=type=cache,target=/a --mount=target=/b x", "RUN --mount=target=/b is not"),
            ("RUN --mount=type=cache,target=/a,from=b x", "from=b is not"),
            ("COPY --parents a b", "COPY --parents is not"),
            ("ADD https://a.test/b /", "ADD from a URL"),
            ("RUN <<EOF\nx", "no line EOF"),
            (&format!("RUN {}", "<< a ".repeat(1001)), "1000 here-documents"),
            ("COPY a", "a destination"),
            ("WORKDIR", "needs an argument"),
            (&format!("{most}USER b"), "line 1001 of the Dockerfile: the most is 1000"),
        ] {
            let error = parse(format!("FROM a\n{text}").as_bytes()).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
        assert!(parse(b"RUN x").unwrap_err().to_string().contains("before the first FROM"));
        assert!(parse(b"# nothing").unwrap_err().to_string().contains("no FROM"));
    }
}
