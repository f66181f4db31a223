//! Reads what an ELF file says of its debug info. The file may be any stranger's.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use flate2::read::ZlibDecoder;
use gimli::{AttributeValue, DwarfFileType, DwarfSections, EndianSlice, LittleEndian, SectionId};
use object::read::ReadCache;
use object::read::elf::ElfFile64;
use object::{CompressionFormat, Object, ObjectSection};

use super::catalog::{Name, path_of};
use crate::trace::open_regular;

pub type Parsed<'a> = ElfFile64<'a, object::LittleEndian, &'a ReadCache<File>>;
type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Dwarf<'a> = gimli::Dwarf<Slice<'a>>;
type Unit<'a> = gimli::Unit<Slice<'a>>;

/// The sections that a unit's first entry and its list of files refer to.
const NEEDED: [SectionId; 7] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// An ELF file, and the ways in which it names its debug info.
pub struct Elf {
    file: File,
    pub has_dwarf: bool,
    pub build_id: Option<Vec<u8>>,
    /// The name and the CRC of its separate debug info.
    pub debug_link: Option<(Name, u32)>,
    /// The name and the build id of the debug info that `dwz` has made it share with other files.
    pub alt_link: Option<(Name, Vec<u8>)>,
}

/// What the compilation units of a file refer to.
#[derive(Default)]
pub struct Units {
    pub sources: BTreeSet<PathBuf>,
    pub skeletons: Vec<Skeleton>,
}

/// A unit whose debug info is in a `.dwo` file.
pub struct Skeleton {
    pub id: u64,
    pub directory: PathBuf,
    pub name: Name,
    /// Where `name` is in the ELF file, unless it is compressed.
    pub name_offset: Option<u64>,
}

impl Elf {
    pub fn open(path: &Path) -> Option<Self> {
        Self::new(open_regular(rustix::fs::CWD, path).ok()?)
    }

    pub fn new(file: File) -> Option<Self> {
        let cache = ReadCache::new(file.try_clone().ok()?);
        let elf = Parsed::parse(&cache).ok()?;
        Some(Self {
            file,
            has_dwarf: elf
                .section_by_name(".debug_info")
                .is_some_and(|it| it.file_range().is_some()),
            build_id: elf.build_id().ok().flatten().map(Into::into),
            debug_link: elf.gnu_debuglink().ok().flatten().map(|(name, crc)| (name.into(), crc)),
            alt_link: elf
                .gnu_debugaltlink()
                .ok()
                .flatten()
                .map(|(name, id)| (name.into(), id.into())),
        })
    }

    pub fn crc(&self) -> io::Result<u32> {
        let mut file = &self.file;
        file.rewind()?;
        let mut reader = flate2::CrcReader::new(file);
        io::copy(&mut reader, &mut io::sink())?;
        Ok(reader.crc().sum())
    }

    /// `shared` is the file that [`Self::alt_link`] names, which may hold this one's strings.
    pub fn units(&self, shared: Option<&Self>) -> Result<Units> {
        let shared_cache = shared.map(Self::cache).transpose()?;
        let shared = shared_cache.as_ref().map(Parsed::parse).transpose()?;
        let shared = shared.map(|elf| sections(&elf, |id| Some(id.name()))).transpose()?;
        let cache = self.cache()?;
        let elf = Parsed::parse(&cache)?;
        let own = sections(&elf, |id| Some(id.name()))?;
        let mut dwarf = own.borrow(slice);
        shared.iter().for_each(|shared| dwarf.set_sup(shared.borrow(slice)));
        let strings =
            elf.section_by_name(".debug_str").and_then(|it| it.compressed_file_range().ok());
        let strings = strings.filter(|it| it.format == CompressionFormat::None).map(|it| it.offset);

        let (mut units, mut headers) = (Units::default(), dwarf.units());
        while let Some(header) = headers.next()? {
            let unit = dwarf.unit(header)?;
            units.sources.extend(sources(&dwarf, &unit));
            units.skeletons.extend(skeleton(&dwarf, &unit, strings));
        }
        Ok(units)
    }

    /// Whether this `.dwo` file has the unit with this id.
    pub fn is_dwo_of(&self, id: u64) -> Result<bool> {
        let cache = self.cache()?;
        let own = sections(&Parsed::parse(&cache)?, |id| id.dwo_name())?;
        let mut dwarf = own.borrow(slice);
        dwarf.file_type = DwarfFileType::Dwo;
        let mut headers = dwarf.units();
        while let Some(header) = headers.next()? {
            if dwarf.unit(header)?.dwo_id.is_some_and(|found| found.0 == id) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether this `.dwp` file has the unit of any of these skeletons.
    pub fn is_dwp_of(&self, skeletons: &[Skeleton]) -> Result<bool> {
        let cache = self.cache()?;
        let index = section(&Parsed::parse(&cache)?, ".debug_cu_index")?;
        let index = gimli::DebugCuIndex::new(&index, LittleEndian).index()?;
        Ok(skeletons.iter().any(|skeleton| index.find(skeleton.id).is_some()))
    }

    pub fn cache(&self) -> io::Result<ReadCache<File>> {
        self.file.try_clone().map(ReadCache::new)
    }
}

fn slice(section: &impl AsRef<[u8]>) -> Slice<'_> {
    EndianSlice::new(section.as_ref(), LittleEndian)
}

fn sections<'a>(
    elf: &Parsed<'a>,
    name: fn(SectionId) -> Option<&'static str>,
) -> Result<DwarfSections<Cow<'a, [u8]>>> {
    DwarfSections::load(|id| match Some(id).filter(|id| NEEDED.contains(id)).and_then(name) {
        Some(name) => section(elf, name),
        None => Ok(Cow::default()),
    })
}

/// It is empty if the file lacks it.
pub fn section<'a>(elf: &Parsed<'a>, name: &str) -> Result<Cow<'a, [u8]>> {
    let Some(section) = elf.section_by_name(name) else { return Ok(Cow::default()) };
    let stored = section.compressed_data()?;
    let decoder: Box<dyn Read> = match stored.format {
        CompressionFormat::None => return Ok(stored.data.into()),
        CompressionFormat::Zlib => Box::new(ZlibDecoder::new(stored.data)),
        CompressionFormat::Zstandard => Box::new(zstd::Decoder::with_buffer(stored.data)?),
        _ => bail!("its section {name} is compressed in an unknown way"),
    };
    let mut bytes = Vec::new();
    decoder.take(stored.uncompressed_size).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

fn directory_of(unit: &Unit) -> PathBuf {
    unit.comp_dir.map_or(PathBuf::new(), |directory| path_of(&directory))
}

fn sources<'a>(dwarf: &Dwarf<'a>, unit: &Unit<'a>) -> Vec<PathBuf> {
    let Some(header) = unit.line_program.as_ref().map(|it| it.header()) else { return Vec::new() };
    let text = |value| dwarf.attr_string(unit, value).ok().map(|text| path_of(&text));
    let path = |file: &gimli::FileEntry<Slice<'a>>| {
        // Directory 0 is the unit's own.
        let directory = match header.directory(file.directory_index()) {
            Some(directory) if file.directory_index() != 0 => {
                directory_of(unit).join(text(directory)?)
            }
            Some(directory) if unit.comp_dir.is_none() => text(directory)?,
            _ => directory_of(unit),
        };
        Some(directory.join(text(file.path_name())?))
    };
    header.file_names().iter().filter_map(path).collect()
}

/// `strings` is where `.debug_str` starts in the file.
fn skeleton(dwarf: &Dwarf, unit: &Unit, strings: Option<u64>) -> Option<Skeleton> {
    let (id, value) = (unit.dwo_id?.0, unit.dwo_name().ok()??);
    let within = match value {
        AttributeValue::DebugStrRef(offset) => Some(offset),
        AttributeValue::DebugStrOffsetsIndex(index) => dwarf.string_offset(unit, index).ok(),
        _ => None,
    };
    let name = dwarf.attr_string(unit, value).ok()?.to_vec();
    let name_offset = strings.zip(within).map(|(strings, within)| strings + within.0 as u64);
    Some(Skeleton { id, directory: directory_of(unit), name, name_offset })
}
