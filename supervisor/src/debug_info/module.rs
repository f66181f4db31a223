//! One recorded executable or library: its symbols, its unwind tables and its debug info.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use gimli::{DwarfSections, EndianRcSlice, LittleEndian, SectionId};
use object::read::ReadCache;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};
use trace_format::ObjectId;

use super::tables::Tables;
use super::{Library, Parsed, section};

pub type Reader = EndianRcSlice<LittleEndian>;

/// Only locations and types need these, and they are large.
const UNUSED: [SectionId; 5] = [
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugTypes,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
];

pub struct Symbol {
    pub range: Range<u64>,
    pub name: String,
    pub is_code: bool,
}

/// Addresses here are the file's own.
pub struct Module {
    object: ObjectId,
    pub path: PathBuf,
    /// Each segment's place in the file, and its address.
    segments: Vec<(Range<u64>, u64)>,
    /// The addresses that the segments take up.
    extents: Vec<Range<u64>>,
    /// In order of address.
    pub symbols: Vec<Symbol>,
    /// Procedure linkage tables, which are entered at many places.
    stubs: Vec<Range<u64>>,
    pub tables: Tables,
    pub is_go: bool,
    debug_info: OnceCell<Option<DebugInfo>>,
}

struct DebugInfo {
    context: addr2line::Context<Reader>,
    /// Those of a separate file, which has more than the binary.
    symbols: Vec<Symbol>,
}

/// A function at an address, which may have been inlined into another.
#[derive(Default)]
pub struct Location {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

impl Module {
    pub fn load(library: &Library, object: ObjectId, path: PathBuf) -> Option<Self> {
        let cache = ReadCache::new(library.binary(object)?);
        let elf = Parsed::parse(&cache).ok()?;
        let segments = elf.segments().map(|segment| {
            let (start, length) = segment.file_range();
            (start..start.saturating_add(length), segment.address())
        });
        let stubs = elf.sections().filter(|it| it.name().is_ok_and(|name| name.contains(".plt")));
        Some(Self {
            object,
            path,
            segments: segments.collect(),
            extents: elf
                .segments()
                .map(|it| it.address()..it.address().saturating_add(it.size()))
                .collect(),
            symbols: symbols(&elf),
            stubs: stubs.map(|it| it.address()..it.address().saturating_add(it.size())).collect(),
            tables: Tables::of(&elf),
            is_go: elf.section_by_name(".go.buildinfo").is_some(),
            debug_info: OnceCell::new(),
        })
    }

    /// The address of the byte at this offset in the file.
    pub fn address_at(&self, offset: u64) -> Option<u64> {
        let (range, address) = self.segments.iter().find(|(range, _)| range.contains(&offset))?;
        Some(address.wrapping_add(offset - range.start))
    }

    pub fn contains(&self, address: u64) -> bool {
        self.extents.iter().any(|extent| extent.contains(&address))
    }

    pub fn symbol_at(&self, address: u64) -> Option<&Symbol> {
        covering(&self.symbols, address)
    }

    /// It also looks in separate debug info.
    pub fn any_symbol_at(&self, library: &Library, address: u64) -> Option<&Symbol> {
        self.symbol_at(address).or_else(|| covering(&self.debug_info(library)?.symbols, address))
    }

    /// The function, or the part of one that the compiler has set apart.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        if self.stubs.iter().any(|stubs| stubs.contains(&address)) {
            return None;
        }
        self.tables.function_at(address).or_else(|| Some(self.symbol_at(address)?.range.clone()))
    }

    /// The functions at an address, innermost first. There is at least one.
    pub fn locate(&self, library: &Library, address: u64) -> Vec<Location> {
        let mut found = Vec::new();
        let frames = self.debug_info(library).map(|it| it.context.find_frames(address));
        if let Some(Ok(mut frames)) = frames.map(|lookup| lookup.skip_all_loads()) {
            while let Ok(Some(frame)) = frames.next() {
                let name = frame.function.as_ref().and_then(|it| it.raw_name().ok());
                found.push(Location {
                    function: name.map(|name| demangle(&name)),
                    file: frame.location.as_ref().and_then(|it| it.file).map(Into::into),
                    line: frame.location.as_ref().and_then(|it| it.line),
                });
            }
        }
        if found.is_empty() {
            found.push(Location::default());
        }
        // Debug info calls a function by the name of its definition, which in glibc is an alias.
        let symbol = self.any_symbol_at(library, address).map(|symbol| demangle(&symbol.name));
        if let Some(outermost) = found.last_mut()
            && outermost.function.as_ref().is_none_or(|name| name.starts_with("__"))
            && symbol.is_some()
        {
            outermost.function = symbol;
        }
        found
    }

    fn debug_info(&self, library: &Library) -> Option<&DebugInfo> {
        let load = || {
            let files = library.debug_files(self.object, &self.path)?;
            let mut dwarf = dwarf(&files.own)?;
            files
                .shared
                .as_ref()
                .and_then(self::dwarf)
                .into_iter()
                .for_each(|it| dwarf.set_sup(it));
            let context = addr2line::Context::from_dwarf(dwarf).ok()?;
            Some(DebugInfo { context, symbols: symbols(&Parsed::parse(&files.own).ok()?) })
        };
        self.debug_info.get_or_init(load).as_ref()
    }
}

pub fn reader(bytes: Cow<[u8]>) -> Reader {
    Reader::new(Rc::from(&*bytes), LittleEndian)
}

fn dwarf(file: &ReadCache<File>) -> Option<gimli::Dwarf<Reader>> {
    let elf = Parsed::parse(file).ok()?;
    let load = |id: SectionId| match UNUSED.contains(&id) {
        true => Ok(reader(Cow::default())),
        false => section(&elf, id.name()).map(reader),
    };
    Some(DwarfSections::load(load).ok()?.borrow(Reader::clone))
}

fn symbols(elf: &Parsed) -> Vec<Symbol> {
    let all = elf.symbols().chain(elf.dynamic_symbols()).filter_map(|symbol| {
        let is_code = symbol.kind() == SymbolKind::Text;
        (symbol.is_definition() && (is_code || symbol.kind() == SymbolKind::Data)).then_some(())?;
        // Assembly code may give no size, and then only its start is known.
        let size = symbol.size().max(is_code.into());
        let range = symbol.address()..symbol.address().checked_add(size)?;
        let name = String::from_utf8_lossy(symbol.name_bytes().ok()?).into_owned();
        (!range.is_empty()).then_some(Symbol { range, name, is_code })
    });
    let mut all: Vec<_> = all.collect();
    // Of several names for one thing, the shortest is the one that programs use, and comes last.
    all.sort_by_key(|symbol| (symbol.range.start, usize::MAX - symbol.name.len()));
    all
}

fn covering(symbols: &[Symbol], address: u64) -> Option<&Symbol> {
    let after = symbols.partition_point(|symbol| symbol.range.start <= address);
    symbols[..after].last().filter(|symbol| symbol.range.contains(&address))
}

/// It leaves out Rust's hashes and C++'s parameters.
pub fn demangle(name: &str) -> String {
    let is_rust = name.starts_with("_R") || name.contains("17h");
    if is_rust && let Ok(name) = rustc_demangle::try_demangle(name) {
        return format!("{name:#}");
    }
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let symbol = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()).flatten();
    symbol.and_then(|it| it.demangle_with_options(&options).ok()).unwrap_or_else(|| name.into())
}
