//! The traces in `tests/stored`, which earlier releases have recorded.

use std::fs;
use std::path::Path;

use super::{info, replay};
use crate::gdb::debug_with;
use crate::harness::Sandbox;

#[test]
fn they_replay_pack_cut_and_debug() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/stored");
    let paths = fs::read_dir(stored).unwrap().map(|entry| entry.unwrap().path());
    let traces: Vec<_> =
        paths.filter(|it| it.is_dir() || it.extension() == Some("pack".as_ref())).collect();
    assert!(traces.iter().any(|it| it.is_dir()) && traces.iter().any(|it| it.is_file()));
    for trace in traces {
        let sandbox = Sandbox::new();
        if trace.is_dir() {
            sandbox.shell("mkdir stored");
            for file in fs::read_dir(&trace).unwrap().flatten() {
                sandbox.copy_in(&file.path(), &format!("stored/{}", file.file_name().display()));
            }
        } else {
            sandbox.copy_in(&trace, "stored");
        }
        let expected = fs::read_to_string(trace.with_extension("txt")).unwrap();
        let last = info(&sandbox, "stored")["events"].as_u64().unwrap();
        let from = last - 6;
        sandbox.shell(&format!(
            "backspin pack -o whole stored; backspin pack --from {from} -o from stored
             backspin pack --last 1us -o last stored"
        ));
        for whole in ["stored", "whole"] {
            assert_eq!(replay(&sandbox, whole).succeeds().stdout, expected);
        }
        for end in ["from", "last"] {
            let kept = replay(&sandbox, end).succeeds().stdout;
            assert!(expected.ends_with(&kept) && kept.len() < expected.len(), "{end}: {kept}");
        }
        assert_eq!(info(&sandbox, "from")["first_event"], from);
        let (run, last) = (format!("run {}", last - 1), (last - 1).to_string());
        for trace in ["stored", "from"] {
            let steps: &[&[&str]] =
                &[&["reverse-continue", "No more reverse"], &[&run], &["when", &last]];
            debug_with(&sandbox, &["-e", trace], steps);
        }
    }
}
