//! Makes a build's step fail when a download that it pipes into another program fails.
//!
//! A pipeline has the exit code of its last command, so `curl URL | sh` succeeds when nothing was fetched. `pipefail` is
//! no cure: not every image's shell has it, and it would also fail `yes | program`.

/// It is one line, so that the shell's messages keep their line numbers. The exit codes that it lets pass say that the
/// reader stopped early, as `head` does.
const PRELUDE: &str = "trap 'echo \"a download into a pipe failed\" >&2; exit 1' USR1; \
    sandtree_download() { \"$@\" && return; set -- \"${1##*/}\" $?; \
    case $1:$2 in curl:23|wget:3|*:141) ;; *) kill -USR1 $$;; esac; return $2; }; ";
const WRAPPER: &str = "sandtree_download ";

/// Rewrites a POSIX shell script so that it ends with exit code 1 when a `curl` or `wget` that writes into a pipe fails.
/// A pipeline that is a condition, or that `||` or `&` follows, is left as it is. So is a script with no such download.
pub fn guard_downloads(script: &str) -> String {
    let commands = commands(script);
    let is_guarded = |index: &usize| {
        let after_pipeline = commands[*index..].iter().map(|command| command.operator).find(|it| *it != "|");
        commands[*index].operator == "|" && !matches!(after_pipeline, Some("||" | "&"))
    };
    let starts: Vec<_> =
        (0..commands.len()).filter(is_guarded).filter_map(|index| commands[index].download_start(script)).collect();
    let (mut guarded, mut copied) = (String::new(), 0);
    let first_command = if script.starts_with("#!") { script.find('\n').map_or(0, |end| end + 1) } else { 0 };
    let prelude = starts.first().map(|_| (first_command, PRELUDE));
    for (at, text) in prelude.into_iter().chain(starts.into_iter().map(|start| (start, WRAPPER))) {
        guarded.extend([&script[copied..at], text]);
        copied = at;
    }
    guarded + &script[copied..]
}

struct Command<'a> {
    start: usize,
    end: usize,
    /// What follows it.
    operator: &'a str,
}

impl Command<'_> {
    /// Where the program's name starts, if it is a download.
    fn download_start(&self, script: &str) -> Option<usize> {
        let words = script[self.start..self.end].split_whitespace().filter(|word| *word != "\\");
        let mut words = words.skip_while(|word| ["then", "else", "do", "{"].contains(word));
        let (program, argument) = (words.next()?, words.next()?);
        let is_download = ["curl", "wget"].contains(&program.rsplit('/').next()?)
            && !program.contains('=')
            && !["--help", "--version"].contains(&argument);
        is_download.then(|| program.as_ptr().addr() - script.as_ptr().addr())
    }
}

/// Splits at the operators that are outside quotes and substitutions. It stops where a here-document's text starts.
fn commands(script: &str) -> Vec<Command<'_>> {
    let (bytes, mut found, mut start, mut at) = (script.as_bytes(), Vec::new(), 0, 0);
    let (mut closers, mut has_document) = (Vec::new(), false);
    while let Some(&byte) = bytes.get(at) {
        let (before, next) = (at.checked_sub(1).map_or(b' ', |it| bytes[it]), bytes.get(at + 1).copied());
        let mut length = 1;
        match (byte, closers.last()) {
            (_, Some(&closer)) if byte == closer => drop(closers.pop()),
            (_, Some(b'\'')) => {}
            (b'\\', _) => length = 2,
            (b'`', _) => closers.push(byte),
            (b'$', _) if matches!(next, Some(b'(' | b'{')) => {
                closers.push(if next == Some(b'(') { b')' } else { b'}' });
                length = 2;
            }
            (_, Some(b'"')) => {}
            (b'"' | b'\'', _) => closers.push(byte),
            (b'(', Some(_)) => closers.push(b')'),
            (_, Some(_)) => {}
            (b'#', _) if before.is_ascii_whitespace() => length = script[at..].find('\n').unwrap_or(script.len()),
            (b'<', _) => has_document |= next == Some(b'<'),
            (b'&' | b'|', _) if matches!(before, b'<' | b'>') => {}
            (b'&' | b'|' | b';' | b'(' | b')' | b'\n', _) => {
                length += usize::from(matches!(byte, b'&' | b'|') && next == Some(byte));
                found.push(Command { start, end: at, operator: &script[at..at + length] });
                start = at + length;
                if byte == b'\n' && has_document {
                    break;
                }
            }
            _ => {}
        }
        at += length;
    }
    found
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt, process};

    use super::*;

    #[test]
    fn a_script_stops_at_a_download_that_fails_into_a_pipe_and_otherwise_runs_as_it_was_written() {
        let folder = tempfile::tempdir().unwrap();
        for program in ["curl", "wget"].map(|name| folder.path().join(name)) {
            fs::write(&program, "#!/bin/sh\necho 'echo fetched'; exit $1").unwrap();
            fs::set_permissions(program, fs::Permissions::from_mode(0o755)).unwrap();
        }
        let path = format!("{}:/usr/bin:/bin", folder.path().display());
        for (script, succeeds, printed) in [
            // Readers of failed downloads print nothing, since Bash may stop the script before it has started them.
            ("wget 4 | sh >/dev/null", false, ""),
            ("curl 3 \"$(echo ')')\" 2>&1 | cat | sh >/dev/null && echo next; echo last", false, ""),
            ("#!/bin/sh\n# it's here\nif true; then \\\n ./curl 6 | cat >/dev/null; fi\necho next", false, ""),
            // The reader must take all: one that ended first could end the download with SIGPIPE, which is no failure.
            ("(cd / && curl 7 2>/dev/null | cat >/dev/null)", false, ""),
            ("curl 0 | sh && echo next", true, "fetched\nnext\n"),
            ("curl 23 | true; wget 3 | true; yes | head -n 1; false | true", true, "y\n"),
            ("curl 6 | false || echo other; if wget 4 | true; then echo yes; fi", true, "other\nyes\n"),
            ("echo 'a; curl 6 | b' \"; wget 6 | c\"", true, "a; curl 6 | b ; wget 6 | c\n"),
            ("cat <<END\ncurl 6 | sh\nEND", true, "curl 6 | sh\n"),
            ("case wget in\ncurl | wget) echo é;; esac", true, "é\n"),
        ] {
            for shell in [&["dash"][..], &["bash"], &["busybox", "sh"]] {
                // BusyBox would run its own `wget`.
                let script = if shell.len() > 1 { script.replace("wget ", "./wget ") } else { script.into() };
                let script = script.replace("case ./wget", "case wget");
                let mut command = process::Command::new(shell[0]);
                command.args(&shell[1..]).args(["-c", &guard_downloads(&script)]).env("PATH", &path);
                let output = command.current_dir(&folder).output().unwrap();
                let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
                let expected = if succeeds { (Some(0), "") } else { (Some(1), "a download into a pipe failed\n") };
                assert_eq!((output.status.code(), &*stderr), expected, "{shell:?}: {script}");
                assert_eq!(stdout.replace("./", ""), printed, "{shell:?}: {script}");
            }
        }
    }
}
