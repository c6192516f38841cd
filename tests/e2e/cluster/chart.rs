//! The Helm chart, as a real API server takes it. This test stands in for the kubelet.

use std::path::Path;
use std::process::Stdio;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::network::{HUB, Machine, Running};
use super::*;

const API: &str = "https://127.0.0.1:6443";
const TOKEN: &str = "only-for-tests";

fn command(folder: &Path, line: &str) -> Command {
    let words: Vec<_> = line.split_whitespace().collect();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).current_dir(folder).env("HOME", folder).env("no_proxy", "*").env_remove("KUBECONFIG");
    command
}

fn get(path: &str) -> Value {
    let curl = format!("curl -sk --oauth2-bearer {TOKEN} {API}{path}");
    serde_json::from_str(&Output::of(&mut command(Path::new("/"), &curl)).stdout).unwrap_or_default()
}

fn object(group: &str, kind: &str) -> Value {
    get(&format!("{group}/namespaces/default/{kind}/hearth"))
}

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

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Starts the pod's command, with its variables and volumes.
fn run_pod(pod: &Value, name: &str, machine: &Machine) -> Server {
    let mut host = unstarted();
    let container = &pod["containers"][0];
    let secret = object("/api/v1", "secrets")["data"].take();
    let secret = |key: &Value| {
        String::from_utf8(BASE64_STANDARD.decode(secret[key.as_str().unwrap()].as_str().unwrap()).unwrap()).unwrap()
    };
    let mut places = Vec::new();
    for mount in items(&container["volumeMounts"]) {
        let volume = items(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap();
        let folder = host.root.path().join(mount["name"].as_str().unwrap());
        fs::create_dir(&folder).unwrap();
        for item in items(&volume["secret"]["items"]) {
            fs::write(folder.join(item["path"].as_str().unwrap()), secret(&item["key"])).unwrap();
        }
        let files = volume.get("configMap").map(|_| object("/api/v1", "configmaps")["data"].take()).unwrap_or_default();
        for (file, text) in files.as_object().into_iter().flatten() {
            fs::write(folder.join(file), text.as_str().unwrap()).unwrap();
        }
        places.push((mount["mountPath"].as_str().unwrap(), folder.display().to_string()));
    }
    let placed = |text: &Value| {
        places.iter().fold(text.as_str().unwrap().to_owned(), |text, (inner, outer)| text.replace(inner, outer))
    };
    // The pod must get the database's authority from the chart, and not from this test's own environment.
    host.set_variable("PGSSLROOTCERT", "/nonexistent");
    for variable in items(&container["env"]) {
        let value = match (
            &variable["valueFrom"]["secretKeyRef"]["key"],
            variable["valueFrom"]["fieldRef"]["fieldPath"].as_str(),
        ) {
            (_, Some("status.podIP")) => machine.address.clone(),
            (_, Some("metadata.name")) => name.into(),
            (Value::Null, _) => placed(&variable["value"]),
            (key, _) => secret(key),
        };
        host.set_variable(variable["name"].as_str().unwrap(), value);
    }
    assert_eq!(container["command"], json!(["hearth"]));
    host.network = Some(machine.network.clone());
    let arguments = Vec::from_iter(items(&container["args"]).iter().map(placed));
    host.start_with(&Vec::from_iter(arguments.iter().map(String::as_str)));

    let address = |port: &Value| {
        let port = items(&container["ports"]).iter().find(|named| named["name"] == *port).unwrap();
        format!("{}:{}", machine.address, port["containerPort"])
    };
    for probe in ["livenessProbe", "readinessProbe"].map(|probe| &container[probe]["httpGet"]) {
        let line = format!("GET {}", probe["path"].as_str().unwrap());
        Wire::connect(&address(&probe["port"])).exchange(&line, &[], b"").expect(200);
    }
    host.address = address(&object("/api/v1", "services")["spec"]["ports"][0]["targetPort"]);
    host.admin_address = address(&json!("admin"));
    host
}

#[test]
#[ignore = "tests/cluster runs it, in network namespaces"]
fn the_chart_installs_and_its_pods_form_a_cluster_that_outlasts_one() {
    let machines = [4, 5].map(Machine::new);
    let folder = tempfile::tempdir().unwrap();
    let s3 = S3Server::started_on(HUB);
    let _kubernetes = start_kubernetes(folder.path());
    let [url, endpoint, id, key, ..] = s3.variables().map(|(_, value)| value);
    let helm = |more: &str| {
        let line = format!(
            "helm upgrade --install --kube-apiserver {API} --kube-token {TOKEN} --kube-insecure-skip-tls-verify {more} hearth"
        );
        Output::of(command(folder.path(), &line).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart")))
    };
    helm("").failure(1, "set `");
    let database = hearth_harness::fresh_postgres_database();
    let authority = fs::read_to_string(std::env::var("PGSSLROOTCERT").unwrap()).unwrap();
    let values = json!({
        "image": "hearth",
        "store": {"url": url, "endpoint": endpoint},
        "secrets": {
            "database": database,
            "databaseCa": authority,
            "masterKey": "1".repeat(64),
            "awsAccessKeyId": id,
            "awsSecretAccessKey": key,
        },
        "settings": "domain = 'fn.test'\ncluster.linger = '100ms'\n",
        "env": [{"name": "no_proxy", "value": "*"}, {"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}],
        "autoscaling": {"enabled": true},
    });
    fs::write(folder.path().join("values.json"), values.to_string()).unwrap();
    helm("-f values.json --set requireKvm=true,volume.hostPath.path=/data").success();
    helm("-f values.json").success();
    let template = object("/apis/apps/v1", "deployments")["spec"]["template"].take();
    assert_eq!(
        object("/apis/policy/v1", "poddisruptionbudgets")["spec"]["selector"]["matchLabels"],
        template["metadata"]["labels"]
    );

    let [mut old, new] = [0, 1].map(|at| run_pod(&template["spec"], &format!("hearth-{at}"), &machines[at]));
    old.deploy("").success();
    eventually(|| new.send("GET /", &[("Host", "probe.fn.test")], b"").status, |&status| status == 200);
    let metrics = Wire::connect(&old.admin_address).exchange("GET /metrics", &[], b"").text();
    let scaled_on = object("/apis/autoscaling/v2", "horizontalpodautoscalers")["spec"]["metrics"].take();
    let is_served =
        |metric: &Value| metrics.contains(&format!("# TYPE {} ", metric["pods"]["metric"]["name"].as_str().unwrap()));
    assert_eq!(items(&scaled_on).iter().filter(|metric| is_served(metric)).count(), 2);
    let birth = old.in_session("a", "BIRTH");
    assert_eq!(new.get("/v1/nodes/hearth-0").json()["sandboxes"], 1);
    old.stop();
    assert_eq!(new.get("/v1/nodes/hearth-1").json()["sandboxes"], 1);
    assert_eq!(new.in_session("a", "BIRTH"), birth);
}
