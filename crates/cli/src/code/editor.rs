//! The prompt's line editor: history, highlighting, and when a cell is whole.

use std::borrow::Cow;

use rustyline::{
    completion::Completer,
    highlight::{CmdKind, Highlighter},
    hint::Hinter,
    history::FileHistory,
    validate::{ValidationContext, ValidationResult, Validator},
};
use synoptic::TokOpt;

use super::languages::Language;

pub type Editor = rustyline::Editor<Syntax, FileHistory>;

pub struct Syntax(pub &'static Language);

impl Syntax {
    /// The text in pieces, each with its kind, or with none.
    fn tokens(&self, text: &str) -> Vec<(String, String)> {
        // A tab of width 1 becomes one space, so the pieces have the text's lengths.
        let Some(mut lexer) = synoptic::from_extension(self.0.extensions[0], 1) else {
            return vec![(text.into(), String::new())];
        };
        let lines: Vec<_> = text.split('\n').map(String::from).collect();
        lexer.run(&lines);
        let piece = |token| match token {
            TokOpt::Some(text, kind) => (text, kind),
            TokOpt::None(text) => (text, String::new()),
        };
        let pieces =
            |(number, line): (usize, &String)| lexer.line(number, line).into_iter().map(piece).collect::<Vec<_>>();
        lines.iter().enumerate().map(pieces).collect::<Vec<_>>().join(&("\n".to_owned(), String::new()))
    }

    /// An empty line twice over ends any cell, should this guess wrongly.
    pub fn is_complete(&self, text: &str) -> bool {
        if text.trim().is_empty() || text.starts_with(':') || text.ends_with("\n\n") {
            return true;
        }
        let is_text = |kind: &str| ["string", "comment", "character"].contains(&kind);
        let blank = |(piece, kind): (String, String)| {
            if is_text(&kind) { if kind == "comment" { String::new() } else { "_".into() } } else { piece }
        };
        let code: String = self.tokens(text).into_iter().map(blank).collect();
        let words = |wanted: &[&str]| code.split([' ', '\n', ';']).filter(|word| wanted.contains(word)).count();
        let open =
            code.matches(['(', '[', '{']).count() > code.matches([')', ']', '}']).count() || text.ends_with('\\');
        !open
            && match self.0.name {
                "python" => {
                    let has_block = code.lines().any(|line| {
                        line.trim_end().ends_with(':') || line.starts_with(['@']) || line.starts_with("%%")
                    });
                    ["\"\"\"", "'''"].iter().all(|quotes| text.matches(quotes).count() % 2 == 0)
                        && (!has_block || text.ends_with('\n'))
                }
                "bash" => words(&["if", "for", "while", "until", "case"]) <= words(&["fi", "done", "esac"]),
                "sql" => code.trim_end().ends_with(';') || text.ends_with('\n'),
                "javascript" | "typescript" => text.matches('`').count().is_multiple_of(2),
                _ => code.contains("main") && code.trim_end().ends_with('}'),
            }
    }
}

impl Highlighter for Syntax {
    fn highlight<'l>(&self, line: &'l str, _: usize) -> Cow<'l, str> {
        if line.starts_with(':') || line.contains('\t') {
            return line.into();
        }
        let paint = |(text, kind): (String, String)| {
            let colour = match kind.as_str() {
                "keyword" => "35",
                "string" | "character" => "32",
                "digit" | "boolean" => "33",
                "function" | "macro" => "34",
                "type" | "struct" => "36",
                "comment" => "2",
                _ => return text,
            };
            format!("\x1b[{colour}m{text}\x1b[0m")
        };
        self.tokens(line).into_iter().map(paint).collect()
    }

    fn highlight_char(&self, _: &str, _: usize, kind: CmdKind) -> bool {
        kind != CmdKind::MoveCursor
    }
}

impl Validator for Syntax {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        Ok(if self.is_complete(context.input()) { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

impl Completer for Syntax {
    type Candidate = String;
}

impl Hinter for Syntax {
    type Hint = String;
}

impl rustyline::Helper for Syntax {}

#[cfg(test)]
mod tests {
    use super::{super::languages::named, *};

    #[test]
    fn a_cell_goes_on_until_it_is_whole() {
        for (language, unfinished, rest) in [
            ("python", "f(')', # )", "\n1)"),
            ("python", "for a in b:\n  c", "\n"),
            ("python", "a = '''b", "\nc'''"),
            ("python", "((", "\n\n"),
            ("bash", "for a in b; do echo 'done'", "\ndone"),
            ("sql", "select ';'", ";"),
            ("javascript", "if (a) {", "\n}"),
            ("go", "package main", "\nfunc main() {}"),
        ] {
            let syntax = Syntax(named(language).unwrap());
            assert!(
                !syntax.is_complete(unfinished) && syntax.is_complete(&format!("{unfinished}{rest}")),
                "{unfinished}"
            );
        }
    }

    #[test]
    fn highlighting_adds_colours_and_changes_no_text() {
        let (syntax, code) = (Syntax(named("python").unwrap()), "if é == '漢':\n\n  x = 1 # no\n");
        assert!(syntax.highlight(code, 0).starts_with("\x1b[35mif\x1b[0m"));
        assert_eq!(syntax.tokens(code).into_iter().map(|(text, _)| text).collect::<String>(), code);
    }
}
