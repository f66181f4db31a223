//! `ls`, `rm`, `traceinfo`, progress, and the manuals.

use std::collections::BTreeSet;

use serde_json::json;
use trace_format::Event;

use super::{edit, info, replay};
use crate::harness::{Run, Sandbox, forge};

#[test]
fn traces_are_listed_and_removed() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.shell("backspin ls").stdout, "");
    let listed = sandbox.shell("backspin record true; backspin record sh -c :; backspin ls");
    let [first, second] = listed.stdout.lines().collect::<Vec<_>>()[..] else { panic!("{listed}") };
    assert!(first.starts_with("true-0 ") && first.ends_with(r#"["true"]"#), "{listed}");
    assert!(second.starts_with("sh-0 ") && second.ends_with("(latest)"), "{listed}");

    sandbox.backspin(&["rm", "missing", "latest-trace"]).run().exits_with(66);
    assert_eq!(sandbox.shell("ls .local/share/backspin").stdout, "true-0\n");
}

#[test]
fn the_long_listing_says_how_each_run_ended() {
    let sandbox = Sandbox::new();
    let listed = sandbox.shell(
        "backspin record true; backspin record sh -c 'exit 3' || :
         backspin record sh -c 'kill -SEGV $$' || :
         backspin record true; truncate -s -30 .local/share/backspin/true-1/events
         mkfifo fifo; backspin record cat fifo & exec 3> fifo
         until backspin ls | grep -q fifo; do sleep 0.01; done; backspin ls -l; exec 3>&-; wait",
    );
    let endings = ["ENDED", "exit 0", "exit 3", "SIGSEGV", "cut short", "recording"];
    assert_eq!(listed.stdout.lines().count(), endings.len(), "{listed}");
    for (line, ending) in listed.stdout.lines().zip(endings) {
        assert!(line.contains(ending), "{listed}");
    }
}

#[test]
fn pruning_takes_only_old_traces_that_have_ended() {
    let left = Sandbox::new().shell(
        "export XDG_DATA_HOME=$PWD; mkfifo fifo
         backspin record true; backspin record -o elsewhere true
         backspin record cat fifo & exec 3> fifo
         cd backspin; mkdir notes; echo mine > notes/events; echo mine > file; ln -s ../elsewhere link
         touch -d '3 days ago' */* file; backspin record echo > /dev/null
         backspin rm --older-than 4d; test -e true-0
         backspin rm --older-than 2d; exec 3>&-; wait; backspin replay -a link; ls",
    );
    assert_eq!(left.stdout, "cat-0\necho-0\nfile\nlatest-trace\nlink\nnotes\n");
}

/// The inode of the trace's largest copy, which is that of libc.
const INODE: &str = "inode() { stat -c %i $1/$(ls -S $1 | head -n 1); }; export XDG_DATA_HOME=$PWD";

#[test]
fn traces_of_one_home_share_their_copies_and_outlive_each_other() {
    Sandbox::new().shell(&format!(
        "{INODE}; backspin record true; backspin record echo; backspin record -o alone true
         backspin record --until-fail false || :; cd backspin
         test $(inode true-0) = $(inode echo-0) -a $(inode true-0) = $(inode false-0)
         test $(inode true-0) != $(inode ../alone)
         backspin rm true-0 false-0; mv echo-0 ../moved; backspin replay -a ../moved; rmdir $PWD"
    ));
}

#[test]
fn a_copy_that_is_damaged_or_open_to_others_is_not_shared() {
    let spoilers = [
        "printf x | dd of=$copy conv=notrunc",
        "chmod 666 $copy",
        "mv $copy ..; ln -s ../../${copy##*/} $copy",
    ];
    for spoil in spoilers {
        Sandbox::new().shell(&format!(
            "{INODE}; backspin record true; cd backspin; copy=true-0/$(ls -S true-0 | head -n 1); {spoil}
             backspin record true; backspin replay -a
             test $(stat -c %h%a true-1/${{copy##*/}}) = 1600"
        ));
    }
}

#[test]
fn rm_removes_only_traces() {
    let sandbox = Sandbox::new();
    sandbox.shell("backspin record -o trace true; touch trace/notes; mkdir a; echo b > a/events");
    let before = sandbox.shell("find .");
    for (name, status) in [("trace", 1), ("a", 66), ("a/events", 66), (".", 66)] {
        sandbox.backspin(&["rm", name]).run().exits_with(status);
    }
    sandbox.shell("find .").prints_the_same_as(&before);
}

#[test]
fn traceinfo_sums_up_even_a_damaged_trace() {
    let sandbox = Sandbox::new();
    sandbox.record(&["-o", "trace"], &["sh", "-c", "/bin/true; exit 4"]).exits_with(4);
    let whole = info(&sandbox, "trace");
    let facts = ["command", "processes", "threads", "status", "damage"].map(|name| &whole[name]);
    assert_eq!(json!(facts), json!([["sh", "-c", "/bin/true; exit 4"], 2, 2, 4, null]));

    edit(&sandbox, "trace/events", |file| file.truncate(file.len() - 1));
    sandbox.backspin(&["traceinfo", "trace"]).run().exits_with(65);
    assert!(info(&sandbox, "trace")["damage"].as_str().unwrap().contains("cut short"));
}

#[test]
fn names_from_a_trace_do_not_command_the_terminal() {
    const NAME: &str = "a\x1b[31m\u{9b}0m\x07\r";
    let sandbox = Sandbox::new();
    sandbox.command("cp").args(["/bin/true", NAME]).run().succeeds();
    sandbox.record(&[], &[&format!("./{NAME}")]).succeeds();
    let trace = ".local/share/backspin/latest-trace";
    edit(&sandbox, &format!("{trace}/events"), |file| {
        forge::events(file, |event| {
            if let Event::End { early } = event {
                *early = Some(NAME);
            }
        })
    });
    let printed = sandbox.shell("backspin ls; backspin traceinfo; backspin dump").stdout
        + &replay(&sandbox, trace).succeeds().stderr;
    assert!(!printed.replace('\n', "").contains(char::is_control), "{printed:?}");
    assert_eq!(info(&sandbox, trace)["ended_early"], NAME);
}

/// The replay is held up by its output, which nobody reads at first.
#[test]
fn progress_shows_on_a_terminal_and_only_there() {
    let sandbox = Sandbox::new();
    sandbox.record(&[], &["seq", "50000"]).succeeds();
    let slowly = "backspin replay -a | { head -c1; sleep 0.7; cat; } >/dev/null";
    assert_eq!(sandbox.shell(slowly).stderr, "");
    let terminal = sandbox.command("script").args(["-qec", slowly, "/dev/null"]).run().succeeds();
    let shown = &terminal.stdout;
    assert!(shown.contains("replaying: ") && shown.ends_with("%\r\x1b[K"), "{shown:?}");
}

#[test]
fn completions_and_the_manual_know_the_options() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "complete",
        r#"source <(backspin completions bash); COMP_WORDS=(backspin record --max-s); COMP_CWORD=2
           _backspin backspin --max-s record; echo "${COMPREPLY[@]}""#,
    );
    assert_eq!(sandbox.shell("bash complete").stdout, "--max-size\n");
    let page = sandbox.shell("backspin man").stdout;
    assert!([".TH backspin 1", ".SH PACK", r"max\-size"].iter().all(|it| page.contains(it)));
}

#[test]
fn the_docs_name_every_command_and_option() {
    let (sandbox, docs) = (Sandbox::new(), include_str!("../../docs/commands.md"));
    let help = sandbox.shell("backspin --help").stdout;
    let list = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = list.map_while(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"record"), "{help}");
    for command in commands.into_iter().filter(|command| *command != "help") {
        let is_about_it = |section: &&str| {
            section.lines().next().unwrap().split(['`', ' ']).any(|word| word == command)
        };
        let section = docs.split("\n## ").find(is_about_it).expect(command);
        let help = sandbox.backspin(&[command, "--help"]).run().succeeds().stdout;
        let options = |text: &str| -> BTreeSet<String> {
            let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '-');
            let is_option =
                |word: &&str| word.starts_with("--") && word.contains(char::is_alphabetic);
            words.filter(is_option).filter(|word| *word != "--help").map(Into::into).collect()
        };
        let (offered, named) = (options(&help), options(section));
        assert!(offered.is_subset(&named), "{command}: {:?}", offered.difference(&named));
    }
}
