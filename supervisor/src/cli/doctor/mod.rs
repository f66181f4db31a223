//! `backspin doctor`: what this host can do, what it cannot, and the remedy for each.

mod probes;

use std::fmt::Write;

use anyhow::Result;

use crate::counter::{self, Unusable};
use crate::record::{Refusal, Target};

/// What it means for a probe to fail.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Loss {
    Recording,
    Speed,
    Convenience,
}

struct Check {
    name: &'static str,
    probe: fn() -> Result<()>,
    loss: Loss,
    remedy: &'static str,
}

#[rustfmt::skip]
const CHECKS: &[Check] = &[
    Check { name: "Linux 5.4 or later", probe: probes::kernel, loss: Loss::Recording,
        remedy: "upgrade the kernel" },
    Check { name: "xsave", probe: probes::xsave, loss: Loss::Recording,
        remedy: "give the virtual machine a CPU model that has it, and boot without `noxsave`" },
    Check { name: "/proc", probe: probes::proc, loss: Loss::Recording,
        remedy: "mount the proc file system of this pid namespace at /proc" },
    Check { name: "ptrace", probe: probes::ptrace, loss: Loss::Recording,
        remedy: "run outside other tracers, set kernel.yama.ptrace_scope to 0 or 1, boot without \
                 proc_mem.force_override=never, and let the sandbox allow ptrace, \
                 process_vm_readv and process_vm_writev" },
    Check { name: "seccomp filters", probe: probes::seccomp, loss: Loss::Recording,
        remedy: "use a kernel with CONFIG_SECCOMP_FILTER, and let the sandbox allow seccomp" },
    Check { name: "trapping rdtsc", probe: probes::rdtsc, loss: Loss::Recording,
        remedy: "let the sandbox allow prctl(PR_SET_TSC)" },
    Check { name: "sparse shared memory", probe: probes::arena, loss: Loss::Recording,
        remedy: "raise `ulimit -v` and `ulimit -f`, and let the sandbox allow memfd_create" },
    Check { name: "userfaultfd", probe: probes::userfaultfd, loss: Loss::Speed,
        remedy: "preempting a thread hashes all of its memory; use Linux 6.7, and let the sandbox \
                 allow userfaultfd" },
    Check { name: "pidfd_getfd", probe: probes::pidfd_getfd, loss: Loss::Speed,
        remedy: "preempting a thread hashes all of its memory; use Linux 5.6, and let the sandbox \
                 allow pidfd_getfd (in Docker, --cap-add=SYS_PTRACE)" },
    Check { name: "PAGEMAP_SCAN", probe: probes::pagemap_scan, loss: Loss::Speed,
        remedy: "preempting a thread takes longer with large sparse mappings; use Linux 6.7" },
    Check { name: "FSGSBASE", probe: probes::fsgsbase, loss: Loss::Speed,
        remedy: "replay makes a syscall at each thread switch; use Linux 5.9" },
    Check { name: "close_range", probe: probes::close_range, loss: Loss::Speed,
        remedy: "replay starts slowly under a high `ulimit -n`; lower that, or use Linux 5.9" },
    Check { name: "CPUID faulting", probe: probes::cpuid_faulting, loss: Loss::Convenience,
        remedy: "a JVM's trace may replay only on this machine; record on a CPU that has it" },
    Check { name: "a trace home", probe: probes::trace_home, loss: Loss::Convenience,
        remedy: "point XDG_DATA_HOME at a writable directory, or use `record -o DIR`" },
    Check { name: "gdb", probe: probes::gdb, loss: Loss::Convenience,
        remedy: "install gdb to debug here, or `pack` the trace and debug elsewhere" },
];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        self.target.pid().map_or_else(examine_host, |pid| examine_process(pid, &self.target))
    }
}

fn examine_process(pid: i32, target: &Target) -> Result<u8> {
    const RISK: &str = "It survives the end of `record` by any signal, a full disk, and an error of Backspin's.\n\
        If the tracer itself (bs-tracer) is killed, a standby detaches, after a SIGSTOP and a SIGCONT. The program\n\
        dies instead if the tracer was at work or a thread was at a trap just then, if the standby is killed too,\n\
        as for lack of memory, or if the program is PID 1 or one that Backspin may not signal.";
    match target.examine() {
        Ok(family) => {
            let others = match family.len() - 1 {
                0 => String::new(),
                1 => " and its descendant".into(),
                count => format!(" and its {count} descendants"),
            };
            super::print(&format!("Backspin can attach to process {pid}{others}.\n{RISK}\n"))
        }
        Err(Refusal { pid: culprit, cause, remedy }) => {
            let verdict = format!("Backspin cannot attach to process {pid}.");
            super::print(&format!(
                "FAILED   process {culprit}: {cause}\n         {remedy}\n{verdict}\n"
            ))?;
            Ok(super::FAILURE)
        }
    }
}

fn examine_host() -> Result<u8> {
    let (mut report, mut can_record) = (String::new(), true);
    for Check { name, probe, loss, remedy } in CHECKS {
        let Err(error) = probe() else {
            writeln!(report, "ok       {name}")?;
            continue;
        };
        let verdict = match loss {
            Loss::Recording => "FAILED",
            Loss::Speed => "slower",
            Loss::Convenience => "absent",
        };
        writeln!(report, "{verdict}   {name}: {error:#}\n         {remedy}")?;
        can_record &= *loss != Loss::Recording;
    }
    let name = "the counter of retired conditional branches, for --points=rcb";
    match counter::find() {
        Ok(_) => writeln!(report, "ok       {name}")?,
        Err(Unusable { cause, remedy }) => {
            writeln!(report, "absent   {name}: {cause}\n         {remedy}")?
        }
    }
    writeln!(report, "This host {} record.", if can_record { "can" } else { "cannot" })?;
    super::print(&report)?;
    Ok(if can_record { 0 } else { super::FAILURE })
}
