//! `sandtree exec` on a real pseudo-terminal, which `script` provides.

use std::{
    io::{Read, Write},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    time::Instant,
};

use sandtree_client::CommandOptions;
use sandtree_tests::{TIME_LIMIT, TestBox, eventually};

use crate::{commands::sleepers, files::local_sh};

pub struct Terminal {
    script: Child,
    screen: Receiver<Vec<u8>>,
    unread: String,
    device: String,
}

impl Terminal {
    /// Runs `sandtree` with these words on a terminal of 33 rows and 99 columns.
    pub fn run(words: &str) -> Self {
        let line = format!("stty rows 33 cols 99; tty; exec \"$SANDTREE_BIN\" {words}");
        let mut command = Command::new("script");
        command.args(["--quiet", "--return", "--command", &line, "/dev/null"]);
        command.env("SHELL", "/bin/sh").env("TERM", "vt100").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut script = command.spawn().unwrap();
        let (mut output, (sender, screen)) = (script.stdout.take().unwrap(), mpsc::channel());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                let _ = sender.send(buffer[..count].to_vec());
            }
        });
        let mut terminal = Self { script, screen, unread: String::new(), device: String::new() };
        terminal.device = terminal.expect("\r\n");
        terminal
    }

    pub fn press(&mut self, keys: &str) {
        self.script.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, and gives what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let deadline = Instant::now() + TIME_LIMIT;
        loop {
            if let Some((before, after)) = self.unread.clone().split_once(text) {
                self.unread = after.into();
                return before.into();
            }
            match self.screen.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(bytes) => self.unread += &String::from_utf8_lossy(&bytes),
                Err(error) => panic!("no {text:?} in {:?}: {error}", self.unread),
            }
        }
    }

    pub async fn exit_code(&mut self) -> i32 {
        eventually(true, async || self.script.try_wait().unwrap().is_some()).await;
        self.script.wait().unwrap().code().unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.script.kill();
        let _ = self.script.wait();
    }
}

#[tokio::test]
async fn an_interactive_shell_has_the_size_the_keys_and_the_exit_code_of_a_local_one() {
    let sandbox = TestBox::new().await;
    let mut terminal = Terminal::run(&format!("exec -it {} --env PS1=ready: -- bash --norc", sandbox.id()));
    terminal.expect("ready:");
    terminal.press("echo $TERM $(stty size) $(stat -c %U $(tty))\r");
    terminal.expect("vt100 33 99 user\r\n");

    terminal.press("sh -c 'trap \"stty size\" WINCH; echo wait\"\"ing; while :; do sleep 0.2; done'\r");
    terminal.expect("waiting");
    local_sh(Path::new("/"), &format!("stty -F {} rows 44 cols 120", terminal.device));
    terminal.expect("44 120\r\n");
    terminal.press("\x03");
    terminal.expect("ready:");
    terminal.press("echo status $?; sleep 1000\r");
    terminal.expect("status 130");

    eventually("1000".into(), async || sleepers(&sandbox).await).await;
    terminal.press("\x1a");
    terminal.expect("Stopped");
    terminal.press("exec sh -c 'exit 42'\r");
    assert_eq!(terminal.exit_code().await, 42);
}

#[tokio::test]
async fn ctrl_c_ends_a_plain_exec_and_its_whole_tree_after_its_last_words() {
    let sandbox = TestBox::new().await;
    let script = "trap 'echo last words' INT; setsid sleep 1000 & sleep 1001; sleep 1002";
    sandbox.files().write("stubborn", script).await.unwrap();
    let mut terminal = Terminal::run(&format!("exec {} -- bash stubborn", sandbox.id()));
    eventually("1000 1001".into(), async || sleepers(&sandbox).await).await;
    terminal.press("\x03");
    assert_eq!(terminal.exit_code().await, 130);
    assert_eq!(sleepers(&sandbox).await, "");
    // From the log, since a slow machine may not get them to the screen within the grace period.
    let id = sandbox.commands().await.unwrap().into_iter().find(|it| it.spec.as_ref().unwrap().argv[1] == "stubborn");
    assert_eq!(id.unwrap().stdout_bytes, "last words\n".len() as u64);

    // Here the main process dies of the signal at once.
    let mut terminal = Terminal::run(&format!("exec {} -- sh -c 'setsid sleep 1000 & exec sleep 1001'", sandbox.id()));
    eventually("1000 1001".into(), async || sleepers(&sandbox).await).await;
    terminal.press("\x03");
    assert_eq!(terminal.exit_code().await, 130);
    eventually(String::new(), async || sleepers(&sandbox).await).await;
}

#[tokio::test]
async fn a_terminal_joins_the_streams_delivers_its_last_byte_and_takes_an_end_of_file() {
    let sandbox = TestBox::new().await;
    let on_terminal = |script| CommandOptions::shell(script).terminal(24, 80).timeout(TIME_LIMIT);
    let result = sandbox.run(on_terminal("seq 20000; echo end >&2")).await.unwrap();
    assert!(result.stdout.text() == (crate::commands::numbers(20_000) + "end\n").replace('\n', "\r\n"));
    assert_eq!(result.stderr.bytes, b"");

    let (command, events) = sandbox.stream(on_terminal("wc -c")).await.unwrap();
    command.write_input("half a line").await.unwrap();
    command.close_input().await.unwrap();
    assert_eq!(events.collect().await.unwrap().stdout.text(), "half a line11\r\n");
}
