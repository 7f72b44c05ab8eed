//! The repository and the project, each as an archive that every side unpacks.

use std::{
    fs::{self, File},
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use rand::distr::{Alphanumeric, SampleString};

use super::program::Run;
use crate::{Options, host::Scratch};

const STAND_IN_COMMAND: &str = "python3 -m compileall -q . && python3 -m unittest -q";

pub struct Input {
    pub archive: PathBuf,
    /// For a row's name.
    pub name: &'static str,
}

pub struct Inputs {
    pub repository: Input,
    /// Without those in `.git`.
    pub repository_files: u32,
    pub project: Input,
    pub project_command: String,
}

impl Inputs {
    /// The options' folders are relative to `started_in`.
    pub fn pack(options: &Options, started_in: &Path) -> Result<Self> {
        let folder = |given: &Option<PathBuf>, stand_in: &str, generate: &dyn Fn(&Path) -> Result<()>| match given {
            Some(given) => anyhow::Ok(started_in.join(given)),
            None => {
                let folder = Path::new(Scratch::TMPFS).join(stand_in);
                generate(&folder).map(|()| folder)
            }
        };
        let files = options.scale(30_000, 1000);
        let repository = folder(&options.repository, "repository", &|folder| generate_repository(folder, files))?;
        let project = folder(&options.project, "project", &generate_project)?;
        let name = |given: &Option<PathBuf>, real, stand_in| if given.is_some() { real } else { stand_in };
        Ok(Self {
            repository_files: count_files(&repository)
                .with_context(|| format!("can't read {}", repository.display()))?,
            repository: pack(&repository, name(&options.repository, "repository", "generated repository"))?,
            project: pack(&project, name(&options.project, "project", "generated project"))?,
            project_command: options.project_command.clone().unwrap_or_else(|| STAND_IN_COMMAND.into()),
        })
    }
}

fn pack(folder: &Path, name: &'static str) -> Result<Input> {
    let archive = path::absolute(format!("{}/{name}.tar", Scratch::TMPFS))?;
    Command::new("tar").args(["--hard-dereference", "-cf"]).arg(&archive).arg("-C").arg(folder).arg(".").run()?;
    Ok(Input { archive, name })
}

impl Input {
    /// A command that unpacks the archive on its standard input into `folder`, and that input.
    pub fn unpack<'a>(&self, folder: &'a str) -> Result<([&'a str; 4], File)> {
        Ok((["sh", "-c", r#"mkdir "$0" && tar --no-same-owner -xC "$0""#, folder], File::open(&self.archive)?))
    }
}

fn count_files(folder: &Path) -> Result<u32> {
    fs::read_dir(folder)?.try_fold(0, |count, entry| {
        let entry = entry?;
        Ok(match entry.file_type()?.is_dir() {
            true if entry.file_name() == ".git" => count,
            true => count + count_files(&entry.path())?,
            false => count + 1,
        })
    })
}

/// Files of up to 20 KiB, ten to a folder.
fn generate_repository(root: &Path, files: u32) -> Result<()> {
    for file in 0..files {
        let folder = root.join(format!("{}/{}", file / 500, file / 10));
        fs::create_dir_all(&folder)?;
        let text = Alphanumeric.sample_string(&mut rand::rng(), rand::random_range(0..20 << 10));
        fs::write(folder.join(format!("{file}.txt")), text)?;
    }
    Ok(())
}

fn generate_project(root: &Path) -> Result<()> {
    fs::create_dir(root)?;
    for module in 0..200 {
        let test = format!(
            "import unittest\n\n\nclass Test(unittest.TestCase):\n    def test_sum(self):\n        \
             self.assertEqual(sum(range({module}000 + 1)), {module}000 * ({module}000 + 1) // 2)\n"
        );
        fs::write(root.join(format!("test_{module}.py")), test)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_counted_in_every_folder_but_git_s() {
        let root = tempfile::tempdir().unwrap();
        generate_repository(root.path(), 25).unwrap();
        generate_repository(&root.path().join(".git"), 3).unwrap();
        assert_eq!(count_files(root.path()).unwrap(), 25);
    }
}
