//! Reads a Compose file with one service. What would change the service's behaviour is honoured, or refused by name.
//!
//! Files of variables often hold secrets, so the caller sends only those that a first reading shows to be needed.

mod env_file;
mod section;
mod service;
mod variables;
mod yaml;

use anyhow::{Context, Result, ensure};
use sandtree_client::proto::{ComposeFile, ComposeResult, ComposeService};
use section::Section;
use variables::{Values, Variables};

use crate::{error, limits, text};

pub fn read(file: &ComposeFile) -> Result<ComposeResult> {
    read_with_dotenv(file).map_err(|error| error::invalid(format!("{error:#}")))
}

fn read_with_dotenv(file: &ComposeFile) -> Result<ComposeResult> {
    ensure!(file.content.len() <= limits::COMPOSE_BYTES, "it is larger than {} MiB", limits::COMPOSE_BYTES >> 20);
    let text = text::decode(&file.content);
    ensure!(!text.contains('\u{fffd}'), "it is not UTF-8 or UTF-16 text");
    let document = yaml::parse(&text).context("it is not valid YAML")?;
    let dotenv = file.dotenv.as_deref().unwrap_or_default();
    let mut values = env_file::read(".env", dotenv, &mut Variables::new(file.variables.clone()))?;
    values.extend(file.variables.clone());
    // Each has a limit of its own.
    let (variables, mut for_env_files) = (Variables::new(values.clone()), Variables::new(values));
    let result = read_service(file, Section::new(document, "", &variables)?, &mut for_env_files);
    if file.dotenv.is_none() && (variables.missed.get() || for_env_files.missed.get()) {
        return Ok(ComposeResult { needs_dotenv: true, ..Default::default() });
    }
    result
}

fn read_service(file: &ComposeFile, mut top: Section, for_env_files: &mut Variables) -> Result<ComposeResult> {
    if file.name_only {
        let service = ComposeService { name: service::only_name(&top.section("services")?)?, ..Default::default() };
        return Ok(ComposeResult { service: Some(service), ..Default::default() });
    }
    let (mut service, paths) = service::read(top, file.image_is_optional)?;
    let needed_env_files: Vec<_> = paths.iter().filter(|path| !file.env_files.contains_key(*path)).cloned().collect();
    if !needed_env_files.is_empty() {
        return Ok(ComposeResult { needed_env_files, ..Default::default() });
    }
    let mut env = Values::new();
    for path in &paths {
        env.extend(env_file::read(path, &file.env_files[path], for_env_files)?);
    }
    let defaults = service.defaults.get_or_insert_default();
    env.append(&mut defaults.env);
    defaults.env = env;
    Ok(ComposeResult { service: Some(service), ..Default::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(content: &str) -> ComposeFile {
        ComposeFile { content: content.to_owned().into(), ..Default::default() }
    }

    fn refusal(content: &str) -> String {
        read(&ComposeFile { dotenv: Some("".into()), ..file(content) })
            .err()
            .map(|it| it.to_string())
            .unwrap_or_default()
    }

    #[test]
    fn a_file_of_variables_is_asked_for_only_if_it_is_needed() {
        let mut request = file("services: {a: {image: $IMAGE, env_file: app.env}}");
        assert!(read(&request).unwrap().needs_dotenv);
        request.variables.insert("IMAGE".into(), "a".into());
        let expected = ComposeResult { needed_env_files: vec!["app.env".into()], ..Default::default() };
        assert_eq!(read(&request).unwrap(), expected);
        request.env_files.insert("app.env".into(), "A=$B".into());
        assert!(read(&request).unwrap().needs_dotenv);
        request.dotenv = Some("B=b".into());
        assert_eq!(read(&request).unwrap().service.unwrap().defaults.unwrap().env["A"], "b");
    }

    #[test]
    fn a_list_may_close_at_its_keys_indentation_and_a_command_has_no_comments() {
        let content = "services:\n  a:\n    image: a\n    entrypoint: [\n      b\n    ]\n    command: 'c #d'\n";
        let service = read(&file(content)).unwrap().service.unwrap();
        assert_eq!([service.entrypoint, service.command].map(|it| it.unwrap().argv.join("|")), ["b", "c|#d"]);
    }

    #[test]
    fn a_compose_file_past_its_limits_is_refused() {
        let service = |keys: String| format!("services: {{a: {{image: a, {keys}}}}}\n");
        let aliases = |count| (1..count).map(|n| format!("x-{n}: &a{n} [*a{}]\n", n - 1)).collect::<String>();
        let cases: [(&dyn Fn(usize) -> String, _, _); 5] = [
            (&|count| format!("{}x-0: &a0 a\n{}", service("".into()), aliases(count)), 99, "nested over 100 deep"),
            (&|count| service(format!("user: '{}{}'", "${A-".repeat(count), "}".repeat(count))), 100, "over 100 deep"),
            (&|count| service(format!("env_file: [{}]", "a,".repeat(count))), 100, "env_file has over 100"),
            (&|count| service(format!("networks: [{}]", "default,".repeat(count))), 100, "networks has over 100"),
            (&|count| service(format!("? x-{}: a", "a".repeat(count - 2))), 1024, "up to 1024 bytes"),
        ];
        for (content, most, words) in cases {
            assert_eq!(refusal(&content(most)), "");
            assert!(refusal(&content(most + 1)).contains(words), "{words}");
        }
        assert!(refusal(&"#".repeat(limits::COMPOSE_BYTES + 1)).contains("larger than 1 MiB"));
    }
}
