//! Images that umoci has made, from a real registry and from archives that skopeo has written.

use std::fs;
use std::process::Command;

use hearth_harness::Helper;
use serde_json::json;

use crate::*;

/// The layout `oci`, with `amd` and `arm`. Later layers remove a file and replace a folder.
const MAKE_IMAGE: &str = r#"
mkdir -p root/bin root/srv/www root/opt/old new && cp "$(command -v busybox)" root/bin/busybox
for name in sh ls id httpd; do ln -s busybox root/bin/$name; done
echo served > root/srv/www/index.html; touch root/srv/gone root/opt/old/hidden new/shown; chmod -R a+rX root new
umoci init --layout oci && umoci new --image oci:amd && umoci insert --rootless --image oci:amd root /
umoci insert --rootless --image oci:amd --whiteout /srv/gone && umoci insert --rootless --image oci:amd --opaque new /opt/old
umoci config --image oci:amd --config.env FROM=image --config.user 123:456 --config.workingdir /srv/www \
    --config.entrypoint httpd --config.cmd -f --config.cmd -p --config.cmd 3000
umoci config --image oci:amd --tag arm --architecture arm64
skopeo() { command skopeo --insecure-policy copy -q "$@"; }
skopeo oci:oci:amd docker-archive:docker.tar
"#;

const PUSH: &str = r#"
push() { skopeo --dest-tls-verify=false --dest-creds me:pw "$@"; }
push --preserve-digests oci:oci:arm docker://$REGISTRY/app:arm && push --preserve-digests oci:oci:arm docker://$REGISTRY/other:arm
skopeo --dest-decompress oci:oci:amd dir:plain && skopeo --dest-compress-format zstd dir:plain oci:packed:zstd
push --preserve-digests oci:packed:zstd docker://$REGISTRY/app:zstd
entry() {
    curl -fsS -u me:pw -H "Accept: $OCI.manifest.v1+json" -o $1.json $REGISTRY/v2/app/manifests/$1
    printf '{"mediaType": "%s", "digest": "sha256:%.64s", "size": %s, "platform": {"os": "linux", "architecture": "%s"}}' \
        $OCI.manifest.v1+json "$(sha256sum $1.json)" $(wc -c < $1.json) $2
}
OCI=application/vnd.oci.image
echo "{\"schemaVersion\": 2, \"manifests\": [$(entry arm arm64), $(entry zstd amd64)]}" |
    curl -fsS -u me:pw -X PUT -H "Content-Type: $OCI.index.v1+json" --data-binary @- $REGISTRY/v2/app/manifests/latest
grep -q tar+zstd zstd.json
"#;

fn script(server: &Server, text: &str) -> String {
    Output::of(Command::new("sh").args(["-ec", text]).env("no_proxy", "*").current_dir(&server.root)).success()
}

#[track_caller]
fn assert_is_the_image(server: &Server, template: &str) {
    let seen = server
        .run(&server.create(json!({"template": template})), "echo $FROM $(id -u) $(id -g) $PWD $(ls /srv /opt/old)");
    assert_eq!(seen, "image 123 456 /srv/www /opt/old: shown /srv: www\n");
}

#[test]
fn an_image_comes_from_a_registry_with_dockers_credentials_and_gives_the_defaults() {
    let mut server = unstarted();
    let config = "version: 0.1\nhttp: {addr: '127.0.0.1:0'}\nstorage: {filesystem: {rootdirectory: registry}}\n\
                  auth: {htpasswd: {realm: test, path: passwords}}";
    fs::write(server.root.path().join("registry.yml"), config).unwrap();
    script(&server, r#"perl -e 'print "me:", crypt("pw", q($2b$04$abcdefghijklmnopqrstuu))' > passwords"#);
    let registry = Helper::start(&server, &["docker-registry", "serve", "registry.yml"], "listening on ");
    let address = &registry.address;
    script(&server, &format!("REGISTRY={address}{MAKE_IMAGE}{PUSH}"));
    let home = server.root.path().to_owned();
    server.set_variable("DOCKER_CONFIG", &home).start();

    let build = |image: &str| server.build("app", &format!("image = '{address}/{image}'"));
    build("app").failure(1, "refuses it without credentials");
    fs::write(home.join("config.json"), json!({"auths": {address: {"auth": "bWU6cHc="}}}).to_string()).unwrap();
    build("app:absent").failure(1, "has no such image or tag");
    build("other:arm").failure(1, "it is for linux/arm64, and the server needs linux/amd64");
    let blob = script(
        &server,
        r#"ls -S $(grep -o 'sha256:[0-9a-f]*' zstd.json | sed -E 's|sha256:(..)(.*)|registry/docker/registry/v2/blobs/sha256/\1/\1\2/data|') | head -1"#,
    );
    let (blob, whole) = (home.join(blob.trim()), fs::read(home.join(blob.trim())).unwrap());
    fs::write(&blob, vec![0; whole.len()]).unwrap();
    build("app").failure(1, "does not match that digest");
    assert!(server.stored("release").len() == 1 && !server.cli(&["template", "list"]).success().contains("app"));
    fs::write(&blob, whole).unwrap();

    // By the server itself, and then not again.
    let folder = server.folder("site", &[("hearth.toml", &format!("image = '{address}/app'"))]);
    let archive = Command::new("tar").args(["-c", "."]).current_dir(&folder).output().unwrap().stdout;
    let deployed = server.send("PUT /v1/functions/site", &[], &archive).expect(200).json();
    assert!(deployed["warnings"].to_string().contains("listens on 3000 and not on $PORT"), "{deployed}");
    assert_eq!(server.get("/fn/site").expect(200).text(), "served\n");
    assert!(!build("app").stderr.contains("pulling"));
    assert_is_the_image(&server, "app");

    let key = server.cli(&["org", "create", "acme"]).success();
    server.wire().exchange("PUT /v1/functions/site", &[("X-API-Key", key.trim())], &archive).expect_error(
        400,
        "invalid",
        "hearth deploy",
    );
    let theirs = Output::of(server.command(&["deploy"]).arg(&folder).env("HEARTH_API_KEY", key.trim()));
    assert!(theirs.code == 0 && theirs.stderr.contains("pulling layer 3 of 3"), "{theirs:?}");

    server.use_own_cache();
    let report = server.set_variable("HEARTH_BASE_IMAGE", format!("{address}/app")).cli(&["setup"]).success();
    assert!(
        script(&server, &format!("tar -tf {}", report.rsplit(": ").next().unwrap())).contains("srv/www/index.html")
    );
}

#[test]
fn saved_images_and_plain_roots_are_sources_too() {
    let server = started();
    script(
        &server,
        &format!("{MAKE_IMAGE}skopeo oci:oci:amd oci-archive:oci.tar; gzip -k docker.tar; tar -czf root.tgz -C root ."),
    );
    for archive in ["docker.tar.gz", "oci.tar"] {
        server.build("saved", &format!("archive = '{archive}'")).success();
        assert_is_the_image(&server, "saved");
    }
    server.build("plain", "rootfs = 'root.tgz'\nsteps = ['echo > /srv/made']").success();
    assert_eq!(server.run(&server.create(json!({"template": "plain"})), "ls /srv"), "gone\nmade\nwww\n");
    server.build("bad", "archive = 'root.tgz'").failure(1, "use `rootfs`");
    server.build("bad", "rootfs = 'docker.tar.gz'").failure(1, "use `archive`");
    server.build("bad", "archive = 'oci'").failure(1, "several images");
    server.build("bad", "rootfs = 'bad.toml'").failure(1, "not a whole tar");
}
