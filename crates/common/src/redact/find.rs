//! Finds what looks like a credential in shell commands, code and other text. In doubt it finds too much.

use std::ops::Range;

use super::HIDDEN;

/// Stands before each argument of a command. No value reaches past it.
pub const NEXT_ARGUMENT: char = '\0';
const QUOTES: [char; 3] = ['"', '\'', '`'];
const JWT_START: &str = "eyJ";
/// How our tokens start, and those of common services.
const TOKEN_STARTS: &str = "sandtree_ e2b_ sk- sk_ rk_ ghp_ gho_ ghr_ ghs_ ghu_ github_pat_ glpat- xox hf_ npm_ pypi- gsk_ \
    xai- AIza AKIA ASIA";
/// A word that starts so is only a name unless it has this many letters and digits in a row.
const SHORTEST_TOKEN: usize = 16;
/// The value of a variable, an option, a header or a key is a credential if its name ends in one of these.
const TELLING: &str = "auth authorization cookie credential credentials key pass passphrase passwd password pwd secret \
    signature token";
/// Programs, each with the letters of its short options that take a credential.
const SHORT_OPTIONS: [(&str, &str); 9] = [
    ("curl", "ubUE"),
    ("login", "p"),
    ("mariadb", "p"),
    ("mongosh", "p"),
    ("mysql", "p"),
    ("mysqladmin", "p"),
    ("mysqldump", "p"),
    ("redis-cli", "a"),
    ("sshpass", "p"),
];
const CURL_OPTIONS: [&str; 2] = ["--user", "--proxy-user"];

fn is_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-' | '.')
}

fn is_telling(word: &str) -> bool {
    let word = word.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '_');
    let ends_in = |end: &str| word.len().checked_sub(end.len()).is_some_and(|at| word[at..].eq_ignore_ascii_case(end));
    TELLING.split(' ').any(ends_in)
}

fn is_variable(word: &str) -> bool {
    word.starts_with(|letter: char| letter.is_ascii_uppercase() || letter == '_')
        && word.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
}

/// The length of the token or the preview URL's label that `text`, which is the end of a word, starts with.
fn token_len(text: &str) -> Option<usize> {
    let first = text.split('.').next()?;
    if !first.split(['-', '_']).any(|run| run.len() >= SHORTEST_TOKEN) {
        None
    } else if text.starts_with(JWT_START) {
        Some(text.len())
    } else {
        let is_token = TOKEN_STARTS.split(' ').any(|start| first.starts_with(start));
        (is_token || is_preview_ticket(first)).then_some(first.len())
    }
}

/// The length of the string in quotes that `text` starts with. One that is never closed takes all of `text`.
fn string_len(text: &str) -> Option<usize> {
    let mark = ["\"\"\"", "'''", "\\\"", "\\'", "\"", "'", "`"].into_iter().find(|mark| text.starts_with(mark))?;
    let mut letters = text.char_indices().skip(mark.len());
    while let Some((at, letter)) = letters.next() {
        if text[at..].starts_with(mark) {
            return Some(at + mark.len());
        } else if letter == '\\' {
            letters.next();
        }
    }
    Some(text.len())
}

/// The length of the value that `text` starts with: up to a space, or with `has_spaces` up to the end of the line.
/// Strings and brackets in it are taken whole. A quote or a bracket that was opened before it ends it.
fn value_len(text: &str, has_spaces: bool) -> usize {
    // What is hidden already may have been a string, and must not grow when it is read again.
    let has_spaces = has_spaces && string_len(text).is_none() && !text.starts_with(HIDDEN);
    let (mut at, mut depth) = (0, 0_usize);
    while let Some(letter) = text[at..].chars().next() {
        let after = &text[at + letter.len_utf8()..];
        let is_last = after.chars().next().is_none_or(|next| next.is_whitespace() || ",;)]}".contains(next));
        let is_inside = at > 0 && !text[..at].ends_with(' ');
        let ends = match letter {
            '\n' => true,
            ',' | ';' | ')' | ']' | '}' => is_last && is_inside && !has_spaces,
            _ if QUOTES.contains(&letter) => is_last && is_inside,
            _ => letter.is_whitespace() && !has_spaces,
        };
        if ends && depth == 0 {
            break;
        }
        match letter {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        let escaped = after.chars().next().filter(|_| letter == '\\').map_or(0, char::len_utf8);
        at += string_len(&text[at..]).unwrap_or(letter.len_utf8() + escaped);
    }
    at
}

/// The user and password that `address`, which follows a URL's `://`, starts with.
fn login(address: &str) -> Option<&str> {
    let authority = address.split(|letter: char| letter == '/' || letter.is_whitespace()).next()?;
    // The text may have been cut before the `@`.
    let is_password = |(_, rest): (&str, &str)| {
        rest.contains(char::is_alphabetic) && !rest.contains(['$', '{', ']', '?']) && !rest.contains(QUOTES)
    };
    let is_cut = authority.len() == address.len() && authority.split_once(':').is_some_and(is_password);
    authority.rsplit_once('@').map(|(login, _)| login).or(is_cut.then_some(authority))
}

/// One argument of a command, or else the whole text.
struct Piece<'a> {
    text: &'a str,
    /// No space ends the value of a name that it starts with, as in `env 'A=two words'`.
    is_one_word: bool,
    next: Option<&'a str>,
}

impl<'a> Piece<'a> {
    /// The credential that is given to `word`, which `rest` follows.
    fn assigned(&self, word: &str, rest: &'a str) -> Option<&'a str> {
        let is_first = self.is_one_word && word.len() + rest.len() == self.text.len();
        if let Some(address) = rest.strip_prefix("://") {
            return login(address);
        }
        if let Some(value) = rest.strip_prefix('=').filter(|value| is_variable(word) && !value.starts_with(' ')) {
            return Some(if is_first { value } else { &value[..value_len(value, false)] });
        }
        if word == "KEY-----" {
            return rest.split("-----END").next();
        }
        if !is_telling(word) {
            return None;
        }
        let unquoted = rest.trim_start_matches(['\\', '"', '\'']);
        let unquoted = unquoted.strip_prefix(']').filter(|_| unquoted.len() < rest.len()).unwrap_or(unquoted);
        let spaced = unquoted.trim_start_matches([' ', '\t']);
        let mark = ["==", "::", ":=", "=>", "<-", "=", ":"].into_iter().find(|mark| spaced.starts_with(mark))?;
        let (tight, value) = (&spaced[mark.len()..], spaced[mark.len()..].trim_start_matches([' ', '\t']));
        match mark {
            "==" | "::" => None,
            "=" if is_first && rest.starts_with('=') => Some(tight),
            _ => Some(&value[..value_len(value, mark == ":" || value.len() < tight.len())]),
        }
    }

    /// The argument that comes after `rest` starts: in a shell's line, in a list in code, or in the next piece.
    fn following(&self, rest: &'a str) -> Option<&'a str> {
        let listed = rest.strip_prefix(QUOTES).and_then(|rest| rest.strip_prefix(','));
        match listed.or_else(|| rest.strip_prefix(' ')).map(str::trim_start) {
            Some(value) => Some(&value[..value_len(value, false)]),
            None => self.next.filter(|_| rest.is_empty()),
        }
    }

    /// The credential that the option `word` of `program` takes. `from_word` is the text from that word on.
    fn taken(&self, (program, letters): (&str, &str), word: &str, from_word: &'a str) -> Option<&'a str> {
        let rest = &from_word[word.len()..];
        if program == "curl" && CURL_OPTIONS.contains(&word) {
            return rest.strip_prefix('=').map(|value| &value[..value_len(value, false)]).or(self.following(rest));
        }
        let short = word.strip_prefix('-').filter(|short| !short.starts_with('-'))?;
        let takes = |letter| letters.contains(letter);
        match &from_word[word.len().min(2)..] {
            // It is the only option or the last of several, as in `curl -su USER:PASSWORD`.
            _ if short.ends_with(takes) && (short.len() == 1 || !short.starts_with(takes)) => {
                self.following(rest).or(Some(&rest[..value_len(rest, false)]))
            }
            value => short.starts_with(takes).then(|| &value[..value_len(value, false)]),
        }
    }
}

/// Where the credentials in `text` are, in the order of their starts. They may overlap.
pub fn credentials(text: &str) -> Vec<Range<usize>> {
    let (mut found, mut pieces) = (Vec::new(), text.split(NEXT_ARGUMENT).peekable());
    let (mut before, mut program, mut sets) = (None::<&str>, None, false);
    while let Some(text) = pieces.next() {
        let takes_script = |option: &str| option.starts_with('-') && !option.starts_with("--") && option.ends_with('c');
        let is_one_word = before.is_some_and(|before| !takes_script(before));
        let (piece, mut rest) = (Piece { text, is_one_word, next: pieces.peek().copied() }, text);
        while let Some(start) = rest.find(is_word) {
            if rest[..start].contains([';', '|']) || rest[..start].contains("&&") {
                (program, sets) = (None, false);
            }
            let (from_word, word) =
                (&rest[start..], rest[start..].split(|letter| !is_word(letter)).next().unwrap_or(""));
            rest = &from_word[word.len()..];

            let ends = [word].into_iter().chain(word.match_indices('.').map(|(at, _)| &word[at + 1..]));
            found.extend(ends.filter_map(|end| Some(&end[..token_len(end)?])));
            found.extend(piece.assigned(word, rest));
            found.extend(program.and_then(|program| piece.taken(program, word, from_word)));
            // As in `--token X`, `aws configure set NAME X` and `setdefault("NAME", "X")`.
            let is_name = word.starts_with('-') || sets || rest.starts_with(QUOTES);
            if word.eq_ignore_ascii_case("bearer") || (is_name && is_telling(word)) {
                found.extend(piece.following(rest));
            }
            program = SHORT_OPTIONS.into_iter().find(|(name, _)| *name == word).or(program);
            sets |= word == "set";
        }
        before = Some(text);
    }
    let place = |part: &str| {
        let start = part.as_ptr().addr() - text.as_ptr().addr();
        start..start + part.len()
    };
    let mut found: Vec<_> = found.into_iter().filter(|part| !part.is_empty()).map(place).collect();
    found.sort_unstable_by_key(|range| range.start);
    found
}

/// The signed part of a preview URL: a port, a sandbox's id, an expiry and a signature.
fn is_preview_ticket(word: &str) -> bool {
    matches!(word.split('-').collect::<Vec<_>>()[..], [port, _, _, signature] if port.parse::<u16>().is_ok() && signature.len() == 30)
}
