//! Each probe tries the facility itself, since a version number says nothing of a sandbox.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use linux_raw_sys::general::PAGE_IS_PRESENT;
use rrpage::layout::RR_PAGE;
use rrpage::record::Commons;
use rustix::fs::{Access, access};
use rustix::process::{self as own, PidfdFlags, PidfdGetfdFlags};
use trace_format::{Addr, Span};

use crate::cli::home;
use crate::sys::arena::{Shared, create};
use crate::sys::pagemap::{self, Query};
use crate::sys::userfaultfd::WriteWatch;
use crate::sys::{self, blank, process, query};
use crate::tracee::{Memory, Signal, Task, Waited};

/// Runs what would change this process for good, or might kill it.
fn in_child(attempt: impl FnOnce() -> io::Result<()>) -> Result<()> {
    query::set_ignored(Signal::SIGCHLD.0.into(), false)?;
    let errno = |error: io::Error| error.raw_os_error().unwrap_or(1);
    let child = Task(process::fork(|| attempt().err().map_or(0, errno))?);
    let Waited::Dead(status) = child.wait()? else { bail!("the probe stopped") };
    match ExitStatus::from_raw(status).code() {
        Some(0) => Ok(()),
        Some(errno) => Err(io::Error::from_raw_os_error(errno).into()),
        None => bail!("the probe was killed by {}", Signal(status as u8 & 0x7f)),
    }
}

pub fn kernel() -> Result<()> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    ensure!(numbers.take(2).ge([5u32, 4]), "this is {release}");
    Ok(())
}

pub fn xsave() -> Result<()> {
    ensure!(sys::cpu::xcr0() != 0, "the CPU or the kernel lacks it");
    Ok(())
}

pub fn proc() -> Result<()> {
    let itself = fs::read_link("/proc/self")?;
    ensure!(itself == std::process::id().to_string(), "it shows another pid namespace");
    Ok(())
}

pub fn ptrace() -> Result<()> {
    let (silent, _writer) = rustix::pipe::pipe()?;
    let task = Task(process::fork(|| {
        let _ = own::set_parent_process_death_signal(Some(own::Signal::KILL));
        rustix::io::read(&silent, &mut [0]).map_or(1, |_| 0)
    })?);
    let examine = || -> Result<()> {
        Task::seize(task.0, 0).context("attaching")?;
        task.interrupt()?;
        let (stopped, _) = task.wait()?.stopped()?;
        let registers = stopped.registers()?;
        stopped.extended_state().context("reading vector registers")?;
        let code: [u8; 1] = task.read_value(registers.ip()).context("reading memory")?;
        task.write(Addr(registers.rsp), &[0]).context("writing memory")?;
        Memory::open(task)?.poke(registers.ip(), &code).context("changing code")
    };
    let outcome = examine();
    task.send(Signal::SIGKILL)?;
    while !matches!(task.wait(), Ok(Waited::Dead(_)) | Err(_)) {}
    outcome
}

pub fn seccomp() -> Result<()> {
    use linux_raw_sys::ptrace::{BPF_RET, SECCOMP_RET_ALLOW, sock_filter};
    let allow = [sock_filter { code: BPF_RET as u16, jt: 0, jf: 0, k: SECCOMP_RET_ALLOW }];
    in_child(|| {
        rustix::thread::set_no_new_privs(true)?;
        process::install_filter(&allow)
    })
}

pub fn rdtsc() -> Result<()> {
    in_child(blank::make_rdtsc_fault)
}

pub fn arena() -> Result<()> {
    in_child(|| Shared::<Commons>::map(create(size_of::<Commons>())?, 0).map(drop))
}

pub fn userfaultfd() -> Result<()> {
    in_child(|| WriteWatch::of_this_process().map(drop))
}

pub fn pidfd_getfd() -> Result<()> {
    in_child(|| {
        let process = own::pidfd_open(own::getpid(), PidfdFlags::empty())?;
        Ok(own::pidfd_getfd(&process, process.as_raw_fd(), PidfdGetfdFlags::empty()).map(drop)?)
    })
}

pub fn pagemap_scan() -> Result<()> {
    let (any_page, file): (Span, _) = (RR_PAGE, File::open("/proc/self/pagemap")?);
    let query = Query { any_of: PAGE_IS_PRESENT, ..Query::default() };
    Ok(pagemap::scan(&file, any_page, query, &mut Vec::new())?)
}

pub fn fsgsbase() -> Result<()> {
    ensure!(sys::cpu::has_base_instructions(), "the CPU or the kernel lacks it");
    Ok(())
}

pub fn cpuid_faulting() -> Result<()> {
    Ok(sys::cpu::probe_cpuid_faulting()?)
}

pub fn close_range() -> Result<()> {
    in_child(|| blank::close_from(u32::MAX))
}

pub fn trace_home() -> Result<()> {
    let home = home::home().ok().context("neither XDG_DATA_HOME nor HOME names one")?;
    let nearest = home.ancestors().find(|folder| folder.exists()).unwrap_or(&home);
    access(nearest, Access::WRITE_OK).with_context(|| format!("cannot write in {nearest:?}"))
}

pub fn gdb() -> Result<()> {
    let path = env::var_os("PATH").unwrap_or_default();
    let is_found =
        env::split_paths(&path).any(|it| access(it.join("gdb"), Access::EXEC_OK).is_ok());
    ensure!(is_found, "it is not on PATH");
    Ok(())
}
