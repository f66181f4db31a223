//! Serving on a port, the protocol itself, and what tools written for rr expect.

use std::fs::OpenOptions;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::{gdb_command, recorded};
use crate::harness::{Run, Running, Sandbox};

/// Returns the server, and the command that it says will start gdb.
pub(super) fn serve(sandbox: &Sandbox, options: &[&str]) -> (Running, String) {
    let server = sandbox.backspin(&["replay", "-s", "0"]).args(options).start();
    let line = server.wait_for("'\n").lines().nth(1).unwrap().to_owned();
    assert!(line.starts_with("  'gdb' "), "{line}");
    (server, line)
}

pub(super) struct Client(BufReader<TcpStream>);

impl Client {
    pub fn connect(line: &str) -> Self {
        let (_, rest) = line.split_once("'-ex' 'target extended-remote ").unwrap();
        let stream = TcpStream::connect(rest.split_once('\'').unwrap().0).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn ask(&mut self, body: &str) -> String {
        self.ask_then(body, "")
    }

    /// Sends more bytes along with the packet.
    pub fn ask_then(&mut self, body: &str, more: &str) -> String {
        let checksum = body.bytes().fold(0, u8::wrapping_add);
        self.0.get_mut().write_all(format!("${body}#{checksum:02x}{more}").as_bytes()).unwrap();
        let mut reply = Vec::new();
        self.0.skip_until(b'$').unwrap();
        self.0.read_until(b'#', &mut reply).unwrap();
        assert!(self.0.read_exact(&mut [0; 2]).is_ok(), "no reply to {body:?}");
        reply.pop();
        String::from_utf8_lossy(&reply).into()
    }
}

#[test]
fn the_printed_command_connects_and_the_server_ends_with_gdb() {
    let sandbox = recorded("stepping");
    sandbox.shell("rm stepping");
    let (server, line) = serve(&sandbox, &[]);
    let gdb = sandbox.shell(&format!("{line} -batch -ex 'break add' -ex continue"));
    assert!(gdb.stdout.contains("add (number=1)"), "{gdb}");
    server.finish().succeeds();
}

#[test]
fn a_gdb_with_no_executable_gets_it_from_the_trace() {
    let sandbox = recorded("stepping");
    sandbox.shell("rm stepping");
    let (server, line) = serve(&sandbox, &[]);
    let connect = line.split('\'').find(|word| word.starts_with("target ")).unwrap();
    let gdb = sandbox.shell(&format!("gdb -batch -ex '{connect}' -ex 'break add' -ex continue"));
    assert!(gdb.stdout.contains("add (number=1)"), "{gdb}");
    server.finish().succeeds();
}

#[test]
fn the_next_debugger_finds_the_replay_where_it_was() {
    let sandbox = recorded("stepping");
    let (_server, line) = serve(&sandbox, &["-k"]);
    sandbox.shell(&format!("{line} -batch -ex 'break add if number == 4' -ex continue"));
    let gdb = sandbox.shell(&format!("{line} -batch -ex 'print total'"));
    assert!(gdb.stdout.contains("$1 = 14"), "{gdb}");
}

#[test]
fn the_ends_of_the_trace_are_worded_as_rr_words_them() {
    let sandbox = recorded("stepping");
    let (server, line) = serve(&sandbox, &[]);
    let mut client = Client::connect(&line);
    assert!(client.ask("vCont;c").starts_with("T09"));
    let start = client.ask("bc");
    assert!(start.starts_with("T00") && start.contains("replaylog:begin"), "{start}");
    let when: String = b"Completed event: 0\n".iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(client.ask("qRRCmd:when:-1"), when);
    assert_eq!(client.ask("qRRCmd:7768656e"), when);
    client.ask("vCont;s");
    client.ask("qRRCmd:checkpoint:-1");
    let registers = client.ask("g");
    for resume in ["vCont;c", "bc"] {
        assert!(client.ask("vRun;;6331").starts_with('T'));
        assert!(client.ask(resume).starts_with("T00"));
        assert_eq!(client.ask("g"), registers);
    }
    drop(client);
    server.finish().succeeds();
}

#[test]
fn a_thread_with_a_low_id_has_one_name() {
    let sandbox = Sandbox::new();
    if !sandbox
        .command("unshare")
        .args(["-Urpf", "--mount-proc", "true"])
        .status()
        .unwrap()
        .success()
    {
        skip!("this machine gives no process namespace");
    }
    sandbox.shell("unshare -Urpf --mount-proc --kill-child backspin record true");
    let (_server, line) = serve(&sandbox, &[]);
    let mut client = Client::connect(&line);
    let (list, stop) = (client.ask("qfThreadInfo"), client.ask("?"));
    assert!(stop.contains(&format!("thread:{};", &list[1..])), "{list}, then {stop}");
}

#[test]
fn malformed_packets_end_no_session() {
    let sandbox = recorded("stepping");
    let (server, line) = serve(&sandbox, &[]);
    let mut client = Client::connect(&line);
    let registers = client.ask("g");
    let starts = "m p P G M X Z0, Z0,1,1;X Z2, z2, Hg Hc T qXfer:auxv:read:: qXfer:features:read: qRRCmd: \
        qGetTLSAddr: qSymbol: vFile:open: vFile:pread: vFile:fstat: vCont;t vAttach; QPassSignals: \
        _M _m QRestoreRegisterState: QCatchSyscalls:1; vFile:readlink: qXfer:threads:read::";
    let starts: Vec<_> = starts.split(' ').collect();
    let pieces = ["0", "1", "-1", "ffffffffffffffff", "p1.", ",", ",", ":", ";", "zz", "}", "é"];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let tail: String = (0..rng.u8(..6)).map(|_| rng.choice(pieces).unwrap()).collect();
        client.ask(&format!("{}{tail}", rng.choice(&starts).unwrap()));
    }
    assert_eq!(client.ask("g"), registers);
    drop(client);
    server.finish().succeeds();
}

#[test]
fn damage_is_a_stop_and_then_the_status() {
    let sandbox = Sandbox::new();
    // It runs long enough for the recorder to close a chunk.
    sandbox.record(&["-o", "trace"], &["sh", "-c", "echo early; sleep 2; echo late"]).succeeds();
    let events = OpenOptions::new().write(true).open(sandbox.path("trace/events")).unwrap();
    events.set_len(events.metadata().unwrap().len() - 1).unwrap();
    let commands = ["continue", "reverse-continue"];
    let session = gdb_command(&sandbox, &["trace"], &commands).run().exits_with(65);
    let expected = ["early", "cut short", "No more reverse-execution history"];
    assert!(expected.iter().all(|text| session.stdout.contains(text)), "{session}");
}

#[test]
fn a_gdb_that_never_connects_is_not_waited_for() {
    let session = recorded("stepping").backspin(&["replay", "--", "--version"]).run().succeeds();
    assert!(session.stdout.starts_with("GNU gdb"), "{session}");
}
