//! The program's code: which file lies where, what its functions are called, and their source.

mod tail_calls;
mod unwind;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::Result;
use iced_x86::{Decoder, DecoderOptions, FastFormatter, Instruction};
use linux_raw_sys::general::PROT_EXEC;
use trace_format::{Addr, ObjectId, Span};

pub use self::tail_calls::with_tail_calls;
pub use self::unwind::{Activation, DWARF_ORDER, unwind};
use super::report::{Frame, Hex};
pub use crate::debug_info::demangle;
use crate::debug_info::{Library, Location, Module};
use crate::debugger::{Debugger, Mapping};
use crate::trace::Trace;

const LONGEST_SOURCE_LINE: usize = 200;

/// A longer function is not decoded.
const LONGEST_FUNCTION: u64 = 1 << 18;

const RUNTIME_MODULES: [&str; 10] = [
    "libc.so",
    "libc-",
    "libc++",
    "libstdc++",
    "libgcc_s",
    "libpthread",
    "libjemalloc",
    "libm.so",
    "ld-",
    "[vdso]",
];
const RUNTIME_FILES: [&str; 4] = ["/usr/include/", "/rustc/", "/rust/deps/", "library/"];
const RUNTIME_FUNCTIONS: [&str; 13] = [
    "std::",
    "core::",
    "alloc::",
    "__",
    "runtime.",
    "runtime/",
    "internal/",
    "sync.",
    "sync/",
    "syscall.",
    "os.",
    "io.",
    "bufio.",
];

/// What has been read of the trace's files.
pub struct Code {
    library: Library,
    modules: HashMap<ObjectId, Option<Rc<Module>>>,
    sources: HashMap<String, Option<Rc<[String]>>>,
}

/// A module, as a process has loaded it.
pub struct Image {
    pub module: Rc<Module>,
    code: Span,
    bias: u64,
}

impl Image {
    /// An address of the process, as the file has it.
    pub fn own(&self, address: Addr) -> u64 {
        address.0.wrapping_sub(self.bias)
    }

    pub fn loaded(&self, address: u64) -> Addr {
        Addr(address.wrapping_add(self.bias))
    }
}

/// A process's address space at one moment.
pub struct Space {
    pub mappings: Vec<Mapping>,
    pub images: Vec<Image>,
}

impl Space {
    pub fn mapping_at(&self, address: Addr) -> Option<&Mapping> {
        self.mappings.iter().find(|mapping| mapping.range.contains(address))
    }

    pub fn is_code(&self, address: Addr) -> bool {
        self.mapping_at(address).is_some_and(|mapping| mapping.protection & PROT_EXEC != 0)
    }

    /// Whether an address is part of a module or of another file. musl allocates from what is left
    /// of a module's last pages.
    pub fn is_static(&self, address: Addr) -> bool {
        let file = self.mapping_at(address).filter(|mapping| mapping.object.is_some());
        let is_module = |it: &Mapping| {
            self.images.iter().any(|image| image.module.path.as_os_str().as_bytes() == it.path)
        };
        file.is_some_and(|file| !is_module(file))
            || self.images.iter().any(|it| it.module.contains(it.own(address)))
    }

    /// The start of the unbroken run of mappings that an address is in.
    pub fn start_of_run(&self, address: Addr) -> Option<Addr> {
        let below = |start: &Addr| Some(self.mapping_at(*start - 1)?.range.start);
        std::iter::successors(Some(self.mapping_at(address)?.range.start), below).last()
    }

    pub fn image_at(&self, address: Addr) -> Option<&Image> {
        self.images.iter().find(|image| image.code.contains(address))
    }

    pub fn function_at(&self, address: Addr) -> Option<Span> {
        let image = self.image_at(address)?;
        let range = image.module.function_at(image.own(address))?;
        Some(Span::between(image.loaded(range.start), image.loaded(range.end)))
    }

    /// The demangled symbol of the function at an address, with no regard to debug info.
    pub fn function_name(&self, address: Addr) -> Option<String> {
        let image = self.image_at(address)?;
        Some(demangle(&image.module.symbol_at(image.own(address))?.name))
    }

    /// The global variable at an address, with any offset into it.
    pub fn variable_at(&self, address: Addr) -> Option<String> {
        self.images.iter().find_map(|image| {
            let symbol = image.module.symbol_at(image.own(address))?;
            let name = demangle(&symbol.name);
            Some(match image.own(address) - symbol.range.start {
                0 => name,
                offset => format!("{name}+{offset}"),
            })
        })
    }

    /// The functions that have one of the wanted symbols, each with that symbol and its image.
    pub fn functions_named(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<(Addr, &str, &Image)> {
        let mut found = Vec::new();
        for image in &self.images {
            let symbols =
                image.module.symbols.iter().filter(|it| it.is_code && is_wanted(&it.name));
            let all = symbols.map(|it| (image.loaded(it.range.start), it.name.as_str(), image));
            found.extend(all.filter(|(address, ..)| image.code.contains(*address)));
        }
        found
    }
}

impl Code {
    pub fn new(trace: &Trace) -> Result<Self> {
        Ok(Self { library: Library::new(trace)?, modules: HashMap::new(), sources: HashMap::new() })
    }

    pub fn space(&mut self, debugger: &Debugger) -> Space {
        let mappings = debugger.mappings();
        let code = mappings.iter().filter(|mapping| mapping.protection & PROT_EXEC != 0);
        let images = code.filter_map(|mapping| {
            let (object, path) = (mapping.object?, OsStr::from_bytes(&mapping.path));
            let load = || Module::load(&self.library, object, path.into()).map(Rc::new);
            let module = self.modules.entry(object).or_insert_with(load).clone()?;
            // A mapping's first and last pages may begin or end with another segment's bytes.
            let Span { start, length } = mapping.range;
            let bias = [length / 2, 0, length - 1].into_iter().find_map(|at| {
                Some((start + at).0.wrapping_sub(module.address_at(mapping.offset + at)?))
            })?;
            Some(Image { module, code: mapping.range, bias })
        });
        Space { images: images.collect(), mappings }
    }

    /// The functions that one call stands for, innermost first.
    pub fn frames(&mut self, space: &Space, activation: Activation) -> Vec<Frame> {
        let (address, image) = (Hex(activation.ip.0), space.image_at(activation.within()));
        let (mut locations, mut offset) = (vec![Location::default()], None);
        if let Some(image) = image {
            let within = image.own(activation.within());
            locations = image.module.locate(&self.library, within);
            let start = image.module.any_symbol_at(&self.library, within).map(|it| it.range.start);
            offset = Some(image.own(activation.ip) - start.unwrap_or(0));
        }
        let module = image.map(|image| image.module.path.to_string_lossy().into_owned());
        let outermost = locations.len() - 1;
        let frame = |(depth, Location { function, file, line })| {
            let mut frame = Frame {
                function,
                file,
                line,
                address,
                module: module.clone(),
                offset,
                inlined: depth != outermost,
                runtime: false,
                source: None,
            };
            frame.runtime = is_runtime(&frame);
            frame.source = self.line_of(&frame);
            frame
        };
        locations.into_iter().enumerate().map(frame).collect()
    }

    /// The lines of a source file, if it is at hand and is as it was.
    pub fn source(&mut self, file: &str) -> Option<Rc<[String]>> {
        let read = || {
            let text = self.library.source(Path::new(file))?;
            let shorten = |line: &str| line.chars().take(LONGEST_SOURCE_LINE).collect();
            Some(String::from_utf8_lossy(&text).lines().map(shorten).collect())
        };
        self.sources.entry(file.into()).or_insert_with(read).clone()
    }

    fn line_of(&mut self, frame: &Frame) -> Option<String> {
        let lines = self.source(frame.file.as_ref().filter(|_| !frame.runtime)?)?;
        Some(lines.get(frame.line?.checked_sub(1)? as usize)?.trim().into())
    }
}

fn is_runtime(frame: &Frame) -> bool {
    let starts = |text: Option<&str>, prefixes: &[&str]| {
        text.is_some_and(|text| prefixes.iter().any(|prefix| text.starts_with(prefix)))
    };
    let module = frame.module.as_deref().and_then(|path| path.rsplit('/').next());
    module.is_none()
        || starts(module, &RUNTIME_MODULES)
        || starts(frame.file.as_deref(), &RUNTIME_FILES)
        || starts(frame.function.as_deref(), &RUNTIME_FUNCTIONS)
}

pub fn instruction_at(debugger: &Debugger, address: Addr) -> Option<Instruction> {
    let mut code = [0; 15];
    let length = debugger.read_memory(address, &mut code);
    let instruction =
        Decoder::with_ip(64, &code[..length], address.0, DecoderOptions::NONE).decode();
    (!instruction.is_invalid()).then_some(instruction)
}

/// All of a function, unless some of it is not code.
pub fn instructions_in(debugger: &Debugger, function: Span) -> Option<Vec<Instruction>> {
    let mut code =
        vec![0; (function.length <= LONGEST_FUNCTION).then_some(function.length as usize)?];
    (debugger.read_memory(function.start, &mut code) == code.len()).then_some(())?;
    let decoder = Decoder::with_ip(64, &code, function.start.0, DecoderOptions::NONE);
    decoder.into_iter().map(|it| (!it.is_invalid()).then_some(it)).collect()
}

/// In Intel's syntax.
pub fn spell(instruction: &Instruction) -> String {
    let (mut formatter, mut text) = (FastFormatter::new(), String::new());
    let options = formatter.options_mut();
    options.set_use_hex_prefix(true);
    options.set_uppercase_hex(false);
    options.set_space_after_operand_separator(true);
    formatter.format(instruction, &mut text);
    text
}
