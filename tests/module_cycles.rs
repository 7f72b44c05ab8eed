//! No crate has a cycle between its top-level modules. What `lib.rs` or `main.rs` itself defines counts as one more
//! module, and a name that it re-exports counts as part of the module that it comes from. Test code is left out.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

const ROOT: &str = "(root)";
type Names = BTreeSet<String>;

fn read(file: &Path) -> TokenStream {
    fs::read_to_string(file).unwrap().parse().unwrap()
}

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
}

/// Splits after each `;` and each block, and drops the pieces that only tests compile.
fn items(tokens: TokenStream) -> Vec<Vec<TokenTree>> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut items = vec![Vec::new()];
    for (at, token) in tokens.iter().enumerate() {
        items.last_mut().unwrap().push(token.clone());
        let block = matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace);
        if is(Some(token), ";") || block && !is(tokens.get(at + 1), ";") {
            items.push(Vec::new());
        }
    }
    let only_for_tests = ["[cfg(test)]", "[cfg(any(test,fuzzing))]"];
    items.retain(|item| !item.iter().any(|token| only_for_tests.contains(&&*token.to_string().replace(' ', ""))));
    items
}

/// The name and the contents of the module that this item declares.
fn module(item: &[TokenTree], folder: &Path) -> Option<(String, TokenStream)> {
    let [.., keyword, name, body] = item else { return None };
    is(Some(keyword), "mod").then(|| {
        let file = folder.join(format!("{name}.rs"));
        let tokens = match body {
            TokenTree::Group(inline) => inline.stream(),
            _ if file.exists() => read(&file),
            _ => read(&file.with_extension("").join("mod.rs")),
        };
        (name.to_string(), tokens)
    })
}

/// Collects the names that code `depth` modules down takes from the crate's root.
fn taken_from_root(tokens: TokenStream, folder: &Path, depth: usize, names: &mut Names) {
    for item in items(tokens) {
        if let Some((name, tokens)) = module(&item, folder) {
            taken_from_root(tokens, &folder.join(name), depth + 1, names);
            continue;
        }
        for (at, token) in item.iter().enumerate() {
            let step = |word, n: usize| is(item.get(at + 3 * n), word) && is(item.get(at + 3 * n + 1), ":");
            let steps = if step("crate", 0) { Some(1) } else { (0..depth).all(|n| step("super", n)).then_some(depth) };
            match (token, steps.and_then(|steps| item.get(at + 3 * steps))) {
                (TokenTree::Group(group), _) => taken_from_root(group.stream(), folder, depth, names),
                (_, Some(TokenTree::Group(list))) => {
                    let list: Vec<_> = list.stream().into_iter().collect();
                    let paths = list.split(|token| is(Some(token), ","));
                    names.extend(paths.filter_map(|path| Some(path.first()?.to_string())));
                }
                (_, name) => names.extend(name.map(ToString::to_string)),
            }
        }
    }
}

fn words(tokens: impl IntoIterator<Item = TokenTree>) -> Vec<String> {
    let nested = tokens.into_iter().flat_map(|token| match token {
        TokenTree::Group(group) => words(group.stream()),
        TokenTree::Ident(word) => vec![word.to_string()],
        _ => Vec::new(),
    });
    nested.collect()
}

/// For each top-level module, the others that it uses.
fn dependencies(root: &Path) -> BTreeMap<String, Names> {
    let folder = root.parent().unwrap();
    let (mut uses, mut imports) = (BTreeMap::from([(ROOT.to_owned(), Names::new())]), Vec::new());
    for item in items(read(root)) {
        if let Some((name, tokens)) = module(&item, folder) {
            taken_from_root(tokens, &folder.join(&name), 1, uses.entry(name).or_default());
        } else if let Some(at) = item.iter().position(|token| is(Some(token), "use")) {
            imports.push(words(item[at..].to_vec()));
        } else {
            uses.get_mut(ROOT).unwrap().extend(words(item));
        }
    }
    let owner = |name: &String| match imports.iter().find(|import| import.contains(name)) {
        _ if uses.contains_key(name) => Some(name.clone()),
        Some(import) => import[..import.iter().position(|word| word == name)?]
            .iter()
            .rfind(|word| uses.contains_key(*word))
            .cloned(),
        None => Some(ROOT.to_owned()),
    };
    let others = |user: &String, names: &Names| names.iter().filter_map(owner).filter(|used| used != user).collect();
    uses.iter().map(|(user, names)| (user.clone(), others(user, names))).collect()
}

/// The dependencies that lie on a cycle.
fn cycles(root: &Path) -> Vec<String> {
    let graph = dependencies(root);
    let reaches = |from: &String, to: &String| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            next.extend(graph[module].iter().filter(|used| seen.insert(*used)));
        }
        seen.contains(to)
    };
    let edges = graph.iter().flat_map(|(user, used)| used.iter().map(move |used| (user, used)));
    edges.filter(|(user, used)| reaches(used, user)).map(|(user, used)| format!("{user} -> {used}")).collect()
}

#[test]
fn no_crate_has_a_cycle_between_its_top_level_modules() {
    let crates = fs::read_dir(PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("../crates")).unwrap();
    let roots =
        crates.flat_map(|entry| ["src/lib.rs", "src/main.rs"].map(|root| entry.as_ref().unwrap().path().join(root)));
    let roots: Vec<_> = roots.filter(|root| root.exists()).collect();
    assert!(roots.len() > 10);
    let found = roots.iter().map(|root| (root, cycles(root).join(", "))).filter(|(_, edges)| !edges.is_empty());
    let found: Vec<_> = found.map(|(root, edges)| format!("{}: {edges}", root.display())).collect();
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn a_cycle_is_found_however_its_names_are_spelt() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("lib.rs");
    for (inside_b, edges) in [
        ("use crate::a::A;", 2),
        ("use crate::{other::X, A};", 2),
        ("mod inner { fn f() { super::super::a::f() } }", 2),
        ("mod inner { use super::a; }", 0),
        ("#[cfg(test)] mod tests { use crate::A; }", 0),
    ] {
        fs::write(&root, format!("pub use a::A; mod a {{ use crate::b::B; }} mod b {{ {inside_b} }}")).unwrap();
        assert_eq!(cycles(&root).len(), edges, "{inside_b}");
    }
}
