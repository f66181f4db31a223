//! Real programs, unmodified.

use crate::harness::Scenario;

#[test]
fn shell_pipeline() {
    Scenario::shell("seq 20000 | sort -r | grep 7 | gzip | gunzip | sha256sum; yes | head -2")
        .matches_native();
}

#[test]
fn date() {
    Scenario::command(&["date", "+%N"]).replays();
}

#[test]
fn static_busybox() {
    let script = "busybox seq 500 | busybox awk '{ sum += $1 } END { print sum }'; echo done >&2";
    Scenario::command(&["busybox", "sh", "-c", script]).matches_native();
}

#[test]
fn perl() {
    // The order of a hash's keys is random.
    let script = r#"my %h = map { $_ => rand } 1..200; print join(",", %h), time, `echo $$`"#;
    Scenario::command(&["perl", "-e", script]).replays();
}

#[test]
fn sqlite_in_wal_mode() {
    let script = "pragma journal_mode = wal; create table t(n, noise);
        insert into t select value, randomblob(20) from generate_series(1, 20000);
        create index by_noise on t(noise); pragma wal_checkpoint; pragma integrity_check;
        select sum(n), hex(min(noise)) from t";
    for recorded in Scenario::command(&["sqlite3", "data.db", script]).replays() {
        assert!(recorded.stdout.starts_with("wal\n"), "{recorded}");
        assert!(recorded.stdout.contains("\nok\n200010000|"), "{recorded}");
    }
}

#[test]
fn sqlite_with_two_writers() {
    let script = "write() { for i in 1 2 3 4 5; do
            sqlite3 -cmd '.timeout 60000' data.db \"insert into t values ($i)\"; done; }
        write & write; wait; sqlite3 data.db 'select count(*), sum(n) from t'";
    Scenario::shell(script)
        .after_shell("sqlite3 data.db 'pragma journal_mode = wal; create table t(n)'")
        .matches_native();
}

#[test]
fn git_commit_and_gc() {
    let script =
        "cd repository; git add .; git commit -qm first; seq 9 >> 7; git commit -qam second
        git gc -q; git fsck; git log --format='%T %s'; git count-objects";
    Scenario::shell(script)
        .after_shell(
            "git config --global user.name Tester; git config --global user.email t@example.org
            git init -q repository; for i in $(seq 40); do seq ${i}00 > repository/$i; done",
        )
        .matches_native();
}

#[test]
fn gcc_under_parallel_make() {
    Scenario::shell("make -s -j2; ./sum")
        .after(|sandbox| {
            sandbox.write("Makefile", "CC = gcc\nCFLAGS = -O2\nsum: sum.o a.o b.o c.o\n");
            for (value, name) in ["a", "b", "c"].into_iter().enumerate() {
                sandbox.write(&format!("{name}.c"), format!("int {name}() {{ return {value}; }}"));
            }
            let main = r#"int a(), b(), c(); int main() { printf("%d\n", a() + b() + c()); }"#;
            sandbox.write("sum.c", format!("#include <stdio.h>\n{main}"));
        })
        .matches_native();
}

#[test]
fn python_with_asyncio_and_threads() {
    let scenario = Scenario::command(&["python3", "asyncio_threads.py"])
        .after(|sandbox| sandbox.add_file("asyncio_threads.py"));
    for recorded in scenario.replays() {
        assert_eq!(recorded.stdout.lines().count(), 80, "{recorded}");
    }
}
