//! Images that umoci has made, from a real registry and from archives that skopeo has written.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use hearth_harness::{Helper, Shared};
use serde_json::json;

use crate::quotas::Org;
use crate::*;

/// Makes the OCI layout `oci`, with the tags `amd` and `arm`. Later layers remove a file and replace a folder.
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

/// Pushes `other:arm`, and `app:latest`, which is an index of an ARM image and an AMD image with zstd layers.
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

const REGISTRY_SETTINGS: &str = "version: 0.1
http: {addr: '127.0.0.1:0'}
storage: {filesystem: {rootdirectory: registry}}
auth: {htpasswd: {realm: test, path: passwords}}";

/// Runs a shell script in the server's folder, and returns what it prints.
fn script(server: &Server, text: &str) -> String {
    Output::of(Command::new("sh").args(["-ec", text]).env("no_proxy", "*").current_dir(&server.root)).success()
}

/// What [`describe`] returns for the image that `MAKE_IMAGE` makes.
const THE_IMAGE: &str = "image 123 456 /srv/www /opt/old: shown /srv: www\n";

/// Returns the variable, user, working folder and files that a sandbox of the template starts with.
fn describe(server: &Server, template: &str) -> String {
    let sandbox = server.create_temporary(json!({"template": template}));
    server.run(&sandbox, "echo $FROM $(id -u) $(id -g) $PWD $(ls /srv /opt/old)")
}

mod from_a_registry {
    use super::*;

    /// Starts a registry that wants the password `me:pw`, and pushes the images to it.
    fn start_registry(server: &Server) -> Helper {
        fs::write(server.root.path().join("registry.yml"), REGISTRY_SETTINGS).unwrap();
        script(server, r#"perl -e 'print "me:", crypt("pw", q($2b$04$abcdefghijklmnopqrstuu))' > passwords"#);
        let registry = Helper::start(server, &["docker-registry", "serve", "registry.yml"], "listening on ");
        script(server, &format!("REGISTRY={}{MAKE_IMAGE}{PUSH}", registry.address));
        registry
    }

    /// Returns the registry's file for the largest layer of `app`.
    fn largest_layer(server: &Server) -> PathBuf {
        let digests = "grep -o 'sha256:[0-9a-f]*' zstd.json";
        let to_paths = r"sed -E 's|sha256:(..)(.*)|registry/docker/registry/v2/blobs/sha256/\1/\1\2/data|'";
        server.root.path().join(script(server, &format!("ls -S $({digests} | {to_paths}) | head -1")).trim())
    }

    /// What was seen, in this order, as one server pulled from one registry.
    struct Pulls {
        without_credentials: Output,
        with_missing_helper: Output,
        e2b_build_with_password: String,
        absent_tag: Output,
        other_architecture: Output,
        damaged_layer: Output,
        releases_after_failures: usize,
        templates_after_failures: String,
        deploy_by_api: Reply,
        call: Reply,
        build_after_deploy: Output,
        description: String,
        other_orgs_deploy_by_api: Reply,
        other_orgs_deploy_by_cli: Output,
        files_of_base_template: String,
        page_from_dockerfile: Reply,
    }

    static PULLS: Shared<Pulls> = Shared::new(|| {
        let mut server = unstarted();
        let registry = start_registry(&server);
        let address = &registry.address;
        let docker_config = server.root.path().to_owned();
        server.set_variable("DOCKER_CONFIG", &docker_config).start();
        let build = |image: &str| server.build("app", &format!("image = '{address}/{image}'"));

        let without_credentials = build("app");
        fs::write(docker_config.join("config.json"), r#"{"credsStore": "absent"}"#).unwrap();
        let with_missing_helper = build("app");
        let login = json!({"type": "registry", "username": "me", "password": "pw"});
        let e2b_build = json!({"fromImage": format!("{address}/other:arm"), "fromImageRegistry": login});
        let e2b_build_with_password = crate::e2b::templates::failure_of(&server, &server.key, e2b_build);
        let credentials = json!({"auths": {address: {"auth": "bWU6cHc="}}});
        fs::write(docker_config.join("config.json"), credentials.to_string()).unwrap();
        let absent_tag = build("app:absent");
        let other_architecture = build("other:arm");

        let layer = largest_layer(&server);
        let whole_layer = fs::read(&layer).unwrap();
        fs::write(&layer, vec![0; whole_layer.len()]).unwrap();
        let damaged_layer = build("app");
        let releases_after_failures = server.stored("release").len();
        let templates_after_failures = server.cli(&["template", "list"]).success();
        fs::write(&layer, whole_layer).unwrap();

        // A deploy through the API has no command line to pull for it, so the server pulls.
        let folder = server.folder("site", &[("hearth.toml", &format!("image = '{address}/app'"))]);
        let archive = Command::new("tar").args(["-c", "."]).current_dir(&folder).output().unwrap().stdout;
        let deploy_by_api = server.send("PUT /v1/functions/site", &[], &archive);
        let call = server.get("/fn/site");
        let build_after_deploy = build("app");
        let description = describe(&server, "app");

        let other = Org::create(&server, "acme");
        let other_orgs_deploy_by_api = other.send("PUT /v1/functions/site", &[], &archive);
        let other_orgs_deploy_by_cli = other.deploy_folder(&folder);
        drop(other);

        // The image's entry point is `httpd`, and a mirror stands in for its registry.
        let dockerfile = "FROM registry.invalid/app\nCOPY --from=registry.invalid/app:zstd /srv/www/*.html copy.html\n\
                          EXPOSE 3001\nCMD [\"-f\", \"-p\", \"3001\"]";
        server.set_variable("HEARTH_IMAGE_MIRRORS", format!("registry.invalid={address}"));
        server.deploy_folder(&server.folder("docker", &[("Dockerfile", dockerfile)])).success();
        let page_from_dockerfile = server.get("/fn/docker/copy.html");

        server.use_own_cache();
        let report =
            server.set_variable("HEARTH_BASE_IMAGE", format!("{address}/app")).cli(&["setup", "--minimal"]).success();
        let base_template = report.rsplit(": ").next().unwrap();
        Pulls {
            without_credentials,
            with_missing_helper,
            e2b_build_with_password,
            absent_tag,
            other_architecture,
            damaged_layer,
            releases_after_failures,
            templates_after_failures,
            deploy_by_api,
            call,
            build_after_deploy,
            description,
            other_orgs_deploy_by_api,
            other_orgs_deploy_by_cli,
            page_from_dockerfile,
            files_of_base_template: script(&server, &format!("tar -tf {base_template}")),
        }
    });

    #[test]
    fn a_private_image_needs_dockers_credentials() {
        PULLS.get().without_credentials.failure(1, "refuses it without credentials");
    }

    #[test]
    fn a_refusal_names_a_credential_helper_that_has_failed() {
        PULLS.get().with_missing_helper.failure(1, "is not on PATH");
    }

    #[test]
    fn a_build_through_e2bs_api_pulls_with_its_own_password() {
        // Only a client that has been let in learns the image's platform.
        assert_contains(&PULLS.get().e2b_build_with_password, "linux/arm64");
    }

    #[test]
    fn an_absent_tag_is_refused() {
        PULLS.get().absent_tag.failure(1, "has no such image or tag");
    }

    #[test]
    fn an_image_for_another_architecture_is_refused() {
        PULLS.get().other_architecture.failure(1, "it is for linux/arm64, and the server needs linux/amd64");
    }

    #[test]
    fn a_layer_that_does_not_match_its_digest_is_refused() {
        PULLS.get().damaged_layer.failure(1, "does not match that digest");
    }

    #[test]
    fn a_failed_pull_stores_nothing() {
        let pulls = PULLS.get();
        assert_eq!(pulls.releases_after_failures, 1, "only the base template's release should exist");
        assert!(!pulls.templates_after_failures.contains("app"));
    }

    #[test]
    fn a_function_runs_its_images_command_on_whichever_port_that_opens() {
        let pulls = PULLS.get();
        let warnings = pulls.deploy_by_api.clone().expect(200).json()["warnings"].to_string();
        assert_contains(&warnings, "listens on 3000 and not on $PORT");
        assert_eq!(pulls.call.clone().expect(200).text(), "served\n");
    }

    #[test]
    fn a_dockerfile_builds_on_images_and_copies_from_them() {
        assert_eq!(PULLS.get().page_from_dockerfile.clone().expect(200).text(), "served\n");
    }

    #[test]
    fn an_image_is_pulled_only_once() {
        let build = &PULLS.get().build_after_deploy;
        assert!(!build.stderr.contains("pulling"), "{build:?}");
    }

    #[test]
    fn a_sandbox_gets_its_images_defaults() {
        assert_eq!(PULLS.get().description, THE_IMAGE);
    }

    #[test]
    fn another_org_must_pull_through_its_own_command_line() {
        let pulls = PULLS.get();
        pulls.other_orgs_deploy_by_api.expect_error(400, "invalid", "hearth deploy");
        let by_cli = &pulls.other_orgs_deploy_by_cli;
        assert!(by_cli.code == 0 && by_cli.stderr.contains("pulling layer 3 of 3"), "{by_cli:?}");
    }

    #[test]
    fn setup_can_make_the_base_template_from_an_image() {
        assert_contains(&PULLS.get().files_of_base_template, "srv/www/index.html");
    }
}

mod from_an_archive {
    use super::*;

    /// A server whose folder holds the image in several forms, and its first layer as `root.tgz`.
    static SERVER: Shared<Server> = Shared::new(|| {
        let server = started();
        let pack = "skopeo oci:oci:amd oci-archive:oci.tar; gzip -k docker.tar; tar -czf root.tgz -C root .";
        script(&server, &format!("{MAKE_IMAGE}{pack}"));
        server
    });

    #[test]
    fn an_image_that_docker_has_saved_is_a_source() {
        let server = SERVER.get();
        server.build("from-docker", "archive = 'docker.tar.gz'").success();
        assert_eq!(describe(&server, "from-docker"), THE_IMAGE);
    }

    #[test]
    fn an_oci_archive_is_a_source() {
        let server = SERVER.get();
        server.build("from-oci", "archive = 'oci.tar'").success();
        assert_eq!(describe(&server, "from-oci"), THE_IMAGE);
    }

    #[test]
    fn a_plain_root_is_a_source() {
        let server = SERVER.get();
        server.build("plain", "rootfs = 'root.tgz'\nsteps = ['echo > /srv/made']").success();
        let sandbox = server.create_temporary(json!({"template": "plain"}));
        assert_eq!(server.run(&sandbox, "ls /srv"), "gone\nmade\nwww\n");
    }

    #[test]
    fn a_source_of_the_wrong_kind_is_refused_with_the_cause() {
        let server = SERVER.get();
        server.build("bad", "archive = 'root.tgz'").failure(1, "use `rootfs`");
        server.build("bad", "rootfs = 'docker.tar.gz'").failure(1, "use `archive`");
        server.build("bad", "archive = 'oci'").failure(1, "several images");
        server.build("bad", "rootfs = 'bad.toml'").failure(1, "not a whole tar");
    }
}
