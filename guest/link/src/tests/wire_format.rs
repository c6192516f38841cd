//! Pins the bytes of every message. A suspended sandbox holds an old guest in its memory, and that guest knows only
//! these spellings, so an expected value in this file must never change.

use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::changes::{DeltaRequest, Summary, Whole};
use crate::disk::{FileAttributes, RawPath, Record};
use crate::exec::{CommandEnd, CommandInfo, Event, Exec, Window};
use crate::frame::Frame;
use crate::handshake::{Hello, Incarnation, Welcome};
use crate::hooks::Finding;
use crate::lambda::{Invocation, Outcome};
use crate::message::{self, Channel, Exit, FileEntry, FileKind, LimitsReached, Outbound, Program, Refusal, Request};
use crate::paths::{Change, ChangeKind, PathDetails, PathRequest, Watch};
use crate::{ResetKind, StreamReset};

const PROGRAM: &str = r#"{"argv":["sh"],"env":{"A":"b"},"dir":"/app","user":"u"}"#;
const TIME: &str = r#"{"secs_since_epoch":5,"nanos_since_epoch":6}"#;
const FILE_ENTRY: &str = r#"{"name":"f","kind":"file","bytes":1,"mode":2,"modified":3}"#;
const ATTRIBUTES: &str = r#"{"mode":1,"uid":2,"gid":3,"seconds":4,"nanos":5}"#;

/// Asserts that `value` is written as `json`, and that `json` is read as the same value.
#[track_caller]
fn pin<T: Serialize + DeserializeOwned>(value: T, json: &str) {
    let json = json
        .replace("PROGRAM", PROGRAM)
        .replace("TIME", TIME)
        .replace("FILE_ENTRY", FILE_ENTRY)
        .replace("ATTRIBUTES", ATTRIBUTES);
    assert_eq!(serde_json::to_string(&value).unwrap(), json);

    let decoded: T = serde_json::from_str(&json).unwrap();
    assert_eq!(serde_json::to_string(&decoded).unwrap(), json);
}

fn program() -> Program {
    Program {
        argv: vec!["sh".into()],
        env: [("A".into(), "b".into())].into(),
        dir: "/app".into(),
        user: "u".into(),
        ..Program::default()
    }
}

fn time() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(5, 6)
}

fn file_entry() -> FileEntry {
    FileEntry { name: "f".into(), kind: FileKind::File, bytes: 1, mode: 2, modified: 3 }
}

#[test]
fn requests_about_the_program_keep_their_json() {
    pin(Request::Start(program()), r#"{"start":PROGRAM}"#);
    pin(Request::Prepare(program()), r#"{"prepare":PROGRAM}"#);
    pin(Request::StartPrepared { is_lambda: true }, r#"{"start_prepared":{"is_lambda":true}}"#);
    pin(Request::Run(vec![("A".into(), vec![1])]), r#"{"run":[["A",[1]]]}"#);
    pin(Request::AwaitExit, r#""await_exit""#);
    pin(Request::Exits, r#""exits""#);
    pin(Request::AwaitPort(1), r#"{"await_port":1}"#);
    pin(Request::AwaitOtherPort(1), r#"{"await_other_port":1}"#);
    pin(Request::AwaitAccepting(1), r#"{"await_accepting":1}"#);
    pin(Request::AwaitSettled, r#""await_settled""#);
    pin(Request::Connect(1), r#"{"connect":1}"#);
    pin(Request::Serve(1), r#"{"serve":1}"#);
    pin(Request::Output(Channel::Stdout), r#"{"output":"stdout"}"#);
    pin(Request::Output(Channel::Stderr), r#"{"output":"stderr"}"#);
}

#[test]
fn requests_about_the_sandbox_keep_their_json() {
    pin(Request::LimitsReached, r#""strain""#);
    pin(Request::AwaitOutOfMemory, r#""await_out_of_memory""#);
    pin(Request::Trust { digest: "d".into() }, r#"{"trust":{"digest":"d"}}"#);
    pin(Request::SetClock(time()), r#"{"set_clock":TIME}"#);
    pin(Request::Halt, r#""halt""#);
    pin(Request::Proceed, r#""proceed""#);
    pin(Request::Export, r#""export""#);
    pin(Request::Import {}, r#"{"import":{}}"#);
    pin(Request::Monitor, r#""monitor""#);
    pin(Request::HaltAndInspect, r#""halt_and_inspect""#);
    pin(Request::KillLargest { min_bytes: 1 }, r#"{"kill_largest":{"min_bytes":1}}"#);
    pin(Request::MeasureCpu(Duration::new(1, 2)), r#"{"measure_cpu":{"secs":1,"nanos":2}}"#);
    pin(Request::Terminate, r#""terminate""#);
    pin(Request::OfferDirect { port: 80, socket: "a".into() }, r#"{"offer_direct":{"port":80,"socket":"a"}}"#);
}

#[test]
fn requests_about_changes_keep_their_json() {
    let request = DeltaRequest { includes_tmp: true, whole: Whole::IfLogIsLong };
    pin(Request::Delta(request), r#"{"delta":{"includes_tmp":true,"whole":"if_log_is_long"}}"#);
    pin([Whole::No, Whole::Yes], r#"["no","yes"]"#);
    pin(Request::Summarize, r#""summarize""#);
    pin([Summary::Missing, Summary::Folder, Summary::Other], r#"["missing","folder","other"]"#);
    pin([Summary::File(1), Summary::Link(2)], r#"[{"file":1},{"link":2}]"#);
}

#[test]
fn the_records_of_a_delta_keep_their_json() {
    use crate::changes::Record::*;
    let path = || RawPath::new(b"a");
    let stamp = FileAttributes { mode: 1, uid: 2, gid: 3, seconds: 4, nanos: 5 };
    pin([Reset, End], r#"["reset","end"]"#);
    pin(Forget { path: path() }, r#"{"forget":{"path":"a"}}"#);
    pin(Folder { path: path(), stamp, opaque: true }, r#"{"folder":{"path":"a","stamp":ATTRIBUTES,"opaque":true}}"#);
    pin(File { file: 1, stamp, bytes: 2 }, r#"{"file":{"file":1,"stamp":ATTRIBUTES,"bytes":2}}"#);
    pin(Data { offset: 1, bytes: 2 }, r#"{"data":{"offset":1,"bytes":2}}"#);
    pin(Name { path: path(), file: 1 }, r#"{"name":{"path":"a","file":1}}"#);
    pin(Link { path: path(), stamp, to: path() }, r#"{"link":{"path":"a","stamp":ATTRIBUTES,"to":"a"}}"#);
    pin(Pipe { path: path(), stamp }, r#"{"pipe":{"path":"a","stamp":ATTRIBUTES}}"#);
    pin(Removed { path: path() }, r#"{"removed":{"path":"a"}}"#);
}

#[test]
fn requests_about_commands_keep_their_json() {
    pin(
        Request::Exec(Exec::plain(program())),
        r#"{"exec":{"program":PROGRAM,"timeout_millis":null,"terminal":null,"keeps_stdin":false,"is_background":false,"label":""}}"#,
    );
    pin(Request::Attach(1), r#"{"attach":1}"#);
    pin(Request::Follow(1), r#"{"follow":1}"#);
    pin(Request::Feed { pid: 1, closes: true }, r#"{"feed":{"pid":1,"closes":true}}"#);
    pin(Request::Signal { pid: 1, number: 9 }, r#"{"signal":{"pid":1,"number":9}}"#);
    let window = Window { rows: 2, cols: 3 };
    pin(Request::Resize { pid: 1, window }, r#"{"resize":{"pid":1,"window":{"rows":2,"cols":3}}}"#);
    pin(Request::Commands, r#""commands""#);
    pin(Request::AwaitCommands, r#""await_commands""#);
}

#[test]
fn requests_about_files_keep_their_json() {
    let watch = Watch { path: "/a".into(), is_recursive: true };
    pin(Request::ReadFile("/a".into()), r#"{"read_file":"/a"}"#);
    pin(
        Request::WriteFile { path: "/a".into(), user: "u".into(), mode: Some(1) },
        r#"{"write_file":{"path":"/a","user":"u","mode":1}}"#,
    );
    pin(Request::RemoveFile("/a".into()), r#"{"remove_file":"/a"}"#);
    pin(Request::Path(PathRequest::Home("u".into())), r#"{"path":{"home":"u"}}"#);
    pin(PathRequest::Inspect("/a".into()), r#"{"inspect":"/a"}"#);
    pin(PathRequest::List { path: "/a".into(), depth: 1 }, r#"{"list":{"path":"/a","depth":1}}"#);
    pin(PathRequest::MakeFolder { path: "/a".into(), user: "u".into() }, r#"{"make_folder":{"path":"/a","user":"u"}}"#);
    pin(
        PathRequest::Move { from: "/a".into(), to: "/b".into(), user: "u".into() },
        r#"{"move":{"from":"/a","to":"/b","user":"u"}}"#,
    );
    pin(PathRequest::Watch(watch.clone()), r#"{"watch":{"path":"/a","is_recursive":true}}"#);
    pin(PathRequest::AddWatcher(watch), r#"{"add_watcher":{"path":"/a","is_recursive":true}}"#);
    pin(PathRequest::TakeChanges(1), r#"{"take_changes":1}"#);
    pin(PathRequest::RemoveWatcher(1), r#"{"remove_watcher":1}"#);
}

#[test]
fn lambda_messages_keep_their_json() {
    let invocation = Invocation { id: "i".into(), arn: "a".into(), timeout_millis: 1, client_context: None };
    pin(Request::StartRuntime(program()), r#"{"start_runtime":PROGRAM}"#);
    pin(Request::AwaitRuntime { is_copy: true }, r#"{"await_runtime":{"is_copy":true}}"#);
    pin(Request::Invoke(invocation), r#"{"invoke":{"id":"i","arn":"a","timeout_millis":1}}"#);
    pin(Outcome::Whole, r#""whole""#);
    pin(Outcome::Streamed { content_type: "t".into() }, r#"{"streamed":{"content_type":"t"}}"#);
    pin(Outcome::Failed("e".into()), r#"{"failed":"e"}"#);
}

#[test]
fn outbound_connections_keep_their_json() {
    pin(Outbound::Proxy, r#""proxy""#);
    pin(Outbound::Direct { host: "h".into(), port: 1 }, r#"{"direct":{"host":"h","port":1}}"#);
}

#[test]
fn refusable_replies_keep_their_json() {
    pin(Ok::<(), Refusal>(()), r#"{"Ok":null}"#);
    pin(Err::<(), Refusal>(Refusal::DiskFull), r#"{"Err":"disk_full"}"#);
    pin(Refusal::NotFound("e".into()), r#"{"not_found":"e"}"#);
    pin(Refusal::Invalid("e".into()), r#"{"invalid":"e"}"#);
    pin(Refusal::UnknownUser("e".into()), r#"{"unknown_user":"e"}"#);
}

#[test]
fn replies_about_processes_keep_their_json() {
    pin(Exit::Code(1), r#"{"code":1}"#);
    pin(Exit::Signal(9), r#"{"signal":9}"#);
    pin(
        LimitsReached { disk_is_full: true, is_out_of_memory: false, process_limit: Some(1), exit: None },
        r#"{"disk_is_full":true,"is_out_of_memory":false,"process_limit":1,"exit":null}"#,
    );
    let ending = Some(CommandEnd { exit: Exit::Code(0), timed_out: false });
    pin(
        CommandInfo {
            pid: 1,
            command: "c".into(),
            is_background: true,
            has_terminal: false,
            ending,
            label: "l".into(),
        },
        r#"{"pid":1,"command":"c","is_background":true,"has_terminal":false,"ending":{"exit":{"code":0},"timed_out":false},"label":"l"}"#,
    );
}

#[test]
fn a_command_listed_without_a_label_has_an_empty_one() {
    let json = r#"{"pid":1,"command":"c","is_background":true,"has_terminal":false,"ending":null}"#;
    assert_eq!(serde_json::from_str::<CommandInfo>(json).unwrap().label, "");
}

#[test]
fn replies_about_files_keep_their_json() {
    use ChangeKind::{Attributes, Created, MovedAway, Removed, Written};
    pin([FileKind::File, FileKind::Folder, FileKind::Link, FileKind::Other], r#"["file","folder","link","other"]"#);
    pin(
        PathDetails { path: "/f".into(), entry: file_entry(), owner: "o".into(), group: "g".into(), link_target: None },
        r#"{"path":"/f","entry":FILE_ENTRY,"owner":"o","group":"g","link_target":null}"#,
    );
    pin(Change { name: "f".into(), kind: Created }, r#"{"name":"f","kind":"created"}"#);
    pin([Written, Removed, MovedAway, Attributes], r#"["written","removed","moved_away","attributes"]"#);
}

#[test]
fn findings_keep_their_json() {
    pin(Finding::Draw("a".into()), r#"{"draw":"a"}"#);
    pin(Finding::DrawByProgram("a".into()), r#"{"draw_by_program":"a"}"#);
    pin(Finding::ReadRandomDevice, r#""read_random_device""#);
    pin(Finding::CannotReseed("a".into()), r#"{"cannot_reseed":"a"}"#);
    pin(Finding::RestoreHook, r#""restore_hook""#);
}

#[test]
fn the_handshake_keeps_its_json() {
    pin(Hello { received: 1, roots: "r".into() }, r#"{"received":1,"roots":"r"}"#);
    let incarnation = Incarnation { sandbox: "s".into(), epoch: 1 };
    let seed = ["7"; 32].join(",");
    pin(
        Welcome { incarnation, received: 2, time: time(), seed: [7; 32] },
        &format!(r#"{{"incarnation":{{"sandbox":"s","epoch":1}},"received":2,"time":TIME,"seed":[{seed}]}}"#),
    );
}

#[test]
fn disk_records_keep_their_json() {
    let stamp = FileAttributes { mode: 1, uid: 2, gid: 3, seconds: 4, nanos: 5 };
    let path = || RawPath::new(b"a");
    let to = || RawPath::new(b"\xff");
    pin(
        Record::Folder { path: path(), stamp, opaque: true },
        r#"{"folder":{"path":"a","stamp":ATTRIBUTES,"opaque":true}}"#,
    );
    pin(Record::File { path: path(), stamp, bytes: 1 }, r#"{"file":{"path":"a","stamp":ATTRIBUTES,"bytes":1}}"#);
    pin(Record::Data { offset: 1, bytes: 2 }, r#"{"data":{"offset":1,"bytes":2}}"#);
    pin(Record::HardLink { path: path(), to: to() }, r#"{"hard_link":{"path":"a","to":"ÿ"}}"#);
    pin(Record::Link { path: path(), stamp, to: to() }, r#"{"link":{"path":"a","stamp":ATTRIBUTES,"to":"ÿ"}}"#);
    pin(Record::Pipe { path: path(), stamp }, r#"{"pipe":{"path":"a","stamp":ATTRIBUTES}}"#);
    pin(Record::Removed { path: path() }, r#"{"removed":{"path":"a"}}"#);
    pin(Record::End, r#""end""#);
}

#[test]
fn a_reply_follows_its_length() {
    assert_eq!(message::encode(&()).unwrap(), b"\0\0\0\x04null");
}

#[tokio::test]
async fn command_events_keep_their_bytes() {
    let ending = CommandEnd { exit: Exit::Code(0), timed_out: true };
    let cases: [(Event, &[u8]); 4] = [
        (Event::Output(Channel::Stdout, b"hi".into()), b"\x01\0\0\0\x02hi"),
        (Event::Output(Channel::Stderr, b"hi".into()), b"\x02\0\0\0\x02hi"),
        (Event::Dropped(12), b"\x03\0\0\0\x0212"),
        (Event::Ended(ending), b"\x04\0\0\0\x24{\"exit\":{\"code\":0},\"timed_out\":true}"),
    ];
    for (event, mut bytes) in cases {
        assert_eq!(event.encode().unwrap(), bytes);
        assert_eq!(Event::read(&mut bytes).await.unwrap(), event);
    }
}

#[test]
fn frames_keep_their_bytes() {
    let cases: [(Frame<'_>, &[u8]); 6] = [
        (Frame::Open(7, b"p"), b"\x01\0\0\0\x07\0\0\0\x01p"),
        (Frame::Data(7, b"d"), b"\x02\0\0\0\x07\0\0\0\x01d"),
        (Frame::Finish(7), b"\x03\0\0\0\x07\0\0\0\0"),
        (Frame::Reset(7, b"r"), b"\x04\0\0\0\x07\0\0\0\x01r"),
        (Frame::Credit(7, 9), b"\x05\0\0\0\x07\0\0\0\x04\0\0\0\x09"),
        (Frame::Ack(9), b"\x06\0\0\0\0\0\0\0\x08\0\0\0\0\0\0\0\x09"),
    ];
    for (frame, bytes) in cases {
        let mut encoded = BytesMut::new();
        frame.encode(&mut encoded);
        assert_eq!(encoded, bytes);
        assert_eq!(Frame::decode(bytes), Ok(Some((frame, bytes.len()))));
    }
}

#[test]
fn reasons_for_a_reset_keep_their_words() {
    assert_eq!(StreamReset::not_connected().0, "nothing accepts connections on the port");
    assert_eq!(StreamReset::run_failed(Exit::Code(1)).0, "the program exited with code 1");
    assert_eq!(StreamReset::runtime_failed("it broke").0, "the runtime reports that it broke");
}

#[test]
fn each_reason_for_a_reset_is_read_as_its_kind() {
    for (reset, kind) in [
        (StreamReset::not_connected(), ResetKind::NotConnected),
        (StreamReset::run_failed(Exit::Code(9)), ResetKind::RunFailed { was_killed: false }),
        (StreamReset::run_failed(Exit::Code(137)), ResetKind::RunFailed { was_killed: true }),
        (StreamReset::run_failed(Exit::Signal(9)), ResetKind::RunFailed { was_killed: true }),
        (StreamReset::runtime_failed("it broke"), ResetKind::RuntimeFailed),
        (StreamReset::link_closed(), ResetKind::Other),
    ] {
        assert_eq!(ResetKind::of(&reset.0), kind, "{reset}");
    }
}
