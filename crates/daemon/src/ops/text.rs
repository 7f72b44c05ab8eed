//! Bounds the text that is recorded, and takes out what looks like a credential.
//!
//! Nothing here is ever given an environment, input, output, a header or an error's message. But people also type
//! credentials into commands, and into the wrong field.

const NAME_BYTES: usize = 300;
const DETAIL_BYTES: usize = 1024;
const HIDDEN: &str = "***";
const CUT: &str = "...";
/// How our tokens start, and JWTs.
const TOKEN_STARTS: [&str; 2] = ["sandtree_", "eyJ"];
/// Anything shorter that starts so is a name.
const SHORTEST_TOKEN: usize = 32;
/// The value of an option, a header or a key is hidden if its name ends in one of these.
const TELLING: [&str; 8] = ["auth", "authorization", "cookie", "key", "passwd", "password", "secret", "token"];

fn cut(mut text: String, limit: usize) -> String {
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit - CUT.len()));
        text.push_str(CUT);
    }
    text
}

fn is_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-' | '.')
}

fn is_telling(word: &str) -> bool {
    let ends_in = |end: &&str| word.len().checked_sub(end.len()).is_some_and(|at| word[at..].eq_ignore_ascii_case(end));
    TELLING.iter().any(ends_in)
}

fn is_variable(word: &str) -> bool {
    word.starts_with(|letter: char| letter.is_ascii_uppercase() || letter == '_')
        && word.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
}

/// Whether the word after this one is a credential.
fn announces(word: &str) -> bool {
    word.eq_ignore_ascii_case("bearer") || (word.starts_with("--") && is_telling(word))
}

/// The length of the value that `text` starts with: to its closing quote, or else to a space.
fn value_len(text: &str) -> usize {
    match text.chars().next() {
        Some(quote @ ('"' | '\'')) => text[1..].find(quote).map_or(text.len(), |end| end + 2),
        _ => text.find(char::is_whitespace).unwrap_or(text.len()),
    }
}

/// Where in `rest`, which follows `word`, a credential starts and ends. `whole` says that the text is one argument
/// that starts with `word`, so that no space ends its value.
fn credential(word: &str, rest: &str, whole: bool) -> Option<(usize, usize)> {
    let after = |marks: &[char]| rest.len() - rest.trim_start_matches(marks).len();
    if let Some(address) = rest.strip_prefix("://") {
        let authority = address.split(|letter: char| letter == '/' || letter.is_whitespace()).next()?;
        Some((3, 3 + authority.rfind('@')?))
    } else if rest.starts_with('=') && (is_variable(word) || is_telling(word)) {
        Some((1, if whole { rest.len() } else { 1 + value_len(&rest[1..]) }))
    } else if is_telling(word) && rest.trim_start_matches(['"', '\'']).starts_with(':') {
        let start = after(&['"', '\'', ':', ' ']);
        Some((start, rest[start..].find(['"', '\'', '\n']).map_or(rest.len(), |end| start + end)))
    } else if rest.starts_with(' ') && announces(word) {
        let start = after(&[' ']);
        Some((start, start + value_len(&rest[start..])))
    } else {
        None
    }
}

fn scrubbed(text: &str, limit: usize, is_argument: bool) -> String {
    // The work is bounded too. What is read past the limit lets a credential that straddles it be recognised.
    let read = &text[..text.floor_char_boundary(4 * limit)];
    let (mut rest, mut clean) = (read, String::with_capacity(read.len().min(limit)));
    while let Some(start) = rest.find(is_word).filter(|_| clean.len() <= limit) {
        let is_first = start == 0 && clean.is_empty();
        clean.push_str(&rest[..start]);
        let word;
        (word, rest) =
            rest[start..].split_at(rest[start..].find(|letter| !is_word(letter)).unwrap_or(rest.len() - start));
        let is_token = word.len() >= SHORTEST_TOKEN && TOKEN_STARTS.iter().any(|start| word.starts_with(start));
        clean.push_str(if is_token { HIDDEN } else { word });
        if let Some((start, end)) = credential(word, rest, is_argument && is_first).filter(|(start, end)| start < end) {
            clean.extend([&rest[..start], HIDDEN]);
            rest = &rest[end..];
        }
    }
    clean.push_str(rest);
    if read.len() < text.len() {
        clean.push_str(CUT);
    }
    cut(clean, limit)
}

pub fn name(text: &str) -> String {
    scrubbed(text, NAME_BYTES, false)
}

pub fn detail(text: &str) -> String {
    scrubbed(text, DETAIL_BYTES, false)
}

/// The arguments, quoted as for a shell.
pub fn command_line(argv: &[String]) -> String {
    let (mut line, mut before) = (String::new(), "");
    for argument in argv {
        if line.len() > DETAIL_BYTES {
            break;
        }
        // A script that starts with an assignment goes on after it.
        let is_script = before.starts_with('-') && !before.starts_with("--") && before.ends_with('c');
        let is_credential = before.chars().all(is_word) && announces(before);
        let clean = if is_credential { HIDDEN.into() } else { scrubbed(argument, DETAIL_BYTES, !is_script) };
        line.push_str(if line.is_empty() { "" } else { " " });
        if !clean.is_empty() && clean.chars().all(|letter| is_word(letter) || "/=:,+@%*".contains(letter)) {
            line.push_str(&clean);
        } else {
            line.extend(["'", &clean.replace('\'', r"'\''"), "'"]);
        }
        before = argument;
    }
    cut(line, DETAIL_BYTES)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn line(argv: &[&str]) -> String {
        command_line(&argv.iter().map(ToString::to_string).collect::<Vec<_>>())
    }

    #[test]
    fn what_looks_like_a_credential_is_hidden() {
        let token = format!("{}{}", TOKEN_STARTS[0], "a1".repeat(20));
        for (given, recorded) in [
            (&*format!("echo {token}; ls"), "echo ***; ls"),
            ("x eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhIn0.c2lnbmF0dXJl y", "x *** y"),
            ("DATABASE=hunter2 make; export A_1='two words' b", "DATABASE=*** make; export A_1=*** b"),
            (
                "curl -H 'Authorization: Basic aGk=' -H \"x-api-key:k\"",
                "curl -H 'Authorization: ***' -H \"x-api-key:***\"",
            ),
            ("git clone https://me:p@ss@example.test/a@b", "git clone https://***@example.test/a@b"),
            ("get /a?x=1&api_key=k --password p --token=t", "get /a?x=1&api_key=*** --password *** --token=***"),
            (r#"{"secret": "s", "a": 1}"#, r#"{"secret": "***", "a": 1}"#),
        ] {
            assert_eq!(detail(given), recorded);
        }
        assert_eq!(line(&["env", "A=two words", "x", "--api-key", "k", "y"]), "env A=*** x --api-key *** y");
        assert_eq!(line(&["sh", "-c", "A=1 make it"]), "sh -c 'A=*** make it'");
    }

    #[test]
    fn ordinary_commands_are_recorded_as_typed() {
        assert_eq!(line(&["dd", "if=/dev/zero", "", "it's"]), r"dd if=/dev/zero '' 'it'\''s'");
        assert_eq!(line(&["pip", "--index-url=https://example.test/a"]), "pip --index-url=https://example.test/a");
    }

    #[test]
    fn text_just_past_its_limit_is_cut_and_shows_it() {
        for (bound, limit) in [(name as fn(&str) -> String, NAME_BYTES), (detail, DETAIL_BYTES)] {
            assert_eq!(bound(&"x".repeat(limit)), "x".repeat(limit));
            assert_eq!(bound(&"x".repeat(limit + 1)), "x".repeat(limit - 3) + "...");
        }
        let straddling = format!("{} {}{}", "x".repeat(DETAIL_BYTES - 20), TOKEN_STARTS[0], "a".repeat(40));
        assert!(detail(&straddling).ends_with(" ***"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_text_is_bounded(pieces in prop::collection::vec(
            prop::sample::select(&["é", "A", "=", "key", ":", "//", "@", " ", "'", "\"", "--", "bearer", "\n", "eyJ"][..]),
            0..3000,
        )) {
            let text = pieces.concat();
            prop_assert!(name(&text).len() <= NAME_BYTES);
            prop_assert!(line(&[&text, &text]).len() <= DETAIL_BYTES);
        }
    }
}
