//! Which template and which files go with each language.

use std::path::Path;

use anyhow::{Context, Result};

#[derive(Debug, PartialEq)]
pub struct Language {
    pub name: &'static str,
    pub template: &'static str,
    /// The usual one first.
    pub extensions: &'static [&'static str],
}

const fn language(name: &'static str, template: &'static str, extensions: &'static [&'static str]) -> Language {
    Language { name, template, extensions }
}

static ALL: [Language; 10] = [
    language("python", "python", &["py"]),
    language("javascript", "node", &["js", "mjs", "cjs"]),
    language("typescript", "node", &["ts", "mts", "cts"]),
    language("bash", "python", &["sh", "bash"]),
    language("sql", "python", &["sql"]),
    language("go", "go", &["go"]),
    language("rust", "rust", &["rs"]),
    language("java", "java", &["java"]),
    language("cpp", "cpp", &["cpp", "cc", "cxx"]),
    language("sql", "postgres", &["pgsql"]),
];

pub fn named(name: &str) -> Result<&'static Language, String> {
    let found = ALL.iter().find(|language| language.name == name);
    found.ok_or_else(|| format!("the languages are {}", sandtree_client::proto::LANGUAGES.join(", ")))
}

pub fn of_file(file: &Path) -> Result<&'static Language> {
    let extension = file.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    ALL.iter().find(|language| language.extensions.contains(&&*extension)).with_context(|| {
        let known = ALL.iter().map(|language| format!(".{}", language.extensions[0])).collect::<Vec<_>>().join(" ");
        format!("{} ends in none of {known}; name its language with --language", file.display())
    })
}

#[cfg(test)]
mod tests {
    use sandtree_client::proto::{LANGUAGES, RECIPES};

    use super::*;

    #[test]
    fn every_language_has_a_recipe_and_an_extension_picks_it() {
        assert!(LANGUAGES.iter().all(|name| RECIPES.contains(&named(name).unwrap().template)));
        let picked =
            ["a.PY", "dir.x/b.test.ts", "c.pgsql", "d.sql"].map(|file| of_file(file.as_ref()).unwrap().template);
        assert_eq!(picked, ["python", "node", "postgres", "python"]);
        assert!(of_file("Makefile".as_ref()).unwrap_err().to_string().contains("--language"));
    }
}
