use super::*;

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let text = "# mine\n[host]\nengine = \"native\"\nport = 8000\n[emulated]\ndisk_gib = 9\n";
    let plain = Configuration::parse(text.as_bytes()).unwrap();
    assert_eq!((plain.host.engine, plain.host.port), (EngineChoice::Native, Some(8000)));
    assert_eq!(plain.emulated, EmulatedSettings { disk_gib: 9, ..Default::default() });
    assert_eq!(Configuration::parse(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()).unwrap(), plain);
}

#[test]
fn an_error_names_the_line_the_key_and_the_rule() {
    for (text, start, rule) in [
        ("[host]\r\n\r\nprot = 1\r\n", "line 3, `prot = 1`", "expected one of `engine`, `listen`"),
        ("[host]\nlisten = \"::1:80:\"", "line 2, `listen = \"::1:80:\"`", "IP address"),
        ("[host]\nname = \"https://a\"", "line 2, `name = \"https://a\"`", "no scheme"),
        ("\u{feff}[host]\nport = 70000", "line 2, `port = 70000`", "from 1 to 65535"),
        ("[emulated]\nmemory_mib = \"6G\"", "line 2, `memory_mib = \"6G\"`", "from 1024"),
        ("[host]\nengine = \"kvm\"", "line 2, `engine = \"kvm\"`", "`auto`, `native`, `container`, `emulated`"),
        ("[hosts]", "line 1, `[hosts]`", "unknown field"),
        ("[host]\nport = 1\nport = 2", "line 3, `port = 2`", "duplicate"),
    ] {
        let error = Configuration::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with(start) && error.contains(rule), "{error}");
    }
    assert!(Configuration::parse(b"\xff\xfe[\0").unwrap_err().to_string().contains("UTF-8"));
}

#[test]
fn a_configuration_past_its_limit_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "#".repeat(1 << 20)).unwrap();
    Configuration::load(file.path()).unwrap();
    file.as_file().set_len(MAX_BYTES + 1).unwrap();
    assert!(format!("{:#}", Configuration::load(file.path()).unwrap_err()).contains("larger than 1 MiB"));
}

#[test]
fn the_emulated_hosts_size_is_refused_just_past_its_range() {
    for (key, least, most) in [("memory_mib", 1024, 524_288), ("disk_gib", 2, 8192)] {
        let accepted = |value| Configuration::parse(format!("[emulated]\n{key} = {value}").as_bytes()).is_ok();
        assert_eq!([least - 1, least, most, most + 1].map(accepted), [false, true, true, false], "{key}");
    }
}

#[test]
fn paths_are_relative_to_the_file_and_the_file_is_optional() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("config.toml");
    assert_eq!(Configuration::load(&file).unwrap().host.kernel, None);
    fs::write(&file, "[host]\nkernel = 'mine/vmlinux'").unwrap();
    assert_eq!(Configuration::load(&file).unwrap().host.kernel, Some(folder.path().join("mine/vmlinux")));
}

fn load(text: &str) -> Result<Configuration> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.toml"), text).unwrap();
    Configuration::of(&Home::at(folder.path()).unwrap())
}

#[test]
fn the_shipped_configuration_shows_every_default() {
    let shipped = include_str!("../../../../packaging/config.toml");
    assert_eq!(load(shipped).unwrap(), load("").unwrap());

    // Settings are commented out with no space after the mark, and prose and examples have one.
    let all: Vec<_> = shipped.lines().map(|line| line.strip_prefix('#').unwrap_or(line)).collect();
    let all = all.into_iter().filter(|line| !line.starts_with(' ')).collect::<Vec<_>>().join("\n");
    let (config, defaults) = (load(&all).unwrap(), Configuration::default());
    assert_eq!((&config.daemon, config.emulated), (&defaults.daemon, defaults.emulated));
    assert_eq!(config.gateway, sandtree_gateway::Settings { port: 7421.try_into().ok(), ..defaults.gateway });
    assert_eq!(config.agent, sandtree_agent::Settings { port: 7422.try_into().ok(), ..defaults.agent });
    let shown: toml::Table = all.parse().unwrap();
    assert_shows(shown.get("daemon"), &toml::Value::try_from(defaults.daemon).unwrap(), "daemon");
}

fn assert_shows(shown: Option<&toml::Value>, default: &toml::Value, path: &str) {
    let Some(table) = default.as_table() else {
        return assert!(shown.is_some(), "packaging/config.toml lacks {path}");
    };
    for (key, value) in table {
        assert_shows(shown.and_then(|shown| shown.get(key)), value, &format!("{path}.{key}"));
    }
}

#[test]
fn settings_that_would_stop_the_daemon_are_refused_before_it_starts() {
    let jwt = "[daemon.jwt]\nissuer = 'i'\naudience = 'a'\n";
    for (text, words) in [
        ("[host]\nlisten = '0.0.0.0'", "without TLS"),
        ("[daemon.tls]\ncertificate = 'absent.pem'\nkey = 'absent.pem'", "absent.pem, which the configuration"),
        ("[daemon.tls]\ncertificate = 'config.toml'\nkey = 'config.toml'", "config.toml holds no certificate"),
        ("[daemon.tls]\ncertificate = 1", "must be the path of a file"),
        (jwt, "either `keys` or `keys_url`"),
        (&format!("{jwt}keys_url = 'http://issuer.invalid/'"), "must start with https://"),
        ("[daemon.images.registries.'https://a.test']", "must name a host"),
        ("[daemon.images.registries.'a.test']\nusername = 'u'", "both `username` and `password_file`"),
        ("[daemon.images.registries.'a.test']\nmirrors = ['b.test']", "must start with https://"),
        ("[gateway]\nlisten = '0.0.0.0'", "without TLS"),
        ("[agent]\nlisten = '0.0.0.0'", "without TLS"),
        ("[[agent.models]]\nname = 'm'\nkey = 'k'", "unknown field `key`"),
        ("[gateway]\nport = 0", "line 2"),
        ("[gateway.e2b]\ndomain = '*.a.test'", "must be a host name"),
        ("[gateway.e2b]\nnetwork = ''", "expected none, open"),
        ("[daemon]\nfirst_uid = 5", "first_uid is 5"),
        ("[daemon]\nspare_jails = 257", "the most is 256"),
        ("[daemon.admission]\novercommit = nan", "0.01 to 1000"),
        ("[daemon.quota]\nrequests_per_second = 0", "line 2"),
        ("[daemon.quota.tenants.Acme]", "is not a tenant"),
    ] {
        let error = format!("{:#}", load(text).unwrap_err());
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn an_error_in_the_daemons_table_names_key_and_line() {
    let error = format!("{:#}", load("[daemon]\n\nmax_sandboxes = -1").unwrap_err());
    assert!(error.contains("config.toml: line 3, `max_sandboxes = -1`"), "{error}");
}
