//! Where an ELF file says that its functions are.

use std::cell::OnceCell;

use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian,
    UnwindSection,
};
use object::elf::{FileHeader64, PF_X, PT_GNU_EH_FRAME, PT_INTERP, PT_LOAD, ProgramHeader64};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB, STT_FUNC, Sym64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym, SymbolTable};
use trace_format::{Addr, Span};

use super::Code;

type Header = FileHeader64<object::LittleEndian>;
type Segment = ProgramHeader64<object::LittleEndian>;
pub type Frame<'a> = FrameDescriptionEntry<EndianSlice<'a, LittleEndian>>;
const LE: object::LittleEndian = object::LittleEndian;

/// An x86-64 ELF file. Addresses are those it was linked for. Whatever is damaged counts as absent.
pub struct Elf<'a> {
    file: &'a [u8],
    segments: &'a [Segment],
    sections: SectionTable<'a, Header>,
    /// From the unwind entries and the symbols; read only if the file's index has no answer.
    functions: OnceCell<Vec<Span>>,
}

impl<'a> Elf<'a> {
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let header = Header::parse(file).ok()?;
        let segments = header.program_headers(LE, file).ok()?;
        let sections = header.sections(LE, file).unwrap_or_default();
        let elf = Self { file, segments, sections, functions: OnceCell::new() };
        (header.e_machine(LE) == object::elf::EM_X86_64).then_some(elf)
    }

    /// The executable segments, each with its offset in the file.
    pub fn executable_segments(&self) -> impl Iterator<Item = (u64, Code<'a>)> {
        let executable = self.segments(PT_LOAD).filter(|segment| segment.p_flags(LE) & PF_X != 0);
        executable.filter_map(|segment| Some((segment.p_offset(LE), self.contents(segment)?)))
    }

    pub fn has_interpreter(&self) -> bool {
        self.segments(PT_INTERP).next().is_some()
    }

    /// Whether it has an `.eh_frame_hdr`.
    pub fn has_index(&self) -> bool {
        self.segments(PT_GNU_EH_FRAME).next().is_some()
    }

    pub fn section(&self, name: &str) -> Option<Code<'a>> {
        let (_, section) = self.sections.section_by_name(LE, name.as_bytes())?;
        placed(section.sh_addr(LE), section.data(LE, self.file).ok()?)
    }

    /// The name and extent of each function in the symbol table of this type.
    pub fn symbols(&self, table: u32) -> impl Iterator<Item = (&'a [u8], Span)> {
        let table = self.symbol_table(table);
        table.iter().filter_map(move |symbol| {
            let extent = function_of(symbol)?;
            Some((table.symbol_name(LE, symbol).unwrap_or_default(), extent))
        })
    }

    /// The entries of the `.eh_frame` section.
    pub fn frames(&self) -> Vec<Frame<'a>> {
        let Some(section) = self.section(".eh_frame") else { return Vec::new() };
        let bases = BaseAddresses::default().set_eh_frame(section.start.0);
        let section = EhFrame::new(section.bytes, LittleEndian);
        let mut entries = section.entries(&bases);
        let mut frames = Vec::new();
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(frame) = entry {
                frames.extend(frame.parse(EhFrame::cie_from_offset));
            }
        }
        frames
    }

    /// The function that holds `address`, according to the `.eh_frame_hdr` index.
    pub fn indexed_function(&self, address: Addr) -> Option<Span> {
        let index = self.contents(self.segments(PT_GNU_EH_FRAME).next()?)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index.start.0);
        let index = EhFrameHdr::new(index.bytes, LittleEndian).parse(&bases, 8).ok()?;
        let start = Addr(index.eh_frame_ptr().direct().ok()?);
        let mut loaded = self.segments(PT_LOAD).filter_map(|segment| self.contents(segment));
        let segment = loaded.find(|segment| (segment.start..segment.end()).contains(&start))?;
        let frames = EhFrame::new(segment.between(start, segment.end()).bytes, LittleEndian);
        let bases = bases.set_eh_frame(start.0);
        let frame =
            index.table()?.fde_for_address(&frames, &bases, address.0, EhFrame::cie_from_offset);
        Some(extent(&frame.ok()?))
    }

    /// The function that holds `address`, according to all but the index. The first call is slow.
    pub fn listed_function(&self, address: Addr) -> Option<Span> {
        let functions = self.functions.get_or_init(|| {
            // Reading the names too would take several times as long.
            let symbols = [SHT_SYMTAB, SHT_DYNSYM].map(|it| self.symbol_table(it).symbols());
            let frames = if self.has_index() { Vec::new() } else { self.frames() };
            let listed = symbols.into_iter().flatten().filter_map(function_of);
            frames.iter().map(extent).chain(listed).collect()
        });
        functions.iter().copied().find(|function| function.contains(address))
    }

    /// The function that holds `address`, by whatever says so.
    pub fn function(&self, address: Addr) -> Option<Span> {
        self.indexed_function(address).or_else(|| self.listed_function(address))
    }

    fn symbol_table(&self, kind: u32) -> SymbolTable<'a, Header> {
        self.sections.symbols(LE, self.file, kind).unwrap_or_default()
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = &'a Segment> {
        self.segments.iter().filter(move |segment| segment.p_type(LE) == kind)
    }

    fn contents(&self, segment: &Segment) -> Option<Code<'a>> {
        placed(segment.p_vaddr(LE), segment.data(LE, self.file).ok()?)
    }
}

pub fn extent(frame: &Frame) -> Span {
    Span { start: Addr(frame.initial_address()), length: frame.len() }
}

fn function_of(symbol: &Sym64<object::LittleEndian>) -> Option<Span> {
    (symbol.st_type() == STT_FUNC && !symbol.is_undefined(LE))
        .then(|| Span { start: Addr(symbol.st_value(LE)), length: symbol.st_size(LE) })
}

/// Refuses addresses so high that arithmetic on them could wrap.
fn placed(address: u64, bytes: &[u8]) -> Option<Code<'_>> {
    (address < 1 << 63).then_some(Code { start: Addr(address), bytes })
}
