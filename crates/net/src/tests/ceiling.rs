//! What an owner's ceiling leaves of a policy.

use super::*;

fn ceiling(text: &str) -> Ceiling {
    text.to_owned().try_into().unwrap()
}

#[test]
fn a_policy_keeps_just_what_the_ceiling_allows_too() {
    let most = "pypi.org:443,*.b.test:80-443,192.0.2.0/24";
    for (most, asked, left) in [
        ("open", open(), "open"),
        ("none", open(), "none"),
        ("none", allow(&["a.test"]), "none"),
        (most, Policy::default(), "none"),
        (most, open(), &format!("allow {most}")),
        (most, allow(&["pypi.org", "*.org:400-500"]), "allow pypi.org:443"),
        (most, allow(&["*.test:100-999", "a.b.test:80"]), "allow *.b.test:100-443,a.b.test:80"),
        (most, allow(&["*.a.b.test", "*.b.test:80"]), "allow *.a.b.test:80-443,*.b.test:80"),
        (most, allow(&["0.0.0.0/0:22", "192.0.2.7"]), "allow 192.0.2.0/24:22,192.0.2.7"),
        (most, allow(&["b.test", "*.ab.test", "*.pypi.org", "pypi.org:80", "192.0.3.0/24"]), "none"),
        ("none", Policy::new(Mode::Open, &[""; 0], vec!["key".into()]).unwrap(), "none; secrets key"),
    ] {
        assert_eq!(ceiling(most).narrow(asked.clone()).to_string(), left, "{asked} under {most}");
    }
}

#[test]
fn a_ceiling_is_one_mode_or_a_list_of_rules() {
    for text in ["open", "none", "a.test,*.b.test:443"] {
        assert_eq!(String::from(ceiling(text)), text);
    }
    for bad in ["", "a.test,", "open,a.test", "a.test,none", "https://a.test"] {
        assert!(Ceiling::try_from(bad.to_owned()).is_err(), "{bad:?}");
    }
}

#[tokio::test]
async fn no_policy_at_the_start_or_later_reaches_past_the_ceiling() {
    let (port, owner) = (server(PUBLIC, echo).await, TestOwner { ceiling: ceiling("a.test"), ..TestOwner::default() });
    let sandbox = Sandbox::of(owner, connector(&[PUBLIC]), open());
    for policy in [allow(&["*.test", "127.0.0.1"]), open(), Policy::default()] {
        assert!(sandbox.reaches("a.test", port).await);
        assert!(!sandbox.reaches("b.test", port).await && !sandbox.reaches("127.0.0.1", port).await);
        sandbox.egress.set_policy(policy);
    }
    assert_eq!(*sandbox.owner.lookups.lock(), ["a.test"]);
}

#[tokio::test]
async fn a_new_ceiling_ends_the_connections_above_it_and_a_wider_one_restores_the_policy() {
    let (port, sandbox) = (server(PUBLIC, echo).await, Sandbox::new(allow(&["a.test", "b.test"])));
    let mut a = sandbox.connect("a.test", port).await.unwrap();
    let mut b = sandbox.connect("b.test", port).await.unwrap();
    assert!(echoes(&mut a).await && echoes(&mut b).await);

    sandbox.egress.set_ceiling(ceiling("a.test"));
    assert!(!echoes(&mut b).await && echoes(&mut a).await);
    sandbox.egress.set_policy(allow(&["b.test"]));
    assert!(!sandbox.reaches("b.test", port).await);

    sandbox.egress.set_ceiling(Ceiling::default());
    assert!(sandbox.reaches("b.test", port).await && !sandbox.reaches("a.test", port).await);
}
