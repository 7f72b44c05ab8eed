//! The workload's processes, from `/proc`.

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
};

use prost::Message;
use sandtree_proto::guest::v1::{container, survey::Process};

use crate::sys::{pids, read_start};

const MAX_COMMAND_LINE_BYTES: u64 = 4096;
const PF_KTHREAD: u64 = 0x0020_0000;

pub fn list(output: &mut impl Write) -> io::Result<()> {
    // A container's process has a new start time after each restore.
    let is_container = Path::new(container::PROGRAMS).exists();
    for mut process in pids()?.filter(|&pid| pid != std::process::id()).filter_map(describe) {
        if is_container {
            process.start_time = 0;
        }
        output.write_all(&process.encode_length_delimited_to_vec())?;
    }
    Ok(())
}

fn describe(pid: u32) -> Option<Process> {
    let read = |name| read_start(&File::open(format!("/proc/{pid}/{name}")).ok()?, MAX_COMMAND_LINE_BYTES).ok();
    let stat = read("stat")?;
    // A process chooses its name, brackets and spaces included.
    let (start, end) = (stat.iter().position(|&byte| byte == b'(')?, stat.iter().rposition(|&byte| byte == b')')?);
    let fields: Vec<_> = str::from_utf8(&stat[end + 1..]).ok()?.split_ascii_whitespace().collect();
    // As proc_pid_stat(5) numbers them.
    let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
    // One whose first thread has ended looks like a zombie too.
    let has_ended = *fields.first()? == "Z" && number(20)? <= 1;
    if has_ended || number(9)? & PF_KTHREAD != 0 {
        return None;
    }
    let mut command_line = read("cmdline").unwrap_or_default();
    command_line.pop_if(|byte| *byte == 0);
    if command_line.is_empty() {
        command_line = stat.get(start + 1..end)?.to_vec();
    }
    Some(Process { pid, start_time: number(22)?, stack_address: number(28)?, command_line: command_line.into() })
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_process_is_described_whatever_it_calls_itself() {
        let script = "printf 'a) Z (b' > /proc/$$/comm; echo; read _";
        let mut shell = Command::new("sh");
        shell.args(["-c", script, "", "x y"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = shell.spawn().unwrap();
        io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        let process = describe(child.id()).unwrap();
        assert_eq!(process.command_line, format!("sh\0-c\0{script}\0\0x y"));
        assert!(process.start_time > 0 && process.stack_address > 0);
        // The agents of other tests may reap it first.
        let _ = child.wait();
        assert_eq!(describe(child.id()), None);
    }
}
