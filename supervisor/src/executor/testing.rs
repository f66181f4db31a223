//! A small traced program with `rrpage` mapped, for tests of the executor and of points.

use std::ffi::CString;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use iced_x86::{Decoder, DecoderOptions, Instruction};
use linux_raw_sys::general::{
    CLONE_PARENT, MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE, SIGCHLD,
};
use object::{Object, ObjectSymbol};
use rrpage::layout::{IMAGE, RESERVED, RR_PAGE};
use rustix::process::{Resource, Rlimit};
use syscalls::Sysno;
use trace_format::{Addr, Registers, Span};

use super::{Executor, Outcome, Request};
use crate::sys::process::{self, StringArray};
use crate::tracee::{Memory, Resume, Signal, Stop, Stopped, Task, Waited, image, maps};

/// The kernel kills a guest that has used this much CPU time.
const CPU_SECONDS: u64 = 60;

pub struct Guest {
    pub task: Stopped,
    pub memory: Memory,
    pub executor: Executor,
    symbols: Vec<(String, Addr)>,
}

impl Guest {
    /// Builds a program from Intel-syntax assembly, and stops it at its first line. It has a stack,
    /// 64 KiB of zeros at `data`, and a section `.jit` that is writable and executable.
    pub fn assemble(source: &str) -> Self {
        let source = format!(
            ".intel_syntax noprefix\n.section .jit, \"awx\"\n.bss\n.balign 4096\ndata: .skip 65536\n\
             .text\n.globl _start\n_start: mov eax, 110\nsyscall\n{source}\n"
        );
        let folder = tempfile::tempdir().unwrap();
        let (input, output) = (folder.path().join("guest.s"), folder.path().join("guest"));
        std::fs::write(&input, source).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-nostdlib", "-static-pie", "-o"]).args([&output, &input]);
        let result = cc.output().unwrap();
        assert!(result.status.success(), "{}", String::from_utf8_lossy(&result.stderr));

        let mut guest = Self::start(&output, &[]);
        let base = maps::read(*guest.task).unwrap().into_iter().find(|it| it.name == output);
        let base = base.unwrap().range.start;
        let bytes = std::fs::read(&output).unwrap();
        let elf = object::read::elf::ElfFile64::<object::LittleEndian>::parse(&*bytes).unwrap();
        let symbols = elf.symbols().map(|it| (it.name().unwrap().to_owned(), base + it.address()));
        guest.symbols = symbols.collect();
        guest
    }

    /// Runs a program until just after its first `getppid`.
    pub fn start(program: &Path, arguments: &[&str]) -> Self {
        let path = CString::new(program.as_os_str().as_bytes()).unwrap();
        let arguments = arguments.iter().map(|argument| CString::new(*argument).unwrap());
        let arguments = StringArray::new([path.clone()].into_iter().chain(arguments).collect());
        // Either would make two copies of a process differ: the kernel writes the CPU's number to
        // an `rseq` area, and the output of the `xsavec` in lazy binding varies.
        let environment = [c"GLIBC_TUNABLES=glibc.pthread.rseq=0", c"LD_BIND_NOW=1"];
        let environment = StringArray::new(environment.map(CString::from).into());
        let filter = seccomp_filter::record(RR_PAGE.start.0);
        let (mut wait, mut go) = std::io::pipe().unwrap();
        let pid = process::fork(|| {
            let limit = Rlimit { current: Some(CPU_SECONDS), maximum: Some(CPU_SECONDS) };
            if wait.read(&mut [0]).is_ok()
                && rustix::process::setrlimit(Resource::Cpu, limit).is_ok()
                && rustix::thread::set_no_new_privs(true).is_ok()
                && process::install_filter(&filter).is_ok()
            {
                process::execve(&path, &arguments, &environment);
            }
            127
        });
        let task = Task::seize(pid.unwrap(), 0).unwrap();
        go.write_all(&[0]).unwrap();
        let (mut task, mut stop) = task.wait().unwrap().stopped().unwrap();
        while stop != Stop::Seccomp || task.registers().unwrap().orig_rax != Sysno::getppid as u64 {
            stop = task.run(Resume::Continue).unwrap();
        }

        let registers = task.registers().unwrap();
        let mut map = Registers { orig_rax: Sysno::mmap as u64, ..registers };
        let (protection, flags) = (PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED);
        map.set_syscall_args([IMAGE.start.0, IMAGE.length, protection.into(), flags.into(), !0, 0]);
        task.set_registers(&map).unwrap();
        assert_eq!(task.run(Resume::ToSyscallExit).unwrap(), Stop::SyscallExit);
        let guest = Self::adopt(task, registers.normalized(), Executor::default(), Vec::new());
        guest.memory.poke(IMAGE.start, image::BYTES).unwrap();
        guest
    }

    fn adopt(
        task: Stopped,
        at: Registers,
        executor: Executor,
        symbols: Vec<(String, Addr)>,
    ) -> Self {
        task.set_registers(&at).unwrap();
        Self { memory: Memory::open(*task).unwrap(), task, executor, symbols }
    }

    /// A copy in the same state, as a checkpoint is.
    pub fn fork(&mut self) -> Self {
        let flags = CLONE_PARENT | SIGCHLD;
        let task = Task(self.task.inject(Sysno::clone, &[flags.into()]).unwrap() as i32);
        let (task, stop) = task.wait().unwrap().stopped().unwrap();
        assert_eq!(stop, Stop::Interrupted);
        Self::adopt(task, self.registers(), self.executor.clone(), self.symbols.clone())
    }

    pub fn symbol(&self, name: &str) -> Addr {
        self.symbols.iter().find(|symbol| symbol.0 == name).unwrap().1
    }

    pub fn registers(&self) -> Registers {
        self.task.registers().unwrap().normalized()
    }

    pub fn run(&mut self, request: Request) -> Outcome {
        self.executor.run(&mut self.task, &self.memory, request).unwrap()
    }

    pub fn next_instruction(&self) -> Instruction {
        let (address, mut code) = (self.registers().ip(), [0; 15]);
        let length = self.memory.peek(address, &mut code);
        Decoder::with_ip(64, &code[..length], address.0, DecoderOptions::NONE).decode()
    }

    /// Runs one whole instruction natively, and returns the signal that it raised, if any.
    pub fn step(&mut self) -> Option<Signal> {
        let instruction = self.next_instruction();
        loop {
            let Stop::Signal(signal) = self.task.run(Resume::Step).unwrap() else {
                panic!("a syscall")
            };
            let code = self.task.signal_info().unwrap().code();
            match (signal, code as u32) {
                // Leaving a syscall stop counts as a step.
                (Signal::SIGTRAP, linux_raw_sys::general::TRAP_BRKPT) => {}
                (Signal::SIGTRAP, linux_raw_sys::general::TRAP_TRACE) => {
                    let is_same = self.registers().rip == instruction.ip();
                    if !(is_same && instruction.is_string_instruction()) {
                        return None;
                    }
                }
                _ => return Some(signal),
            }
        }
    }

    /// Runs natively up to the next syscall, and puts the thread back before that instruction. It
    /// has then lost `rcx` and `r11`.
    pub fn run_natively_to_syscall(&mut self) {
        assert_eq!(self.task.run(Resume::Continue).unwrap(), Stop::Seccomp);
        let at = self.task.registers().unwrap();
        let before = Registers { rip: at.rip - 2, rax: at.orig_rax, ..at.normalized() };
        self.task.set_registers(&before).unwrap();
    }

    /// Runs natively for a while, and stops between two instructions.
    pub fn run_natively_for(&mut self, time: Duration) {
        let path = format!("/proc/{}/schedstat", self.task.task().0);
        let on_cpu = || {
            let nanoseconds = std::fs::read_to_string(&path).ok()?.split(' ').next()?.parse().ok();
            nanoseconds.filter(|it| *it != 0).map(Duration::from_nanos)
        };
        let enough = on_cpu().map(|before| before + time / 2);
        let stop = self.task.run_with_wait(Resume::Continue, |task| {
            std::thread::sleep(time);
            // On a crowded machine it may not have had a core yet.
            while on_cpu().zip(enough).is_some_and(|(now, enough)| now < enough) {
                std::thread::sleep(time / 2);
            }
            task.interrupt()?;
            task.wait()
        });
        assert_eq!(stop.unwrap(), Stop::Interrupted);
        if self.next_instruction().is_string_instruction() {
            assert_eq!(self.step(), None);
        }
    }

    /// Lets the kernel run the syscall that the thread stands before.
    pub fn make_syscall(&mut self) {
        for (how, stop) in
            [(Resume::Continue, Stop::Seccomp), (Resume::ToSyscallExit, Stop::SyscallExit)]
        {
            assert_eq!(self.task.run(how).unwrap(), stop);
        }
        let call = self.task.registers().unwrap();
        if [Sysno::mprotect, Sysno::munmap].iter().any(|it| *it as u64 == call.orig_rax) {
            self.executor.invalidate(Span::pages(Addr(call.rdi), call.rsi));
        }
    }

    #[track_caller]
    pub fn assert_same_state(&self, native: &Self) {
        assert_eq!(self.registers(), native.registers());
        let [ours, theirs] = [self, native].map(|guest| guest.task.extended_state().unwrap());
        // Up to the x87 opcode; its instruction pointer; and from MXCSR, less the header.
        for part in [0..5, 8..16, 24..416, 576..ours.area().len()] {
            assert_eq!(ours.area()[part.clone()], theirs.area()[part]);
        }
        for mapping in maps::read(*native.task).unwrap() {
            if mapping.protection & PROT_WRITE != 0 && !mapping.range.overlaps(RESERVED) {
                let [ours, theirs] = [self, native].map(|guest| {
                    let mut bytes = vec![0; mapping.range.length as usize];
                    guest.task.read(mapping.range.start, &mut bytes).unwrap();
                    bytes
                });
                assert!(ours == theirs, "memory differs in {mapping:?}");
            }
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.task.send(Signal::SIGKILL);
        while !matches!(self.task.wait(), Ok(Waited::Dead(_)) | Err(_)) {}
    }
}
