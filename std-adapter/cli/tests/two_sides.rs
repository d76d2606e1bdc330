//! `doorbell perf --server` and `--client`, on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use doorbell::{Address, Admission, Endpoint, ErrorKind, Match, Peer, Queue};
use serde_json::{Value, json};

type Settings<'a> = &'a [(&'a str, &'a str)];

const PROTOCOL: &str = "doorbell-perf 1";
const TASK: u64 = u64::MAX;

/// A running `doorbell perf`, which does not outlive its test.
struct Side {
    child: Child,
    stderr: BufReader<ChildStderr>,
}

impl Side {
    fn start(arguments: &str, settings: Settings<'_>) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_doorbell"));
        command.arg("perf").args(arguments.split_whitespace()).envs(settings.iter().copied());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { stderr: BufReader::new(child.stderr.take().unwrap()), child }
    }

    /// The rest of the next line on standard error.
    fn says(&mut self, opening: &str) -> String {
        let mut line = String::new();
        self.stderr.read_line(&mut line).unwrap();
        line.strip_prefix(opening).unwrap_or_else(|| panic!("it said {line:?}")).trim().into()
    }

    /// Its exit code, standard output and the rest of its standard error. A pipe holds all that it prints.
    fn end(mut self) -> (Option<i32>, String, String) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while self.child.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "it hangs");
            std::thread::sleep(Duration::from_millis(5));
        }
        let stdout = std::io::read_to_string(self.child.stdout.take().unwrap()).unwrap();
        (self.child.wait().unwrap().code(), stdout, std::io::read_to_string(&mut self.stderr).unwrap())
    }

    fn succeeds(self) -> String {
        let (code, stdout, stderr) = self.end();
        assert_eq!(code, Some(0), "{stderr}");
        stdout
    }

    fn fails_with(self, complaint: &str) {
        let (code, stdout, stderr) = self.end();
        assert!(matches!(code, Some(1 | 2)) && stdout.is_empty() && stderr.contains(complaint), "{stderr}");
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// A server, and where it listens.
fn server(arguments: &str, settings: Settings<'_>) -> (Side, String) {
    let mut server = Side::start(&format!("--server --bind 127.0.0.1 --port 0 {arguments}"), settings);
    let place = server.says("Listening on ");
    (server, place)
}

fn client(place: &str, arguments: &str, settings: Settings<'_>) -> Side {
    Side::start(&format!("--client {place} {arguments}"), settings)
}

fn greeting(place: &str) -> Address {
    let text = std::io::read_to_string(TcpStream::connect(place).unwrap()).unwrap();
    text.strip_prefix(PROTOCOL).unwrap().parse().unwrap()
}

/// Plays the client by hand.
fn join(place: &str) -> (Endpoint, Peer) {
    let mut endpoint = Endpoint::new().unwrap();
    let peer = endpoint.connect(&greeting(place), 1, Queue::default(), PROTOCOL.as_bytes()).unwrap();
    endpoint.recv(Match::tag(TASK).from(peer), &mut [0u8; 32]).unwrap();
    (endpoint, peer)
}

/// Runs every test with the same settings on both sides, which must meet over `path`.
fn run_everything(settings: Settings<'_>, path: &str) {
    let (mut server, place) = server("", settings);
    let report: Value = serde_json::from_str(&client(&place, "-t 1ms --json", settings).succeeds()).unwrap();
    assert_eq!([&report["path"], &report["server"]], [path, &place]);
    assert_eq!(report["cpus"], json!([null, null]));
    let rows = report["results"].as_array().unwrap();
    let mut tests: Vec<_> = rows.iter().map(|row| row["test"].as_str().unwrap()).collect();
    tests.dedup();
    assert_eq!(tests.join(" "), "latency rate bandwidth match-posted match-unexpected put get atomic");
    assert!(
        rows.iter().all(|row| row["value"].as_f64() > Some(0.0) && row.get("floor") == Some(&Value::Null))
    );
    assert_eq!(server.says("Following a client over "), path);
    assert_eq!(server.succeeds(), "");
}

#[test]
fn every_test_runs_over_shared_memory() {
    run_everything(&[], "shm");
}

#[test]
fn every_test_runs_over_tcp() {
    run_everything(&[("DOORBELL_TRANSPORTS", "tcp"), ("DOORBELL_TCP_INTERFACE", "lo")], "tcp");
}

#[test]
fn the_table_names_the_server_the_path_and_the_cpus_and_has_no_floor() {
    let cpu = rustix::thread::sched_getcpu();
    let (server, place) = server(&format!("--cpus {cpu}"), &[]);
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    assert!(status.contains(&format!("Cpus_allowed_list:\t{cpu}\n")), "{status}");
    let place = place.replace("127.0.0.1", "localhost");
    let table = client(&place, &format!("latency -s 8 -t 1ms -c {cpu}"), &[]).succeeds();
    let heading = format!("This client on CPU {cpu} and the server at {place} on CPU {cpu}, over shm.");
    assert!(table.starts_with(&heading) && table.contains("p99") && !table.contains("floor"), "{table}");
    server.succeeds();
}

#[test]
fn strangers_learn_no_secret_and_hold_nobody_up() {
    let (server, place) = server("", &[]);
    let mut callers: Vec<_> = (0..100).map(|_| TcpStream::connect(&place).unwrap()).collect();
    for caller in &mut callers[..50] {
        _ = caller.write_all(b"GET / HTTP/1.1\r\n\r\n\xFF\0");
    }
    let (address, mut endpoint) = (greeting(&place), Endpoint::new().unwrap());
    assert_eq!(address, address.without_secret());
    let peer = endpoint.connect(&address, 1, Queue::default(), b"something else").unwrap();
    assert_eq!(endpoint.wait_connected(peer).unwrap_err().kind(), ErrorKind::Rejected);
    assert!(client(&place, "atomic -t 1ms", &[]).succeeds().contains("atomic"));
    server.succeeds();
}

#[test]
fn tasks_beyond_the_limits_are_refused() {
    let task = |test: &str, size: u64, secs: u64| {
        json!({"test": test, "size": size, "buffers": "private", "time": {"secs": secs, "nanos": 0}})
            .to_string()
    };
    for (text, complaint) in [
        (task("latency", (1 << 30) + 1, 1), "a size from 0 to 1GiB"),
        (task("put", u64::MAX, 1), "a size from 0 to 1GiB"),
        (task("match-posted", 0, 1), "from 1 to 500000"),
        (task("match-unexpected", 500_001, 1), "from 1 to 500000"),
        (task("atomic", 0, 1), "a size from 8 to 8"),
        (task("rate", 8, 0), "from 1ms to 1h"),
        (task("rate", 8, u64::MAX), "from 1ms to 1h"),
        (task("nap", 8, 1), "unknown variant"),
        ("{".into(), "a task is refused"),
        (" ".repeat(1000), "1000 bytes"),
    ] {
        let (server, place) = server("", &[]);
        let (mut endpoint, peer) = join(&place);
        endpoint.send(peer, TASK, text.as_str()).unwrap();
        drop(endpoint);
        server.fails_with(complaint);
    }
}

#[test]
fn an_absurd_number_of_rounds_is_refused() {
    let (server, place) = server("", &[]);
    let (mut endpoint, peer) = join(&place);
    let task = r#"{"test": "put", "size": 8, "buffers": "shared", "time": {"secs": 1, "nanos": 0}}"#;
    endpoint.send(peer, TASK, task).unwrap();
    endpoint.recv(2, &mut [0u64]).and_then(|_| endpoint.send(peer, 2, &[u64::MAX])).unwrap();
    drop(endpoint);
    server.fails_with("too many rounds");
}

#[test]
fn either_side_reports_the_death_of_the_other() {
    for kills_server in [false, true] {
        let (mut server, place) = server("", &[]);
        let client = client(&place, "latency -t 1h", &[]);
        server.says("Following a client");
        let (victim, survivor) = if kills_server { (server, client) } else { (client, server) };
        drop(victim);
        survivor.fails_with(&ErrorKind::PeerLost.to_string());
    }
}

#[test]
fn a_client_says_when_there_is_no_server() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let place = listener.local_addr().unwrap().to_string();
    let gone = format!("{PROTOCOL} {}\n", Endpoint::new().unwrap().address().without_secret().expose_hex());
    let mut open = Vec::new();
    for (answer, complaint) in [
        ("SSH-2.0-OpenSSH\r\n", "is not `doorbell perf --server`"),
        (&"x".repeat(1000), "is not `doorbell perf --server`"),
        (&gone, "no link connects"),
        ("", "no greeting in 5s"),
    ] {
        let client = client(&place, "", &[]);
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(answer.as_bytes()).unwrap();
        client.fails_with(complaint);
        open.push(stream);
    }
    // The accepted sockets keep the port from being given to anyone else.
    drop(listener);
    client(&place, "", &[]).fails_with(&format!("no server at {place}: Connection refused"));
}

#[test]
fn a_client_gives_up_on_a_server_that_never_accepts() {
    let (listener, mut endpoint) = (TcpListener::bind("127.0.0.1:0").unwrap(), Endpoint::new().unwrap());
    endpoint.listen(1, Admission::Anyone).unwrap();
    let client = client(&listener.local_addr().unwrap().to_string(), "", &[]);
    let address = endpoint.address().without_secret();
    writeln!(listener.accept().unwrap().0, "{PROTOCOL} {}", address.expose_hex()).unwrap();
    client.fails_with("no link connects");
}

#[test]
fn options_that_do_not_fit_are_explained() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = listener.local_addr().unwrap();
    let server = format!("--server --bind 127.0.0.1 --port {}", taken.port());
    for (arguments, complaint) in [
        (server.clone(), "cannot listen on 127.0.0.1:"),
        (format!("{server} latency"), "cannot be used with"),
        (format!("{server} --client {taken}"), "cannot be used with"),
        (format!("{server} --cpus 0,1"), "one CPU number"),
        (format!("--client {taken} --cpus 99999"), "there is no CPU 99999"),
        (format!("--client {taken} --port 1"), "go with --server"),
        ("--client 127.0.0.1:0".into(), "from 1 to 65535"),
        ("--cpus 0".into(), "two CPU numbers"),
    ] {
        Side::start(&arguments, &[]).fails_with(complaint);
    }
}
