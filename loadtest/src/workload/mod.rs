//! What one request of a run is, how its answer is checked, and what it needs on the server.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::anyhow;
use aws_lc_rs::hmac;
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use crate::Plan;
use crate::options::{Request, Scenario, Target};
use crate::record::{Failure, Outcome, WRONG_ANSWER};
use crate::report::PoolDepth;
use crate::server::{Server, send};

const FILL_TIMEOUT: Duration = Duration::from_secs(60);
const MAKE_TIMEOUT: Duration = Duration::from_secs(120);
/// If the harness is killed, its sandboxes still go.
const SANDBOX_LIFE: &str = "1h";

#[derive(Default)]
pub struct Caller {
    number: u32,
    /// Its session's count, and the calls since then whose fate is unknown.
    count: u64,
    in_doubt: u64,
    sandbox: Option<String>,
}

impl Caller {
    pub fn numbered(number: u32) -> Self {
        Self { number, ..Self::default() }
    }

    /// A call is in doubt until its answer has come.
    fn check_count(&mut self, count: u64) -> Result<(), Failure> {
        let before = std::mem::replace(&mut self.count, count);
        let in_doubt = std::mem::take(&mut self.in_doubt);
        require((before + 1..=before + in_doubt).contains(&count), || {
            format!("a session's counter went from {before} to {count}")
        })
    }
}

fn require(is_right: bool, fault: impl FnOnce() -> String) -> Result<(), Failure> {
    if is_right { Ok(()) } else { Err(Failure::new(WRONG_ANSWER, fault())) }
}

fn nonce() -> String {
    format!("{:016x}", rand::random::<u64>())
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// Returns the function's count.
fn check_echo(answer: &Value, sent: &str) -> Result<u64, Failure> {
    require(answer["echo"] == sent, || format!("{sent} was sent, and the answer was {answer}"))?;
    Ok(answer["count"].as_u64().unwrap_or(0))
}

pub struct Work {
    target: Target,
    server: Server,
    /// Names its function and its secret, and labels its sandboxes.
    pub mark: String,
    secret: String,
    /// What is forked.
    parent: OnceLock<String>,
    making: TaskTracker,
}

impl Work {
    pub fn new(plan: &Plan, server: Server) -> Self {
        let mark = format!("loadtest-{}", &nonce()[..8]);
        let secret = nonce() + &nonce();
        Self { target: plan.target.clone(), server, mark, secret, parent: OnceLock::new(), making: TaskTracker::new() }
    }

    fn function(&self) -> Option<&str> {
        match &self.target {
            Target::Url(..) | Target::Scenario(Scenario::Create | Scenario::Forks, _) => None,
            Target::Function(name, ..) => Some(name),
            Target::Scenario(..) => Some(&self.mark),
        }
    }

    pub async fn pool_depth(&self) -> Option<PoolDepth> {
        let shown =
            self.server.api(Method::GET, &format!("/functions/{}", self.function()?), Value::Null).await.ok()?;
        PoolDepth::deserialize(&shown["pool"]).ok()
    }

    pub async fn prepare(&self) -> anyhow::Result<()> {
        let prepare = async {
            match &self.target {
                Target::Url(..) => Ok(()),
                Target::Function(name, ..) => {
                    self.server.api(Method::GET, &format!("/functions/{name}"), Value::Null).await.map(drop)
                }
                Target::Scenario(Scenario::Create | Scenario::Forks, _) => {
                    // The first sandbox also takes the template's snapshot, and opens its pool.
                    let parent = self.create().await?.0;
                    self.exec(
                        self.parent.get_or_init(|| parent),
                        &format!("echo {0} > /tmp/mark; echo {0}", self.mark),
                        &self.mark,
                    )
                    .await
                }
                Target::Scenario(scenario, more) => self.deploy(*scenario, more).await,
            }
        };
        prepare.await.map_err(|failure| anyhow!("cannot prepare the run: {}", failure.detail))
    }

    async fn deploy(&self, scenario: Scenario, more: &str) -> Result<(), Failure> {
        let own = match scenario {
            Scenario::Unused => "isolation = 'request'".into(),
            Scenario::Sessions => "session.pause_after = '1s'\nsession.suspend_after = '3s'".into(),
            Scenario::Webhooks => {
                self.server.api(Method::PUT, &format!("/secrets/{}", self.mark), json!({"value": self.secret})).await?;
                format!("concurrency = 16\nwebhook = [{{ scheme = 'github', secret = '{}' }}]", self.mark)
            }
            Scenario::Warm => "concurrency = 16".into(),
            _ => String::new(),
        };
        fn key(line: &str) -> &str {
            line.split('=').next().unwrap_or_default().trim()
        }
        let own =
            own.lines().chain(["warmup = ['/']"]).filter(|line| more.lines().all(|given| key(given) != key(line)));
        let settings = own.chain([more]).collect::<Vec<_>>().join("\n");
        let pack = || {
            let mut archive = tar::Builder::new(Vec::new());
            for (name, content) in [("main.py", include_str!("function.py")), ("hearth.toml", &settings)] {
                let mut header = tar::Header::new_gnu();
                header.set_size(content.len() as u64);
                header.set_mode(0o644);
                archive.append_data(&mut header, name, content.as_bytes())?;
            }
            archive.into_inner()
        };
        let archive = pack().map_err(|error| Failure::new("", error))?;
        let deployed =
            send(self.server.request(Method::PUT, &format!("/v1/functions/{}", self.mark)).body(archive)).await?;
        let wanted = deployed.json()["settings"]["pool"]["warm"].as_u64();
        let began = Instant::now();
        while self.pool_depth().await.map(|depth| depth.warm) < wanted && began.elapsed() < FILL_TIMEOUT {
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    pub async fn once(&self, caller: &mut Caller) -> Outcome {
        let server = &self.server;
        let sent = nonce();
        let scenario = match &self.target {
            Target::Url(url, request) => {
                return plain(server.http.request(request.method.clone(), url.clone()), request).await;
            }
            Target::Function(name, path, request) => {
                return plain(server.request(request.method.clone(), &format!("/fn/{name}{path}")), request).await;
            }
            Target::Scenario(scenario, _) => *scenario,
        };
        let call = || server.request(Method::POST, &format!("/fn/{}", self.mark)).body(sent.clone());
        match scenario {
            Scenario::Warm | Scenario::Burst | Scenario::Unused => {
                let answer = send(call()).await?;
                let count = check_echo(&answer.json(), &sent)?;
                require(scenario != Scenario::Unused || count == 1, || {
                    format!("an unused sandbox had had {count} calls")
                })?;
                Ok(answer.header("hearth-start"))
            }
            Scenario::Sessions => {
                caller.in_doubt += 1;
                let answer = send(call().header("hearth-session", format!("user-{}", caller.number))).await?;
                let verdict = caller.check_count(check_echo(&answer.json(), &sent)?);
                match answer.header("hearth-recovered") {
                    Some(snapshot) => Err(Failure::new("recovered", format!("a session went back to {snapshot}"))),
                    None => verdict.map(|()| answer.header("hearth-start")),
                }
            }
            Scenario::Create => {
                let (id, start) = self.create().await?;
                self.exec(caller.sandbox.insert(id), &format!("echo {sent}"), &sent).await.map(|()| Some(start))
            }
            Scenario::Forks => {
                let parent = self.parent.get().map_or("", String::as_str);
                let child = self.make(format!("/sandboxes/{parent}/fork"), json!({})).await?["items"][0].take();
                self.exec(caller.sandbox.insert(text(&child["id"])), "cat /tmp/mark", &self.mark).await?;
                Ok(Some(text(&child["start"])))
            }
            Scenario::Webhooks => self.deliver(&sent).await.map(|()| None),
        }
    }

    /// The server makes a sandbox even if its caller gives up, so the call is seen through, for `clear_up` to find it.
    async fn make(&self, path: String, body: Value) -> Result<Value, Failure> {
        let server = self.server.clone();
        let call = self.making.spawn(async move { server.api(Method::POST, &path, body).await });
        call.await.unwrap_or_else(|error| Err(Failure::new("broken", error)))
    }

    /// Its id, and how it started.
    async fn create(&self) -> Result<(String, String), Failure> {
        let settings = json!({"labels": {self.mark.as_str(): "1"}, "delete_after": SANDBOX_LIFE});
        let made = self.make("/sandboxes".into(), settings).await?;
        Ok((text(&made["id"]), text(&made["start"])))
    }

    async fn exec(&self, sandbox: &str, line: &str, expected: &str) -> Result<(), Failure> {
        let done =
            self.server.api(Method::POST, &format!("/sandboxes/{sandbox}/exec"), json!({"command": line})).await?;
        require(text(&done["stdout"]).trim() == expected, || format!("`{line}` gave {done}"))
    }

    async fn deliver(&self, event: &str) -> Result<(), Failure> {
        let signature =
            hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.secret.as_bytes()), event.as_bytes()));
        let request = self.server.request(Method::POST, &format!("/hooks/{}", self.mark)).body(event.to_owned());
        let request = request.header("x-github-delivery", event);
        let began = Instant::now();
        let id = text(&send(request.header("x-hub-signature-256", format!("sha256={signature}"))).await?.json()["id"]);
        loop {
            // So the end is seen at most a fifth late.
            sleep(began.elapsed() / 5).await;
            let shown = self.server.api(Method::GET, &format!("/invocations/{id}"), Value::Null).await?;
            match shown["state"].as_str() {
                Some("queued" | "running") => {}
                Some("succeeded") => {
                    return check_echo(
                        &serde_json::from_str(&text(&shown["response"]["body"])).unwrap_or_default(),
                        event,
                    )
                    .map(drop);
                }
                _ => return Err(Failure::new("invocation_failed", text(&shown["error"]))),
            }
        }
    }

    async fn delete(&self, path: &str) -> Result<(), Failure> {
        let outcome = self.server.api(Method::DELETE, path, Value::Null).await.map(drop);
        outcome.or_else(|failure| if failure.code == "not_found" { Ok(()) } else { Err(failure) })
    }

    /// After a request, and outside its latency.
    pub async fn tidy(&self, caller: &mut Caller) {
        if let Some(id) = caller.sandbox.take() {
            let _ = self.delete(&format!("/sandboxes/{id}")).await;
        }
    }

    pub async fn clear_up(&self) -> anyhow::Result<()> {
        let mark = &self.mark;
        self.making.close();
        let all_made = timeout(MAKE_TIMEOUT, self.making.wait()).await;
        let clear = async {
            match self.target {
                Target::Url(..) | Target::Function(..) => Ok(()),
                Target::Scenario(Scenario::Create | Scenario::Forks, _) => loop {
                    let page = self
                        .server
                        .api(Method::GET, &format!("/sandboxes?label={mark}%3D1&limit=20"), Value::Null)
                        .await?;
                    let Some(left) = page["items"].as_array().filter(|left| !left.is_empty()) else { return Ok(()) };
                    for sandbox in left {
                        self.delete(&format!("/sandboxes/{}", text(&sandbox["id"]))).await?;
                    }
                },
                Target::Scenario(..) => {
                    self.delete(&format!("/functions/{mark}?force=true")).await?;
                    self.delete(&format!("/secrets/{mark}")).await
                }
            }
        };
        clear.await.map_err(|failure| anyhow!("{}", failure.detail))?;
        all_made.map_err(|_| anyhow!("some sandboxes were still being made"))
    }
}

async fn plain(builder: RequestBuilder, request: &Request) -> Outcome {
    let builder = builder.headers(request.headers.clone());
    let answer = send(request.body.clone().into_iter().fold(builder, RequestBuilder::body)).await?;
    if let Some(expected) = &request.expect {
        let body = String::from_utf8_lossy(&answer.body);
        require(body.contains(expected), || format!("it lacks {expected:?}: {body}"))?;
    }
    Ok(answer.header("hearth-start"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_may_skip_only_the_calls_whose_answers_were_lost() {
        let mut caller = Caller::default();
        let verdicts = [(1, 1), (1, 2), (1, 4), (1, 5), (3, 7), (1, 7), (1, 1), (2, 4)].map(|(calls, count)| {
            caller.in_doubt += calls;
            caller.check_count(count).is_ok()
        });
        assert_eq!(verdicts, [true, true, false, true, true, false, false, false]);
    }
}
