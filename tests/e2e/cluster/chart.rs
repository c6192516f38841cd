//! The Helm chart, installed into a real Kubernetes API server. There is no kubelet, so this module runs the pods.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_harness::{S3Server, Shared, eventually, fresh_postgres_database};
use serde_json::json;

use super::network::{HUB, Machine, Running};
use crate::*;

const API: &str = "https://127.0.0.1:6443";
const TOKEN: &str = "only-for-tests";

/// Returns a command that runs in `folder`, and sees none of the user's own Kubernetes settings.
fn command(folder: &Path, line: &str) -> Command {
    let words: Vec<_> = line.split_whitespace().collect();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).current_dir(folder).env("HOME", folder).env("no_proxy", "*").env_remove("KUBECONFIG");
    command
}

/// Reads from the API server. Returns null if it does not answer.
fn get(path: &str) -> Value {
    let curl = format!("curl -sk --oauth2-bearer {TOKEN} {API}{path}");
    serde_json::from_str(&Output::of(&mut command(Path::new("/"), &curl)).stdout).unwrap_or_default()
}

/// Returns the chart's object of one kind.
fn object(group: &str, kind: &str) -> Value {
    get(&format!("{group}/namespaces/default/{kind}/hearth"))
}

/// Starts etcd and the API server.
fn start_kubernetes(folder: &Path) -> [Running; 2] {
    Output::of(&mut command(folder, "openssl genrsa -out accounts.key")).success();
    fs::write(folder.join("tokens"), format!("{TOKEN},admin,1,system:masters")).unwrap();
    let apiserver = "kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --cert-dir certs
        --advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24
        --token-auth-file tokens --authorization-mode RBAC --allow-privileged --service-account-issuer https://issuer.test
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key";
    let servers = ["etcd --unsafe-no-fsync", apiserver];
    let servers = servers.map(|line| Running(command(folder, line).stderr(Stdio::null()).spawn().unwrap()));
    eventually(|| get("/api/v1/namespaces/default"), |namespace| namespace["kind"] == "Namespace");
    servers
}

/// Returns the items of a JSON array, or none if the value is missing.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Returns a value of the chart's Secret.
fn secret(key: &Value) -> String {
    let encoded = object("/api/v1", "secrets")["data"][key.as_str().unwrap()].take();
    String::from_utf8(BASE64_STANDARD.decode(encoded.as_str().unwrap()).unwrap()).unwrap()
}

/// The folders that stand in for a pod's volumes. Each is a mount path, and the folder that is used in its place.
struct Volumes(Vec<(String, String)>);

impl Volumes {
    /// Makes a folder in `root` for each volume, with the files of its Secret or ConfigMap.
    fn create(pod: &Value, root: &Path) -> Self {
        let mut mounts = Vec::new();
        for mount in items(&pod["containers"][0]["volumeMounts"]) {
            let volume = items(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap();
            let folder = root.join(mount["name"].as_str().unwrap());
            fs::create_dir(&folder).unwrap();

            for item in items(&volume["secret"]["items"]) {
                fs::write(folder.join(item["path"].as_str().unwrap()), secret(&item["key"])).unwrap();
            }
            if volume.get("configMap").is_some() {
                for (file, text) in object("/api/v1", "configmaps")["data"].as_object().unwrap() {
                    fs::write(folder.join(file), text.as_str().unwrap()).unwrap();
                }
            }
            mounts.push((mount["mountPath"].as_str().unwrap().into(), folder.display().to_string()));
        }
        Self(mounts)
    }

    /// Replaces each mount path in `text` with its folder.
    fn translate(&self, text: &Value) -> String {
        let mut text = text.as_str().unwrap().to_owned();
        for (mount_path, folder) in &self.0 {
            text = text.replace(mount_path, folder);
        }
        text
    }
}

/// Starts a pod's command on `machine`, with its variables and volumes, and asserts that its probes pass.
fn run_pod(pod: &Value, name: &str, machine: &Machine) -> Server {
    let mut host = unstarted();
    host.network = Some(machine.network.clone());
    let container = &pod["containers"][0];
    let volumes = Volumes::create(pod, host.root.path());

    // The pod must get the database's authority from the chart, and not from this test's own environment.
    host.set_variable("PGSSLROOTCERT", "/nonexistent");
    for variable in items(&container["env"]) {
        let source = &variable["valueFrom"];
        let value = match source["fieldRef"]["fieldPath"].as_str() {
            Some("status.podIP") => machine.address.clone(),
            Some("metadata.name") => name.into(),
            _ if source["secretKeyRef"].is_null() => volumes.translate(&variable["value"]),
            _ => secret(&source["secretKeyRef"]["key"]),
        };
        host.set_variable(variable["name"].as_str().unwrap(), value);
    }

    assert_eq!(container["command"], json!(["hearth"]));
    let arguments: Vec<_> = items(&container["args"]).iter().map(|argument| volumes.translate(argument)).collect();
    host.start_with(&arguments.iter().map(String::as_str).collect::<Vec<_>>());

    let address_of = |port_name: &Value| {
        let port = items(&container["ports"]).iter().find(|port| port["name"] == *port_name).unwrap();
        format!("{}:{}", machine.address, port["containerPort"])
    };
    for probe in ["livenessProbe", "readinessProbe"] {
        let request = &container[probe]["httpGet"];
        let line = format!("GET {}", request["path"].as_str().unwrap());
        Wire::connect(&address_of(&request["port"])).exchange(&line, &[], b"").expect(200);
    }
    host.address = address_of(&object("/api/v1", "services")["spec"]["ports"][0]["targetPort"]);
    host.admin_address = address_of(&json!("admin"));
    host
}

/// Installs or upgrades the chart, with these flags.
fn helm(folder: &Path, flags: &str) -> Output {
    let connection = format!("--kube-apiserver {API} --kube-token {TOKEN} --kube-insecure-skip-tls-verify");
    let mut helm = command(folder, &format!("helm upgrade --install {connection} {flags} hearth"));
    Output::of(helm.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart")))
}

/// Returns the chart's values for a new database and this store.
fn values(s3: &S3Server) -> Value {
    let [url, endpoint, access_key_id, secret_access_key, ..] = s3.variables().map(|(_, value)| value);
    json!({
        "image": "hearth",
        "store": {"url": url, "endpoint": endpoint},
        "secrets": {
            "database": fresh_postgres_database(),
            "databaseCa": fs::read_to_string(std::env::var("PGSSLROOTCERT").unwrap()).unwrap(),
            "masterKey": "1".repeat(64),
            "awsAccessKeyId": access_key_id,
            "awsSecretAccessKey": secret_access_key,
        },
        "settings": "domain = 'fn.test'\ncluster.linger = '100ms'\n",
        "env": [{"name": "no_proxy", "value": "*"}, {"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}],
        "autoscaling": {"enabled": true},
    })
}

/// What was seen as the chart was installed, two of its pods ran, and the first of them stopped.
struct History {
    install_without_values: Output,
    install_for_kvm: Output,
    pod_labels: Value,
    disruption_budget: Value,
    autoscaler: Value,
    /// The page of metrics of a pod.
    metrics: String,
    /// The `BIRTH` of a session on the first pod, and of the same session after that pod had stopped.
    birth_before: Value,
    birth_after: Value,
    /// How many sandboxes the first pod had before it stopped, and how many the second had afterwards.
    sandboxes_before: Value,
    sandboxes_after: Value,
}

static HISTORY: Shared<History> = Shared::new(|| {
    let machines = [4, 5].map(Machine::new);
    let folder = tempfile::tempdir().unwrap();
    let s3 = S3Server::started_on(HUB);
    let _kubernetes = start_kubernetes(folder.path());

    fs::write(folder.path().join("values.json"), values(&s3).to_string()).unwrap();
    let install_without_values = helm(folder.path(), "");
    let install_for_kvm = helm(folder.path(), "-f values.json --set requireKvm=true,volume.hostPath.path=/data");
    helm(folder.path(), "-f values.json").success();
    let mut template = object("/apis/apps/v1", "deployments")["spec"]["template"].take();

    let mut first = run_pod(&template["spec"], "hearth-0", &machines[0]);
    let second = run_pod(&template["spec"], "hearth-1", &machines[1]);
    first.deploy("").success();
    // The second pod serves the function, under the domain that the chart's values set.
    eventually(|| second.send("GET /", &[("Host", "probe.fn.test")], b"").status, |&status| status == 200);
    let metrics = first.metrics_text();

    let birth_before = first.in_session("a", "BIRTH");
    let sandboxes_before = second.get("/v1/nodes/hearth-0").json()["sandboxes"].take();
    first.stop();
    let sandboxes_after = second.get("/v1/nodes/hearth-1").json()["sandboxes"].take();
    History {
        install_without_values,
        install_for_kvm,
        pod_labels: template["metadata"]["labels"].take(),
        disruption_budget: object("/apis/policy/v1", "poddisruptionbudgets"),
        autoscaler: object("/apis/autoscaling/v2", "horizontalpodautoscalers"),
        metrics,
        birth_before,
        birth_after: second.in_session("a", "BIRTH"),
        sandboxes_before,
        sandboxes_after,
    }
});

#[test]
#[ignore = "tests/cluster runs it, in network namespaces"]
fn the_chart_names_a_value_that_is_missing() {
    HISTORY.get().install_without_values.failure(1, "set `");
}

#[test]
#[ignore = "tests/cluster runs it, in network namespaces"]
fn the_chart_installs_with_the_values_for_kvm() {
    let install = &HISTORY.get().install_for_kvm;
    assert_eq!(install.code, 0, "{install:?}");
}

#[test]
#[ignore = "tests/cluster runs it, in network namespaces"]
fn the_disruption_budget_selects_the_pods() {
    let history = HISTORY.get();
    assert_eq!(history.disruption_budget["spec"]["selector"]["matchLabels"], history.pod_labels);
}

#[test]
#[ignore = "tests/cluster runs it, in network namespaces"]
fn the_autoscaler_reads_metrics_that_a_pod_serves() {
    let history = HISTORY.get();
    let wanted = items(&history.autoscaler["spec"]["metrics"]);
    let is_served = |metric: &&Value| {
        history.metrics.contains(&format!("# TYPE {} ", metric["pods"]["metric"]["name"].as_str().unwrap()))
    };
    assert_eq!(wanted.iter().filter(is_served).count(), 2);
}

#[test]
#[ignore = "tests/cluster runs it, in network namespaces"]
fn a_pod_that_stops_hands_its_session_to_another() {
    let history = HISTORY.get();
    assert_eq!(history.sandboxes_before, 1);
    assert_eq!(history.sandboxes_after, 1);
    assert_eq!(history.birth_after, history.birth_before);
}
