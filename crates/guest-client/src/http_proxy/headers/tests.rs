use std::time::UNIX_EPOCH;

use sandtree_proxy::headers::{filter_request, filter_response};

use super::*;

const LABEL: &str = "8000-box-1-5ec2e75ec2e7";

fn visit(form: UrlForm) -> PreviewRequest {
    PreviewRequest {
        port: 8000.try_into().unwrap(),
        expires: UNIX_EPOCH,
        revoked: Default::default(),
        form,
        label: LABEL.into(),
    }
}

/// Headers as lines, sorted, with `LABEL` standing for the label.
fn changed(lines: &[&str], change: impl FnOnce(&mut HeaderMap)) -> Vec<String> {
    let pairs = lines.iter().map(|line| line.split_once(": ").unwrap());
    let mut headers =
        pairs.map(|(name, value)| (name.parse().unwrap(), value.replace("LABEL", LABEL).parse().unwrap())).collect();
    change(&mut headers);
    let mut lines: Vec<_> = headers
        .iter()
        .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap().replace(LABEL, "LABEL")))
        .collect();
    lines.sort();
    lines
}

fn rewrite_request(form: UrlForm, lines: &[&str]) -> Vec<String> {
    changed(lines, |headers| {
        filter_request(headers, |secret| secret == "ours");
        visit(form).rewrite_request(headers);
    })
}

fn rewrite_response(form: UrlForm, lines: &[&str]) -> Vec<String> {
    changed(lines, |headers| {
        filter_response(headers);
        visit(form).rewrite_response(headers);
    })
}

#[test]
fn the_server_sees_neither_our_token_nor_the_ticket() {
    let sent = [
        "host: LABEL.localhost:7070",
        "origin: http://LABEL.localhost:7070",
        "referer: http://LABEL.localhost:7070/a?b",
        "authorization: Bearer its-own",
        "authorization: Bearer ours",
        "sandtree-tenant: acme",
        "x-forwarded-for: 10.0.0.1",
        "x-original-url: https://LABEL.previews.example/",
        "connection: x-private",
        "x-private: 1",
        "cookie: a=1",
        "cookie: b=2",
    ];
    let seen = [
        "authorization: Bearer its-own",
        "cookie: a=1; b=2",
        "host: localhost:8000",
        "origin: http://localhost:8000",
        "referer: http://localhost:8000/a?b",
    ];
    assert_eq!(rewrite_request(UrlForm::Host, &sent), seen);
}

#[test]
fn another_origin_stays_foreign_to_the_server() {
    for origin in ["origin: http://8000-other-1-abc.localhost:7070", "origin: null"] {
        assert_eq!(rewrite_request(UrlForm::Host, &[origin]), ["host: localhost:8000", origin]);
    }
}

#[test]
fn a_server_sets_cookies_for_its_own_host_alone() {
    let sent =
        ["set-cookie: domain=1; DOMAIN = .previews.example; Path=/", "clear-site-data: \"*\"", "x-accel-redirect: /x"];
    let seen = [
        "cache-control: private",
        "origin-agent-cluster: ?1",
        "referrer-policy: same-origin",
        "set-cookie: domain=1; Path=/",
    ];
    assert_eq!(rewrite_response(UrlForm::Host, &sent), seen);
}

#[test]
fn under_the_daemons_own_name_a_page_has_no_origin_and_no_cookies() {
    assert_eq!(rewrite_request(UrlForm::Path, &["cookie: console=1"]), ["host: localhost:8000"]);
    let sent = [
        "set-cookie: a=1",
        "nel: {}",
        "service-worker-allowed: /",
        "www-authenticate: Basic",
        "content-type: text/html",
    ];
    let seen = rewrite_response(UrlForm::Path, &sent);
    assert_eq!(sent.map(|line| seen.contains(&line.into())), [false, false, false, false, true]);
    assert!(
        seen.iter().any(|line| line.starts_with("content-security-policy: sandbox ") && !line.contains("same-origin"))
    );
}

#[test]
fn a_redirect_to_the_servers_own_address_stays_in_the_preview() {
    for (form, sent, seen) in [
        (UrlForm::Host, "http://localhost:8000/lab?x", "/lab?x"),
        (UrlForm::Host, "http://127.0.0.1:8000", "/"),
        (UrlForm::Host, "http://localhost:9000/", "http://localhost:9000/"),
        (UrlForm::Path, "/lab", "/preview/LABEL/lab"),
        (UrlForm::Path, "lab", "lab"),
        (UrlForm::Path, "//elsewhere.example/", "//elsewhere.example/"),
    ] {
        assert!(
            rewrite_response(form, &[&format!("location: {sent}")]).contains(&format!("location: {seen}")),
            "{sent}"
        );
    }
}

#[test]
fn the_path_forms_root_gets_its_slash_and_the_server_gets_the_rest() {
    let (visit, url) = (visit(UrlForm::Path), |rest| format!("/preview/{LABEL}{rest}"));
    let redirect = visit.local_response(&Request::get(url("?a")).body(()).unwrap()).unwrap();
    assert_eq!(redirect.headers()["location"], url("/?a"));
    assert_eq!(visit.target(&url("/x/y?z").parse().unwrap()).unwrap(), "/x/y?z");
}
