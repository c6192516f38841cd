//! What a sandbox may reach, and how.

use std::io::Write;

use hearth_harness::{Internet, eventually};
use serde_json::json;

use crate::outside::*;
use crate::*;

#[test]
fn denies_beat_allows_and_each_refusal_names_its_setting_and_is_logged() {
    let mut server = unstarted();
    let mut internet = Internet::new(&server, &["open", "banned", "orgs", "own", "unlisted"]);
    internet.settings = "deny = ['banned.mock.test']".into();
    internet
        .connect(&mut server)
        .cli(&["org", "set", "default", "--allow", "*.mock.test", "--deny", "orgs.mock.test"])
        .success();
    let allowed = ["open", "banned", "orgs", "own"].map(|name| format!("{name}.mock.test"));
    server.deploy(&format!("[egress]\nallow = {allowed:?}\ndeny = ['own.mock.test']")).success();
    for way in ["https://", "http://", &format!("{DIRECT} https://"), &format!("{DIRECT} http://")] {
        assert_eq!(server.shell(&format!("curl -sS {way}open.mock.test")), "from upstream", "{way}");
        for (name, setting) in [
            ("banned", "the server's `gateway.deny`"),
            ("orgs", "the org's `egress.deny`"),
            ("own", "the function's `egress.deny`"),
            ("unlisted", "to the function's `egress.allow`"),
        ] {
            let said = server.shell(&format!("curl -sSi {way}{name}.mock.test"));
            assert!(
                said.contains(" 403") && said.contains("egress_denied") && said.contains(setting),
                "{way}{name}: {said}"
            );
            assert!(!way.starts_with(DIRECT) || said.contains("Connection: close"), "{said}");
            assert_eq!(internet[name].connections(), 0);
        }
    }
    let log = server.cli(&["logs", "probe", "--egress"]).success();
    assert_eq!(
        (log.matches(" egress allowed open.mock.test:").count(), log.matches(" egress_denied ").count()),
        (4, 16),
        "{log}"
    );
    assert!(
        log.contains("80 GET /: \"open.mock.test\" in the function's `egress.allow`") && log.contains(" v1 sb-"),
        "{log}"
    );
    assert!(server.cli(&["logs", "probe"]).success().contains("unlisted.mock.test:443 is not allowed"));
    let metrics = Wire::connect(&server.admin_address).exchange("GET /metrics", &[], b"").text();
    assert!(
        metrics.contains(r#"hearth_egress_decisions_total{function="probe",org="default",outcome="egress_denied"} 16"#)
    );

    let key = server.cli(&["org", "create", "acme"]).success();
    let as_acme = |line, body: &str| server.wire().exchange(line, &[("X-API-Key", key.trim())], body.as_bytes());
    as_acme("PATCH /v1/orgs/acme", "{}").expect_error(401, "unauthorized", "operator");
    as_acme("GET /v1/orgs/default", "").expect_error(404, "not_found", "no org");
    as_acme("GET /v1/functions/probe/egress", "").expect_error(404, "not_found", "no function");
    assert_eq!(server.stop().start().get("/v1/orgs/default").json()["egress"]["deny"], json!(["orgs.mock.test"]));
}

#[test]
fn the_hosts_loopback_is_closed_in_every_spelling_and_the_gateway_has_no_port_there() {
    let (server, internet) = connected(&["near"]);
    let sandbox = server.create(json!({}));
    let port = internet["near"].port;
    for host in ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "0.0.0.0", "[::ffff:127.0.0.1]", "x.localhost"] {
        for request in [format!("CONNECT {host}:{port}"), format!("GET http://{host}:{port}/")] {
            let line =
                format!("exec 3<>/dev/tcp/127.0.0.1/1023; printf '{request} HTTP/1.1\\r\\n\\r\\n' >&3; head -1 <&3");
            let said = server.exec(&sandbox, json!({"command": ["bash", "-c", line]}));
            assert!(said["stdout"].as_str().unwrap().contains("403 egress_denied: "), "{request}: {said}");
        }
    }
    assert_eq!(internet["near"].connections(), 0);

    let pid = server.process().pid;
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let own: Vec<_> = descriptors.filter_map(|entry| entry.path().read_link().ok()).collect();
    let tables = ["tcp", "tcp6"]
        .map(|name| std::fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap_or_default())
        .concat();
    let rows = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    assert_eq!(rows.filter(|row| row[3] == "0A" && own.contains(&format!("socket:[{}]", row[9]).into())).count(), 2);
}

#[test]
fn a_new_deny_cuts_open_connections_and_follows_forks_wakes_and_upgrades() {
    let (mut server, internet) = connected(&["plain", "other"]);
    server.deploy("pool.warm = 0").success();
    server.in_session("a", "0");
    let session = server.session("a");
    let reaches = |server: &Server, sandbox: &Sandbox| {
        ["plain", "other"].map(|name| curl(server, sandbox, &format!("https://{name}.mock.test")) == "from upstream")
    };
    let changes: [&dyn Fn(&str); 3] = [
        &|list| drop(server.cli(&["org", "set", "default", "--deny", list]).success()),
        &|list| {
            drop(server.deploy(&format!("pool.warm = 0\negress.deny = ['{list}']").replace("'none'", "")).success())
        },
        &|list| drop(server.cli(&["sandbox", "set", "probe/a", "--deny", list]).success()),
    ];
    for change in changes {
        hold_connections(&server, &session);
        change("plain.mock.test");
        assert_eq!(held_outcomes(&server, &session), "ConnectionResetError ".repeat(2));
        assert_eq!(reaches(&server, &session), [false, true]);
        change("none");
    }
    server.cli(&["sandbox", "set", "probe/a", "--allow", "plain.mock.test"]).success();
    let mut all =
        vec![server.fork(&session, json!({})).remove(0), server.fork(&session, json!({"kind": "disk"})).remove(0)];
    server.act(&session, "upgrade");
    all.push(session);
    server.stop().start();
    let before = internet["other"].connections();
    assert!(all.iter().all(|sandbox| reaches(&server, sandbox) == [true, false]));
    assert_eq!(internet["other"].connections(), before);
    assert!(
        server.cli(&["logs", "--egress", "--sandbox", &all[0].0]).success().contains("the sandbox's `egress.allow`")
    );
}

#[test]
fn streams_websockets_and_http2_pass_as_they_come() {
    let (server, internet) = connected(&["api", "h2", "plain"]);
    let mut narrow = bearer("api");
    narrow["path_prefix"] = "/events".into();
    let sandbox = server.create(json!({"credentials": [narrow, bearer("h2")]}));
    for url in ["https://api", "https://h2", "https://plain", "http://plain"] {
        let mut events = stream(&server, &sandbox, json!({"command": format!("curl -sSN {url}.mock.test/events")}));
        assert_eq!(events.line()["stdout"], "first\n", "{url}");
        internet[url.split_once("//").unwrap().1].gate.add_permits(1);
        assert_eq!(events.rest().0, "second\n");
        let round_trip = format!("head -c 3M /dev/urandom > big; curl -sS -T big {url}.mock.test/echo | cmp - big");
        server.run(&sandbox, &round_trip);
    }
    for (name, far) in [("api", "HTTP/1.1"), ("h2", "HTTP/2.0")] {
        for near in ["1.1", "2"] {
            let said =
                curl(&server, &sandbox, &format!("--http{near} -w ' %{{http_version}}' https://{name}.mock.test"));
            assert_eq!(
                (said, &*format!("{:?}", internet[name].last().version)),
                (format!("from upstream {near}"), far)
            );
        }
    }
    let websocket = r#"import socket, ssl, sys
held = ssl.create_default_context().wrap_socket(socket.create_connection((sys.argv[1], 443)), server_hostname=sys.argv[1])
held.sendall(f"GET /ws HTTP/1.1\r\nHost: {sys.argv[1]}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode())
if (status := held.recv(999)[9:12]) == b"101":
    held.sendall(b"ping")
    status += held.recv(4)
print(status.decode())"#;
    let open = |host| server.exec(&sandbox, json!({"command": ["python3", "-c", websocket, host]}))["stdout"].take();
    let before = internet["h2"].connections();
    assert_eq!([open("api.mock.test"), open("h2.mock.test")], ["101ping\n", "403\n"]);
    assert_eq!(internet["h2"].connections(), before);
}

#[test]
fn a_server_may_speak_first_and_a_sandboxs_connections_are_bounded() {
    let mut server = unstarted();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut internet = Internet::new(&server, &[]);
    internet.routes = format!("'mail.mock.test:25' = 'localhost:{}'", listener.local_addr().unwrap().port());
    std::thread::spawn(move || {
        let greet = |mut socket: std::net::TcpStream| socket.write_all(b"220").map(|()| socket);
        listener.incoming().flatten().map(greet).collect::<Vec<_>>()
    });
    internet.connect(&mut server);
    let crowd = "import socket, struct\nheld = []\ntry:\n  while len(held) < 300:\n    \
                 held.append(socket.create_connection(('mail.mock.test', 25))); assert held[-1].recv(3) == b'220'\n\
                 except ConnectionResetError: print(len(held) - 1)\n\
                 for each in held: each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0))";
    let sandbox = server.create(json!({"egress": {"allow": ["mail.mock.test:25"]}}));
    for _ in 0..2 {
        eventually(
            || server.exec(&sandbox, json!({"command": ["python3", "-c", crowd]})),
            |done| done["stdout"] == "256\n",
        );
    }
    assert!(server.cli(&["logs", "--egress"]).success().contains("the sandbox has 256 connections open"));
}

#[test]
fn an_upstream_proxy_gets_checked_addresses_or_else_names() {
    let mut server = unstarted();
    let mut internet = Internet::new(&server, &["proxy", "routed"]);
    let proxy = format!("upstream_proxy = 'http://me:p%40ss@127.0.0.1:{}'", internet["proxy"].port);
    let account = "bWU6cEBzcw==";
    internet.settings = format!("{proxy}\nupstream_proxy_resolves = true");
    set_secret(internet.connect(&mut server), "key", SECRET);
    let sandbox = server.create(json!({"credentials": [bearer("api")]}));
    for url in ["https://api", "https://far", "http://far", "https://routed"] {
        assert_eq!(curl(&server, &sandbox, &format!("{url}.mock.test/a")), "from upstream");
    }
    let expected = ["CONNECT api.mock.test:443", "CONNECT far.mock.test:443", "GET http://far.mock.test/a"];
    assert_eq!(
        (internet["proxy"].saw(account), internet["proxy"].saw(SECRET)),
        (expected.map(String::from).into(), vec!["GET /a".into()])
    );
}
