use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn line(argv: &[&str]) -> String {
    command_line(&argv.iter().map(ToString::to_string).collect::<Vec<_>>(), DETAIL_BYTES)
}

fn stored(line: &str) -> String {
    stored_line(line, DETAIL_BYTES)
}

/// Each text, and what is recorded of it.
const CREDENTIALS: [(&str, &str); 31] = [
    ("echo sandtree_a1a1a1a1a1a1a1a1a1a1; ls", "echo ***; ls"),
    ("x sb-1.sandtree_a1a1a1a1a1a1a1a1a1a1 f('sk-proj-a1a1a1a1a1a1a1a1a1a1')", "x sb-1.*** f('***')"),
    ("x eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhIn0.c2lnbmF0dXJl y", "x *** y"),
    ("get 80-0123456789abcdef-6b2e51f0-3f9c0a7e5d21b84c6f0e19a2d7b35c.localhost/a", "get ***.localhost/a"),
    ("DATABASE=hunter2 make; export A_1='two words' b", "DATABASE=*** make; export A_1=*** b"),
    (r#"A=x'y z' B=a\ b C="a\" b" D=$(echo a b) make"#, "A=*** B=*** C=*** D=*** make"),
    ("curl -H 'Authorization: Basic aGk=' -H \"x-api-key:k\"", "curl -H 'Authorization: ***' -H \"x-api-key:***\""),
    ("curl 'a.test?token=t' -H 'Cookie: a=1; b=2'", "curl 'a.test?token=***' -H 'Cookie: ***'"),
    ("git clone https://me:p@ss@example.test/a@b", "git clone https://***@example.test/a@b"),
    ("git clone https://me:cut-her", "git clone https://***"),
    ("get /a?x=1&api_key=k --password p --token=t", "get /a?x=1&api_key=*** --password *** --token=***"),
    ("curl -u a:b x; curl -sSu 'a:b c' x; curl -ua:b x", "curl -u *** x; curl -sSu *** x; curl -u*** x"),
    ("curl --user a:b --proxy-user=a:b x | sort -u a", "curl --user *** --proxy-user=*** x | sort -u a"),
    ("mysql -uroot -pstop db && mkdir -p a", "mysql -uroot -p*** db && mkdir -p a"),
    ("mysql -p'a b' db; sshpass -p a ssh b", "mysql -p*** db; sshpass -p *** ssh b"),
    ("docker login -u me -p a x; redis-cli -a b", "docker login -u me -p *** x; redis-cli -a ***"),
    ("aws configure set aws_secret_access_key a", "aws configure set aws_secret_access_key ***"),
    (r#"{"secret": "it's", "a": 1}"#, r#"{"secret": ***, "a": 1}"#),
    (r#"post "{\"password\": \"a b\", \"c\": 1}""#, r#"post "{\"password\": ***, \"c\": 1}""#),
    ("api_key = \"a b\"\nprint(1)", "api_key = ***\nprint(1)"),
    ("import os\nAPI_KEY_2: str = 'a b'\nn = 1", "import os\nAPI_KEY_2: ***\nn = 1"),
    ("os.environ['DB_PASS'] = r'a b'", "os.environ['DB_PASS'] = ***"),
    ("os.environ.setdefault('TOKEN', 'a b')", "os.environ.setdefault('TOKEN', ***)"),
    ("get(url, auth=('me', 'a b'), n=1)", "get(url, auth=***, n=1)"),
    ("Client(api_key=\"a\")", "Client(api_key=***)"),
    ("run(['curl', '-u', 'a:b', url])", "run(['curl', '-u', ***, url])"),
    ("const apiKey = `a b`; token := \"c\"; pwd <- 'd'", "const apiKey = ***; token := ***; pwd <- ***"),
    ("secret = \"\"\"a\nb\"\"\"\nx", "secret = ***\nx"),
    ("[db]\npassword = two words\nport = 1", "[db]\npassword = ***\nport = 1"),
    ("token = 'cut in the mid", "token = ***"),
    ("-----BEGIN PRIVATE KEY-----\nabc\n-----END", "-----BEGIN PRIVATE KEY-----***-----END"),
];

#[test]
fn what_looks_like_a_credential_is_hidden() {
    assert_eq!(CREDENTIALS.map(|(given, _)| detail(given)), CREDENTIALS.map(|(_, recorded)| recorded));
    assert_eq!(line(&["env", "A=two words", "x", "--api-key", "k l", "y"]), "env A=*** x --api-key *** y");
    assert_eq!(line(&["/bin/curl", "-u", "a:b c", "x"]), "/bin/curl -u *** x");
    assert_eq!(line(&["sh", "-c", "A=1 make it"]), "sh -c 'A=*** make it'");
}

#[test]
fn a_stored_line_loses_what_a_new_one_would_and_no_more() {
    for (given, recorded) in CREDENTIALS {
        let [old, new] = [given, recorded].map(|script| quoted(&["sh", "-c", script].map(String::from)));
        assert_eq!([line(&["sh", "-c", given]), stored(&old), stored(&new)], [&*new; 3]);
    }
    assert_eq!(stored("sh -c 'echo cut..."), "sh -c 'echo cut...");
    assert_eq!(stored(r"sh -c 'A='\''cut in th..."), "sh -c A=***");
}

#[test]
fn ordinary_commands_are_recorded_as_typed() {
    assert_eq!(line(&["dd", "if=/dev/zero", "", "it's", "*.py"]), r"dd if=/dev/zero '' 'it'\''s' '*.py'");
    for text in [
        "pip --index-url=https://example.test/a",
        "docker run -u 1000:1000 -p 80:80 x",
        "curl -fsSL -o out http://localhost:8000",
        "for key in d:\n    if key == 1: d[key] = f(max_tokens=9)",
        "N = 10; hf_hub_download_all_the_things(token::new())",
    ] {
        assert_eq!(detail(text), text);
    }
}

#[test]
fn text_just_past_its_limit_is_cut_and_shows_it() {
    for (bound, limit) in [(name as fn(&str) -> String, NAME_BYTES), (detail, DETAIL_BYTES)] {
        assert_eq!(bound(&"x".repeat(limit)), "x".repeat(limit));
        assert_eq!(bound(&"x".repeat(limit + 1)), "x".repeat(limit - 3) + "...");
    }
    let straddling = format!("{} sandtree_{}", "x".repeat(DETAIL_BYTES - 20), "a".repeat(40));
    assert!(detail(&straddling).ends_with(" ***"));
    // Each argument counts with one byte more.
    let is_cut = |bytes| arguments(&["x".repeat(bytes)])[0].ends_with(CUT);
    assert_eq!([ARGUMENTS_BYTES - 1, ARGUMENTS_BYTES].map(is_cut), [false, true]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_is_bounded(pieces in prop::collection::vec(
        prop::sample::select(&[
            "é", "A", "=", "key", ":", "//", "@", " ", "'", "\"", "-", "bearer", "\n", "eyJ", "\\", "(", ",", "curl", "u", ".",
        ][..]),
        0..1000,
    )) {
        let text = pieces.concat();
        prop_assert!(name(&text).len() <= NAME_BYTES);
        prop_assert!(line(&[&text, &text]).len() <= DETAIL_BYTES);
        let argv = [text.clone(), text];
        prop_assert_eq!(unquoted(&quoted(&argv)), argv);
    }
}
