//! The command's options and formats, and `origin` in gdb.

use std::fs;

use super::{Build, C, CORPUS, is_in, list, report, sandbox_with};
use crate::gdb::debug;
use crate::harness::{Run, Sandbox};

fn recorded(build: Build, case: &str) -> Sandbox {
    let sandbox = sandbox_with(build);
    sandbox.record(&[], &["./failures", case]);
    sandbox
}

/// Builds the corpus inside the sandbox, whose user can then read its source.
fn recorded_with_source(case: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("failures.c", fs::read(format!("{CORPUS}/failures.c")).unwrap());
    sandbox.shell("cc -g -pthread failures.c -o failures");
    sandbox.record(&[], &["./failures", case]);
    sandbox
}

#[track_caller]
fn has_in_order(text: &str, pieces: &[&str]) {
    let mut rest = text;
    for piece in pieces {
        rest = rest.split_once(piece).unwrap_or_else(|| panic!("no {piece:?} in:\n{text}")).1;
    }
}

#[test]
fn the_text_leads_to_the_store_from_a_pack_alone() {
    let sandbox = recorded_with_source("null_across_threads");
    sandbox.shell("backspin pack --sources . -o packed; rm -r failures failures.c .local");
    let text = sandbox.shell("backspin explain packed").stdout;
    has_in_order(
        &text,
        &[
            "SIGSEGV in thread",
            "read of 0x0",
            "send_reply  failures.c:",
            "conn->buffer->length",
            "The null pointer",
            "copied",
            "clone_conn",
            "stored",
            "reset_conn",
            "->buffer = NULL;",
            "To go there: ",
        ],
    );
    let command = text.lines().find_map(|line| line.strip_prefix("To go there: ")).unwrap();
    let session = sandbox
        .shell(&format!("{command} -- -batch -ex 'break reset_conn' -ex continue -ex when"))
        .stdout;
    let event = command.split(' ').skip_while(|word| *word != "-g").nth(1).unwrap();
    has_in_order(&session, &["Breakpoint 1, reset_conn", &format!("Completed event: {event}\n")]);
}

#[test]
fn a_source_file_that_has_changed_is_not_quoted() {
    let sandbox = recorded_with_source("wild_call");
    assert!(report(&sandbox, &[])["backtrace"][0]["source"].is_string());
    sandbox.shell("sed -i 1d failures.c; touch -d '1 minute' failures.c");
    let frame = &report(&sandbox, &[])["backtrace"][0];
    assert!(frame["source"].is_null() && frame["line"].is_u64(), "{frame}");
}

#[test]
fn without_debug_info_there_are_symbols_and_offsets() {
    let sandbox = recorded(Build("failures.c", &["cc", "-O2", "-pthread"]), "wild_call");
    has_in_order(
        &sandbox.shell("backspin explain").stdout,
        &["dispatch+0x", "stored", "poison_handler+0x"],
    );
    sandbox.shell("strip failures");
    sandbox.record(&[], &["./failures", "wild_call"]);
    has_in_order(
        &sandbox.shell("backspin explain").stdout,
        &["failures+0x", "stored", "failures+0x", "0xdead0"],
    );
}

#[test]
fn the_failure_is_the_first_crash_or_else_the_first_processs_exit() {
    let sandbox = sandbox_with(C[1]);
    let record = |script| sandbox.record(&[], &["sh", "-c", script]);
    record("./failures failing_exit; true").succeeds();
    has_in_order(&sandbox.shell("backspin explain").stdout, &["no failure"]);
    assert!(report(&sandbox, &[])["failure"].is_null());
    let exit = report(&sandbox, &["-p", "failures"]);
    assert!(is_in(&exit, "give_up") && exit["failure"]["exit_status"] == 3, "{exit:#}");
    assert_eq!(exit["failure"]["stderr"][0], "no luck");
    sandbox
        .backspin(&["explain", "-p", "nobody"])
        .run()
        .exits_with(1)
        .complains_of(&["backspin ps"]);

    record("./failures failing_exit; ./failures endless_recursion; ./failures wild_call; exit 1");
    let crash = report(&sandbox, &[]);
    assert!(is_in(&crash, "recurse") && list(&crash["origin"]).is_empty(), "{crash:#}");
    has_in_order(crash["failure"]["description"].as_str().unwrap(), &["end of the stack"]);
}

#[test]
fn max_time_ends_the_report_and_says_so() {
    let sandbox = recorded(C[0], "write_after_free");
    let cut = report(&sandbox, &["--max-time", "1ms"]);
    assert!(list(&cut["heap"]).is_empty() && cut["unfinished"].is_string(), "{cut:#}");
    has_in_order(
        &sandbox.shell("backspin explain --max-time 1ms").stdout,
        &["ends here", "--max-time"],
    );
}

#[test]
fn recorded_text_stays_text_on_a_terminal_and_in_a_browser() {
    let sandbox = recorded_with_source("handled_fault");
    sandbox.shell("mv failures '<i>x'");
    sandbox.record(&[], &["./<i>x", "handled_fault"]);
    let text = sandbox.shell("backspin explain --html -o page.html").stdout;
    assert!(text.contains("<b>crashed</b>") && !text.contains('\x1b'), "{text}");

    // The page allows no script, so another page looks into it.
    sandbox.write(
        "outer.html",
        "<iframe width=900 src=page.html onload=\"
            const page = this.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
            const seen = {
                markup: all('b, i, script').length, headline: all('h1')[0].textContent,
                stderr: page.getElementById('stderr').textContent,
                lines: all('details[open] mark').map((mark) => mark.innerText),
                pins: all('svg a').filter((pin) => pin.getBoundingClientRect().width > 5
                    && page.querySelector(pin.getAttribute('href'))).length,
            };
            document.body.textContent = 'SEEN' + JSON.stringify(seen).replace(/[<>&]/g, (c) => '\\\\u00' + c.charCodeAt(0).toString(16)) + 'SEEN';
        \"></iframe>",
    );
    let browser = sandbox.shell(
        "chromium --headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync \
         --disable-background-networking --disable-component-update --host-resolver-rules='MAP * ~NOTFOUND' \
         --allow-file-access-from-files --user-data-dir=profile --dump-dom \"file://$PWD/outer.html\"",
    );
    let seen = browser
        .stdout
        .split("SEEN")
        .nth(1)
        .and_then(|it| serde_json::from_str::<serde_json::Value>(it).ok());
    let seen = seen.unwrap_or_else(|| panic!("the page failed: {browser}"));
    assert!(seen["markup"] == 0 && seen["pins"] == 2, "{seen}");
    has_in_order(seen["headline"].as_str().unwrap(), &["SIGSEGV", "(<i>x)"]);
    has_in_order(seen["stderr"].as_str().unwrap(), &["<b>crashed</b>"]);
    has_in_order(&seen["lines"].to_string(), &["conn->buffer->length", "->buffer = NULL"]);
}

#[test]
fn origin_in_gdb_follows_any_value_and_goes_to_its_source() {
    debug(
        &recorded(C[0], "null_across_threads"),
        &[
            &["break innocent_count if conn == 0"],
            &["continue", "SIGSEGV"],
            &["origin conn -> buffer", "copied", "clone_conn", "stored", "reset_conn", "!innocent"],
            &["origin $rax", "clone_conn", "reset_conn"],
            &["origin conn->served", "adjusted", "innocent_count"],
            &["origin conn", "allocated", "new_conn"],
            &["origin", "Usage"],
            &["frame", "send_reply"],
            &["origin --go conn->buffer", "reset_conn", "Checkpoint 1"],
            &["backtrace 1", "reset_conn"],
            &["print ((struct conn *) conn)->buffer", "spare"],
            &["continue", "SIGSEGV", "send_reply"],
        ],
    );
}
