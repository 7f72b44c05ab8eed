//! E2B runs commands in a login shell, and `/etc/profile` sets `PATH` afresh on most systems. This puts back a `PATH`
//! that the template, the sandbox or the command has set.

use std::collections::BTreeMap;

/// The variable that carries [`restore_path`]'s script into the shell, which keeps it out of a command's text.
const SCRIPT: &str = "SANDTREE_AFTER_LOGIN";
const RUN_SCRIPT: &str = r#"eval "${SANDTREE_AFTER_LOGIN-}"; "#;
const SYSTEM_FOLDERS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/games:/usr/games";

/// One line of shell that puts `path` in the place of the system's folders. Other folders that the login has added, such
/// as `~/.local/bin`, stay before or after it.
pub fn restore_path(path: &str) -> String {
    let path = path.replace('\'', r"'\''");
    format!(
        "_given='{path}' _rest=$PATH: PATH=; _once=:$_given; while [ -n \"$_rest\" ]; do \
         case :$_given:{SYSTEM_FOLDERS}: in *:\"${{_rest%%:*}}\":*) PATH=$PATH$_once _once=;; \
         *) PATH=$PATH:${{_rest%%:*}};; esac; _rest=${{_rest#*:}}; done; \
         PATH=$PATH$_once; export PATH=\"${{PATH#:}}\"; unset _given _rest _once {SCRIPT}"
    )
}

/// The two ways in which E2B's clients start a login shell.
#[derive(Clone, Copy)]
pub enum Login {
    Command,
    Terminal,
}

impl Login {
    pub fn of(program: &str, arguments: &[String]) -> Option<Self> {
        let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
        match (super::files::base_name(program), &arguments[..]) {
            ("bash" | "sh", ["-l", "-c", _] | ["-lc", _]) => Some(Self::Command),
            ("bash", ["-i", "-l"]) => Some(Self::Terminal),
            _ => None,
        }
    }

    /// Has the shell restore `path` after its login: before its command, or before its first prompt.
    pub fn keep_path(self, path: &str, arguments: &mut [String], env: &mut BTreeMap<String, String>) {
        env.insert(SCRIPT.into(), restore_path(path));
        match (self, arguments) {
            (Self::Command, [.., command]) => command.insert_str(0, RUN_SCRIPT),
            _ => env.entry("PROMPT_COMMAND".into()).or_default().insert_str(0, RUN_SCRIPT),
        }
    }
}

/// An argument as the client gave it.
pub fn as_given(argument: &str) -> &str {
    argument.strip_prefix(RUN_SCRIPT).unwrap_or(argument)
}

/// Whether [`Login::keep_path`] added this variable.
pub fn is_added(name: &str, value: &str) -> bool {
    name == SCRIPT || value == RUN_SCRIPT
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_given_path_replaces_the_systems_folders_and_keeps_what_the_login_added() {
        for (after_login, given, wanted) in [
            ("/usr/local/bin:/usr/bin:/bin:/usr/games", "/it's $a *:/bin", "/it's $a *:/bin"),
            ("/home/bin:/usr/bin:/bin:/snap/bin", "/venv:/bin", "/home/bin:/venv:/bin:/snap/bin"),
            ("/home/bin:/venv:/bin", "/venv:/bin", "/home/bin:/venv:/bin"),
            ("/nix", "/venv", "/nix:/venv"),
        ] {
            for shell in ["/bin/sh", "/bin/bash"] {
                let mut arguments = ["-l", "-c", r#"printf %s "$PATH$SANDTREE_AFTER_LOGIN""#].map(String::from);
                let mut env = BTreeMap::from([("PATH".into(), after_login.into())]);
                Login::of(shell, &arguments).unwrap().keep_path(given, &mut arguments, &mut env);
                let output = Command::new(shell).args(&arguments[1..]).envs(env).output().unwrap();
                assert_eq!(String::from_utf8_lossy(&output.stdout), wanted, "{shell}: {output:?}");
            }
        }
    }
}
